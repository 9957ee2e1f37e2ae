"""mmpretrain's single-label metrics, keeping a few numbers a sample in place of its scores.

They still keep one record per sample, so mmengine drops a distributed sampler's padding as usual.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import METRICS
from mmpretrain.evaluation import Accuracy, SingleLabelMetric

from ..errors import UsageError


def _top(samples: Sequence[dict], k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The k best scores and their classes, and the true classes.

    ``topk`` runs on the host, as in stock, because a device may break ties another way.
    """
    scores = torch.stack([sample['pred_score'] for sample in samples]).cpu()
    truth = torch.cat([sample['gt_label'] for sample in samples]).cpu().long()
    if len(truth) != len(scores):
        raise UsageError('A single-label metric needs one gt_label a sample; use MultiLabelMetric.')
    if k > scores.shape[1]:
        raise UsageError(
            f'Top-{k} accuracy is unavailable with {scores.shape[1]} classes. Lower topk in '
            'val_evaluator and test_evaluator.'
        )
    return (*scores.float().topk(k, dim=1), truth)


def _suffix(thrs: Sequence[float | None], thr: float | None) -> str:
    if len(thrs) == 1:
        return ''
    return '_no-thr' if thr is None else f'_thr-{thr:.2f}'


@METRICS.register_module()
class StreamingAccuracy(Accuracy):
    """``Accuracy``, keeping the rank and score of each sample's true class."""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if not data_samples or 'pred_score' not in data_samples[0]:
            return super().process(data_batch, data_samples)
        scores, classes, truth = _top(data_samples, max(self.topk))
        found, rank = (classes == truth[:, None]).max(dim=1)
        score = scores.gather(1, rank[:, None])[:, 0]
        rank = rank.masked_fill(~found, max(self.topk))
        self.results.extend(zip(rank.tolist(), score.tolist(), strict=True))

    def compute_metrics(self, results: list) -> dict:
        if isinstance(results[0], dict):
            return super().compute_metrics(results)
        rank, score = (torch.tensor(column) for column in zip(*results, strict=True))
        metrics = {}
        for k in self.topk:
            for thr in self.thrs:
                correct = (rank < k) if thr is None else (rank < k) & (score > thr)
                percent = correct.float().sum() * (100.0 / len(results))
                metrics[f'top{k}{_suffix(self.thrs, thr)}'] = percent.item()
        return metrics


@METRICS.register_module()
class StreamingSingleLabelMetric(SingleLabelMetric):
    """``SingleLabelMetric``, keeping each sample's best class and score, and counting by class."""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if not data_samples or 'pred_score' not in data_samples[0]:
            return super().process(data_batch, data_samples)
        scores, classes, truth = _top(data_samples, 1)
        sample = data_samples[0]['pred_score']
        # Stock compares with a threshold in the scores' own precision.
        passed = [
            torch.ones_like(truth, dtype=torch.bool)
            if thr is None
            else ~(scores[:, 0].to(sample.dtype) <= thr)
            for thr in self.thrs
        ]
        columns = [torch.full_like(truth, len(sample)), truth, classes[:, 0], *passed]
        self.results.extend(zip(*(column.tolist() for column in columns), strict=True))

    def compute_metrics(self, results: list) -> dict:
        if isinstance(results[0], dict):
            return super().compute_metrics(results)
        widths, truth, guess, *passed = (torch.tensor(c) for c in zip(*results, strict=True))
        classes = int(widths[0])
        if truth.min() < 0 or truth.max() >= classes:
            raise UsageError(
                f'Labels run from {truth.min()} to {truth.max()}, with {classes} classes.'
            )
        metrics = {}
        for thr, kept in zip(self.thrs, passed, strict=True):
            groups = (guess[kept & (guess == truth)], guess[kept], truth)
            counts = [group.bincount(minlength=classes) for group in groups]
            for item, value in self._items(*counts).items():
                if item in self.items:
                    ending = {None: '_classwise', 'micro': '_micro', 'macro': ''}[self.average]
                    metrics[f'{item}{_suffix(self.thrs, thr)}{ending}'] = value.tolist()
        return metrics

    def _items(
        self, right: torch.Tensor, guessed: torch.Tensor, present: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        if self.average == 'micro':
            right, guessed, present = right.sum(), guessed.sum(), present.sum()
        precision = right / guessed.clamp(min=1).float() * 100
        recall = right / present.clamp(min=1).float() * 100
        f1 = 2 * precision * recall / (precision + recall).clamp(min=torch.finfo(torch.float32).eps)
        rates = {'precision': precision, 'recall': recall, 'f1-score': f1}
        if self.average is None:
            return {**rates, 'support': present}
        return {**{name: rate.mean() for name, rate in rates.items()}, 'support': present.sum()}


STREAMING_METRICS = {Accuracy: StreamingAccuracy, SingleLabelMetric: StreamingSingleLabelMetric}
