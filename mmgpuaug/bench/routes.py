"""The routes that a config's data can take to the model, each as a config of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mmengine import Config
from mmengine.runner import Runner
from mmpretrain.registry import TRANSFORMS

from ..engine import GpuAugRunner, config_tree
from ..engine.config_tree import detached
from ..engine.inspection import loader_names, loader_of, quiet_runner
from ..engine.options import Options
from ..errors import UsageError
from ..files import nvcodec
from ..networks import ViewingStep
from ..tuning.limits import Limits

STOCK, OURS = 'stock', 'mmgpuaug, cache=False'
CACHED, ON_DEVICE = 'mmgpuaug, a later epoch', "mmgpuaug, decode='device'"

# Given a runner and a phase, what the model is to receive, a batch at a time.
Feed = Callable[[Runner, str], Iterator[dict]]


class Route(NamedTuple):
    """A config and its runner. A ``feed`` takes the place of the dataloader and preprocessor."""

    cfg: Config
    runner_class: type[Runner] = GpuAugRunner
    feed: Feed | None = None

    def with_options(self, **options: Any) -> Route:
        """A copy with these ``gpuaug`` options."""
        cfg = detached(self.cfg)
        cfg.gpuaug = {**(cfg.get('gpuaug') or {}), **options}
        return self._replace(cfg=cfg)


def config_routes(cfg: Config, phase: str, workers: int | None = None) -> dict[str, Route]:
    """Stock; ours without the image cache, and with it; and the device's decoder, if installed.

    The dataloader gets the defaults of train.py, and ``workers`` workers unless it asks for none.
    By default it gets as many as it asks for, up to one for each core.
    """
    cfg, key = detached(cfg), f'{phase}_dataloader'
    if not cfg.get(key):
        raise UsageError(f'The config has no {key}; it has {loader_names(cfg)}.')
    cores, asked = Limits.read().cores, cfg[key].get('num_workers', 0)
    asked = cores if asked == 'auto' else min(asked, cores)
    defaults = {**config_tree.loader_defaults(cfg), 'batch_size': 1, 'persistent_workers': True}
    cfg[key] = {**defaults, **cfg[key], 'num_workers': asked and (workers or asked)}
    if isinstance(sizes := cfg[key]['batch_size'], list | tuple):  # mmdet's, one for each dataset
        cfg[key].update(batch_size=max(sizes), batch_sampler=None)

    stock, ours = Route(detached(cfg), Runner), Route(cfg)
    config_tree.anchor_paths(stock.cfg)
    for crop in crop_steps(stock.cfg[key]):  # without the package, its network sees every image
        crop['cache'] = False
    if _needs_the_training_process(cfg, phase):
        stock.cfg[key]['num_workers'] = 0
    options = Options.of(cfg)
    if options.decode == 'device':  # that has a row of its own
        ours = ours.with_options(decode='worker')
    routes = {STOCK: stock, OURS: ours.with_options(cache=False)}
    if options.cache_size() and phase != 'test':
        routes[CACHED] = ours
    if nvcodec.library() is not None:
        routes[ON_DEVICE] = ours.with_options(decode='device')
    return routes


def _needs_the_training_process(cfg: Config, phase: str) -> bool:
    """Whether a step holds a network or uses CUDA, which stock can run only with no workers."""
    with quiet_runner(cfg, level='ERROR') as runner:
        loader = loader_of(runner, phase)
        return any(step.is_network for step in loader.pausing_steps()) or bool(loader.cuda_steps())


def crop_steps(config: Any) -> Iterator[dict]:
    """The configs of the crops and masks that run a network, at any depth of ``config``."""
    if isinstance(config, dict):
        kind = config.get('type') if 'model' in config else None
        kind = TRANSFORMS.get(kind) if isinstance(kind, str) else kind
        if isinstance(kind, type) and issubclass(kind, ViewingStep):
            yield config
        config = list(config.values())
    for item in config if isinstance(config, list | tuple) else ():
        yield from crop_steps(item)
