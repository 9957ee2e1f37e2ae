"""A resumed run goes to its place without loading what came before."""

import itertools
import random

import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine.registry import DATA_SAMPLERS, LOOPS, TRANSFORMS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch.utils.data import BatchSampler

from ..support import NO_VALIDATION, Watch, build
from .test_repeats import AUGMENT, assert_equal, batches, config


@TRANSFORMS.register_module()
class CountsLoads(BaseTransform):
    count = 0

    def transform(self, results):
        CountsLoads.count += 1
        return results


@DATA_SAMPLERS.register_module()
class DropsSomeBatches(BatchSampler):
    """Its passes differ in length, and each depends on those before."""

    def __init__(self, sampler, batch_size):
        super().__init__(sampler, batch_size, drop_last=False)
        self.random = random.Random(1)

    def __iter__(self):
        return (one for one in super().__iter__() if self.random.random() < 0.7)


@LOOPS.register_module()
class OwnRun(IterBasedTrainLoop):
    def run(self):
        return super().run()


@LOOPS.register_module()
class TwoAtATime(IterBasedTrainLoop):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.dataloader_iterator = itertools.islice(self.dataloader_iterator, 1, None, 2)


@LOOPS.register_module()
class WithASecondLoader(EpochBasedTrainLoop):
    def __init__(self, runner, dataloader, **options):
        super().__init__(runner, dataloader[0], **options)
        self.second = runner.build_dataloader(dataloader[1], seed=runner.seed)

    def run_iter(self, idx, data_batch):
        super().run_iter(idx, next(iter(self.second)))


def by_iteration(data, tmp_path, monkeypatch, last, saved, **changes):
    monkeypatch.setattr('mmengine.runner.loops.time', type('Quick', (), dict(sleep=lambda _: None)))
    cfg = config(data, tmp_path, [dict(type='CountsLoads'), AUGMENT[0]], **NO_VALIDATION)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=last)
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=saved))
    cfg.merge_from_dict({'train_dataloader.batch_size': 4, **changes})
    return cfg


@pytest.mark.parametrize(
    ('saved', 'changes', 'loaded'),
    [
        (9, {'train_dataloader.sampler.type': 'InfiniteSampler'}, 4),
        (9, {'train_dataloader.sampler.seed': 7}, 4),
        (8, {}, 5),  # the end of a pass
        (9, {'train_dataloader.batch_sampler': dict(type='DropsSomeBatches')}, 4),
        (9, {'train_cfg.type': 'OwnRun'}, 13),
        (9, {'train_cfg.type': 'TwoAtATime'}, 26),
    ],
)
def test_it_loads_no_earlier_batch_and_gives_those_of_the_unstopped_run(
    data, tmp_path, monkeypatch, saved, changes, loaded
):
    cfg = by_iteration(data, tmp_path, monkeypatch, 13, saved, **changes)
    whole = batches(cfg)
    cfg.resume, cfg.load_from, CountsLoads.count = True, str(tmp_path / f'iter_{saved}.pth'), 0
    assert_equal(whole[saved:], batches(cfg))
    assert CountsLoads.count == 4 * loaded


@pytest.mark.parametrize('sampler', ['InfiniteSampler', 'DefaultSampler'])
def test_far_into_a_run_the_samples_are_those_that_the_sampler_has_there(
    data, tmp_path, monkeypatch, sampler
):
    cfg = by_iteration(data, tmp_path, monkeypatch, 1, 1, **{'train_dataloader.sampler.type': sampler})  # fmt: skip
    stock = build(cfg, stock_runner=True).train_dataloader
    build(cfg).train()
    checkpoint, far = torch.load(tmp_path / 'iter_1.pth', weights_only=False), 100_001
    checkpoint['meta']['iter'] = far
    torch.save(checkpoint, tmp_path / 'far.pth')
    cfg.resume, cfg.load_from, cfg.train_cfg.max_iters = True, str(tmp_path / 'far.pth'), far + 1
    watch, CountsLoads.count = Watch(), 0
    build(cfg, watch).train()
    passes, place = divmod(far, len(stock)) if sampler == 'DefaultSampler' else (0, far)
    stock.sampler.set_epoch(passes)
    expected = next(one for number, one in enumerate(stock.batch_sampler) if number == place)
    assert [one.sample_idx for one in watch.samples(True)] == expected and CountsLoads.count == 4


def test_a_loops_second_loader_repeats_too(data, tmp_path):
    cfg = config(data, tmp_path, AUGMENT[:1], **NO_VALIDATION)
    cfg.train_dataloader = [cfg.train_dataloader] * 2
    cfg.train_cfg = dict(type='WithASecondLoader', max_epochs=2)
    whole = batches(cfg)
    cfg.resume, cfg.load_from = True, str(tmp_path / 'epoch_1.pth')
    assert_equal(whole[2:], batches(cfg))


def test_a_checkpoint_from_the_middle_of_an_epoch_starts_that_epoch_again_as_in_stock(
    data, tmp_path
):
    cfg = config(data, tmp_path, AUGMENT[:1], **NO_VALIDATION, **{'model.train_cfg': None})
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3))
    build(cfg).train()
    cfg.resume, cfg.load_from, ends = True, str(tmp_path / 'iter_3.pth'), []
    for stock_runner in (False, True):
        runner = build(cfg, watch := Watch(), stock_runner=stock_runner)
        runner.train()
        ends.append((runner.iter, [one.sample_idx for one in watch.samples(True)]))
    assert ends[0] == ends[1] and (ends[0][0], sorted(ends[0][1])) == (5, list(range(16)))
