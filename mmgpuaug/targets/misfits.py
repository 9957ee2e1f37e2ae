"""Finds annotations that do not fit their image. Stock trains on most of them in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import describe, printable

# Annotation tools round, and some count pixels from 1, so a box may stand out by this much.
_BOX_SLACK = 2


class Misfit(NamedTuple):
    """One way in which a sample's annotations are wrong.

    Attributes:
        kind: It is the same for all samples with this fault, and has no comma or colon.
        cause: What is wrong with this one, and the mend.
    """

    kind: str
    cause: str

    def warning(self, results: Mapping[str, Any]) -> str:
        return (
            f'{self.kind}: in {describe(results)}, {self.cause} '
            '`python -m mmgpuaug doctor CONFIG --scan` lists every such sample.'
        )


def listed_misfits(results: Mapping[str, Any]) -> Iterator[Misfit]:
    """Those in what the annotation file says of a sample, whose image has been opened."""
    if results.get('ori_shape') is None:
        return
    size, listed = tuple(results['ori_shape'][:2]), (results.get('height'), results.get('width'))
    if all(isinstance(side, int | float) and side > 0 for side in listed) and listed != size:
        yield Misfit(
            'the annotations are for an image of another size',
            f'the annotation file says {_size(listed)}, {_unlike(listed, size)}',
        )
        return  # that explains whatever is wrong with its boxes and masks
    instances = [one for one in results.get('instances') or () if isinstance(one, dict)]
    boxes = (one.get('bbox', ()) for one in instances)
    if outside := [box for box in boxes if _stands_out(box, size)]:
        corners = [round(float(value), 1) for value in outside[0]]
        yield Misfit(
            'a box reaches outside its image',
            f'{len(outside)} box(es) reach beyond the {_size(size)} of the image, such as x1, y1, '
            f"x2, y2 = {corners}. Unless that is meant, check the boxes' format and scale.",
        )
    masks = (one.get('mask') for one in instances)
    sizes = (tuple(mask.get('size') or size) for mask in masks if isinstance(mask, dict))
    if other := next((one for one in sizes if one != size), None):
        yield Misfit(
            'an instance mask has another size than its image',
            f'a run-length mask is {_size(other)}, {_unlike(other, size)}',
        )


def map_misfits(results: Mapping[str, Any]) -> Iterator[Misfit]:
    """Those in the label map of a sample, as it is loaded and before any step has moved it."""
    shape: Any = getattr(results.get('gt_seg_map'), 'shape', ())
    if len(shape) < 2:  # the load steps drop an axis of length 1
        return
    name = _map_name(results)
    if len(shape) > 2:
        yield Misfit(
            'a label map has colours for classes',
            f'{name} has {shape[2]} channels. Unless a later step turns those into class numbers, '
            'save it with one channel that holds the numbers.',
        )
    size = tuple(results.get('ori_shape', shape)[:2])
    if shape[:2] != size:
        yield Misfit(
            'a label map has another size than its image',
            f'{name} is {_size(shape)}, {_unlike(shape[:2], size)}',
        )


def class_misfits(
    results: Mapping[str, Any], classes: int, ignored: int | None
) -> Iterator[Misfit]:
    """It reads every pixel of the label map, which is too slow for each sample of a run."""
    labels: Any = results.get('gt_seg_map')
    if np.ndim(labels) != 2:
        return
    if wrong := [one for one in np.unique(labels).tolist() if one >= classes and one != ignored]:
        yield Misfit(
            'a label map has a number that is no class',
            f'{_map_name(results)} loads with {wrong[0]}, and the classes are 0 to {classes - 1}, '
            f'beside the ignore_index {ignored}. Unless a later step renumbers them, mend the map '
            "or the dataset's classes.",
        )


def _map_name(results: Mapping[str, Any]) -> str:
    return printable(results.get('seg_map_path') or 'the label map')


def _stands_out(box: Any, size: Sequence[int]) -> bool:
    """A turned box has more than four numbers, and is let pass."""
    if not hasattr(box, '__len__') or len(box) != 4:
        return False
    left, top, right, bottom = box
    return max(-left, -top, right - size[1], bottom - size[0]) > _BOX_SLACK


def _size(shape: Sequence[Any]) -> str:
    return ' x '.join(map(str, shape[1::-1]))


def _unlike(given: tuple, size: tuple) -> str:
    """The end of a sentence that has named the ``given`` size."""
    if given == size[::-1]:
        return (
            f'and the image loads as {_size(size)}. One of the two is turned, most likely since '
            "the load step follows the photograph's EXIF orientation and the annotation tool did "
            "not. If so, load it with color_type='color_ignore_orientation'."
        )
    return f'and the image is {_size(size)}. Scale the annotations with the image.'
