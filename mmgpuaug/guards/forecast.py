"""Forecasts what the evaluator will hold at the end of a validation."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import log
from .probe import leaves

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


def forecast(evaluator: Any, seen: int, total: int) -> Forecast:
    """Scale what the metrics hold after ``seen`` samples to the ``total`` that rank 0 gathers."""
    sizes, device = {'no metric': 0}, 0
    for metric in getattr(evaluator, 'metrics', ()):
        host = 0
        for leaf in leaves(getattr(metric, 'results', [])):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                host += leaf.nbytes + _TENSOR_OVERHEAD
                device += leaf.nbytes * getattr(leaf, 'is_cuda', False)
            else:
                host += sys.getsizeof(leaf)
        sizes[type(metric).__name__] = sizes.get(type(metric).__name__, 0) + host
    scale = total / max(seen, 1)
    largest = max(sizes, key=sizes.__getitem__)
    return Forecast(int(sum(sizes.values()) * scale * _PEAK_FACTOR), int(device * scale), largest)
