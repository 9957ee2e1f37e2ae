"""What a hook and the preprocessor find under ``data_batch['inputs']``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, Kernels, select_kernels, upload
from ..structures import Images, Key, Plan, Sources
from ..transforms import Track
from .upload import stage

Pixels = torch.Tensor | list[torch.Tensor]  # N x C x H x W, or each image's C x H x W


@dataclass(eq=False)
class PackedBatch:
    """Source images with the Plan that will turn them into the model's input.

    To a hook it acts as stock's uint8 tensor on the host. The pixels are made when they are first
    asked for, and the model gets any edit to them. It is no Sequence on purpose: collate functions
    and ``pin_memory`` take those apart.

    Attributes:
        tracks: The steps of each sample. Those of an explicit pipeline are None here.
        plan: The steps that are planned already.
        key: None if the batch was not made by a FeedLoader.
        recording: What the kernels' ``record`` has made of the plan, if it is whole.
    """

    sources: Sources
    tracks: list[Track]
    plan: Plan
    key: Key | None = None
    recording: Any = None

    def __post_init__(self) -> None:
        self._handed: Pixels | None = None  # what hooks were given of ``plan``'s result
        self._unedited: list[torch.Tensor] = []
        self._finished: Plan | Pixels | None = None

    @property
    def unplanned(self) -> list[Track]:
        """The tracks that the preprocessor has yet to plan."""
        return [t for t in self.tracks if t.steps is None or t.done < len(t.steps)]

    @property
    def edited(self) -> bool:
        return self._handed is not None and not all(map(torch.equal, self._handed, self._unedited))

    def execution(self, kernels: Kernels, sources: Sources) -> Execution:
        """The start of a run of the plan, on this batch's staged ``sources``."""
        if not self.edited:
            return Execution(kernels, sources.images)
        images = Images.from_arrays([one.permute(1, 2, 0).numpy() for one in self._handed])  # type: ignore[union-attr]
        images = replace(images, data=upload(images.data, kernels.device))
        return Execution(kernels, images, done=len(self.plan.stages))

    def note_finished(self, plan: Plan) -> None:
        """From now on, hooks see the result of ``plan``, which has the rest of the steps too."""
        self._finished = plan

    def part(self, start: int, stop: int) -> PackedBatch:
        """Samples ``start`` to ``stop``."""
        tracks = [t._replace(rows=t.rows[(t.rows >= start) & (t.rows < stop)] - start)
                  for t in self.tracks]  # fmt: skip
        plan = self.plan.take(np.arange(start, stop))
        part = PackedBatch(self.sources.part(start, stop), tracks, plan, self.key)
        if self._handed is not None:
            part._handed, part._unedited = self._handed[start:stop], self._unedited[start:stop]
        return part

    def pin_memory(self) -> PackedBatch:
        """For a DataLoader other than ours."""
        self.sources = self.sources.with_data(self.sources.data.pin_memory())
        return self

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({len(self)} images)'

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._pixels())

    def __getitem__(self, index: Any) -> Any:
        """For a number, that image as planned so far, C x H x W."""
        return (self._tensor() if isinstance(index, tuple) else self._pixels())[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        target, value = self[index], torch.as_tensor(value)
        if not isinstance(index, int | np.integer):
            self._tensor()[index] = value
        elif value.ndim == 0 or (value.shape, value.dtype) == (target.shape, target.dtype):
            target.copy_(value)
        else:
            raise _refusal('take an image of another size or dtype')

    @property
    def shape(self) -> torch.Size:
        """N x C x H x W. It needs no pixels."""
        plan = self._finished if isinstance(self._finished, Plan) else self.plan
        if self._finished is not plan and (self._finished is not None or self.unplanned):
            return self._tensor().shape
        if (plan.sizes != plan.sizes[0]).any():
            raise _refusal('act as one tensor, since its images differ in size')
        return torch.Size((len(self), plan.channels, *plan.sizes[0].tolist()))

    def size(self, dim: int | None = None) -> Any:
        return len(self) if dim == 0 else self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_') or not hasattr(torch.Tensor, name):
            raise AttributeError(f'{type(self).__name__!r} object has no attribute {name!r}')
        return getattr(self._tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value._tensor() if isinstance(value, cls) else value

        return function(*plain(args), **{k: plain(v) for k, v in (kwargs or {}).items()})

    def _tensor(self) -> torch.Tensor:
        if self.unplanned and self._finished is None:
            raise _refusal('act as a tensor yet, since some of its steps run in the preprocessor')
        pixels = self._pixels()
        if isinstance(pixels, list):
            raise _refusal('act as one tensor, since its images differ in size')
        return pixels

    def _pixels(self) -> Pixels:
        if isinstance(self._finished, Plan):
            self._finished = self._render(self._finished)
        if self._finished is not None:
            return self._finished
        if self._handed is None:
            self._handed = self._render(self.plan)
            self._unedited = [image.clone() for image in self._handed]
        return self._handed

    @torch.no_grad()
    def _render(self, plan: Plan) -> Pixels:
        device = self.sources.data.device
        execution = self.execution(select_kernels('auto', device), stage(self.sources, device))
        execution.follow(plan)
        if (plan.sizes == plan.sizes[0]).all():
            batch = execution.dense().permute(0, 3, 1, 2)
            return batch.to('cpu', memory_format=torch.contiguous_format, copy=True)
        images = execution.result()
        views = (images.tensor(i).permute(2, 0, 1) for i in range(len(images)))
        return [view.to('cpu', memory_format=torch.contiguous_format, copy=True) for view in views]


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"data_batch['inputs'] cannot {what}. inputs[i] is an image as far as it is planned, and "
        "the data_preprocessor's result is the model's input. For stock's batches, set "
        'gpuaug = dict(offload=False).'
    )


def _operator(name: str) -> Callable:
    return lambda self, *others: getattr(self._tensor(), name)(*others)


for _name in ('add', 'sub', 'mul', 'truediv', 'floordiv'):
    for _method in (f'__{_name}__', f'__r{_name}__', f'__i{_name}__'):
        setattr(PackedBatch, _method, _operator(_method))
for _method in ('__lt__', '__le__', '__gt__', '__ge__', '__eq__', '__ne__', '__array__'):
    setattr(PackedBatch, _method, _operator(_method))
