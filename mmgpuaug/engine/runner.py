"""The runner that turns everything on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from fractions import Fraction
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.model import BaseTTAModel
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from .. import log
from ..compat import openmmlab, pytorch
from ..errors import UsageError, printable, type_name
from ..files import LoadOptions
from ..files.tensors import shared_bytes
from ..guards.caching import CacheHook
from ..guards.decoder import DecoderHook
from ..guards.parts import device_of, loaders_of, our_loaders, preprocessor_of
from ..lazy import ReadOptions
from ..lazy.run import host_kernels
from ..loader import Batch, Loader, LoaderOptions, key_of, phase_of
from ..preprocessor import PlanPreprocessor
from ..preprocessor.building import lookup, nested_steps, unknown_transform
from ..preprocessor.columns import for_sending
from ..preprocessor.moment import moment
from ..tuning.decoder import settle_explicit
from ..tuning.limits import Limits
from . import checkpoints, config_tree
from .hooks import LoopKeysHook, ModelCropHook, SkippedFilesHook
from .options import Options
from .setup import Setup
from .sharing import SharedSteps
from .uneven import LossWeightHook, UnevenBatchSampler

_REWRITTEN = (
    'model', 'data_preprocessor', 'custom_hooks', 'val_evaluator', 'test_evaluator',
    'train_dataloader', 'val_dataloader', 'test_dataloader',
)  # fmt: skip


@RUNNERS.register_module()
class GpuAugRunner(Runner):
    """mmengine's Runner, with the pixel work on the model's device, and the guards.

    Its options are the config's ``gpuaug`` key. The steps stay in ``dataset.pipeline``, and the
    config that it dumps and stores in checkpoints is the one that it was given.

    Example:
        >>> runner_type = 'GpuAugRunner'
        >>> gpuaug = dict(decode='device', workers=dict(policy='warn'))
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        typed = kwargs.get('cfg') or {}
        self.options, self._setup = Options.of(typed), None
        # Only parts that ``from_cfg`` has taken from the config are ours to rewrite.
        if kwargs.get('model') is not None and kwargs['model'] is typed.get('model'):
            self._setup = Setup(typed)
            kwargs.update({key: self._setup.cfg.get(key) for key in _REWRITTEN})
        self._shared, self._trains = SharedSteps(), False
        # A subclass may have its own ``build_dataloader``, so ours is put round that one.
        self._build_stock_loader = self.build_dataloader
        self.__dict__['build_dataloader'] = self._build_other_loader
        # The workers of training count here the bad files that they skip.
        self._skipped = shared_bytes(64 * torch.int64.itemsize).view(torch.int64)
        openmmlab.mend_retrieval_metrics()
        openmmlab.mend_hue()
        super().__init__(*args, **kwargs)
        self.message_hub.update_info('seed', self.seed)
        for hook in (*self.options.guards(), ModelCropHook()):
            if not any(type(other) is type(hook) for other in self.hooks):  # from custom_hooks
                self.register_hook(hook)
        skipped = SkippedFilesHook(self._skipped)
        for hook in (skipped, LoopKeysHook(), CacheHook(), DecoderHook(), self._shared):
            self.register_hook(hook)
        if self.options.batch_alloc:
            self.register_hook(LossWeightHook())
        if self._setup is not None:
            for name, fault in self._setup.faults.items():
                log.warn(f'{key_of(name)} will fail when it is built: {fault}')

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> GpuAugRunner:
        return super().from_cfg(config_tree.detached(cfg))

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not is_distributed() and get_device() == 'cpu':
            openmmlab.init_dist_on_cpu(self.launcher, env_cfg.get('dist_cfg', {}))
        super().setup_env(env_cfg)

    def build_model(self, model: Any) -> nn.Module:
        built = super().build_model(model)
        if getattr(type(built), 'test_step', None) is BaseTTAModel.test_step:
            built.test_step = partial(_without_reading, built.test_step)
        return built

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == 'cpu':
            unused = self.cfg.get('find_unused_parameters', False)
            model_wrapper_cfg = openmmlab.cpu_wrapper_cfg(model_wrapper_cfg, unused)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_train_loop(self, loop: Any) -> Any:
        return self._with_our_loaders('train', partial(super().build_train_loop, loop))

    def build_val_loop(self, loop: Any) -> Any:
        return self._with_our_loaders('val', partial(super().build_val_loop, loop))

    def build_test_loop(self, loop: Any) -> Any:
        return self._with_our_loaders('test', partial(super().build_test_loop, loop))

    def _with_our_loaders(self, phase: str, build_loop: Callable[[], Any]) -> Any:
        """Build a loop, which gets a Loader of ours for each of its phase's dataloaders.

        So a loop of the user's gets its config as in stock, and may have any number of loaders.
        """
        unbuilt = config_tree.loaders_in(openmmlab.loader_config(self, phase), phase)
        given: WeakValueDictionary[str, Loader] = WeakValueDictionary()

        def build(
            dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False, **others: Any
        ) -> Any:
            arguments = dict(seed=seed, diff_rank_seed=diff_rank_seed, **others)
            name = config_tree.take_name(unbuilt, dataloader)
            if name is None:
                return self._build_other_loader(dataloader, **arguments)
            loader = self.build_loader(dataloader, name, arguments)
            if isinstance(loader, Loader):
                given[name] = loader
            return loader

        with pytorch.replaced(self, 'build_dataloader', build):
            loop = build_loop()
        if given:  # our hooks look for them in the loop, which may keep them in objects of its own
            vars(loop).setdefault('gpuaug_loaders', list(given.values()))
        return loop

    def _build_other_loader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """One that a hook or a loop asks for. What its batches are for is not known."""
        if isinstance(dataloader, Mapping):
            log.warn_once(
                f'a dataloader of {type_name(dataloader.get("dataset"))} runs as in stock, with '
                'every step in its workers. Steps move only in one that a loop builds in its '
                "__init__, once, with the dataset as the config's *_dataloader key has it."
            )
        return self._build_stock_loader(dataloader, *args, **kwargs)

    @property
    def built_cfg(self) -> Config:
        """The config that its parts are built from: ``cfg`` with our preprocessor and metrics."""
        return self._setup.cfg if self._setup else self.cfg

    def build_loader(self, config: Mapping, name: str, arguments: Mapping | None = None) -> Any:
        """A dataloader of the config, as a Loader of ours, unless a subclass builds another kind.

        Args:
            arguments: Those of ``build_dataloader``. By default it is seeded as a loop's.
        """
        if self._setup is not None and name in self._setup.faults:
            raise self._setup.faults[name]
        differ = openmmlab.ranks_have_own_seeds(self)
        arguments = arguments or dict(seed=self.seed, diff_rank_seed=differ)
        try:
            loader = self._our_loader(dict(config), name, arguments)
        except KeyError:
            self._check_steps(config, name)
            raise
        if not isinstance(loader, Loader):
            log.warn(f'{key_of(name)} is a {type(loader).__name__}, so its steps run as in stock.')
            return loader
        loader.prepare()  # so that a fault in its networks shows before the run starts
        self._shared.remember(config['dataset'], loader, self.cfg.get('default_scope'))
        settle_explicit(loader)
        return loader

    def _our_loader(self, config: dict, name: str, arguments: Mapping) -> Any:
        config['dataset'] = self._shared.put_into(config['dataset'])
        guard = self.options.workers if isinstance(self.options.workers, Mapping) else {}
        auto = 'auto' in (config.get('num_workers'), guard.get('num_workers'))
        if auto:
            config['num_workers'] = Limits.read().cores
        pytorch.drop_idle_worker_options(config)
        config['pin_memory'] = device_of(self).type != 'cpu' and config.get('pin_memory', True)
        shares = self.options.batch_alloc if name == 'train' else None
        if shares:
            self._share_batches(config, shares)
            seed = arguments['seed']
            if arguments['diff_rank_seed'] and seed is not None:  # the ranks cut up one order
                arguments = {**arguments, 'seed': seed - self.rank, 'diff_rank_seed': False}
        with warnings.catch_warnings():
            # The guard has yet to set the number of workers. torch says this again when they start.
            warnings.filterwarnings('ignore', 'This DataLoader will create')
            stock = self._build_stock_loader(config, **arguments)
            if type(stock) is not DataLoader:  # ours would leave out whatever its class adds
                return stock
            loader = Loader(stock, self._loader_options(name))
        openmmlab.outlast_passes(stock.sampler)
        if shares:
            pytorch.reconfigure_loader(loader, batch_size=_mean_share(shares))
        if auto:
            loader.auto_workers = True  # type: ignore[attr-defined]
        return loader

    def _loader_options(self, name: str) -> LoaderOptions:
        options, setup = self.options, self._setup
        preprocessor = preprocessor_of(self)
        hindrance = (
            setup.hindrance if setup else '' if options.offload else 'gpuaug.offload is False'
        )
        if not hindrance and not isinstance(preprocessor, PlanPreprocessor):
            hindrance = f'the model uses {type(preprocessor).__name__}'
        load = LoadOptions(
            max_pixels=options.max_pixels,
            reads_in_flight=options.reads_in_flight,
            skip=options.on_bad_file == 'skip',
            skipped=self._skipped if phase_of(name) == 'train' else None,
        )
        kernels = getattr(preprocessor, 'kernels', 'auto')
        return LoaderOptions(
            name,
            device_of(self),
            partial(moment, name, self.message_hub),
            load,
            # Kernels that were asked for by name make every pixel.
            ReadOptions(resamples=kernels in ('auto', 'cpu')),
            options.cache_size(),
            options.decode,
            new_kernels=getattr(preprocessor, 'new_kernels', host_kernels),
            fast_kernels=not hindrance and kernels != 'reference',
            prefetch=options.prefetch,
            hindrance=hindrance,
            hashes=any(
                s.needs_pixel_hash(True) for s in getattr(preprocessor, 'pausing_steps', ())
            ),
            ignore=getattr(preprocessor, 'seg_pad_val', 255),
            resume=getattr(preprocessor, 'resume', None),
            cache_dir=options.cache_folder(),
            send=for_sending,
            has_head=config_tree.library_of(self.cfg) != 'mmpretrain',
            shares_plans=device_of(self).type == 'cpu' and kernels in ('auto', 'cpu'),
            built=self._shared.built,
        )

    def scale_lr(self, *args: Any, **kwargs: Any) -> None:
        shares = self.options.batch_alloc
        with openmmlab.scaling_lr_by(self, _mean_share(shares)) if shares else nullcontext():
            super().scale_lr(*args, **kwargs)

    def train(self) -> nn.Module:
        self._trains = True
        try:
            return super().train()
        finally:
            self._trains = False
            self._stop_loading()

    def _stop_loading(self) -> None:
        """End the prefetcher's thread and the persistent workers, which the loops would keep.

        Left to the cycle collector, each worker takes five seconds to stop.
        """
        for loader in our_loaders(self).values():
            loader.close()

    def resume(self, *args: Any, **kwargs: Any) -> None:
        fresh = self.seed
        super().resume(*args, **kwargs)
        self.message_hub.update_info('seed', self.seed)  # the checkpoint has rank 0's
        differ = openmmlab.ranks_have_own_seeds(self)
        if differ and not self.options.batch_alloc:
            return
        own = self.rank * differ
        for loader in loaders_of(self, 'train').values():
            openmmlab.reseed_loader(loader, fresh - own, self.seed - own)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        weights = checkpoints.Weights(self.model)
        with openmmlab.reading_checkpoints_with(checkpoints.read_with):
            checkpoint = super().load_checkpoint(filename, *args, **kwargs)
        if weights.are_untouched_by(checkpoint):
            problem = (
                f'No weight in {printable(filename)} fits the model, which stays untrained. Check '
                "that it is this model's checkpoint; a backbone's goes in model.backbone.init_cfg."
            )
            if not self._trains:  # its scores would pass for the checkpoint's
                raise UsageError(problem)
            log.warn(problem)
        return checkpoint

    def _check_steps(self, config: Mapping, name: str) -> None:
        scope = self.cfg.get('default_scope')
        for site in config_tree.sites(config.get('dataset'), f'{key_of(name)}.dataset'):
            for step in nested_steps(site.steps):
                if isinstance(step, Mapping) and 'type' in step and not lookup(step, scope=scope):
                    raise UsageError(f'{site.path}: {unknown_transform(step)}')

    def _share_batches(self, config: dict, shares: Any) -> None:
        if config.get('batch_sampler') is not None:
            raise UsageError(
                "gpuaug.batch_alloc replaces train_dataloader's batch_sampler; remove it."
            )
        drop_last = config.pop('drop_last', False)
        config.setdefault('batch_size', 1)
        config['batch_sampler'] = dict(type=UnevenBatchSampler, shares=shares, drop_last=drop_last)


def _mean_share(shares: Sequence[int]) -> Fraction:
    """``auto_scale_lr`` and ``PreciseBNHook`` multiply a batch size by the number of ranks."""
    return Fraction(sum(shares), len(shares))


def _without_reading(test_step: Callable, batch: Any) -> Any:
    """A model of test-time views takes a batch apart, which would finish the pixels."""
    return test_step(batch.unmade() if isinstance(batch, Batch) else batch)
