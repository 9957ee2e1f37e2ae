"""Bookkeeping between epochs: crop boxes, skipped files and the random keys."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import IterBasedTrainLoop

from .. import compat, log
from ..feed import FeedLoader
from ..guards.memory import device_of, unwrapped
from ..networks import ModelCrop


def crops_of(runner: Any) -> list[ModelCrop]:
    """The model-driven crops that run in this process, as the pipelines stand now."""
    crops = list(getattr(getattr(unwrapped(runner), 'data_preprocessor', None), 'crops', ()))
    for phase in ('train', 'val', 'test'):
        loader = getattr(compat.built_loop(runner, phase), 'dataloader', None)
        crops += loader.crops() if isinstance(loader, FeedLoader) else []
    return list({id(crop): crop for crop in crops}.values())


def probe_crops(crops: list[ModelCrop], device: torch.device) -> None:
    for crop in {crop.signature(): crop for crop in crops}.values():
        crop.probe(device)


@HOOKS.register_module()
class ModelCropHook(Hook):
    """Looks after CropBySeg and CropByDet. ``GpuAugRunner`` and ``offload`` add it.

    Before the run it tries each network. After each epoch it logs the counts, hands new boxes to
    the other ranks, whose shards will reshuffle, and saves the cache file.
    """

    priority = 'ABOVE_NORMAL'

    def before_run(self, runner: Any) -> None:
        probe_crops(crops_of(runner), device_of(runner))

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            loader = runner.train_dataloader
            batch = getattr(loader.batch_sampler, 'shares', None)
            batch = sum(batch) if batch else (loader.batch_size or 1) * runner.world_size
            if self.every_n_train_iters(runner, -(-len(loader.dataset) // batch)):
                self._after_epoch(runner)

    def _after_epoch(self, runner: Any, mode: str = 'train') -> None:
        crops = crops_of(runner)
        if not crops:
            return
        stores = list({id(crop.store): crop.store for crop in crops if crop.cache}.values())
        counts: Counter[str] = sum((crop.counts for crop in crops), Counter())
        for crop in crops:
            crop.counts.clear()
        tally = getattr(unwrapped(runner).data_preprocessor, 'tally', Counter())
        counts += tally
        tally.clear()
        gathered = all_gather_object((counts, [store.take_new() for store in stores]))
        for number, store in enumerate(stores):
            for _, boxes in gathered:
                store.merge(boxes[number])
            store.save()
        total: Counter[str] = sum((counts for counts, _ in gathered), Counter())
        runner.message_hub.update_info(f'crops/{mode}', dict(total))
        if total['seen']:
            (log.warn if total['empty'] else log.info)(
                f'{crops[0].name} in {mode}: {total["seen"]} images, {total["predicted"]} '
                f'through the network, {total["empty"]} with nothing found.'
            )


class LoopKeysHook(Hook):
    """Tells the training's loader which pass is the loop's own, and where it begins."""

    priority = 'LOWEST'  # a pass that another hook makes before the epoch is not the loop's

    def before_train_epoch(self, runner: Any) -> None:
        loop = runner.train_loop
        if isinstance(loop.dataloader, FeedLoader):
            replays = isinstance(loop, IterBasedTrainLoop) and compat.discards_batches_on_resume(
                loop
            )
            loop.dataloader.discarded = runner.iter if replays else 0
            loop.dataloader.keys.endless = isinstance(loop, IterBasedTrainLoop)
            loop.dataloader.keys.expect_loop(0 if replays else runner.iter)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if isinstance(runner.train_dataloader, FeedLoader):
            runner.train_dataloader.discarded = 0  # a subclass of the loop may have kept them


class SkippedFilesHook(Hook):
    """Logs how many files the training's workers have skipped."""

    def __init__(self, counts: torch.Tensor) -> None:
        self.counts, self.reported = counts, 0

    def after_train_epoch(self, runner: Any) -> None:
        total = int(self.counts.sum())
        new, self.reported = total - self.reported, total
        if new:
            log.warn(
                f'a bad file was skipped {new} time(s), and another sample drawn in its place. '
                '`python -m mmgpuaug doctor CONFIG --scan` lists such files.'
            )

    before_val = after_train_epoch  # iteration-based training has one epoch
