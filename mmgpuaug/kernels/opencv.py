"""How the installed OpenCV rounds in a warp and a blend. Stock's pixels follow it, so ours must."""

from __future__ import annotations

import functools
from enum import IntEnum
from importlib.util import find_spec

import numpy as np

from ..plan import Interp, Pixel

FIXED_POINT = 1024  # parts of a pixel in which each term is counted
FILTER_PARTS = 32  # and those to which a filter's position is then rounded
MOST_AT_ONCE = 4  # channels that its bicubic warp and its area filter take


class Rounding(IntEnum):
    """What becomes of a source position.

    Attributes:
        EXACT: A filter takes it as it is, and nearest rounds a half up. OpenCV 5.1 does this.
        TO_EVEN: Nearest rounds a half to the even pixel, as in OpenCV 5.0.
        FIXED: It is worked out in fixed point, as OpenCV 4 does for most filters.
    """

    EXACT = 0
    TO_EVEN = 1
    FIXED = 2


@functools.cache
def warp_roundings(pixel: Pixel) -> np.ndarray:
    """The Rounding of each Interp on such images, found by shifting a small one."""
    roundings = np.zeros(len(Interp), dtype=np.int64)
    if find_spec('cv2') is None:
        return roundings
    import cv2

    image = np.tile(np.array([[[0], [255]]], dtype=pixel.dtype), (4, 16, pixel.depth))

    def shifted(by: float, interpolation: int) -> list[float]:
        matrix = np.array([[1, 0, by], [0, 1, 0]])
        taken = image[..., :MOST_AT_ONCE] if interpolation == cv2.INTER_CUBIC else image
        return cv2.warpAffine(taken, matrix, (32, 4), flags=interpolation)[1, 4:-4].ravel().tolist()

    if len(set(shifted(0.5, cv2.INTER_NEAREST))) == 1:
        roundings[Interp.CV2_NEAREST] = Rounding.TO_EVEN
    elif shifted(0.5003, cv2.INTER_NEAREST) == shifted(0.5, cv2.INTER_NEAREST):
        roundings[Interp.CV2_NEAREST] = Rounding.FIXED
    filters = (Interp.CV2_BILINEAR, cv2.INTER_LINEAR), (Interp.CV2_BICUBIC, cv2.INTER_CUBIC)
    for interp, flag in filters:
        roundings[interp] = Rounding.FIXED * (shifted(0.49, flag) == shifted(0.51, flag))
    return roundings


@functools.cache
def blends_in_float64() -> bool:
    """Whether it blends float32 images in float64, as before OpenCV 4.14, and not in float32."""
    if find_spec('cv2') is None:
        return False
    import cv2

    levels = np.arange(256, dtype=np.float32)[None]
    wide = (levels.astype(np.float64) * 1.3).astype(np.float32)
    return np.array_equal(cv2.addWeighted(levels, 1.3, 0 * levels, 0, 0), wide)


def source_position(across: np.ndarray, rest: np.ndarray, interp: int, pixel: Pixel) -> np.ndarray:
    """Where a warp reads along one axis, from the term in the output's x and the rest."""
    rounding, nearest = warp_roundings(pixel)[interp], interp <= Interp.PILLOW_NEAREST
    position = across + rest
    if rounding == Rounding.FIXED:
        parts = 1 if nearest else FILTER_PARTS
        fixed = np.floor(across * FIXED_POINT + 0.5) + np.floor(rest * FIXED_POINT + 0.5)
        return np.floor(fixed / FIXED_POINT * parts + 0.5) / parts
    if not nearest:
        return position
    return np.rint(position) if rounding == Rounding.TO_EVEN else np.floor(position + 0.5)
