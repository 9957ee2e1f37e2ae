"""Ordinary transforms, of one results dict at a time, that run in the training process."""

from __future__ import annotations

import contextlib
import pickle
import uuid
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from mmcv.transforms import BaseTransform
from mmengine.registry import DefaultScope
from mmpretrain.registry import TRANSFORMS

from ..errors import UsageError, type_name
from ..files import is_packable
from ..lazy import LazyImage, Run, current_run, peek
from ..lazy.pausing import AbsentStep, OrdinarySteps
from ..lazy.results import guarded
from ..lazy.run import NeedsTrainingProcess
from ..loader import sending
from ..loader.cuda_use import holds_cuda
from ..networks import factories
from ..registry import new_transform
from .models import users_scope
from .uncropping import hook_dense_models


class BuiltSteps:
    """The steps that one run has built, by config, so that its loaders can share them."""

    def __init__(self) -> None:
        self._steps: list[tuple[Any, Any]] = []

    def find(self, config: Mapping) -> Any:
        for known, step in self._steps:
            with contextlib.suppress(ValueError, RuntimeError):  # arrays do not compare
                if known == _typed(config):
                    return step
        return None

    def share(self, config: Mapping, step: Any) -> Any:
        """The first step that was built from this config."""
        first = self.find(config)
        if first is None:
            self._steps.append((_typed(config), step))
        return step if first is None else first


@new_transform
class RunInPreprocessor(OrdinarySteps, BaseTransform):
    """Run ordinary transforms in the training process, where they may use CUDA.

    They get the usual ``results`` dict, and the sample's own random state. The pixels of the steps
    after them wait as ever, and the keys that they add go on the data sample.

    Args:
        transforms: Configs or callables. A ``type`` may be ``'file.py:Class'``. Equal configs are
            built once for a whole run.
        cache: Promises that the result depends on the sample alone. The image cache then keeps it.

    Example:
        >>> import numpy as np
        >>> step = RunInPreprocessor([dict(type='CenterCrop', crop_size=2)])
        >>> step(dict(img=np.zeros((5, 5, 3), np.uint8)))['img'].shape
        (2, 2, 3)
    """

    def __init__(self, transforms: Any, cache: bool = False) -> None:
        transforms = transforms if isinstance(transforms, list | tuple) else [transforms]
        if not transforms or not all(isinstance(t, Mapping) or callable(t) for t in transforms):
            raise UsageError(
                f'RunInPreprocessor: transforms={transforms!r} must list configs or callables.'
            )
        if not isinstance(cache, bool):
            raise UsageError(
                f'RunInPreprocessor: cache={cache!r} must be True or False. gpuaug.cache sets the '
                'room for it.'
            )
        super().__init__(transforms)
        self.is_dense = hook_dense_models()
        self.cache, self._scope = cache, users_scope()
        self._results = _CachedResults(self.__name__, self._token() if cache else None)

    def __repr__(self) -> str:
        return f'{type(self).__name__}(transforms={self.transforms!r}, cache={self.cache})'

    def prepare(self, loader: str, images: int, built: BuiltSteps | None) -> None:
        built = built or BuiltSteps()
        for position, config in enumerate(self.transforms):
            if isinstance(config, Mapping):
                step = built.find(config)
                self.transforms[position] = (
                    built.share(config, self._build(config)) if step is None else step
                )

    def for_a_worker(self) -> Any:
        return self._results

    def look_up(self, results: dict, run: Run, following: Any) -> dict | None:
        return self._results.look_up(results, run, following)

    def will_be_known(self, image: LazyImage, following: Any) -> bool:
        return self._results.will_be_known(image, following)

    def needs_pixel_hash(self, has_file: bool) -> bool:
        return self._results.needs_pixel_hash(has_file)

    def __call__(self, results: Any) -> Any:
        return self.transform(results)

    def transform(self, results: dict) -> dict | None:
        run = current_run()
        if run.hands_back:
            raise NeedsTrainingProcess(f'a sample cannot pause for {self.__name__}')
        if torch.utils.data.get_worker_info() is not None:
            raise UsageError(
                f'RunInPreprocessor({self.__name__}) was called in a dataloader worker. Add '
                "runner_type = 'GpuAugRunner' to the config, or set num_workers=0."
            )
        self.prepare('', 0, None)
        key = self._results.key(results, run)
        known = self._results.get(key, run)
        if known is None:
            known = super().__call__(results)
            self._results.put(key, known, run)
        return known

    def _token(self) -> bytes:
        """What its results are kept under. Equal configs have the same one, on every rank."""
        if all(isinstance(one, Mapping) for one in self.transforms):
            content = _pickled((self._scope, _typed(self.transforms)))
            if content:
                return xxhash.xxh3_128_digest(content)
        return uuid.uuid4().bytes

    def _build(self, config: Mapping) -> Any:
        with DefaultScope.overwrite_default_scope(self._scope):
            if factories.is_reference(config.get('type')):
                return factories.build(config)
            try:
                return TRANSFORMS.build(dict(config))
            except KeyError as error:
                if 'registry' not in str(error):
                    raise
                raise UsageError(
                    f'RunInPreprocessor: {type_name(config)!r} is not a registered transform. List '
                    f"its module in custom_imports, or write type='file.py:{type_name(config)}'."
                ) from error


class _CachedResults(AbsentStep):
    """The results of a RunInPreprocessor in the image cache: all that a worker needs of one.

    They end with the run, and never reach a disk: they are pickles, and no key can tell whether the
    transforms' code has been edited since.
    """

    def __init__(self, name: str, token: bytes | None) -> None:
        super().__init__(name)
        self._token = token

    def will_be_known(self, image: LazyImage, following: Any) -> bool:
        return self._token is not None and not image.random

    def needs_pixel_hash(self, has_file: bool) -> bool:
        return self._token is not None and not has_file

    def look_up(self, results: dict, run: Run, following: Any) -> dict | None:
        return self.get(self.key(guarded(results), run), run, counts_a_miss=False)

    def key(self, results: dict, run: Run) -> bytes | None:
        """None if the result cannot be kept."""
        if self._token is None or run.read.cache is None:
            return None
        image, rest = peek(results, 'img'), [key for key in results if key != 'img']
        image = LazyImage.of(image) if is_packable(image) else image
        if isinstance(image, LazyImage):
            origin = image.origin(hash_pixels=image.origin().file is None)
            image = origin.history is not None and (origin.file or origin.pixels, origin.history)
        # Each is pickled alone. One pickle of them all would also record which equal values are
        # the same object, and that differs between a worker and the training process.
        values = [_pickled((key, results[key])) for key in sorted(rest, key=str)]
        if image is False or not all(values):
            return None
        # The record of a crop keeps the whole annotations only where they are scored.
        head = _pickled((run.training, image))
        return xxhash.xxh3_128_digest(b''.join([self._token, head, *values]))

    def get(self, key: bytes | None, run: Run, counts_a_miss: bool = True) -> dict | None:
        kept = run.read.cache.for_this_run.get_bytes(key) if key and run.read.cache else None
        if key and (kept is not None or counts_a_miss):
            run.read.use.update(images=1, hits=kept is not None)
        return None if kept is None else sending.loads(kept)

    def put(self, key: bytes | None, results: Any, run: Run) -> None:
        if key and run.read.cache and isinstance(results, dict):
            content = _pickled(dict(results))
            if content:
                run.read.cache.for_this_run.put_bytes(key, content)


def _pickled(value: Any) -> bytes:
    """Empty if a worker could not read it."""
    try:
        return b'' if holds_cuda(value) else sending.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return b''


def _typed(value: Any) -> Any:
    """A config in a form in which 1, 1.0 and True differ, and its scope does not count."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items() if key != '_scope_'}
    return type(value), list(map(_typed, value)) if isinstance(value, list | tuple) else value
