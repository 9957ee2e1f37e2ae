"""Bookkeeping between epochs: crop boxes, skipped files and the random keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence, Sized
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop
from torch.utils.data import DataLoader, IterableDataset

from .. import log
from ..compat import openmmlab
from ..guards.parts import device_of, our_loaders, preprocessor_networks
from ..loader import Loader
from ..networks import ViewingStep, model_crops
from ..networks.model_crop import log_counts
from .resuming import place_after


def viewers_of(runner: Any) -> list[ViewingStep]:
    """The crops and masks whose networks run in this process, as the pipelines stand now."""
    steps = preprocessor_networks(runner)
    steps += [step for loader in our_loaders(runner).values() for step in loader.pausing_steps()]
    return list({id(step): step for step in steps if isinstance(step, ViewingStep)}.values())


def probe_networks(steps: Sequence[Any], device: torch.device) -> None:
    for step in {s.signature(): s for s in steps if isinstance(s, ViewingStep)}.values():
        step.probe(device)


@HOOKS.register_module()
class ModelCropHook(openmmlab.AfterEachEpoch):
    """Looks after CropBySeg, CropByDet and MaskBySeg. ``GpuAugRunner`` and ``offload`` add it.

    Before the run it tries each network. After each epoch it logs the counts, hands new boxes to
    the other ranks, whose shards will reshuffle, and saves the cache file.
    """

    priority = 'ABOVE_NORMAL'

    def before_run(self, runner: Any) -> None:
        probe_networks(viewers_of(runner), device_of(runner))

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loader: Any = getattr(runner.train_loop, 'dataloader', None)
        has_length = isinstance(loader, DataLoader) and isinstance(loader.dataset, Sized)
        if isinstance(runner.train_loop, IterBasedTrainLoop) and has_length:
            batch = getattr(loader.batch_sampler, 'shares', None)
            batch = sum(batch) if batch else (loader.batch_size or 1) * runner.world_size
            if self.every_n_train_iters(runner, -(-len(loader.dataset) // batch)):
                self.after_any_epoch(runner)

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        steps = viewers_of(runner)
        if not steps:
            return
        crops = model_crops(steps)
        stores = list({id(crop.store): crop.store for crop in crops if crop.cache}.values())
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for step in steps:
            counts['crops' if step in crops else 'masks'].update(step.counts)
            step.counts.clear()
        for loader in our_loaders(runner).values():  # the crops that workers have made
            counts['crops'].update(loader.findings.tally)
            loader.findings.tally.clear()
        gathered = all_gather_object((counts, [store.take_new() for store in stores]))
        for number, store in enumerate(stores):
            for _, boxes in gathered:
                store.merge(boxes[number])
            store.save()
        for kind, name in (('crops', crops[0].name if crops else ''), ('masks', 'MaskBySeg')):
            total: Counter[str] = sum((counts[kind] for counts, _ in gathered), Counter())
            if total['seen']:
                runner.message_hub.update_info(f'{kind}/{mode}', dict(total))
                log_counts(name, mode, total)
        for problem in filter(None, (crop.problem() for crop in crops)):
            log.warn_once(problem)


class LoopKeysHook(Hook):
    """Tells each of the training's loaders which pass is the loop's own, and where it begins."""

    priority = 'LOWEST'  # a pass that another hook makes before the epoch is not the loop's

    def before_train_epoch(self, runner: Any) -> None:
        for loader in our_loaders(runner, 'train').values():
            self._place(loader, runner.train_loop, runner.iter)

    def _place(self, loader: Loader, loop: Any, start: int) -> None:
        loader.keys.endless = isinstance(loop, IterBasedTrainLoop)
        if start and loader.keys.endless and openmmlab.discards_batches_on_resume(loop):
            is_stream = isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None
            # A loop's own code might use the batches that stock's throws away, or other loaders'.
            runs_as_stock = type(loop).run is IterBasedTrainLoop.run
            if not is_stream and runs_as_stock and openmmlab.iterated_loader(loop) is loader:
                passes, loader.begun = place_after(loader, start)
                openmmlab.spare_discarded_batches(loop, passes)
            else:
                start = 0
        loader.keys.expect_loop(start)


class SkippedFilesHook(openmmlab.AfterEachEpoch):
    """Logs how many files the training's workers have skipped."""

    def __init__(self, counts: torch.Tensor) -> None:
        self.counts, self.reported = counts, 0

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        total = int(self.counts.sum())
        new, self.reported = total - self.reported, total
        if new:
            log.warn(
                f'a bad file was skipped {new} time(s), and another sample drawn in its place. '
                '`python -m mmgpuaug doctor CONFIG --scan` lists such files.'
            )
