"""Resample and paste."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ...plan import Border, Images, Interp, Paste, Pixel, Resample
from ...plan.geometry import WHOLE
from ..opencv import MOST_AT_ONCE
from ..reference import geometry as reference

CV2_FILTERS: dict[int, int] = {
    Interp.CV2_NEAREST: cv2.INTER_NEAREST,
    Interp.CV2_BILINEAR: cv2.INTER_LINEAR,
    Interp.CV2_BICUBIC: cv2.INTER_CUBIC,
    Interp.CV2_LANCZOS: cv2.INTER_LANCZOS4,
    Interp.CV2_AREA: cv2.INTER_AREA,
    Interp.CV2_AREA_ENLARGING: cv2.INTER_AREA,
}
_TORCH: dict[int, str] = {Interp.PILLOW_BILINEAR: 'bilinear', Interp.PILLOW_BICUBIC: 'bicubic'}
PILLOW_FILTERS: dict[int, Image.Resampling] = {
    Interp.PILLOW_NEAREST: Image.Resampling.NEAREST,
    Interp.PILLOW_BILINEAR: Image.Resampling.BILINEAR,
    Interp.PILLOW_BICUBIC: Image.Resampling.BICUBIC,
    Interp.PILLOW_LANCZOS: Image.Resampling.LANCZOS,
}
_GATHERED_PIXELS = 32 * 32  # in an image; up to here, a call for each costs more than its work
_VAST_PIXELS = 1 << 22
_BORDERS: dict[int, int] = {
    Border.EDGE: cv2.BORDER_REPLICATE,
    Border.REFLECT: cv2.BORDER_REFLECT_101,
    Border.SYMMETRIC: cv2.BORDER_REFLECT,
}
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}


def by_rows(view: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``view`` with contiguous rows, in ``out`` if given. NumPy would copy it a byte at a time."""
    shape, (row, column, channel), size = view.shape, view.strides, view.itemsize
    if shape[2] > MOST_AT_ONCE:
        view = np.ascontiguousarray(view)
    elif abs(row) < abs(column) and min(shape[:2]) > 1:
        view = cv2.transpose(by_rows(view.transpose(1, 0, 2))).reshape(shape)
    elif row < 0 or column < 0:
        stored = view[:: -1 if row < 0 else 1, :: -1 if column < 0 else 1]
        return cv2.flip(by_rows(stored), _FLIP_CODES[row < 0, column < 0], dst=out).reshape(shape)
    elif (column, channel) == (3 * size, -size) and shape[2] == 3:
        return cv2.cvtColor(view[..., ::-1], cv2.COLOR_RGB2BGR, dst=out)
    elif (column, channel) != (shape[2] * size, size):
        view = view.copy()
    if out is None:
        return view
    out[...] = view
    return out


def filled(out: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """``out``, with every pixel made of the first values of ``fill``."""
    out[0] = fill[: out.shape[2]]
    out[1:] = out[0]  # by whole rows, which is many times quicker
    return out


def can_gather(source: Images, op: Resample) -> bool:
    """Whether the results are small and of one size, and each pixel a copy or a constant."""
    height, width = op.size[0].tolist()
    plain = (op.size == op.size[0]).all() and (op.scaled == op.length).all()
    return bool(
        height * width <= _GATHERED_PIXELS
        and plain
        and (op.border == Border.CONSTANT).all()
        and (source.strides[:, 2] == 1).all()
        and not op.to_float
    )


def gather(windows: Images, op: Resample, out: Images) -> None:
    """Resample the whole batch in one call, if :func:`can_gather`."""
    (height, width), channels = op.size[0].tolist(), out.channels
    at = np.arange(max(height, width))
    inside = (at >= op.low[..., None]) & (at < op.high[..., None])  # by image, axis and position
    steps = (op.first[..., None] + op.step[..., None] * at) * inside * windows.strides[:, :2, None]
    places = (windows.offsets[:, None] + steps[:, 0, :height])[..., None] + steps[
        :, 1, None, :width
    ]
    source = windows.data.numpy()
    result = out.data.numpy()[: places.size * channels].reshape(*places.shape, channels)
    for channel in range(channels):
        result[..., channel] = source[channel:].take(places, mode='clip')
    if (op.low > 0).any() or (op.high < op.size).any():
        padding = ~(inside[:, 0, :height, None] & inside[:, 1, None, :width])
        result[padding] = op.fill[:, :channels].repeat(padding.sum(axis=(1, 2)), axis=0)


def resampler(windows: list[np.ndarray], op: Resample, outs: list[np.ndarray]) -> Callable:
    """A function that resamples image ``i``; the per-image numbers are worked out here at once."""
    low, high = np.maximum(op.low, 0), np.minimum(op.high, op.size)
    padded = ((low > 0) | (high < op.size)).any(axis=1)
    shown = np.maximum(high - low, 0).prod(axis=1)
    same = (op.scaled == op.length).all(axis=1)
    # The libraries scale the whole window, which is too much if that is vast and little is shown.
    vast = np.maximum(np.maximum(32 * shown, 4 * op.length.prod(axis=1)), _VAST_PIXELS)
    general = ~same & (op.scaled.prod(axis=1) > vast)
    bordered = padded & (op.border != Border.CONSTANT.value)
    if bordered.any():  # their border may mirror pixels that a later crop has cut off
        low[bordered], high[bordered] = op.low[bordered], op.high[bordered]
    start = np.minimum(op.first + op.step * low, op.first + op.step * (high - 1))
    # The usual case: the output is the whole scaled window, perhaps mirrored.
    whole = (
        ~padded & ~same & (op.scaled == op.size).all(axis=1) & (op.interp != Interp.PILLOW_NEAREST)
    )
    columns = [general, whole, padded, same, op.interp, op.scaled, start, op.step, low, high]
    numbers = np.column_stack(columns).tolist()

    def resample(i: int) -> None:
        general, whole, padded, same, interp, height, width, y, x, dy, dx, *box = numbers[i]
        image, out = windows[i], outs[i]
        if op.to_float:
            image = by_rows(image).astype(np.float32)
        if general:
            out[...] = reference.resample(torch.from_numpy(by_rows(image)), op, i).numpy()
            return
        if whole:
            straight = out if dy == dx == 1 else None
            scaled = _resized(by_rows(image), (height, width), interp, straight)
            if straight is None:
                cv2.flip(scaled, _FLIP_CODES[dy < 0, dx < 0], out)
            return
        y0, x0, y1, x1 = box
        if padded and not bordered[i]:
            filled(out, op.fill[i])
        if y1 <= y0 or x1 <= x0:
            return
        if not same and interp == Interp.PILLOW_NEAREST:
            image = image.take(op.nearest(i, 0), axis=0).take(op.nearest(i, 1), axis=1)
        elif not same:
            image = _resized(by_rows(image), (height, width), interp).reshape(height, width, -1)
        image = image[y : y + y1 - y0, x : x + x1 - x0][::dy, ::dx]
        if bordered[i]:
            _with_border(by_rows(image), y0, x0, _BORDERS[op.border[i]], out)
        else:
            by_rows(image, out[y0:y1, x0:x1])

    return resample


def _with_border(image: np.ndarray, top: int, left: int, border: int, out: np.ndarray) -> None:
    """Put the image at a place in ``out``, perhaps partly outside it, with its border round it."""
    height, width = out.shape[:2]
    margins = top, height - top - image.shape[0], left, width - left - image.shape[1]
    if min(margins) >= 0:
        cv2.copyMakeBorder(image, *margins, border, out)
        return
    above, below, before, after = (max(margin, 0) for margin in margins)
    whole = np.atleast_3d(cv2.copyMakeBorder(image, above, below, before, after, border))
    out[...] = whole[above - top :, before - left :][:height, :width]


def _resized(
    image: np.ndarray, size: tuple[int, int], interp: int, out: np.ndarray | None = None
) -> np.ndarray:
    """The image at ``size``, in ``out`` if given. One channel may come back as H x W."""
    if CV2_FILTERS.get(interp) == cv2.INTER_AREA and image.shape[2] > MOST_AT_ONCE:
        return by_rows(
            np.dstack([_resized(image[..., k], size, interp) for k in in_fours(image)]), out
        )
    if interp in CV2_FILTERS:
        return cv2.resize(image, size[::-1], out, interpolation=CV2_FILTERS[interp])
    if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
        planes = [_resized_plane(plane, size, interp) for plane in cv2.split(image)]
        return by_rows(np.dstack(planes), out)
    if interp == Interp.PILLOW_LANCZOS:
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        resized = np.array(picture.resize(size[::-1], PILLOW_FILTERS[interp]))
        return by_rows(np.atleast_3d(resized), out)
    # torch's AVX2 kernel is Pillow's filter. It reads a contiguous four-channel image in place,
    # and unpacks anything else a byte at a time.
    colour = image.shape[2] == 3
    image = cv2.cvtColor(image, cv2.COLOR_BGR2BGRA) if colour else image.copy()
    batch = torch.from_numpy(image.reshape(1, *image.shape).transpose(0, 3, 1, 2))
    scaled = F.interpolate(batch, size, mode=_TORCH[interp], antialias=True)
    pixels = scaled.numpy()[0].transpose(1, 2, 0)
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR, out) if colour else by_rows(pixels, out)


def _resized_plane(plane: np.ndarray, size: tuple[int, int], interp: int) -> np.ndarray:
    """Pillow's filter on one channel of any type, which it rounds to after each pass."""
    pixel = Pixel(plane.dtype.name)
    for step in ((size[1], len(plane)), size[::-1]):
        picture = Image.fromarray(plane.astype(np.float32, copy=False))
        plane = pixel.saturated(np.asarray(picture.resize(step, PILLOW_FILTERS[interp])))
    return plane


def in_fours(image: np.ndarray) -> list[slice]:
    """Its channels in groups that every function of OpenCV takes."""
    return [slice(k, k + MOST_AT_ONCE) for k in range(0, image.shape[2], MOST_AT_ONCE)]


def paste(images: list[np.ndarray], op: Paste, i: int, out: np.ndarray) -> None:
    placed = [
        (k, np.s_[y : y + len(images[k]), x : x + images[k].shape[1]]) for k, y, x in op.of(i)
    ]
    if i in op.blends:
        _blend([(images[k], at) for k, at in placed], op.blends[i], op.fill[i], out)
    else:
        _average([(images[k], at) for k, at in placed if k not in op.stencils], op.fill[i], out)
    for k, at in placed:
        if k in op.stencils:
            shows = np.unpackbits(op.stencils[k], axis=1, count=images[k].shape[1])
            cv2.copyTo(images[k], shows, out[at])


def _blend(
    pieces: list[tuple[np.ndarray, tuple]], blend: Sequence[int], fill: np.ndarray, out: np.ndarray
) -> None:
    (*weights, bias), (first, at) = blend, pieces[0]
    total = np.full(first.shape, bias, np.int32)
    for (image, _), weight in zip(pieces, weights, strict=False):
        total += np.multiply(image, weight, dtype=np.int32)
    if first.shape != out.shape:
        filled(out, fill)
    out[at] = np.clip(total // WHOLE, 0, 255)


def _average(pieces: list[tuple[np.ndarray, tuple]], fill: np.ndarray, out: np.ndarray) -> None:
    if len(pieces) == 1 and pieces[0][0].shape == out.shape:
        out[...] = pieces[0][0]
        return
    if len(pieces) == 2 and all(image.shape == out.shape for image, _ in pieces):
        cv2.addWeighted(pieces[0][0], 0.5, pieces[1][0], 0.5, -0.25, out)  # it rounds
        return
    filled(out, fill)
    boxes = np.array([[axis.start for axis in at] + [axis.stop for axis in at] for _, at in pieces])
    boxes = boxes.reshape(-1, 4)
    meets = (boxes[:, None, :2] < boxes[:, 2:]) & (boxes[:, :2] < boxes[:, None, 2:])
    if meets.all(axis=2).sum() == len(pieces):  # each meets itself alone
        for image, at in pieces:
            out[at] = image
        return
    total, count = np.zeros((2, *out.shape), dtype=np.uint16)
    for image, at in pieces:
        total[at] += image
        count[at] += 1
    np.floor_divide(total, count, out=out, where=count > 0, casting='unsafe')
