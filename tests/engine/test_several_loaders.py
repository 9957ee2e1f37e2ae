"""A loop of the user's may have any number of dataloaders."""

import pytest
import torch
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, ValLoop

from mmgpuaug import cli
from mmgpuaug.loader import Loader

from ..support import Watch, build, flower_config, log_of


@LOOPS.register_module()
class LoopOfLoops(BaseLoop):
    """Has no `dataloader` of its own."""

    def __init__(self, runner, dataloader, evaluator):
        self._runner = runner
        named = dataloader.items() if isinstance(dataloader, dict) else enumerate(dataloader)
        self.loops = {name: ValLoop(runner, one, evaluator) for name, one in named}

    def loaders(self):
        return [loop.dataloader for loop in self.loops.values()]

    def run(self):
        self.scores = {name: loop.run() for name, loop in self.loops.items()}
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
