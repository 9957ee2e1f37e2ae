"""A batch in the training process: a dict that makes stock's tensors for whoever reads them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, upload
from ..kernels.memory import as_bytes
from ..lazy import Lazy, LazyDict, LazyImage, LazyList, peek
from ..lazy.bases import Resident
from ..lazy.image import Stub
from ..lazy.run import NewKernels, host_kernels
from ..plan import Images, Key, Pixel, Plan, Sources
from ..plan.pixel import ITEM_SIZES, MOST_CHANNELS
from ..plan.randomness import RandomState
from .head import PackedSamples
from .upload import stage


class Remainder(NamedTuple):
    """The steps that a sample has yet to go through, though its data sample is made already.

    Attributes:
        pipeline: The name of one of the preprocessor's pipelines, or a Recipe.
        results: Its whole results dict less the image, pickled, if a step needs that.
        state: See ``Task``. None if no loader of ours has seeded the sample.
    """

    pipeline: Any
    position: int = 0
    results: bytes | None = None
    state: RandomState | int | None = None


@dataclass(eq=False)
class PackedBatch(Lazy):
    """Source images in one buffer, with the Plan that will turn them into the model's input.

    Made, it is stock's tensor on the host, or stock's list of images or of views.

    Attributes:
        listed: Whether stock's collate function leaves tensors in a list.
        recording: What the kernels' ``record`` has made of the plan.
        stubs: If more steps are to follow the plan, what they need to know of each image.
        remainders: In the explicit form, those steps.
        resume: In the explicit form under our loader, what runs them.
        resumed: What they have made of it, once they have run.
    """

    sources: Sources
    plan: Plan
    listed: bool = False
    recording: Any = None
    stubs: Sequence[Stub] = ()
    remainders: Sequence[Remainder] = ()
    new_kernels: NewKernels = field(default=host_kernels, repr=False)
    resume: Callable[[PackedBatch], Any] | None = None
    resumed: Any = None

    @classmethod
    def of_tensors(cls, inputs: Any, device: torch.device) -> PackedBatch | None:
        """From stock's N x C x H x W tensor or list of images, if the kernels can take that."""
        if not isinstance(inputs, torch.Tensor | list) or not len(inputs):
            return None
        first = inputs[0]
        if not all(
            torch.is_tensor(one) and one.ndim == 3 and not one.requires_grad for one in inputs
        ):
            return None
        dtype = str(first.dtype).removeprefix('torch.')
        alike = len({(one.dtype, len(one), one.device) for one in inputs}) == 1
        if not (alike and dtype in ITEM_SIZES and 0 < len(first) <= MOST_CHANNELS):
            return None
        whole = isinstance(inputs, torch.Tensor)
        data = as_bytes(inputs) if whole else torch.cat(list(map(as_bytes, inputs)))  # type: ignore[arg-type]
        sizes, item = np.array([one.shape[1:] for one in inputs]), ITEM_SIZES[dtype]
        planes, pixel = sizes.prod(axis=1) * item, Pixel(dtype, len(first))
        strides = np.column_stack([sizes[:, 1] * item, np.full(len(sizes), item), planes])
        offsets = (planes.cumsum() - planes) * pixel.channels
        images = Images(upload(data, device), offsets, sizes, strides, pixel)
        return cls(Sources.held(images), Plan(sizes, pixel), listed=not whole)

    def execute(self, new_kernels: NewKernels) -> Execution:
        """Bring the sources to the kernels' device, and queue the plan."""
        kernels = new_kernels(self.plan.is_deep)
        sources = stage(self.sources, kernels.device)
        images = self.recording and kernels.replay(self.recording, sources.data)
        if images is not None:
            return Execution(kernels, images)
        return Execution(kernels, sources.images, shortcut=sources.shortcut).follow(self.plan)

    def lazy_images(self, new_kernels: NewKernels) -> list[LazyImage]:
        """The images after the plan, for the steps that follow."""
        with torch.no_grad():
            images = self.execute(new_kernels).result()
        return [
            LazyImage.from_stub(stub, Resident(images, row, stub.size, new_kernels, stub.origin))
            for row, stub in enumerate(self.stubs)
        ]

    def make(self) -> Any:
        if self.remainders and self.resume is not None:
            resumed = self.resume(self)
            return resumed.make() if isinstance(resumed, PackedBatch) else resumed
        return _on_host(self.tensors(self.execute(self.new_kernels)))

    @torch.no_grad()
    def tensors(self, execution: Execution) -> Any:
        """What stock's collate function makes of the images that ``execution`` gives."""
        execution.result()
        found: list[Any] = []
        for images in execution.views(self.plan.views or 1):
            if self.listed or (images.sizes != images.sizes[0]).any():
                found.append([_own(images.tensor(i).permute(2, 0, 1)) for i in range(len(images))])
            else:
                found.append(_own(Execution(execution.kernels, images).dense().permute(0, 3, 1, 2)))
        if self.plan.frames:
            clips = [torch.stack(frames) for frames in zip(*found, strict=True)]
            return clips if self.listed else torch.stack(clips)
        return found if self.plan.views else found[0]

    def part(self, start: int, stop: int) -> Any:
        """Samples ``start`` to ``stop``: a PackedBatch if they can be taken apart, or else made."""
        if isinstance(self.resumed, PackedBatch):
            return self.resumed.part(start, stop)
        if self.resumed is not None or self.plan.views or not self.plan.is_rowwise:
            made = self.value() if self.resumed is None else self.resumed
            has_views = isinstance(made, list) and (self.plan.views or made[0].ndim == 4)
            by_view = has_views and not self.plan.frames
            return [view[start:stop] for view in made] if by_view else made[start:stop]
        return replace(
            self,
            sources=self.sources.part(start, stop),
            plan=self.plan.take(np.arange(start, stop)),
            recording=None,
            stubs=self.stubs[start:stop],
            remainders=self.remainders[start:stop],
            resume=None,
        )

    def pin_memory(self) -> PackedBatch:
        """For a DataLoader other than ours. The ring and the upload see to their own memory."""
        if not self.sources.staged and self.sources.slot is None:
            self.sources = self.sources.with_data(self.sources.data.pin_memory())
        return self

    def __deepcopy__(self, memo: dict) -> Any:
        """A copy has memory of its own, so that it holds no slot."""
        if self.made is not None:
            return copy.deepcopy(self.made, memo)
        return replace(self, sources=copy.deepcopy(self.sources, memo))

    # Another DataLoader puts it in a plain dict, where hooks take its length and its images.
    def __len__(self) -> int:
        views = self.plan.views
        return len(self.plan) // views if self.plan.frames else views or len(self.plan)

    def __getitem__(self, index: Any) -> Any:
        return self.value()[index]

    def __iter__(self) -> Iterator:
        return iter(self.value())

    def __repr__(self) -> str:
        return f'{type(self).__name__}({len(self.plan)} images)'


def _own(view: torch.Tensor) -> torch.Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _on_host(tensors: Any) -> Any:
    return list(map(_on_host, tensors)) if isinstance(tensors, list) else tensors.cpu()


class SentSample(NamedTuple):
    """A sample of a suspended batch as bytes, and how many lazy images were left out of those."""

    content: bytes
    images: int


class Suspended:
    """A batch of which some samples have paused. They go on when somebody first reads it.

    Attributes:
        images: All its images, as far as they have come. None if they travelled with the samples.
        on_host: Whether the steps that they wait for want them there.
        first: The row of its first sample, in the batch that it is a part of.
    """

    def __init__(
        self,
        samples: Sequence[SentSample],
        images: PackedBatch | None,
        on_host: bool,
        resume: Callable[[Suspended], dict],
        first: int = 0,
    ) -> None:
        self.samples, self.images, self.on_host, self.first = samples, images, on_host, first
        self._resume = resume
        self._batch: dict | None = None

    @property
    def can_be_cut(self) -> bool:
        """Whether its samples are still paused, and share no image."""
        return self._batch is None and (self.images is None or self.images.plan.is_rowwise)

    def part(self, start: int, stop: int) -> Suspended:
        """Samples ``start`` to ``stop``, which go on without the others."""
        first, last = (sum(one.images for one in self.samples[:row]) for row in (start, stop))
        images = self.images.part(first, last) if self.images is not None and first < last else None
        samples = self.samples[start:stop]
        return Suspended(samples, images, self.on_host, self._resume, self.first + start)

    def batch(self) -> dict:
        if self._batch is None:
            self._batch, self.images = self._resume(self), None
        if not isinstance(self._batch, dict):
            raise UsageError('A collate_fn must return a dict if the pipeline has a network.')
        return self._batch


class SuspendedPart(Lazy):
    """One key of a suspended batch."""

    def __init__(self, suspended: Suspended, key: str) -> None:
        self.suspended, self.key = suspended, key

    def make(self) -> Any:
        return self.suspended.batch()[self.key]

    def __deepcopy__(self, memo: dict) -> Any:
        return copy.deepcopy(peek(self.suspended.batch(), self.key), memo)


class Batch(LazyDict):
    """What our loader gives. Reading ``'inputs'`` finishes the pixels, and labels are free.

    Attributes:
        key: Every draw for the batch follows from it.
        fetch_again: If it has JPEGs that are still encoded, makes it anew with none.
    """

    key: Key | None = None
    fetch_again: Callable[[], Any] | None = None

    def unmade(self) -> dict:
        """A plain dict for our preprocessors, in which ``'inputs'`` may be a PackedBatch.

        Under test-time augmentation it may be a list of those.
        """
        return {key: _unmade(self, key) for key in self}

    def on_device(self, device: torch.device) -> dict:
        """As :meth:`unmade`. If nobody has read the batch, its targets come with its one upload."""
        inputs, samples = peek(self, 'inputs'), peek(self, 'data_samples')
        if not (isinstance(inputs, PackedBatch) and isinstance(samples, PackedSamples)):
            return self.unmade()
        inputs = replace(inputs, sources=stage(inputs.sources, device))
        own = dict(inputs=inputs, data_samples=samples.over(inputs.sources.data))
        return {key: own[key] if key in own else _unmade(self, key) for key in self}

    def to_upload(self) -> list[PackedBatch]:
        """Those of its images that wait for the device."""
        inputs = peek(self, 'inputs')
        if isinstance(inputs, SuspendedPart):
            inputs = None if inputs.suspended.on_host else inputs.suspended.images
        views = inputs.items if isinstance(inputs, LazyList) else [inputs]
        return [view for view in views if isinstance(view, PackedBatch)]


def _unmade(batch: dict, key: str) -> Any:
    value = peek(batch, key)
    if isinstance(value, SuspendedPart):
        return _unmade(value.suspended.batch(), key)
    if isinstance(value, LazyList):
        return list(value.items)
    if isinstance(value, PackedSamples):
        return value.value()
    return value
