"""What a hook and the preprocessor find under ``data_batch['inputs']``."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..kernels import Execution, Kernels, select_kernels, upload
from ..structures import Images, Key, Plan, Sources
from ..transforms import Track
from .claims import Claims
from .upload import stage

Pixels = torch.Tensor | list[torch.Tensor]  # N x C x H x W; each image's C x H x W; or each view
UNFINISHED = 'unfinished'  # the key of a sample's extras that holds its whole results dict


@dataclass(eq=False)
class PackedBatch:
    """Source images with the Plan that will turn them into the model's input.

    To a hook it acts as stock's tensor on the host or, if the plan makes views, as stock's list of
    a tensor for each. The pixels are made when they are first asked for, and the model gets any
    edit to them. It is no Sequence, since collate functions and ``pin_memory`` take those apart.

    Attributes:
        tracks: The steps of each sample. Those of an explicit pipeline are None here.
        plan: The steps that are planned already.
        key: None if the batch was not made by a FeedLoader.
        recording: What the kernels' ``record`` has made of the plan, if it is whole.
        listed: Act as ``pseudo_collate``'s list of images, and not as one tensor.
        claims: Where the data samples have placeholders for their targets, the record of those.
        room: The image cache of its loader.
    """

    sources: Sources
    tracks: list[Track]
    plan: Plan
    key: Key | None = None
    recording: Any = None
    listed: bool = False
    claims: Claims | None = None
    room: Any = None

    def __post_init__(self) -> None:
        self._handed: Pixels | None = None  # what hooks were given of ``plan``'s result
        self._unedited: list[torch.Tensor] = []
        self._finished: Plan | PackedBatch | Pixels | None = None
        self._views = self.plan.views  # as hooks see it now

    @property
    def _is_list(self) -> bool:
        return self.listed or bool(self._views)

    @property
    def unplanned(self) -> list[Track]:
        """The tracks that the preprocessor has yet to plan."""
        return [t for t in self.tracks if t.steps is None or t.done < len(t.steps)]

    @property
    def starts_on_host(self) -> bool:
        """Whether ordinary transforms get every image before any device step does."""
        sent = ((extras or {}).get(UNFINISHED) for extras in self.sources.extras)
        return all(one is not None and one.untouched for one in sent)

    @property
    def edited(self) -> bool:
        if self._handed is None:
            return False
        return self._reshaped or not all(map(torch.equal, self._handed, self._unedited))

    @property
    def _reshaped(self) -> bool:
        """Whether a hook has changed the number of images, or the size or type of one."""
        handed = self._handed
        return handed is not None and list(map(_form, handed)) != list(map(_form, self._unedited))

    def mark_targets(self, samples: Sequence[Any]) -> None:
        """Before hooks get the batch, tie each mask, box and keypoint to its data sample."""
        if not any(UNFINISHED in extras for extras in filter(None, self.sources.extras)):
            self.claims = Claims.placed(samples, self.sources.extras)

    def or_plain(self) -> PackedBatch | Pixels:
        """Itself or, once a hook's images no longer fit the plan, those images."""
        if self._handed is None or not (self.edited if self.plan.views else self._reshaped):
            return self
        if self.unplanned:
            raise _refusal('change in length, size or dtype while some of its steps are to come')
        return self._handed

    def execution(self, kernels: Kernels, sources: Sources) -> Execution:
        """The start of a run of the plan, on this batch's staged ``sources``."""
        if not self.edited:
            return Execution(kernels, sources.images, shortcut=sources.shortcut)
        arrays = [one.permute(1, 2, 0).numpy() for one in self._handed]  # type: ignore[union-attr]
        images = Images.from_arrays(arrays, self.plan.pixel.masks)
        images = replace(images, data=upload(images.data, kernels.device))
        return Execution(kernels, images, done=len(self.plan.stages))

    def note_finished(self, result: Plan | PackedBatch | Pixels) -> None:
        """From now on, hooks see this, which has been through the rest of the steps too."""
        self._finished = result
        self._views = getattr(getattr(result, 'plan', result), 'views', 0)

    def part(self, start: int, stop: int) -> PackedBatch | Pixels:
        """Samples ``start`` to ``stop``."""
        if (plain := self.or_plain()) is not self:
            return [view[start:stop] for view in plain] if self.plan.views else plain[start:stop]
        tracks = [t._replace(rows=t.rows[(t.rows >= start) & (t.rows < stop)] - start)
                  for t in self.tracks]  # fmt: skip
        plan = self.plan.take(np.arange(start, stop))
        plan.tally.clear()  # the whole batch has reported it
        part = PackedBatch(self.sources.part(start, stop), tracks, plan, self.key, room=self.room)
        part.listed, part.claims = self.listed, self.claims and self.claims.part(start)
        if self._handed is not None and not self.plan.views:
            part._handed, part._unedited = self._handed[start:stop], self._unedited[start:stop]
        return part

    def pin_memory(self) -> PackedBatch:
        """For a DataLoader other than ours. The ring and the upload see to their own memory."""
        if not self.sources.staged and self.sources.slot is None:
            self.sources = self.sources.with_data(self.sources.data.pin_memory())
        return self

    def __len__(self) -> int:
        if self._handed is None or self._views != self.plan.views:
            return self._views or len(self.plan)
        return len(self._handed)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({len(self.plan)} images)'

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._pixels())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.asarray(self._stock(), dtype)
        return array.copy() if copy else array

    def __getitem__(self, index: Any) -> Any:
        """For a number, that image as planned so far, C x H x W."""
        if _is_number(index):
            return self._pixels()[index]
        return (self._stock() if isinstance(index, tuple) else self._all_pixels())[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        """A list's item is bound to ``value``. A tensor's is filled from it, with a cast."""
        pixels: Any = self._pixels() if _is_number(index) else self._stock()
        if isinstance(pixels, list) and not self._is_list:  # images of several sizes
            pixels, index = pixels[index], ...
        pixels[index] = _plain(value)

    @property
    def shape(self) -> torch.Size:
        """N x C x H x W. It needs no pixels."""
        plan = self._finished if isinstance(self._finished, Plan) else self.plan
        if self._finished is not plan and (self._finished is not None or self.unplanned):
            return self._stock().shape
        if self._reshaped or self._views:
            return self._stock().shape
        if (plan.sizes != plan.sizes[0]).any():
            raise _refusal('act as one tensor, since its images differ in size')
        return torch.Size((len(self), plan.pixel.depth, *plan.sizes[0].tolist()))

    def size(self, dim: int | None = None) -> Any:
        return len(self) if dim == 0 else self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_') or not hasattr(list if self._is_list else torch.Tensor, name):
            raise AttributeError(f'{type(self).__name__!r} object has no attribute {name!r}')
        return getattr(self._stock(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return function(*_plain(args), **{k: _plain(v) for k, v in (kwargs or {}).items()})

    def _stock(self) -> Any:
        """The tensor, or the list, that stock's collate function would have made."""
        pixels = self._all_pixels()
        if isinstance(pixels, list) and not self._is_list:
            raise _refusal('act as one tensor, since its images differ in size')
        return pixels

    def _all_pixels(self) -> Pixels:
        if self.unplanned and self._finished is None:
            raise _refusal('be used whole yet, since some of its steps run in the preprocessor')
        return self._pixels()

    def _pixels(self) -> Pixels:
        if isinstance(self._finished, Plan):
            self._finished = self._render(self._finished)
        if isinstance(self._finished, PackedBatch):
            self._finished = self._finished._pixels()
        if self._finished is not None:
            return self._finished
        if self._handed is None:
            self._handed = self._render(self.plan)
            self._unedited = [image.clone() for image in self._handed]
        return self._handed

    @torch.no_grad()
    def _render(self, plan: Plan) -> Pixels:
        device = self.sources.data.device
        kernels = select_kernels('auto', device, plan.is_deep)
        execution = self.execution(kernels, stage(self.sources, device)).follow(plan)
        if plan.views:
            return [view.cpu() for view in stock_views(execution, plan.views)]
        if not self.listed and (plan.sizes == plan.sizes[0]).all():
            batch = execution.dense().permute(0, 3, 1, 2)
            return batch.to('cpu', memory_format=torch.contiguous_format, copy=True)
        images = execution.result()
        views = (images.tensor(i).permute(2, 0, 1) for i in range(len(images)))
        return [view.to('cpu', memory_format=torch.contiguous_format, copy=True) for view in views]


def stock_views(execution: Execution, count: int) -> list[torch.Tensor]:
    """The N x C x H x W tensor of each view, as stock's collate function makes it."""
    views = execution.views(count)
    if any((view.sizes != view.sizes[0]).any() for view in views):
        raise UsageError(
            'The images of a view differ in size, so they make no tensor. End each pipeline of '
            'MultiView with a step that gives one size, such as RandomResizedCrop.'
        )
    execution.result()
    dense = (Execution(execution.kernels, view).dense() for view in views)
    return [view.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format) for view in dense]


def _is_number(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return index.ndim == 0 and index.dtype == torch.int64
    return isinstance(index, int | np.integer)


def _form(image: Any) -> tuple | None:
    return (image.shape, image.dtype, image.device) if isinstance(image, torch.Tensor) else None


def _plain(value: Any) -> Any:
    """``value``, with stock's tensor or list for each PackedBatch in it."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value._stock() if isinstance(value, PackedBatch) else value


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"data_batch['inputs'] cannot {what}. inputs[i] is an image as far as it is planned, and "
        "the data_preprocessor's result is the model's input. For stock's batches, set "
        'gpuaug = dict(offload=False).'
    )


def _operator(function: Callable) -> Callable:
    return lambda self, *others: function(self._stock(), *_plain(others))


def _in_place(function: Callable) -> Callable:
    def method(self: PackedBatch, other: Any) -> Any:
        result = function(self._stock(), _plain(other))
        # `batch['inputs'] //= 2` assigns the result, which must not drop the plan and the targets.
        return self if result is self._stock() else result

    return method


def _reflected(function: Callable) -> Callable:
    return lambda self, other: function(other, self._stock())


_BINARY = 'add sub mul truediv floordiv mod pow matmul and or xor lshift rshift'
_OTHER = 'neg pos abs invert lt le gt ge eq ne contains delitem'
for _name in _BINARY.split():
    _function = getattr(operator, f'__{_name}__')
    setattr(PackedBatch, f'__{_name}__', _operator(_function))
    setattr(PackedBatch, f'__r{_name}__', _reflected(_function))
    setattr(PackedBatch, f'__i{_name}__', _in_place(getattr(operator, f'__i{_name}__')))
for _name in _OTHER.split():
    setattr(PackedBatch, f'__{_name}__', _operator(getattr(operator, f'__{_name}__')))
