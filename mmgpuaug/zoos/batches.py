"""Samples whose images are traced: how they are collated, and how they leave a worker."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import compat
from ..errors import StaysStockError
from ..feed import PackedBatch
from ..feed.ring import one_off_buffer
from ..files import Layout, Loaded
from .graph import Graph, rendered
from .traced import Traced

_WORTH_NARROWING = 1 << 12  # values


@dataclass(eq=False)
class TracedInput:
    """What a sample has under ``'inputs'`` until it is collated."""

    image: Traced
    steps = None  # none is left to plan

    @property
    def loaded(self) -> Loaded:
        return self.image.sources()[0].loaded


class _Sample(dict):
    """It packs a list of inputs, which ``pseudo_collate`` or ``inference_detector`` gives it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        listed = key == 'inputs' and isinstance(value, list | tuple)
        packs = listed and any(isinstance(one, TracedInput) for one in value)
        super().__setitem__(key, pack_inputs(value, listed=True) if packs else value)


def traced_sample(inputs: Any, data_sample: Any) -> dict:
    return _Sample(inputs=inputs, data_samples=data_sample)


def pack_inputs(inputs: Sequence[Any], listed: bool = False, **_: Any) -> Any:
    """Collate for a caller other than our loader. Unlike images are made here, as stock's are."""
    try:
        if not all(isinstance(one, TracedInput) for one in inputs):
            raise StaysStockError
        graph = Graph.of([one.image for one in inputs])
    except StaysStockError:
        return [_as_tensor(one.image) if isinstance(one, TracedInput) else one for one in inputs]
    layout = Layout(graph.loaded)
    sources = layout.write(one_off_buffer(layout.nbytes, torch.device('cpu')))
    return PackedBatch(sources, [], graph.plan, listed=listed)


def _as_tensor(image: Traced) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(rendered(image))).permute(2, 0, 1).contiguous()


compat.teach_default_collate(TracedInput, pack_inputs)


class SentSamples(NamedTuple):
    """Data samples as one string of bytes. torch would send each of their tensors as a file."""

    content: bytes

    @classmethod
    def of(cls, samples: list) -> SentSamples:
        file = io.BytesIO()
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(samples)
        return cls(file.getvalue())

    def values(self) -> list:
        return pickle.loads(self.content)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.dtype == torch.bfloat16 or value.requires_grad:
            return NotImplemented
        array = value.numpy()
        if value.dtype == torch.int64 and array.size >= _WORTH_NARROWING:  # a map of labels
            array = (
                array.astype(np.uint8) if 0 <= np.bitwise_or.reduce(array, None) < 256 else array
            )
        return _tensor, (array, value.dtype)


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(dtype)
