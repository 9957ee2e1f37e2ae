"""Values as one string of bytes. torch would send each of their tensors as a file of its own."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..lazy import LazyDict, LazyImage
from ..lazy.values import unguarded

_WORTH_NARROWING = 1 << 12  # values


def dumps(value: Any, images: list[LazyImage] | None = None) -> bytes:
    """It makes no lazy value. With ``images``, the lazy images are left out, and added to that."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.images = images
    pickler.dump(value)
    return file.getvalue()


def loads(content: bytes, images: Sequence[LazyImage] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.images = images
    return unpickler.load()


class Pickled(NamedTuple):
    """Data samples on their way from a worker."""

    content: bytes

    def values(self) -> list:
        return pickle.loads(self.content)


class _Pickler(pickle.Pickler):
    images: list[LazyImage] | None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is LazyImage and self.images is not None:
            self.images.append(value)
            return _left_out, (len(self.images) - 1,)
        if type(value) is LazyDict:
            return LazyDict, (unguarded(value),)
        if type(value) is not torch.Tensor or value.dtype == torch.bfloat16 or not value.is_cpu:
            return NotImplemented
        array = value.detach().numpy()
        is_map = value.dtype == torch.int64 and array.size >= _WORTH_NARROWING
        if is_map and 0 <= np.bitwise_or.reduce(array, None) < 256:
            array = array.astype(np.uint8)
        return _tensor, (array, value.dtype)


class _Unpickler(pickle.Unpickler):
    images: Sequence[LazyImage]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.images.__getitem__ if found is _left_out else found


def _left_out(number: int) -> LazyImage:
    raise pickle.UnpicklingError('These bytes can be read only together with their images.')


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(dtype)
