"""Images a second through a real Runner: its loop, its hooks, its optimizer and its workers."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Iterator, Mapping
from statistics import median, median_low
from typing import Any

import torch
from mmengine import Config
from mmengine.runner import Runner

from ..compat import pytorch
from ..engine.config_tree import detached
from ..engine.inspection import loader_of, quiet_runner
from ..errors import UsageError
from ..guards.parts import preprocessor_of
from ..tuning.caching import settle
from ..tuning.limits import Limits
from .routes import STOCK, Route
from .sampling import batches_of
from .stopwatch import Speed, Stopwatch, TimeIsUp, stretch
from .timing import frozen_heap

MODEL_ALONE = 'model alone'
_LONGEST_WARM_UP = 4  # batches
_SETTINGS = {
    'train': ('train_dataloader', 'train_cfg', 'optim_wrapper', 'param_scheduler'),
    'val': ('val_dataloader', 'val_cfg', 'val_evaluator'),
    'test': ('test_dataloader', 'test_cfg', 'test_evaluator'),
}


def with_model_alone(routes: Mapping[str, Route]) -> dict[str, Route]:
    """``routes``, after one that has no data path: the rate that none of them can beat."""
    stock = routes[STOCK]
    return {MODEL_ALONE: stock._replace(feed=functools.partial(_one_batch, stock.cfg)), **routes}


def speeds(routes: Mapping[str, Route], phase: str, batches: int, rounds: int) -> dict[str, Speed]:
    """Medians over ``rounds``. In each, the routes take turns, with a new Runner and workers."""
    turns: dict[str, list[Speed]] = {name: [] for name in routes}
    with frozen_heap():
        for _, (name, route) in itertools.product(range(rounds), routes.items()):
            turns[name].append(_turn(route, phase, batches))
            gc.collect()  # a Runner is full of cycles, and holds its model and its feed
    return {name: _median(found) for name, found in turns.items()}


def _median(turns: list[Speed]) -> Speed:
    rates, process, workers, counts = zip(*turns, strict=True)
    return Speed(median(rates), median(process), median(workers), median_low(counts))


def _turn(route: Route, phase: str, batches: int) -> Speed:
    cfg = _only(route.cfg, phase)
    _set_loader(cfg[f'{phase}_dataloader'], batches, loads=route.feed is None)
    with quiet_runner(cfg, route.runner_class, 'ERROR') as runner:
        if route.feed is not None:
            feed = route.feed(runner, phase)
            preprocessor_of(runner).forward = lambda *_, **__: next(feed)
        elif phase == 'val':
            settle({phase: runner.val_dataloader}, {}, Limits.read(), repeated=True)
        runner.register_hook(Stopwatch(batches))
        try:
            getattr(runner, phase)()
            if phase != 'train':  # these loops have one epoch, which was the warm-up
                pytorch.sampler_of(getattr(runner, f'{phase}_dataloader')).set_epoch(1)
                getattr(runner, phase)()
        except TimeIsUp as end:
            _stop_workers(getattr(runner, f'{phase}_loop'))
            return end.args[0]
    raise UsageError(f'The {phase} loop ended before it could be timed. Does a hook stop it?')


def _stop_workers(loop: Any) -> None:
    """Left to the cycle collector, each worker takes five seconds to stop."""
    pytorch.reconfigure_loader(loop.dataloader)
    loop.dataloader_iterator = None


def _only(cfg: Config, phase: str) -> Config:
    """A config that runs ``phase`` alone, for as long as it is timed, and saves no checkpoint."""
    cfg = detached(cfg)
    cfg.update({key: None for other in _SETTINGS if other != phase for key in _SETTINGS[other]})
    hooks = dict(checkpoint=None, sampler_seed=dict(type='DistSamplerSeedHook'))
    cfg.default_hooks = {**(cfg.get('default_hooks') or {}), **hooks}
    loop = cfg.get('train_cfg') or {}
    for key, least in (('max_epochs', 2), ('max_iters', 100_000)):
        if key in loop:
            loop[key] = max(loop[key], least)
    return cfg


def _set_loader(loader: Any, batches: int, loads: bool) -> None:
    """A short epoch to warm up, then a long one on the same samples."""
    size = loader['batch_size']
    warm_up = min(batches + 1, _LONGEST_WARM_UP)
    skipped, timed = stretch(batches, loader['num_workers'], loader.get('prefetch_factor'))
    length = 4 * (skipped + timed)
    loader['sampler'] = dict(type='BenchSampler', samples=size * warm_up, length=size * length)
    loader['pin_memory'] = loads and torch.cuda.is_available() and loader.get('pin_memory', True)
    loader.pop('num_batch_per_epoch', None)
    if not loads:
        loader['batch_sampler'] = dict(type='BenchEmptyBatches', drop_last=False)
        loader.update(num_workers=0, drop_last=False, collate_fn=dict(type='bench_empty_collate'))
    pytorch.drop_idle_worker_options(loader)


def _one_batch(cfg: Config, runner: Runner, phase: str) -> Iterator[dict]:
    key = f'{phase}_dataloader'
    changes = batches_of(runner.cfg[key]['batch_size'], 1)
    changes['collate_fn'] = cfg[key].get('collate_fn', dict(type='pseudo_collate'))
    loader = loader_of(runner, phase, num_workers=0, **changes)
    prepared = preprocessor_of(runner)(next(iter(loader)), phase == 'train')
    return itertools.repeat(prepared)
