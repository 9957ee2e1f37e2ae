"""Forecasts what the evaluator will hold at the end of a validation."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import log
from ..tuning.sizes import members, parts

_TENSOR_OVERHEAD = 500  # bytes of Python and C++ objects round each tensor
_PEAK_FACTOR = 2  # at the end, the results are stacked into one more copy


class Forecast(NamedTuple):
    """Peak bytes on the host and on the device, and the metric that takes the most."""

    host: int
    device: int
    metric: str

    def problem(self, host_free: int, device_free: int | None) -> str | None:
        """A sentence, if the results will take over half of what is free."""
        for where, need, free in (
            ('host', self.host, host_free),
            ('device', self.device, device_free),
        ):
            if free is not None and need > free / 2:
                return (
                    f'the evaluator will need about {log.amount(need)} on the {where}, where '
                    f'{log.amount(free)} is free; {self.metric} keeps the most. Use a metric that '
                    'keeps no scores (StreamingAccuracy, StreamingSingleLabelMetric), or validate '
                    "on fewer samples with the dataset's indices."
                )
        return None


def holdings(evaluator: Any) -> dict[int, tuple[float, float]]:
    """By each metric's id, the bytes in any of its attributes, on the host and on the device."""
    return {id(metric): _held_by(metric) for metric in _metrics_of(evaluator)}


def _metrics_of(evaluator: Any) -> list[Any]:
    """An evaluator of the user's may keep them in a dict, or have none."""
    return list(members(getattr(evaluator, 'metrics', None)))


def _held_by(metric: Any) -> tuple[float, float]:
    host = device = 0.0
    for part, count in parts(metric):
        if isinstance(part, torch.Tensor | np.ndarray):
            size = part.nbytes if getattr(part, 'layout', torch.strided) == torch.strided else 0
            host += count * (size + _TENSOR_OVERHEAD)
            device += count * size * getattr(part, 'is_cuda', False)
        else:
            host += count * sys.getsizeof(part)
    return host, device


def forecast(
    evaluator: Any, before: dict[int, tuple[float, float]], seen: int, total: int
) -> Forecast:
    """Scale the metrics' growth over ``seen`` samples to the ``total`` that rank 0 gathers.

    Args:
        before: Their :func:`holdings` before those samples. A loop may have replaced some since.
    """
    metrics = [metric for metric in _metrics_of(evaluator) if id(metric) in before]
    if not metrics:
        return Forecast(0, 0, 'no metric')
    added = np.array([np.subtract(_held_by(metric), before[id(metric)]) for metric in metrics])
    growth = added.clip(0) * total / max(seen, 1)
    host, device = growth.sum(axis=0)
    largest = metrics[growth[:, 0].argmax()]
    return Forecast(int(host * _PEAK_FACTOR), int(device), type(largest).__name__)
