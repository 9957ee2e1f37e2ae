"""What each sample holds after each of its steps, for the commands that look into a pipeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import type_name
from ..lazy import Lazy, LazyImage, current_run, peek
from ..loader.collating import Column, Packing

# The image, and what a dataset that mixes samples lends to its steps.
_NO_FIELDS = ('img', 'inputs', 'mix_results', 'dataset')


@dataclass
class Snapshot:
    """A copy of a results dict.

    Attributes:
        step: The step that has just returned it. None for what the dataset gave its pipeline.
        depth: 1 for a step of the pipeline itself, and more for one inside a container.
        image: H x W x C. None if there is no image yet, or there are several views.
        fields: See :func:`flattened`.
        masks: How many of the image's channels MaskBySeg has appended.
        pillow: Whether stock has a PIL image here, whose channels may be in either order.
    """

    step: Any
    depth: int
    image: np.ndarray | None
    fields: dict[str, Any]
    masks: int = 0
    pillow: bool | None = None

    @property
    def name(self) -> str:
        return type_name(self.step)

    @classmethod
    def of(cls, step: Any, results: dict, depth: int = 1) -> Snapshot:
        """A lazy image is made by its batch's cache, decoder and kernels, and goes on waiting."""
        image, named = peek(results, 'img'), dict(dict.items(results))
        if isinstance(image, LazyImage) and image.followers is not None:
            named.update(image.followers.moved)
        fields = flattened({k: v for k, v in named.items() if k not in _NO_FIELDS})
        if isinstance(image, LazyImage):
            pixels = made_as_in_a_batch(image)[..., :: -1 if image.pillow else 1]
            return cls(step, depth, pixels, fields, image.pixel.masks, image.pillow)
        is_image = isinstance(image, Image.Image) or (
            isinstance(image, np.ndarray) and image.ndim in (2, 3)
        )
        return cls(step, depth, np.atleast_3d(np.array(image)) if is_image else None, fields)


@torch.no_grad()
def made_as_in_a_batch(image: LazyImage) -> np.ndarray:
    run = current_run()
    packing = Packing([Column([image])], run.read)
    (packed,) = packing.packed(run.new_kernels(False).device)
    return packed.execute(run.new_kernels).result().tensor(0).cpu().numpy().copy()


class Snapshots:
    """A ``Loader.watch``, for a loader with no workers.

    Args:
        deepest: It leaves out the steps whose depth is more.
        take_one: Makes a snapshot, as ``Snapshot.of`` does.
    """

    def __init__(self, deepest: float = np.inf, take_one: Callable = Snapshot.of) -> None:
        self._deepest, self._take_one = deepest, take_one
        self._rows: dict[int, list[Snapshot]] = defaultdict(list)

    def __call__(self, step: Any, results: Any, at: tuple) -> None:
        if isinstance(results, dict) and 'inputs' not in results and len(at) <= self._deepest:
            self._rows[current_run().row].append(self._take_one(step, results, len(at)))

    def take(self, count: int) -> list[list[Snapshot]]:
        """Those of each sample of the batch that has just been preprocessed."""
        rows, self._rows = self._rows, defaultdict(list)
        return [rows[row] for row in range(count)]


def flattened(value: Any) -> dict[str, Any]:
    """The numbers and texts in a results dict or a data sample, by their paths.

    Numbers, masks and boxes become arrays of their own. Private keys are left out.
    """
    return {path.lstrip('.'): leaf for path, leaf in _leaves(value, '')}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_data_sample = hasattr(type(value), 'all_items')  # mmengine's
    if is_data_sample or isinstance(value, Mapping):
        members = value.all_items() if is_data_sample else _items(value)
        for key, member in members:
            if not str(key).startswith('_'):
                yield from _leaves(member, f'{path}.{key}')
    elif isinstance(value, torch.Tensor):
        held = value.detach().cpu()
        yield path, (held.float() if held.dtype == torch.bfloat16 else held).numpy().copy()
    elif _is_numbers(value) or isinstance(value, Image.Image):
        yield path, np.array(value)
    elif isinstance(value, list | tuple):
        for number, member in enumerate(value):
            yield from _leaves(member, f'{path}[{number}]')
    elif isinstance(value, Lazy) or callable(value):
        return
    elif held_by := [name for name in ('masks', 'tensor') if hasattr(value, name)]:  # mmdet's
        yield from _leaves(getattr(value, held_by[0]), path)
    elif type(value).__repr__ is not object.__repr__:
        yield path, value if isinstance(value, str) else repr(value)


def _items(mapping: Mapping) -> Any:
    return dict.items(mapping) if isinstance(mapping, dict) else mapping.items()


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(one, Number | np.bool_) for one in value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in 'biuf'
    return isinstance(value, Number | np.bool_)
