"""The numbers of OpenCV's 8-bit CIE Lab, whose lightness CLAHE equalises.

The way there is in integers, through two tables, because equalising magnifies a difference of one
level. The way back is in floats.
"""

from __future__ import annotations

import functools

import numpy as np

LINEAR_TOP = 255 * 8  # white, in linear light
WEIGHT_BITS, ROOT_BITS = 12, 15
# 0 to 255 for an L of 0 to 100, from the cube root of Y.
L_GAIN, L_BIAS = (116 * 255 + 50) // 100, -((16 * 255 * 2**ROOT_BITS + 50) // 100)

_WHITE = np.array([0.950456, 1, 1.088754])  # D65
_XYZ_FROM_BGR = np.array(
    [[0.180423, 0.357580, 0.412453], [0.072169, 0.715160, 0.212671], [0.950227, 0.119193, 0.019334]]
)
# Both take X, Y and Z as shares of white.
XYZ_WEIGHTS = np.rint(_XYZ_FROM_BGR / _WHITE[:, None] * 2**WEIGHT_BITS).astype(np.int64)
BGR_WEIGHTS = np.linalg.inv(_XYZ_FROM_BGR) * _WHITE


@functools.cache
def tables() -> np.ndarray:
    """The linear light of each of 256 levels; then the cube root of each linear value."""
    level, light = np.arange(256) / 255, np.arange(LINEAR_TOP + 2) / LINEAR_TOP
    linear = np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4)
    root = np.where(light < 216 / 24389, light * 841 / 108 + 16 / 116, np.cbrt(light))
    root = root.astype(np.float32)  # OpenCV's precision, which decides two ties
    return np.rint(np.concatenate([linear * LINEAR_TOP, root * 2**ROOT_BITS])).astype(np.int32)
