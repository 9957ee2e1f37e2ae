"""The runner that turns everything on."""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Generator, Mapping
from fractions import Fraction
from typing import Any

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.registry import RUNNERS
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from .. import compat, log
from ..errors import UsageError
from ..guards.limits import Limits
from ..guards.memory import device_of, unwrapped
from ..loading import LoadOptions, PackRawInputs, leaf_datasets, upgrade_loaders
from ..loading.staging import device_decoder
from ..transforms.pipeline import lookup, model_crops, nested_steps, unknown_transform
from . import config_tree
from .class_names import ClassNamesHook
from .hooks import SkippedFilesHook
from .offload import format_report, offload_with_report
from .options import Options
from .prefetch import EndOfSkipHook, PrefetchLoader
from .uneven import LossWeightHook, UnevenBatchSampler


@RUNNERS.register_module()
class GpuAugRunner(Runner):
    """mmengine's Runner, with the pipelines on the device, prefetch and the guards.

    Its options are the config's ``gpuaug`` key. The config that it dumps is the offloaded one.

    Example:
        >>> runner_type = 'GpuAugRunner'
        >>> gpuaug = dict(decode='device', workers=dict(policy='warn'))
    """

    _train_dataloader: Any
    _val_dataloader: Any
    _test_dataloader: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.options = Options.of(kwargs.get('cfg') or {})
        self._skipped = torch.zeros(64, dtype=torch.int64).share_memory_()
        compat.mend_retrieval_metrics()
        super().__init__(*args, **kwargs)
        for guard in self.options.guards():
            if not any(type(hook) is type(guard) for hook in self.hooks):  # from custom_hooks
                self.register_hook(guard)
        self.register_hook(SkippedFilesHook(self._skipped))
        self.register_hook(ClassNamesHook())
        if self.options.batch_alloc:
            self.register_hook(LossWeightHook())

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> GpuAugRunner:
        cfg, rows = offload_with_report(cfg)
        runner = super().from_cfg(cfg)
        log.info(f'where each step runs:\n{format_report(rows)}')
        return runner

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not is_distributed() and get_device() == 'cpu':
            compat.init_dist_on_cpu(self.launcher, env_cfg.get('dist_cfg', {}))
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == 'cpu':
            unused = self.cfg.get('find_unused_parameters', False)
            model_wrapper_cfg = compat.cpu_wrapper_cfg(model_wrapper_cfg, unused)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):
            self._train_dataloader = self.build_loader(self._train_dataloader, 'train')
            for hook in self.hooks:  # SwitchRecipeHook has built its pipelines already
                schedule = getattr(hook, 'schedule', None)
                for recipe in schedule.values() if isinstance(schedule, Mapping) else ():
                    if isinstance(recipe, Mapping) and 'train_pipeline' in recipe:
                        self._prepare(recipe['train_pipeline'], 'train', self._train_dataloader)
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):
            self._val_dataloader = self.build_loader(self._val_dataloader, 'val')
        return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):
            self._test_dataloader = self.build_loader(self._test_dataloader, 'test')
        return super().build_test_loop(loop)

    def build_loader(self, config: Any, phase: str) -> Any:
        """The dataloader of a phase, with our load step and prefetch. A built one is left alone."""
        if not isinstance(config, Mapping):
            return config
        config, device = dict(config), device_of(self)
        self._check_steps(config, phase)
        auto = config.get('num_workers') == 'auto'
        if auto:
            config['num_workers'] = Limits.read().cores
        compat.settle_worker_options(config)
        config['pin_memory'] = device.type != 'cpu' and config.get('pin_memory', True)
        shares = self.options.batch_alloc if phase == 'train' else None
        if shares:
            self._share_batches(config, shares)
        differ = self._randomness_cfg.get('diff_rank_seed', False) and not shares
        seed = (
            self.seed - self.rank
            if shares and self._randomness_cfg.get('diff_rank_seed')
            else self.seed
        )
        loader = self.build_dataloader(config, seed=seed, diff_rank_seed=differ)
        if shares:  # auto_scale_lr and PreciseBNHook multiply this by the number of ranks
            vars(loader)['batch_size'] = Fraction(sum(shares), len(shares))
        if auto:
            loader.auto_workers = True
        for dataset in leaf_datasets(loader.dataset):
            self._prepare(dataset.pipeline, phase, loader)
        return PrefetchLoader.of(loader, device, self.options.prefetch)

    def train(self) -> nn.Module:
        try:
            return super().train()
        finally:
            self._stop_loading()

    def _stop_loading(self) -> None:
        """End the prefetcher's thread and the persistent workers, which the loops would keep.

        Left to the cycle collector, each worker takes five seconds to stop.
        """
        iterator: Any = getattr(self._train_loop, 'dataloader_iterator', None)
        if isinstance(getattr(iterator, '_iterator', None), Generator):
            iterator._iterator.close()
        for loop in (self._train_loop, self._val_loop):
            loader = getattr(loop, 'dataloader', None)
            if isinstance(loader, DataLoader):
                loader._iterator = None

    def resume(self, *args: Any, **kwargs: Any) -> None:
        super().resume(*args, **kwargs)
        self.message_hub.update_info('seed', self.seed)  # the checkpoint has rank 0's
        loader, differ = self.train_dataloader, self._randomness_cfg.get('diff_rank_seed', False)
        if isinstance(loader, DataLoader) and not (differ and not self.options.batch_alloc):
            compat.reseed_loader(loader, self.seed - self.rank * differ)
        if isinstance(loader, PrefetchLoader) and isinstance(self.train_loop, IterBasedTrainLoop):
            loader.skip = self.iter
            self.register_hook(EndOfSkipHook())

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        if '://' not in filename and not os.path.isfile(os.path.expanduser(filename)):
            raise UsageError(f'The checkpoint {filename} is no file. Check load_from or --resume.')
        compat.allow_mmengine_checkpoints()
        weights = list(self.model.parameters())
        versions = [weight._version for weight in weights]  # every write to a tensor counts up
        try:
            checkpoint = super().load_checkpoint(filename, *args, **kwargs)
        except (pickle.UnpicklingError, EOFError, KeyError, OSError, RuntimeError) as error:
            if not _raised_in_torch_load(error):
                raise
            raise UsageError(
                f'{filename} cannot be read as a checkpoint: it is damaged, is another kind of '
                f"file, or holds objects that torch's safe loading refuses. torch said: {error}"
            ) from error
        if weights and versions == [weight._version for weight in weights]:
            raise UsageError(
                f'No weight in {filename} fits the model, which would stay untrained. Check that '
                "it is this model's checkpoint; a backbone's goes in model.backbone.init_cfg."
            )
        return checkpoint

    def _check_steps(self, config: dict, phase: str) -> None:
        scope = self.cfg.get('default_scope')
        for site in config_tree.sites(config.get('dataset'), f'{phase}_dataloader.dataset'):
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

    def _prepare(self, pipeline: Any, phase: str, loader: DataLoader) -> None:
        options = self.options
        on_device = options.decode == 'device' and device_decoder() is not None
        skipped = self._skipped if phase == 'train' else None
        skip = options.on_bad_file == 'skip'
        upgrade_loaders(pipeline, LoadOptions(on_device, options.max_pixels, skip, skipped))
        if not getattr(getattr(unwrapped(self), 'data_preprocessor', None), 'crops', None):
            for step in getattr(pipeline, 'transforms', ()):
                if isinstance(step, PackRawInputs):
                    step.digest = False  # only a box cache reads the hash
        for crop in model_crops([pipeline]) if loader.num_workers else ():
            crop.keep_only_boxes()
            if not len(crop.store):
                raise UsageError(
                    f'{crop.name} stays in the workers of {phase}_dataloader, and its cache '
                    f'{crop.cache_file} has no boxes. Run `python -m mmgpuaug crop CONFIG` first.'
                )


def _raised_in_torch_load(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename == torch.serialization.__file__ for frame in frames)
