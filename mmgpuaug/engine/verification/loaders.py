"""Compares the loaders of a config with stock's."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...compat import pytorch
from ...guards import WorkerGuardHook
from ...guards.parts import preprocessor_of
from ...loader import Loader, phase_of
from ...plan import Key, global_seed
from ...tuning.limits import Limits
from ...verification.comparison import Comparison
from ...verification.differences import ModelInput, model_inputs
from ...verification.fetched import HOST
from ...verification.report import Report
from ...verification.snapshots import Snapshots
from .. import config_tree
from ..inspection import loader_names, loader_of, preprocessed
from .stock import Stock


def verify(runner: Any, names: Sequence[str], images: int) -> list[Report]:
    """Compare so many images of each of these loaders, in each of ``PASSES`` passes."""
    # Validation gets an image cache only beside a training, so its loaders are always built.
    trains = loader_names(runner.cfg, ['train'])
    loaders = {name: _built(runner, name) for name in dict.fromkeys([*trains, *names])}
    WorkerGuardHook().guard(loaders, Limits.read())
    preprocessor = preprocessor_of(runner)
    augments = getattr(preprocessor, 'batch_augments', None)
    reports = list(map(Report, names))
    with pytorch.replaced(preprocessor, 'batch_augments', None) if augments else nullcontext():
        for report in reports:
            loader = loaders[report.name]
            if isinstance(loader.dataset, IterableDataset):
                report.gaps.append('an iterable dataset, whose samples have no seeds of their own')
                continue
            try:
                _Comparison(runner, loader, report, images).run()
            finally:
                loader.close()
    for report in (report for report in reports if phase_of(report.name) == 'train'):
        if augments:
            report.gaps.append('the batch augments, such as Mixup, which draw for a whole batch')
        report.gaps += [
            f'{site.path}, which a hook switches to later'
            for feed in config_tree.feeds(runner.cfg)
            if feed.name.startswith('train_from')
            for site in feed.sites
        ]
    return reports


def _built(runner: Any, name: str, **changes: Any) -> Loader:
    """A dataset or a step may draw when it is built."""
    with global_seed(runner.seed, HOST):
        return loader_of(runner, name, **changes)


class _Comparison(Comparison):
    def __init__(self, runner: Any, loader: Loader, report: Report, images: int) -> None:
        self.runner, self.loader, self.training = runner, loader, loader.options.phase == 'train'
        batches, preprocessor = self._chosen(images), preprocessor_of(runner)
        super().__init__(loader, Stock(runner, loader), report, batches, preprocessor)

    def _chosen(self, images: int) -> list[list[Any]]:
        """Training's own first batches. Another loader's would all be of one class."""
        own = (list(one)[:images] for one in self.loader.batch_sampler)  # type: ignore[union-attr]
        first = next(own, [])
        count = -(-images // max(len(first), 1))
        if self.training or not first:
            return [first, *itertools.islice(own, count - 1)] if first else []
        total, rng = len(self.loader.dataset), np.random.default_rng(self.runner.seed)  # type: ignore[arg-type]
        indices = rng.choice(total, min(images, total), replace=False).tolist()
        return [indices[at : at + len(first)] for at in range(0, len(indices), len(first))]

    def first_key(self, loader: Loader) -> Key:
        return copy.copy(loader.keys).for_pass()

    def model_inputs(self, batch: Any, key: Key, count: int) -> list[list[ModelInput]]:
        with global_seed(key.number('verify'), self.loader.options.device):
            return model_inputs(preprocessed(self.preprocessor, batch, self.training), count)

    def second_loader(self) -> tuple[Loader, Snapshots]:
        """It has a new dataset, whose steps remember nothing."""
        loader = _built(self.runner, self.report.name, num_workers=0)
        loader.options.read, loader.cache = self.loader.options.read, self.loader.cache
        return loader, Snapshots()
