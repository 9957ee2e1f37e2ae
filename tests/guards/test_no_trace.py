"""With nothing wrong, a run is the same with the guards as without, and they run no user's code."""

import os
import socket
import zipfile
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine import fileio
from mmengine.registry import TRANSFORMS

from mmgpuaug.guards import WorkerGuardHook
from mmgpuaug.plan.randomness import RandomState

from ..files.test_backends import register_backend  # noqa: F401
from ..support import Watch, build, flower_config, hook, log_of
from .test_workers import RESIZE, ROOMY, guarded

OFF = dict(workers=False, validation=False, memory_log=False, cache=False, decode='worker')
EVENTS = []  # a worker adds to its own copy


class ZipBackend(fileio.BaseStorageBackend):
    """Forked processes that share one open ZipFile also share its position."""

    archive = None

    def __init__(self, path):
        self.path = path

    def get(self, name):
        EVENTS.append(('read', name))
        ZipBackend.archive = ZipBackend.archive or zipfile.ZipFile(self.path)
        return ZipBackend.archive.read(os.path.basename(name))

    get_text = get


class Shelf(Mapping):
    """Like an HDF5 or an .npz file, it reads whatever is asked of it."""

    def __getitem__(self, key):
        EVENTS.append(('shelf', key))

    def __iter__(self):
        return iter('ab')

    def __len__(self):
        return 2


class Proxy:
    """Like a lazy client, it connects when anything is asked of it."""

    def __getattribute__(self, name):
        EVENTS.append(('proxy', name))
        return object.__getattribute__(self, name)


@TRANSFORMS.register_module()
class Remembers:
    """Its result depends on how many samples its process has seen."""

    def __init__(self):
        self.seen, self.held = 0, [Shelf(), Proxy()]

    def __call__(self, results):
        EVENTS.append(('step', results['img_path']))
        self.seen += 1
        return {**results, 'gt_label': self.seen % 5}


def outcome(cfg, *hooks, machine=ROOMY, **options):
    """The events of the training process, its random states, and what the model got and became."""
    states, watch = [], Watch()

    def note(name):
        return lambda *_: (EVENTS.append((name,)), states.append(RandomState.now()))

    points = ('before_train_iter', 'after_train_iter', 'before_val_iter', 'after_val_iter')
    notes = hook(**{name: note(name) for name in (*points, 'before_train_epoch', 'after_train')})
    EVENTS.clear()
    ZipBackend.archive = None
    runner = guarded(cfg, machine, notes, watch, *hooks, **options)
    assert 'could not measure' not in log_of(runner)
    labels = [[one.gt_label for one in samples] for _, _, samples in watch.batches]
    inputs = [inputs for _, inputs, _ in watch.batches]
    return list(EVENTS), states, (inputs, labels, runner.model.state_dict())


def assert_alike(first, second):
    assert first[0] == second[0]
    np.testing.assert_equal(first[1], second[1])
    torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)


def with_dropout(data, tmp_path, **options):
    """Its steps draw, and so does its model, so any stray draw shows."""
    steps = [dict(type='Remembers'), dict(type='RandomResizedCrop', scale=32)]
    cfg = flower_config(data, tmp_path, steps, [steps[0], RESIZE], samples=(16, 8), **options)
    cfg.model.head.update(type='StackedLinearClsHead', mid_channels=[8], dropout_rate=0.5)
    return cfg


@pytest.mark.parametrize('workers', [0, 2])
def test_all_guards_on_and_all_off(data, tmp_path, register_backend, workers):  # noqa: F811
    """Validation has no workers, so it opens the archive, after the training's have started."""
    register_backend('zip', ZipBackend)
    cfg = with_dropout(data, tmp_path, **{'train_cfg.max_epochs': 2})
    cfg.train_dataloader.update(num_workers=workers, persistent_workers=workers > 0)
    backend = dict(backend='zip', path=str(tmp_path / 'all.zip'))
    with zipfile.ZipFile(backend['path'], 'w') as archive:
        for path in (data / 'flowers').glob('*/*/*.jpg'):
            archive.write(path, path.name)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.pipeline[0] = dict(type='LoadImageFromFile', backend_args=backend)
    on, stock = outcome(cfg), outcome(cfg, stock_runner=True)
    cfg.gpuaug = OFF
    assert_alike(on, outcome(cfg))
    assert on[0] == stock[0]
    assert sum(event[0] == 'read' for event in on[0]) == 2 * (8 if workers else 24)


def test_workers_that_a_hook_has_started_keep_their_state(data, tmp_path):
    cfg, early = with_dropout(data, tmp_path), dict(before_train=lambda r: list(r.train_dataloader))
    cfg.train_dataloader.update(num_workers=1, persistent_workers=True)
    on = outcome(cfg, hook(**early))
    cfg.gpuaug = OFF
    assert_alike(on, outcome(cfg, hook(**early)))


def test_under_the_stock_runner_an_endless_sampler_loses_no_batch(data, tmp_path):
    """That loop has started its workers before any hook runs."""
    cfg = with_dropout(data, tmp_path)
    cfg.train_dataloader.update(num_workers=1, sampler=dict(type='InfiniteSampler'), batch_size=3)
    cfg.train_cfg = dict(by_epoch=False, max_iters=3)
    off = outcome(cfg, stock_runner=True)
    cfg.custom_hooks = [dict(type='WorkerGuardHook')]
    for machine in (ROOMY, replace(ROOMY, shared_memory=0)):  # the second restarts the worker
        assert_alike(outcome(cfg, machine=machine, stock_runner=True), off)


@TRANSFORMS.register_module()
class Uses:
    """Reads a file, writes a log and talks to a server, all of which were opened beforehand."""

    def __call__(self, results):
        self.log.write(self.table.read(1))
        self.server.sendall(b'?')
        return results


def test_measuring_moves_no_open_file_and_uses_no_connection(data, tmp_path):
    loader = build(flower_config(data, tmp_path, [dict(type='Uses'), RESIZE])).train_dataloader
    step, table, log = loader.dataset.pipeline.transforms[1], tmp_path / 'table', tmp_path / 'log'
    table.write_bytes(bytes(range(200)))
    step.server, peer = socket.socketpair()
    with table.open('rb', 0) as step.table, log.open('wb', 0) as step.log, step.server, peer:
        step.table.seek(7)
        WorkerGuardHook().guard(dict(train=loader), ROOMY)
        assert 'BrokenPipeError' in loader.choices['cache']  # so the step has run that far
        loader.dataset[0]
        assert log.read_bytes() == bytes([7]) and peer.recv(100) == b'?'
