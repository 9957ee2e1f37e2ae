"""Collates samples whose pixels wait: plans their images, and reads them into one buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..compat import pytorch
from ..errors import UnlikeImagesError, UsageError
from ..kernels import host_buffer
from ..lazy import LazyImage, LazyList, LazyTensor, ReadOptions, current_run, peek
from ..lazy.bases import Source
from ..lazy.filling import keep_crops
from ..lazy.frames import LazyFrames
from ..lazy.making import Planned, made_here
from .batch import PackedBatch, Remainder
from .ring import one_off_buffer

MOST_BYTES = 8_000_000  # of an image that travel, unless stock's tensor is over a quarter of that
_HOST = torch.device('cpu')

# The collate functions whose work on 'inputs' we can do ourselves, and whether each gives a list.
STANDARD_COLLATES: dict[Callable, bool] = {}


def gives_a_list(collate: Callable) -> bool | None:
    """Whether a collate function leaves the images in a list. None if it is the user's own."""
    if isinstance(collate, partial) and not (collate.args or collate.keywords):
        collate = collate.func
    return next((gives for known, gives in STANDARD_COLLATES.items() if known is collate), None)


@dataclass(eq=False)
class Uncollated:
    """A sample's ``'inputs'`` in the explicit form, which any DataLoader may collate."""

    image: LazyImage
    remainder: Remainder | None = None
    hash_pixels: bool = False


class ExplicitSample(dict):
    """``pseudo_collate`` builds a sample's own type from lists. This one then packs its list."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        listed = key == 'inputs' and isinstance(value, list | tuple)
        packs = listed and any(isinstance(one, Uncollated) for one in value)
        super().__setitem__(key, pack_uncollated(value, listed=True) if packs else value)


def pack_uncollated(inputs: Sequence[Any], listed: bool = False, **_: Any) -> Any:
    """Collate for a DataLoader other than ours."""
    try:
        if not all(isinstance(one, Uncollated) for one in inputs):
            raise UnlikeImagesError('it has images that the device takes, and others')
        (packed,) = Packing([Column.of(inputs)], ReadOptions()).packed(listed=listed)
    except UnlikeImagesError as reason:
        if any(getattr(one, 'remainder', None) for one in inputs):
            raise UsageError(
                f'A batch cannot be made, since {reason}. Load them all alike, for example with '
                "LoadImageFromFile(color_type='color')."
            ) from reason
        return [LazyTensor(one.image).make() if type(one) is Uncollated else one for one in inputs]
    return packed


pytorch.teach_default_collate(Uncollated, pack_uncollated)


class Column(NamedTuple):
    """The images that get one Plan. See ``Plan.views`` for their order."""

    images: list[LazyImage]
    views: int = 0
    remainders: Sequence[Remainder] = ()
    hashed: Sequence[bool] | None = None  # if more steps follow, which need a hash of their pixels
    frames: bool = False

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> Column:
        """From each sample's ``'inputs'``. Raises UnlikeImagesError unless they all wait alike."""
        kinds = {type(one) if getattr(one, 'made', None) is None else None for one in inputs}
        if kinds == {LazyTensor}:
            return cls([one.image for one in inputs])
        if kinds in ({LazyList}, {LazyFrames}) and len({len(one.items) for one in inputs}) == 1:
            views = [
                view for same in zip(*(one.items for one in inputs), strict=True) for view in same
            ]
            if all(type(view) is LazyTensor for view in views):
                count, frames = len(inputs[0].items), kinds == {LazyFrames}
                return cls.of(views)._replace(views=count, frames=frames)
        if kinds == {Uncollated} and len({one.remainder is None for one in inputs}) == 1:
            images = [one.image for one in inputs]
            if inputs[0].remainder is None:
                return cls(images)
            return cls(
                images, 0, [one.remainder for one in inputs], [i.hash_pixels for i in inputs]
            )
        raise UnlikeImagesError('only some of its pixels are waiting, or their views differ')


def columns_of(samples: Sequence[Any]) -> tuple[list[Column], list[list], bool] | None:
    """The columns, each one's data samples, and whether they are test-time views.

    None if these are no packed samples, or no pixels are waiting.
    """
    if not all(
        isinstance(one, dict) and 'inputs' in one and 'data_samples' in one for one in samples
    ):
        return None
    inputs, fields = (
        [peek(one, 'inputs') for one in samples],
        [one['data_samples'] for one in samples],
    )
    if not any(_waits(one) for one in inputs):
        return None
    if not isinstance(fields[0], list) or type(inputs[0]) is LazyTensor:
        if not all(hasattr(one, 'metainfo') for one in fields):
            return None
        return [Column.of(inputs)], [fields], False
    by_view = zip(*(one.items if type(one) is LazyList else one for one in inputs), strict=True)
    return list(map(Column.of, by_view)), list(map(list, zip(*fields, strict=True))), True


def _waits(inputs: Any) -> bool:
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    return isinstance(first, LazyTensor | LazyList | Uncollated)


class Packing:
    """Columns that are planned, and whose bytes are about to be read.

    Attributes:
        columns: Those given, after any work that had to be done here.
    """

    def __init__(self, columns: list[Column], read: ReadOptions) -> None:
        if len(columns) == 1:
            keep_crops(columns[0].images, current_run())
        self.stubs = [
            list(map(LazyImage.stub, column.images, column.hashed)) if column.hashed else []
            for column in columns
        ]
        if read.finishes and not any(self.stubs):
            columns = [column._replace(images=made_here(column.images)) for column in columns]
        self._plan(columns, read)
        if read.resamples and len(columns) == 1 and not self.stubs[0] and self._shrink():
            self._plan(self.columns, read)

    def lengths(self) -> list[int]:
        """The bytes that travel for each sample, whose sources may be another's too."""
        assert self.planned.reading is not None
        lengths = dict(zip(self.planned.roots, self.planned.reading.lengths.tolist(), strict=True))
        return [sum(map(lengths.__getitem__, roots)) for roots in self.roots_by_sample()]

    def roots_by_sample(self) -> list[set]:
        count = len(self.columns[0].images) // (self.columns[0].views or 1)
        found: list[set] = [set() for _ in range(count)]
        for column in self.columns:
            for row, image in enumerate(column.images):
                found[row % count].update(image.roots())
        return found

    def packed(
        self, device: torch.device = _HOST, buffer: Callable | None = None, listed: bool = False
    ) -> list[PackedBatch]:
        """Read the sources into a ``buffer``, which is told their size. Gives a batch a column."""
        on_host = self.planned.reading is not None
        default = (lambda size: one_off_buffer(size, device)) if on_host else host_buffer
        sources, batches = self.planned.sources(device, buffer or default), []
        for column, plan, stubs in zip(self.columns, self.planned.plans, self.stubs, strict=True):
            plan.views, plan.frames = column.views, column.frames
            batches.append(PackedBatch(sources, plan, listed, None, stubs, column.remainders))
        return batches

    def _plan(self, columns: list[Column], read: ReadOptions) -> None:
        self.planned = Planned([column.images for column in columns], read)
        pairs = zip(columns, self.planned.columns, strict=True)
        self.columns = [column._replace(images=images) for column, images in pairs]

    def _shrink(self) -> bool:
        """Where far more would travel than in stock, run the ops through the one that shrinks."""
        reading, (column,) = self.planned.reading, self.columns
        if reading is None or reading.lengths.max() <= MOST_BYTES // 8:
            return False
        images, lengths = list(column.images), self.lengths()
        for row, length in enumerate(lengths):
            own = images[row :: len(lengths)]
            if length > max(MOST_BYTES, 4 * sum(math.prod(i.size) * i.pixel.nbytes for i in own)):
                images[row :: len(lengths)] = _shrunk(own)
        self.columns = [column._replace(images=images)]
        return images != column.images


def _shrunk(images: list[LazyImage]) -> list[LazyImage]:
    """The views of one sample, made here as far as their last op that makes them smaller."""
    counts = []
    for image in images:
        areas = list(map(math.prod, image.sizes()))
        count = max((n for n in range(1, len(areas)) if areas[n] < areas[n - 1]), default=0)
        counts.append(count if count or not isinstance(image.base, Source) else len(image.ops))
    made = made_here(list(map(LazyImage.after, images, counts)))
    return [
        image.but(base=head.base, ops=image.ops[count:])
        for image, head, count in zip(images, made, counts, strict=True)
    ]


def stacked_or_listed(samples: list, collate: Callable, warnings: set[str]) -> Any:
    """``default_collate`` of finished samples. Images that it would refuse stay in a list."""
    inputs = [one.get('inputs') if isinstance(one, dict) else None for one in samples]
    shapes = {tuple(one.shape) if isinstance(one, torch.Tensor) else () for one in inputs}
    if len(shapes) < 2 or any(len(shape) != 3 for shape in shapes):
        return collate(samples)
    warnings.add(unequal_sizes(np.array(list(shapes))[:, 1:]))
    rest = [{key: one[key] for key in one if key != 'inputs'} for one in samples]
    return {'inputs': inputs, **collate(rest)}


def unequal_sizes(sizes: np.ndarray) -> str:
    """A warning, if ``default_collate`` would refuse images of these sizes."""
    others = sizes[(sizes != sizes[0]).any(axis=1)]
    if not len(others):
        return ''
    first, second = (f'{width} x {height}' for height, width in (sizes[0], others[0]))
    return (
        f'the images of a batch differ in size, such as {first} and {second}, so they are padded. '
        "To give them one size, add a step such as dict(type='Resize', scale=224)."
    )
