"""Rescaling and CLAHE."""

from __future__ import annotations

import cv2
import numpy as np

from ...plan import Clahe, Pixel, Rescale


def rescale(image: np.ndarray, op: Rescale, i: int, out: np.ndarray) -> None:
    if not op.active[i]:
        out[...] = image
        return
    window = op.window
    if op.ranked:
        columns = image.reshape(-1, image.shape[2] if op.per_channel else 1).T
        window = [_percentiles(column, op.window[0]) for column in columns]
    low, high = np.array(window, dtype=np.float32).T
    with np.errstate(divide='ignore', invalid='ignore', over='ignore'):
        gain = np.where(high > low, np.float32(op.to[1] - op.to[0]) / (high - low), 0)
        # Along whole rows: NumPy is slow over a short last axis.
        low, gain = (np.resize(one, image[0].size) for one in (low, gain))
        scaled = image.reshape(len(image), -1) - low
        scaled *= gain
        scaled += op.to[0]
    if op.clip:
        scaled.clip(min(op.to), max(op.to), out=scaled)
    if op.dtype != 'float32' and image.dtype == np.float32:
        np.nan_to_num(scaled, copy=False)
    out[...] = Pixel(op.dtype).saturated(scaled).reshape(out.shape)


def _percentiles(values: np.ndarray, percents: list[float]) -> list[float]:
    if values.dtype == np.float32:
        values = values[np.isfinite(values)]
        return np.percentile(values, np.array(percents)).tolist() if len(values) else [0, 0]
    below, place = np.bincount(values).cumsum(), np.divide(percents, 100) * (len(values) - 1)
    low, high = (below.searchsorted(at, side='right') for at in (np.floor(place), np.ceil(place)))
    return (low + (high - low) * (place % 1)).tolist()


def clahe(image: np.ndarray, op: Clahe, _: int, out: np.ndarray) -> None:
    equalise = cv2.createCLAHE(op.clip_limit, op.grid[::-1]).apply
    if op.lightness:
        lightness, a, b = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2Lab))
        cv2.cvtColor(cv2.merge([equalise(lightness), a, b]), cv2.COLOR_Lab2BGR, out)
    else:
        for channel, plane in enumerate(cv2.split(image)):
            out[..., channel] = equalise(plane)
