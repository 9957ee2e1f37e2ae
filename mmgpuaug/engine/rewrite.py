"""Puts our preprocessor and metrics in the places of a config's stock ones."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from mmengine import Config
from mmpretrain import models
from mmpretrain.registry import METRICS, MODELS

from .. import log, zoos
from ..compat import pytorch
from ..errors import type_name
from ..preprocessor import GpuDataPreprocessor
from ..preprocessor.building import lookup
from ..zoos.pretrain import GpuSelfSupDataPreprocessor, GpuTwoNormDataPreprocessor
from . import config_tree
from .crop_order import check_crop_order
from .default_preprocessor import chosen_preprocessor
from .heads import label_options
from .metrics import STREAMING_METRICS
from .options import Options

# Models whose default preprocessor is ClsDataPreprocessor.
_CLASSIFIERS = (
    models.ImageClassifier,
    models.TimmClassifier,
    models.HuggingFaceClassifier,
    models.ImageToImageRetriever,
)
_PREPROCESSORS = {
    models.ClsDataPreprocessor: GpuDataPreprocessor,
    models.SelfSupDataPreprocessor: GpuSelfSupDataPreprocessor,
    models.TwoNormDataPreprocessor: GpuTwoNormDataPreprocessor,
}


class Rewrite:
    """Works on a copy of a config.

    Attributes:
        module: What a config must import for the adapters and the preprocessor of its library.
        pipelines: Those of the preprocessor, by name.
        hindrance: Why no pixels can wait for its model, if so.
    """

    def __init__(self, cfg: Config | Mapping) -> None:
        self.cfg = config_tree.detached(cfg)
        config_tree.anchor_paths(self.cfg)
        self.options, self.scope = Options.of(self.cfg), self.cfg.get('default_scope')
        self.library = config_tree.library_of(self.cfg)
        self.module = zoos.MODULES.get(self.library, 'mmgpuaug')
        self.pipelines: dict[str, list] = {}
        self._preprocessor: Any = None  # the class of ours that takes the stock one's place
        self._defaults: dict[str, Any] = {}  # the arguments that the model itself gives that
        self.hindrance = self._hindrance()
        for feed in config_tree.feeds(self.cfg) if self.library in zoos.MODULES else ():
            check_crop_order(feed, self.scope)
        if self.hindrance and (unused := list(self.options.of_preprocessor())):
            log.warn_once(f'gpuaug.{unused[0]} has no effect, since {self.hindrance}.')

    def write_metrics(self) -> None:
        for key in ('val_evaluator', 'test_evaluator') if self.options.streaming_metrics else ():
            config_tree.rewrite_metrics(self.cfg.get(key), self._stream)

    def write_preprocessor(self) -> None:
        holder = config_tree.preprocessor_holders(self.cfg)[0]
        preprocessor = dict(dict.items(holder.get('data_preprocessor') or {})) | self._defaults
        preprocessor.update(type=self._preprocessor.__name__, pipelines=self.pipelines)
        preprocessor.update(self.options.of_preprocessor())
        if self._preprocessor is GpuDataPreprocessor:
            preprocessor.update(label_options(self.cfg, preprocessor))
        elif preprocessor.pop('mix_per_image', None):
            log.warn_once('gpuaug.mix_per_image has no effect, since the model mixes no batches.')
        holder['data_preprocessor'] = preprocessor
        for feed in config_tree.feeds(self.cfg):
            if feed.loader is not None:
                pytorch.drop_idle_worker_options(feed.loader)

    def _hindrance(self) -> str:
        """Find our preprocessor and its pipelines. Returns why there is none, if so."""
        replacements = dict(_PREPROCESSORS)
        if self.library in zoos.MODULES:
            zoo = importlib.import_module(self.module)
            replacements = zoo.PREPROCESSORS
        model = config_tree.inner_model(self.cfg)
        if not isinstance(model, Mapping):
            return 'the config has no model config'
        holders = config_tree.preprocessor_holders(self.cfg)
        given = [holder.get('data_preprocessor') or {} for holder in holders]
        if not isinstance(given[0], Mapping):
            return 'the data_preprocessor is an object, not a config'
        for one in reversed(given):
            self.pipelines.update(one.get('pipelines') or {})
        if not self.options.offload:
            return 'gpuaug.offload is False'
        if 'type' in given[0]:
            kind = lookup(given[0], MODELS, self.scope)
            self._preprocessor = kind if kind in replacements.values() else replacements.get(kind)
            return '' if self._preprocessor else f'the model uses {type_name(given[0])}'
        return self._default_of(model, holders[0].get('data_preprocessor'), replacements)

    def _default_of(self, model: Mapping, given: Any, replacements: dict[type, type]) -> str:
        """For a preprocessor with no type. A model's own ``__init__`` may choose any."""
        kind = lookup(model, MODELS, self.scope)
        init = getattr(kind, '__init__', None)
        is_self_supervised = isinstance(kind, type) and issubclass(kind, models.BaseSelfSupervisor)
        if is_self_supervised and init.__module__.startswith('mmpretrain.'):
            self._preprocessor = GpuSelfSupDataPreprocessor
        elif any(init is cls.__init__ for cls in _CLASSIFIERS):
            self._preprocessor = GpuDataPreprocessor
        elif choice := chosen_preprocessor(model, given, self.scope, replacements):
            ours = replacements[choice.kind]
            named = dict(choice.arguments, type=ours.__name__)
            if chosen_preprocessor(model, named, self.scope, [ours]) is None:
                return f'{type_name(model)} does not take its preprocessor from the config'
            self._preprocessor, self._defaults = ours, choice.arguments
        else:
            name = next(iter(replacements.values())).__name__
            return f'{type_name(model)} chooses another preprocessor; opt in with a {name}'
        return ''

    def _stream(self, metric: Any) -> None:
        streaming = STREAMING_METRICS.get(lookup(metric, METRICS, self.scope))
        if streaming is not None:
            metric['type'] = streaming.__name__
