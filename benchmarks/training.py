"""Images a second of real training, by each route and by DALI."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import torch
from mmengine import Config

from mmgpuaug.bench.routes import STOCK, Route, config_routes
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.training import speeds, with_model_alone
from mmgpuaug.tuning.limits import Limits

from . import parts, peers
from .recipes import RECIPES, set_backbone, stock_recipe, views_recipe

NETWORKS = {'light': 'ResNet-50', 'heavy': 'Swin-T'}


def training_speeds(folder: Path, rounds: int) -> Iterator[tuple[str, dict[str, Speed]]]:
    """A title and its table, for each model and recipe that this machine can train."""
    gpu, workers = torch.cuda.is_available(), Limits.read().cores
    batch_size, batches = (256, 32) if gpu else (32, 24)
    for tiny in (False, True) if gpu else (True,):
        for name in RECIPES:
            routes = training_routes(name, folder, batch_size, workers, tiny)
            title = f'{"A tiny model" if tiny else NETWORKS[name]}, {name} recipe'
            yield f'{title}, batch {batch_size}', speeds(routes, 'train', batches, rounds)
    cfg = views_recipe('SimCLR', folder, batch_size)
    if gpu:
        _set_up_for_a_gpu(cfg)
    routes = with_model_alone(config_routes(cfg, 'train', workers))
    yield f'A tiny model, SimCLR, batch {batch_size}', speeds(routes, 'train', batches, rounds)


def training_routes(
    name: str, folder: Path, batch_size: int, workers: int, tiny: bool
) -> dict[str, Route]:
    """The model alone, stock, ours and DALI if it is installed, on one of ``RECIPES``."""
    cfg = stock_recipe(name, folder, batch_size)
    if tiny:
        set_backbone(cfg, dict(type=parts.TinyBackbone.__name__), 32)
    if torch.cuda.is_available():
        _set_up_for_a_gpu(cfg)
    routes = with_model_alone(config_routes(cfg, 'train', workers))
    if peers.has_dali():
        files = sorted(map(str, folder.glob('train/*/*')))
        feed = functools.partial(peers.dali_feed, files, name == 'heavy', workers)
        routes['DALI'] = routes[STOCK]._replace(feed=feed)
    return routes


def _set_up_for_a_gpu(cfg: Config) -> None:
    cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    cfg.env_cfg.cudnn_benchmark = True
    cfg.custom_hooks = [dict(type=parts.ChannelsLastHook.__name__)]
    cfg.gpuaug = dict(channels_last=True)
