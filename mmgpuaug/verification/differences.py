"""Measures how far our pixels, targets, labels and metainfo are from stock's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import type_name
from ..targets import TARGET_KEYS
from . import bounds
from .snapshots import flattened

_SAMPLES_OF_FRAMES = ('TrackDataSample', 'ReIDDataSample')


class Kind(Enum):
    """What is compared. Each has its own measure; see ``Difference.amount``."""

    PIXELS = 'pixels'
    MASKS = 'masks'
    BOXES = 'boxes, keypoints'
    LABELS = 'labels'
    METAINFO = 'metainfo'


class Difference(NamedTuple):
    """One comparison. It is kept even where the two are equal.

    Attributes:
        amount: For pixels, the mean in grey levels; for masks, the share of their pixels; for the
            rest, the largest difference. It is infinite where the two cannot be subtracted.
    """

    kind: Kind
    amount: float
    bound: float
    text: str

    @property
    def is_past(self) -> bool:
        return not self.amount <= self.bound


class ModelInput(NamedTuple):
    """One view of one sample, as the model gets it.

    Attributes:
        view: Its number among the views that share one data sample, if there are several.
        level: One grey level in its pixels, where no preprocessor can tell that.
    """

    pixels: torch.Tensor
    sample: Any
    view: int | None
    level: float | None = None


def model_inputs(results: list[Any], count: int) -> list[list[ModelInput]]:
    """The views of each sample, from ``preprocessed``. TypeError if there is no telling."""
    rows: list[list[ModelInput]] = [[] for _ in range(count)]
    for result in results:
        inputs = result.get('inputs') if isinstance(result, dict) else None
        if torch.is_tensor(inputs) and inputs.ndim == 5 and _has_frames(result):
            inputs = inputs.transpose(0, 1)
        has_views = isinstance(inputs, list | tuple) or getattr(inputs, 'ndim', 0) == 5
        for view, images in enumerate(inputs) if has_views else [(None, inputs)]:  # type: ignore[arg-type]
            if not (torch.is_tensor(images) and images.ndim == 4 and len(images) == count):
                raise TypeError("its preprocessor's 'inputs' are not one image for each sample")
            samples = result.get('data_samples') or [{}] * count
            for row, pixels, sample in zip(rows, images.cpu(), samples, strict=True):
                row.append(ModelInput(pixels, sample, view))
    return rows


def _has_frames(result: dict) -> bool:
    """Whether its inputs are N x T x C x H x W, as mmdet has them for several frames."""
    return type_name((result.get('data_samples') or [None])[0]) in _SAMPLES_OF_FRAMES


def are_equal(first: list[ModelInput], second: list[ModelInput]) -> bool:
    """Whether two runs have given one sample the same views."""
    return len(first) == len(second) and all(
        torch.equal(one.pixels, other.pixels)
        and not any(found.is_past for found in of_samples(one.sample, other.sample, ()))
        for one, other in zip(first, second, strict=True)
    )


def of_images(
    ours: np.ndarray, theirs: np.ndarray, bound: float, ignored: np.ndarray | None = None
) -> Difference:
    """Of two H x W x C images, less the values that are ``ignored``."""
    is_widened = (ours.dtype, theirs.dtype) == (np.uint8, np.int64)  # by mmdet's CopyPaste
    if ours.shape != theirs.shape or not (ours.dtype == theirs.dtype or is_widened):
        text = f'the image is {ours.dtype} {ours.shape}, for {theirs.dtype} {theirs.shape}'
        return Difference(Kind.PIXELS, np.inf, bound, text)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(theirs) if theirs.dtype.kind == 'f' else 0
    gaps = np.where(False if ignored is None else ignored, 0, _gaps(ours, theirs, rounding))
    return _of_pixels(gaps.mean(dtype=np.float64) / grey_level(theirs), bound)


def of_inputs(
    ours: ModelInput,
    theirs: ModelInput,
    preprocessor: Any,
    bound: float,
    image: np.ndarray | None,
    ignored: np.ndarray | None,
) -> Difference:
    """Of two normalised inputs, in the grey levels that they had before.

    Args:
        image: Stock's before it was packed, if known. The batch's padding then dilutes nothing.
    """
    if (ours.pixels.shape, ours.pixels.dtype) != (theirs.pixels.shape, theirs.pixels.dtype):
        kinds = (f'{one.pixels.dtype} {tuple(one.pixels.shape)}' for one in (ours, theirs))
        return Difference(Kind.PIXELS, np.inf, bound, f'the input is {", for ".join(kinds)}')
    mean, std = normalisation(preprocessor, theirs.view)
    mine, stock = (one.pixels.float().numpy() for one in (ours, theirs))
    own_type = torch.finfo(ours.pixels.dtype).eps if ours.pixels.is_floating_point() else 0
    rounding = own_type * np.abs(stock) + 1e-6 * (np.abs(stock) + np.abs(mean / std))
    gaps = _gaps(mine, stock, rounding) * std
    if ignored is not None:
        rows, columns, _ = np.nonzero(ignored[: gaps.shape[1], : gaps.shape[2]])
        gaps[:, rows, columns] = 0
    if image is None or theirs.level:
        return _of_pixels(gaps.mean(dtype=np.float64) / (theirs.level or 1), bound)
    area = min(np.prod(image.shape[:2]), gaps[0].size)
    return _of_pixels(gaps.sum(dtype=np.float64) / len(gaps) / area / grey_level(image), bound)


def normalisation(preprocessor: Any, view: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and std of a view, each C x 1 x 1 or one number."""
    prefix = 'second_' * (view == 1 and hasattr(preprocessor, 'second_mean'))
    mean, std = (getattr(preprocessor, prefix + name, None) for name in ('mean', 'std'))
    if not (torch.is_tensor(mean) and torch.is_tensor(std)):
        return np.zeros((), np.float32), np.ones((), np.float32)
    return mean.float().cpu().numpy().reshape(-1, 1, 1), std.float().cpu().numpy().reshape(-1, 1, 1)


def grey_level(image: np.ndarray) -> float:
    """1, but for floats that span less than bytes do. No error on those would reach a bound."""
    finite = image[np.isfinite(image)] if image.dtype.kind == 'f' else ()
    return min(float(np.ptp(finite)) / 255, 1) or 1 if len(finite) else 1


def _gaps(ours: np.ndarray, theirs: np.ndarray, rounding: Any) -> np.ndarray:
    with np.errstate(invalid='ignore'):
        gaps = np.maximum(np.abs(ours.astype(np.float32) - theirs) - rounding, 0)
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return np.where(same, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))


def _of_pixels(error: float, bound: float) -> Difference:
    text = f'the pixels differ by {error:.3g} grey levels on average, and the bound is {bound:.2g}'
    return Difference(Kind.PIXELS, float(error), bound, text)


def of_samples(ours: Any, theirs: Any, skipped: Collection[str]) -> Iterator[Difference]:
    """Of two data samples. Ours may have more metainfo, and maps that are padded with the batch."""
    mine, stock = flattened(ours), flattened(theirs)
    for key in (key for key in TARGET_KEYS if key in mine and key in stock):
        if _kind_of(key, stock[key]) is Kind.MASKS and np.ndim(mine[key]) == stock[key].ndim:
            mine[key] = mine[key][..., : stock[key].shape[-2], : stock[key].shape[-1]]
    yield from of_fields(mine, stock, skipped)
    metainfo: list[str] = getattr(ours, 'metainfo_keys', list)()
    for path in (path for path in {**stock, **mine} if _key_of(path) not in skipped):
        kind = _kind_of(path, stock.get(path, mine.get(path)))
        if path not in mine:
            yield Difference(kind, np.inf, 0, f'{path} is missing')
        elif path not in stock and kind is not Kind.METAINFO and _key_of(path) not in metainfo:
            yield Difference(kind, np.inf, 0, f"{path} is not in stock's sample")


def of_fields(ours: dict, theirs: dict, skipped: Collection[str]) -> Iterator[Difference]:
    """Of the paths that two ``flattened`` values share."""
    for path, stock in theirs.items():
        if path in ours and _key_of(path) not in skipped:
            yield _of_values(path, ours[path], stock)


def _of_values(path: str, ours: Any, theirs: Any) -> Difference:
    kind, text = _kind_of(path, theirs), f'{path} is {_shown(ours)}, for {_shown(theirs)}'
    if isinstance(ours, str) or isinstance(theirs, str):
        same = type(ours) is type(theirs) and ours == theirs
        return Difference(kind, 0 if same else np.inf, 0, text)
    ours, theirs = np.atleast_1d(ours, theirs)  # a label is a number before it is packed
    if ours.shape != theirs.shape:
        shapes = f'{path} has the shape {ours.shape}, for {theirs.shape}'
        return Difference(kind, np.inf, 0, text if ours.ndim == theirs.ndim == 1 else shapes)
    if np.array_equal(ours, theirs, equal_nan=True):
        return Difference(kind, 0, 0, text)
    if kind is Kind.MASKS:
        share = 1 - np.isclose(ours, theirs, rtol=1e-7, atol=0, equal_nan=True).mean()
        return Difference(kind, share, 0, f'{path} differs in {100 * share:.2g}% of its pixels')
    most = float(np.abs(ours.astype(np.float64) - theirs).max())
    if kind is Kind.BOXES:
        return Difference(kind, most, bounds.COORDINATES, f'{path} is off by {most:.3g} pixels')
    is_float = 'f' in (ours.dtype.kind, theirs.dtype.kind)
    return Difference(kind, most, is_float * bounds.NUMBERS * max(np.abs(theirs).max(), 1), text)


def _kind_of(path: str, value: Any) -> Kind:
    if isinstance(value, np.ndarray):
        if re.search(r'(labels?|scores?|ignore_flags?)$', path):
            return Kind.LABELS
        if re.search(r'box|keypoint|masks?\[', path):  # the last is a polygon
            return Kind.BOXES
        if value.ndim > 1 and re.search(r'mask|seg|map|depth', path):
            return Kind.MASKS
    return Kind.METAINFO


def _key_of(path: str) -> str:
    return re.split(r'[.\[]', path)[0]


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return f'{value:.80}'
    return np.array2string(value, separator=', ', threshold=12).replace('\n', '')
