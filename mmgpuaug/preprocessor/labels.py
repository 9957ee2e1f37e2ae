"""Class labels: checked on the host, and turned into float targets on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..compat import pytorch
from ..errors import UsageError, describe
from ..kernels import upload
from ..plan import Mix

IGNORE_INDEX = -100  # torch's cross entropy skips it


def wrong_labels(labels: np.ndarray, num_classes: int, allow_ignore: bool) -> np.ndarray:
    """Which of ``labels`` are no class index."""
    wrong = (labels < 0) | (labels >= num_classes) | (labels % 1 != 0)
    return wrong & (labels != IGNORE_INDEX) if allow_ignore else wrong


def _field(samples: Sequence[Any], key: str) -> list[torch.Tensor]:
    try:
        return [vars(sample)[key] for sample in samples]
    except KeyError:
        lacking = next(sample for sample in samples if key not in sample)
        raise UsageError(f'{describe(lacking)} has no {key}, but others of its batch do.') from None


class Labels:
    """The ``gt_label`` of every sample of a batch."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self.samples = samples
        self._labels = _field(samples, 'gt_label')
        flat = torch.cat(self._labels)
        self.flat, self.device = flat.cpu(), flat.device

    @cached_property
    def counts(self) -> list[int]:
        return [label.numel() for label in self._labels]

    def check(self, num_classes: int, allow_ignore: bool) -> None:
        """Refuse a label that would trip an assertion in a kernel, which names no sample."""
        labels = self.flat.numpy()
        wrong = wrong_labels(labels, num_classes, allow_ignore)
        if wrong.any():
            sample = self.samples[
                int(np.searchsorted(np.cumsum(self.counts), wrong.argmax(), 'right'))
            ]
            raise UsageError(
                f'{describe(sample)} has label {labels[wrong][0]}, but num_classes={num_classes} '
                f'allows 0 to {num_classes - 1}. Mend the label, or num_classes.'
            )

    def on(self, device: torch.device) -> Sequence[torch.Tensor]:
        """Each sample's labels, as views of one upload."""
        return pytorch.split_untracked(upload(self.flat, device), self.counts)

    def one_hot(self, num_classes: int, mix: Mix | None, device: torch.device) -> torch.Tensor:
        """N x num_classes. The mixing is worked out on the few cells that are not zero."""
        n = len(self.counts)
        rows, labels = np.repeat(np.arange(n), self.counts), self.flat.numpy().astype(np.int64)
        cells, values = rows * num_classes + labels, np.ones(len(rows))
        if mix is not None:
            takers = mix.partner.argsort()[rows]
            cells = np.concatenate([cells, takers * num_classes + labels])
            values = np.concatenate([mix.label_weight[rows], 1 - mix.label_weight[takers]])
        scores = torch.zeros(n * num_classes, dtype=torch.float32, device=device)
        scores.index_add_(0, upload(cells, device), upload(values.astype(np.float32), device))
        return scores.view(n, num_classes)


def given_scores(samples: Sequence[Any], mix: Mix | None, device: torch.device) -> torch.Tensor:
    """The samples' own ``gt_score``, mixed. Unmixed, it keeps its dtype."""
    scores = upload(torch.stack(_field(samples, 'gt_score')), device)
    if mix is None:
        return scores
    scores = scores if scores.is_floating_point() else scores.float()
    weight = upload(mix.label_weight.astype(np.float32)[:, None], device).to(scores.dtype)
    return torch.lerp(scores.index_select(0, upload(mix.partner, device)), scores, weight)
