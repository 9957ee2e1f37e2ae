"""OpenCV's nearest resize of masks and label maps, as a choice of whole rows and columns."""

from __future__ import annotations

import cv2
import numpy as np


def nearest_positions(length: int, scaled: int) -> np.ndarray:
    """Which of ``length`` pixels each of ``scaled`` copies. OpenCV itself is asked."""
    positions = np.arange(length, dtype=np.float32)[None]
    return cv2.resize(positions, (scaled, 1), interpolation=cv2.INTER_NEAREST)[0].astype(np.intp)


def picked(transposed: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Those of an H x W map that is given as W x H. NumPy is quick only at taking whole rows."""
    return cv2.transpose(transposed.take(columns, axis=0)).take(rows, axis=0)
