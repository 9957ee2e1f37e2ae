"""A loop of the user's may have any number of dataloaders."""

import dataclasses
import itertools
import re

import pytest
import torch
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, IterBasedTrainLoop, ValLoop
from torch.utils.data import DataLoader

from mmgpuaug import GpuAugRunner, cli
from mmgpuaug.errors import UsageError
from mmgpuaug.loader import Loader
from mmgpuaug.tuning.limits import Limits

from ..support import Watch, bright_crop, build, flower_config, log_of


@LOOPS.register_module()
class LoopOfLoops(BaseLoop):
    """Has no `dataloader` of its own until it runs, when stock's timer needs one."""

    def __init__(self, runner, dataloader, evaluator):
        self._runner = runner
        named = dataloader.items() if isinstance(dataloader, dict) else enumerate(dataloader)
        self.loops = {name: ValLoop(runner, one, evaluator) for name, one in named}

    def loaders(self):
        return [loop.dataloader for loop in self.loops.values()]

    def run(self):
        self.scores = {}
        for name, loop in self.loops.items():
            self.dataloader = loop.dataloader
            self.scores[name] = loop.run()
        return self.scores


@LOOPS.register_module()
class EachInTurn(ValLoop):
    """Stock's loop, over one loader after another."""

    def __init__(self, runner, dataloader, evaluator):
        self.all = {k: runner.build_dataloader(v, seed=runner.seed) for k, v in dataloader.items()}
        super().__init__(runner, self.all['day'], evaluator)

    def loaders(self):
        return list(self.all.values())

    def run(self):
        self.scores = {}
        for name, self.dataloader in self.all.items():  # noqa: B020
            self.scores[name] = super().run()
        return self.scores


def day_and_night(data, tmp_path, loop, container=dict):
    cfg = flower_config(data, tmp_path, workers=1, samples=(8, 10), test=[dict(type='CenterCrop', crop_size=32)])  # fmt: skip
    night = cfg.val_dataloader.copy()
    night.dataset = {**night.dataset, 'indices': [0, 1, 2, 149]}
    loaders = dict(day=cfg.val_dataloader, night=night)
    cfg.val_dataloader = loaders if container is dict else list(loaders.values())
    cfg.val_cfg, cfg.optim_wrapper.optimizer.lr = dict(type=loop), 0
    cfg.model.backbone, cfg.train_cfg.max_epochs = dict(type='AnyBands'), 2
    return cfg


@pytest.mark.parametrize(
    ('loop', 'container', 'names'),
    [('EachInTurn', dict, ['val.day', 'val.night']), ('LoopOfLoops', list, ['val.0', 'val.1'])],
)
def test_each_set_gets_its_own_score(data, tmp_path, loop, container, names):
    cfg, watches = day_and_night(data, tmp_path, loop, container), (Watch(), Watch())
    stock, ours = build(cfg, watches[1], stock_runner=True), build(cfg, watches[0])
    stock.model.load_state_dict(ours.train().state_dict())
    assert ours.val_loop.scores == stock.val()
    for mine, theirs in zip(*(one.inputs(False)[-3:] for one in watches), strict=True):
        torch.testing.assert_close(mine, theirs)
    loaders = ours.val_loop.loaders()
    assert [one.options.name for one in loaders if isinstance(one, Loader)] == names
    assert all(one.ring.slot_bytes for one in loaders), 'the worker guard has seen each'
    assert all(f'where each step of {name} runs' in log_of(ours) for name in names)


def test_the_commands_look_at_each(data, tmp_path, capsys):
    day_and_night(data, tmp_path, 'EachInTurn').dump(tmp_path / 'two.py')
    picture = ['-o', str(tmp_path / 'worst.png'), '-n', '2', '--phase', 'val']
    for command in (['doctor'], ['verify', *picture]):
        assert not cli.main([*command, str(tmp_path / 'two.py')]), capsys.readouterr().out
        assert {'val.day', 'val.night'} <= set(capsys.readouterr().out.replace(':', ' ').split())


class InTurn:
    """A loader of the user's, over several."""

    def __init__(self, loaders):
        self.loaders, self.dataset = loaders, loaders[0].dataset

    def __len__(self):
        return sum(map(len, self.loaders))

    def __iter__(self):
        return itertools.chain.from_iterable(zip(*self.loaders, strict=True))


@LOOPS.register_module()
class TwoSources(IterBasedTrainLoop):
    def __init__(self, runner, dataloader, **options):
        built = [runner.build_dataloader(dataloader=one, seed=runner.seed) for one in dataloader]
        super().__init__(runner, InTurn(built), **options)


def test_a_training_with_two_loaders_in_an_object_of_its_own(data, tmp_path):
    steps = [bright_crop(), dict(type='Resize', scale=32)]
    cfg = flower_config(data, tmp_path, steps, steps, samples=(8, 3), randomness=dict(seed=None))
    other = cfg.train_dataloader.copy()
    other.dataset = {**other.dataset, 'indices': list(range(8))}
    cfg.train_dataloader = [cfg.train_dataloader, other]
    cfg.train_cfg = dict(type='TwoSources', max_iters=2, val_interval=2)
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2))
    (runner := build(cfg)).train()
    assert 'in train: 16 images' in log_of(runner) and 'in val: 3 images' in log_of(runner)
    (resumed := build(cfg)).resume(str(tmp_path / 'iter_2.pth'))
    assert [one.sampler.seed for one in resumed.train_dataloader.loaders] == [runner.seed] * 2
    cfg.gpuaug = dict(batch_alloc=[8])
    with pytest.raises(UsageError, match='batch_alloc needs a training loop'):
        build(cfg).train()


@LOOPS.register_module()
class EditsItsDataset(IterBasedTrainLoop):
    def __init__(self, runner, dataloader, **options):
        dataloader = {**dataloader, 'dataset': {**dataloader.dataset, 'indices': 8}}
        super().__init__(runner, dataloader, **options)
        self.dataloader_iterator = map(dict, self.dataloader_iterator)


def test_a_loops_own_iterator_stays_and_a_loader_that_runs_as_in_stock_is_named(
    data, tmp_path, monkeypatch
):
    limits = dataclasses.replace(Limits.read(), cores=1)
    monkeypatch.setattr(Limits, 'read', lambda: limits)
    monkeypatch.setattr('mmgpuaug.log._said', set())
    cfg = flower_config(data, tmp_path, workers=2, val_dataloader=None, val_cfg=None, val_evaluator=None)  # fmt: skip
    cfg.train_cfg = dict(type='EditsItsDataset', max_iters=1)
    (runner := build(cfg)).train()
    assert runner.iter == 1 and 'num_workers 2 -> ' in log_of(runner)
    runner.train_loop.dataloader_iterator = None  # which ends its workers
    cfg.test_dataloader.dataset.type = 'ImageListDataset'
    for _ in range(2):  # as a hook would in each epoch
        runner.build_dataloader(cfg.test_dataloader, 1)
    said = re.findall(r'a dataloader of (\w+) runs as in stock', log_of(runner))
    assert said == ['CustomDataset', 'ImageListDataset']


class Reversed(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class OwnLoaders(GpuAugRunner):
    def build_dataloader(self, dataloader, **options):
        loader = super().build_dataloader(dataloader, **options)
        is_val = not loader.sampler.shuffle
        return Reversed(loader.dataset, 2, collate_fn=loader.collate_fn) if is_val else loader


def test_a_runner_that_builds_its_own_loaders_keeps_them(data, tmp_path, recwarn):
    cfg = flower_config(data, tmp_path, samples=(8, 4), **{'train_dataloader.num_workers': 999})
    runner, watch = OwnLoaders.from_cfg(cfg), Watch()
    assert isinstance(runner.train_dataloader, Loader)
    assert not [one for one in recwarn if '999 worker' in str(one.message)], 'none has started'
    runner.register_hook(watch)
    runner.val()
    assert [one.sample_idx for one in watch.samples(False)] == [2, 3, 0, 1]
