"""Values as one string of bytes. torch would send each of their tensors as a file of its own."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..lazy import LazyDict, LazyImage, WaitingTensor
from ..lazy.values import unguarded

_WORTH_NARROWING = 1 << 12  # values
_NARROW_TYPES = (np.uint8, np.int16, np.int32)


def dumps(value: Any, images: list[LazyImage] | None = None) -> bytes:
    """It makes no lazy value. With ``images``, the lazy images are left out, and added to that."""
    return _dumps(value, images, {})


def dumps_without(value: Any, tensors: Sequence[torch.Tensor]) -> bytes:
    return _dumps(value, None, {id(tensor): number for number, tensor in enumerate(tensors)})


def _dumps(value: Any, images: list[LazyImage] | None, numbers: dict[int, int]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.images, pickler.numbers = images, numbers
    pickler.dump(value)
    return file.getvalue()


def loads(content: bytes, left_out: Sequence[Any] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.left_out = left_out
    return unpickler.load()


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that an array can stand for."""
    if type(value) is not torch.Tensor or value.requires_grad:
        return False
    return value.is_cpu and value.layout == torch.strided and value.dtype != torch.bfloat16


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A label map in the smallest type that holds its values. Any other tensor stays as it is."""
    if tensor.dtype != torch.int64 or tensor.numel() < _WORTH_NARROWING:
        return tensor
    array = tensor.numpy()
    most = np.bitwise_or.reduce(array, None)  # one pass gives a bound, unless a value is negative
    least, most = (0, most) if most >= 0 else (array.min(), array.max())
    kinds = (k for k in _NARROW_TYPES if np.iinfo(k).min <= least and most <= np.iinfo(k).max)
    return torch.from_numpy(array.astype(next(kinds, np.int64), copy=False))


class Pickled(NamedTuple):
    """Data samples on their way from a worker."""

    content: bytes

    def values(self) -> list:
        return pickle.loads(self.content)


class _Pickler(pickle.Pickler):
    images: list[LazyImage] | None
    numbers: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is LazyImage and self.images is not None:
            self.images.append(value)
            return _left_out, (len(self.images) - 1,)
        if type(value) is LazyDict:
            return LazyDict, (unguarded(value),)
        if isinstance(value, WaitingTensor) and value.lazy.made is None:
            return type(value), (value.lazy, *value.known)
        if id(value) in self.numbers:
            return _left_out, (self.numbers[id(value)],)
        if not is_plain(value):
            return NotImplemented
        return _tensor, (narrowed(value).numpy(), value.dtype)


class _Unpickler(pickle.Unpickler):
    left_out: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.left_out.__getitem__ if found is _left_out else found


def _left_out(number: int) -> Any:
    raise pickle.UnpicklingError('These bytes can be read only together with what they left out.')


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(dtype)
