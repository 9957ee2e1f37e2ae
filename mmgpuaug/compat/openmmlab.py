"""Workarounds for faults in OpenMMLab's packages, and the private names that we need."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import mmcv
import mmengine.runner.runner
import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import InfiniteSampler
from mmengine.dist import init_dist
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler
from mmengine.registry import Registry
from mmengine.runner import BaseLoop
from mmengine.runner.loops import _InfiniteDataloaderIterator
from mmengine.structures import BaseDataElement
from mmpretrain import apis
from mmpretrain.evaluation.metrics import retrieval
from torch.utils.data import DataLoader

from ..errors import UsageError
from .pytorch import replaced, sampler_of

_STORED_METHODS: dict[type, tuple[str, ...]] = {
    HistoryBuffer: ('min', 'max', 'mean', 'current'),
    OneCycleParamScheduler: ('_annealing_cos', '_annealing_linear'),
}


def _stored_method(owner: Any, name: str) -> Any:
    """Stands in for ``getattr`` in a checkpoint, where the real one would let it run any code."""
    if isinstance(owner, type) and name in _STORED_METHODS.get(owner, ()):
        return getattr(owner, name)
    raise UsageError(f'The checkpoint asks for attribute {name!r} of {owner!r}, which is not safe.')


def allow_mmengine_checkpoints() -> None:
    """Let torch's safe loader read mmengine's checkpoints.

    torch loads weights only, and mmengine also stores its log history: HistoryBuffers with NumPy
    arrays and references to their own methods. OneCycleLR's state has such a reference too. The
    entries are added for good, and only where missing, because leaving ``safe_globals()`` would
    also remove entries that the user made.
    onedl-mmengine's loader does just that to ours, so call this again before each load.
    """
    reconstruct, scalar = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    wanted: list[Any] = [*_STORED_METHODS, (_stored_method, 'builtins.getattr')]
    wanted += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdU'}]
    for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):  # NumPy 1 and 2
        wanted += [(reconstruct, f'{module}._reconstruct'), (scalar, f'{module}.scalar')]

    def name(entry: Any) -> str:
        return entry[1] if isinstance(entry, tuple) else f'{entry.__module__}.{entry.__qualname__}'

    present = {name(entry) for entry in torch.serialization.get_safe_globals()}
    torch.serialization.add_safe_globals([entry for entry in wanted if name(entry) not in present])


def init_dist_on_cpu(launcher: str, dist_cfg: dict) -> None:
    """Start a gloo group. Each of mmengine's launchers calls ``torch.cuda.set_device``."""
    with (
        replaced(torch.cuda, 'set_device', lambda _: None),
        replaced(torch.cuda, 'device_count', lambda: 1),
    ):
        init_dist(launcher, **{**dist_cfg, 'backend': 'gloo'})


def cpu_wrapper_cfg(wrapper: dict | None, find_unused_parameters: bool) -> dict:
    """DDP settings for the CPU, where the ``device_ids`` that mmengine passes are an error."""
    default = dict(broadcast_buffers=False, find_unused_parameters=find_unused_parameters)
    return {**(default if wrapper is None else wrapper), 'device_ids': None}


def reseed_loader(loader: DataLoader, fresh: int, seed: int) -> None:
    """With ``seed=None`` a loader is built with a fresh seed before the old one is resumed.

    A sampler that was given a seed of its own keeps that.
    """
    if getattr(sampler := sampler_of(loader), 'seed', None) == fresh:
        sampler.seed = seed
    init = getattr(loader.worker_init_fn, 'original', loader.worker_init_fn)
    if getattr(init, 'keywords', {}).get('seed') == fresh:
        init.keywords['seed'] = seed  # type: ignore[union-attr]


def outlast_passes(sampler: Any) -> None:
    """InfiniteSampler yields from one generator, which the end of any pass would close for good."""
    if isinstance(sampler, InfiniteSampler) and hasattr(sampler, 'indices'):
        sampler.indices = itertools.chain(sampler.indices)


def rewind_samplers(loader: DataLoader) -> None:
    """Undo what an abandoned pass has left in a loader's samplers.

    InfiniteSampler would go on after the indices that it has given. mmdet's batch samplers empty a
    bucket only when they are asked for the next batch, and one that is left full never gives any.
    """
    if isinstance(sampler := sampler_of(loader), InfiniteSampler):
        InfiniteSampler.__init__(sampler, sampler.dataset, sampler.shuffle, sampler.seed)
    batches = loader.batch_sampler
    if any(kind.__module__.startswith('mmdet.') for kind in type(batches).__mro__):
        for bucket in getattr(batches, '_aspect_ratio_buckets', getattr(batches, '_buckets', ())):
            bucket.clear()


def unshared_batch_augments(batch_augments: dict | None) -> dict | None:
    """RandomBatchAugment appends to its ``probs``, so one config cannot be built twice."""
    return copy.deepcopy(batch_augments)


def mend_retrieval_metrics() -> None:
    """They call ``np.in1d``, which NumPy 2.4 has removed. Only their own view of NumPy changes."""
    if not hasattr(retrieval.np, 'in1d'):
        retrieval.np = SimpleNamespace(**vars(np), in1d=lambda a, b: np.isin(a, b).ravel())


class _Turn(float):
    """A hue factor whose multiple wraps round into a byte, as NumPy 1 made it do."""

    def __mul__(self, levels: float) -> int:
        return int(float(self) * levels) % 256


def mend_hue() -> None:
    """On NumPy 2, mmcv's ``adjust_hue`` fails on a negative factor: half of ColorJitter's draws."""

    def adjust_hue(img: np.ndarray, hue_factor: float, backend: str | None = None) -> np.ndarray:
        return mmcv.image.adjust_hue(img, _Turn(hue_factor), backend)

    if mmcv.adjust_hue is mmcv.image.adjust_hue:
        mmcv.adjust_hue = adjust_hue


def stock_folder(name: str, library: str = 'mmpretrain') -> Path:
    """A library's ``configs`` or ``tools``, which ship outside its import path."""
    package = Path(str(importlib.import_module(library).__file__)).parent
    for folder in (package / '.mim' / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise UsageError(f'{package} came without its {name}. Install {library} from its wheel.')


def stock_tool(name: str, library: str = 'mmpretrain') -> ModuleType:
    """One of a library's scripts, as a module."""
    path = stock_folder('tools', library) / f'{name}.py'
    spec = importlib.util.spec_from_file_location(f'{library}_{path.stem}', path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def yielding_entries(registry: Registry) -> set[type]:
    """The classes whose names in ``registry`` a later class may take. mmengine would refuse it."""
    entries: set[type] = set()
    register = registry._register_module

    def or_replace(module: Any, module_name: Any = None, force: bool = False) -> None:
        name = module_name or getattr(module, '__name__', '')
        taken = [registry.module_dict.get(n) for n in ([name] if isinstance(name, str) else name)]
        register(module, module_name, force or any(one in entries for one in taken))

    registry._register_module = or_replace
    return entries


def build_inferencer_pipelines_with(adapt: Callable[[Any, Any, Callable], Any]) -> None:
    """Let ``adapt`` make an inferencer's pipeline, from its config, its model and stock's builder.

    An inferencer builds no Runner, and tells its steps nothing of its device.
    """
    for cls in (
        apis.ImageClassificationInferencer,
        apis.FeatureExtractor,
        apis.ImageRetrievalInferencer,
    ):

        @functools.wraps(cls._init_pipeline)
        def build(self: Any, cfg: Any, stock: Callable = cls._init_pipeline) -> Any:
            return adapt(cfg, self.model, functools.partial(stock, self))

        cls._init_pipeline = build


def dataset_meta_of(model: Any) -> Mapping:
    """What mmpretrain's ``get_model`` has kept of a checkpoint's ``dataset_meta``."""
    return getattr(model, '_dataset_meta', None) or {}


def discards_batches_on_resume(loop: Any) -> bool:
    """Whether an iteration-based loop loads the batches before its iteration, to throw them away.

    mmengine's does. onedl-mmengine's moves the sampler on if it can, or is told to skip nothing.
    """
    iterator: Any = getattr(loop, 'dataloader_iterator', None)
    if not hasattr(iterator, 'skip_iter'):
        return True
    moves_sampler = iterator._resolve_sampler() is not None and iterator._resolve_batch_size()
    return not (moves_sampler or loop.fast_forward_on_resume)


def iterated_loader(loop: Any) -> DataLoader | None:
    """The loader that an iteration-based loop reads, unless it has an iterator of its own."""
    iterator: Any = getattr(loop, 'dataloader_iterator', None)
    return iterator._dataloader if type(iterator) is _InfiniteDataloaderIterator else None


def spare_discarded_batches(loop: Any, passes: int) -> None:
    """Give a resumed loop nothing to throw away: its loader is in place, after so many passes."""
    loop.dataloader_iterator._epoch = passes
    loop.dataloader_iterator = _Discarded(loop)


class _Discarded:
    """Stands for a loop's iterator while it discards batches, and then puts that back."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._iterator, self._left = loop, loop.dataloader_iterator, loop.iter

    def __next__(self) -> None:
        self.skip_iter(1)

    def skip_iter(self, count: int) -> None:
        self._left -= count
        if self._left <= 0:
            self._loop.dataloader_iterator = self._iterator


def built_loop(runner: Any, phase: str) -> BaseLoop | None:
    """A phase's loop if it exists yet. The Runner's public properties would build it."""
    loop = getattr(runner, f'_{phase}_loop')
    return loop if isinstance(loop, BaseLoop) else None


def loader_config(runner: Any, phase: str) -> Any:
    """What the Runner hands a phase's loop as its ``dataloader``."""
    return getattr(runner, f'_{phase}_dataloader')


def scaling_lr_by(runner: Any, batch_size: Any) -> contextlib.AbstractContextManager:
    """In this block ``scale_lr`` finds that batch size, and not the one in the config."""
    return replaced(runner, '_train_dataloader', dict(batch_size=batch_size))


def ranks_have_own_seeds(runner: Any) -> bool:
    return runner._randomness_cfg.get('diff_rank_seed', False)


def reading_checkpoints_with(read: Callable[..., Any]) -> contextlib.AbstractContextManager:
    """In this block a Runner calls ``read`` for a checkpoint, with its own reader first."""
    module = mmengine.runner.runner
    return replaced(module, '_load_checkpoint', functools.partial(read, module._load_checkpoint))


class AfterEachEpoch(Hook):
    """A hook with one method for the end of a training epoch, a validation and a test.

    In an epoch-based training it is called again before validation, with nothing new to report.
    """

    def after_any_epoch(self, runner: Any, mode: str = 'train') -> None:
        raise NotImplementedError

    def _after_epoch(self, runner: Any, mode: str = 'train') -> None:
        self.after_any_epoch(runner, mode)

    def before_val(self, runner: Any) -> None:
        """An iteration-based training has one epoch, so each validation ends a stretch of it."""
        self.after_any_epoch(runner)


class AfterEachIter(Hook):
    """A hook with one method for the end of an iteration in every phase."""

    def after_any_iter(self, runner: Any, batch_idx: int, outputs: Any, mode: str) -> None:
        raise NotImplementedError

    def _after_iter(
        self,
        runner: Any,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = 'train',
    ) -> None:
        self.after_any_iter(runner, batch_idx, outputs, mode)


def config_dict(cfg: Config) -> dict:
    """A config's own mapping. ``to_dict`` would copy it, and build a lazy config's objects."""
    return cfg._cfg_dict


def with_config_dict(cfg: Config, content: dict) -> Config:
    """A config with the file name and text of ``cfg``, and this content."""
    result = copy.copy(cfg)
    object.__setattr__(result, '_cfg_dict', content)
    return result


def leave_unformatted(cfg: Config) -> None:
    """Its text is then valid Python with long lines, as with ``format_python_code=False``."""
    vars(cfg)['_format_python_code'] = False


def set_classes(dataset: Any, classes: Sequence[str]) -> None:
    """``metainfo`` gives a copy, and has no setter."""
    dataset._metainfo['classes'] = classes


def field_names(sample: BaseDataElement) -> tuple[set[str], set[str]]:
    """A data sample's own two sets of names, of its data fields and of its metainfo."""
    return sample._data_fields, sample._metainfo_fields


def new_samples(
    cls: type, fields: Mapping[str, Sequence], metainfo: Mapping[str, Sequence], count: int
) -> list:
    """Data samples from columns. ``set_field`` is so slow that it would cost more than the rest."""
    samples: list = list(map(object.__new__, itertools.repeat(cls, count)))
    columns: dict[str, Any] = {**fields, **metainfo}
    for key, group in (('_data_fields', fields), ('_metainfo_fields', metainfo)):
        columns[key] = map(set.copy, itertools.repeat(set(group), count))
    states: list = list(map(vars, samples))
    for key, column in columns.items():
        for state, value in zip(states, column, strict=True):
            state[key] = value
    return samples


def converts_channels(preprocessor: Any) -> bool:
    """Whether an ``ImgDataPreprocessor`` turns BGR into RGB. It keeps none of its arguments."""
    return preprocessor._channel_conversion


def set_metainfo(sample: BaseDataElement, values: Mapping[str, Any]) -> None:
    """What ``set_field`` does for each of some names that are no data fields, much sooner."""
    vars(sample).update(values)
    sample._metainfo_fields.update(values)
