"""Ordinary transforms, of one results dict at a time, that run in the training process."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import mmcv
import numpy as np
import torch
from mmengine.registry import DefaultScope
from mmpretrain.registry import TRANSFORMS

from ..errors import UsageError
from ..registry import new_transform
from ..structures import Plan
from ..transforms import DeviceTransform, Hosting
from . import factories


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


class HostStep(DeviceTransform):
    """Stands for ordinary transforms among device steps. The plan stops before it.

    Attributes:
        transforms: Those that it runs.
    """

    _hosting: Hosting

    def __init__(self, transforms: Sequence[Any], hosting: Hosting) -> None:
        self.transforms, self._hosting = list(transforms), hosting
        self._is_network = not hosting.portable

    @property
    def __name__(self) -> str:
        return ' + '.join(map(_name, self.transforms))

    def __eq__(self, other: object) -> bool:
        """The steps of a pipeline are wrapped anew each time that it is split."""
        if type(self) is not HostStep or type(other) is not HostStep:
            return self is other
        return list(map(id, self.transforms)) == list(map(id, other.transforms))

    __hash__ = DeviceTransform.__hash__

    def __deepcopy__(self, memo: dict) -> HostStep:
        return self

    def uniform_size(self, before: bool) -> bool:
        return True  # it may be so, and images of several sizes are padded

    def load(self, built: BuiltSteps) -> None:
        """Build its transforms."""

    def transform(self, results: dict) -> dict | None:
        return mmcv.Compose(self.transforms)(results)

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        raise UsageError(
            f'{self.__name__} takes one image at a time, so it cannot be planned inside another '
            'step. Give it a place of its own in the pipeline.'
        )


@new_transform
class RunInPreprocessor(HostStep):
    """Run ordinary transforms in the training process, where they may use CUDA.

    They get the usual ``results`` dict, with the global generators seeded from the batch's random
    key. The steps after them are still device steps, and the keys that they add go on the sample.

    Args:
        transforms: Configs or callables. A ``type`` may be ``'file.py:Class'``. Equal configs are
            built once for a whole run.
        cache: Promises that the result depends on the sample alone. The image cache then keeps it.

    Example:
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
        super().__init__(transforms, Hosting(cache_token=uuid.uuid4().bytes if cache else None))
        self.cache, self._scope = cache, factories.users_scope()

    def arguments(self) -> dict[str, Any]:
        return dict(transforms=self.transforms, cache=self.cache)

    def load(self, built: BuiltSteps) -> None:
        for position, config in enumerate(self.transforms):
            if isinstance(config, Mapping):
                step = built.find(config)
                self.transforms[position] = (
                    built.share(config, self._build(config)) if step is None else step
                )

    def transform(self, results: dict) -> dict | None:
        if torch.utils.data.get_worker_info() is not None:
            raise UsageError(
                f'RunInPreprocessor({self.__name__}) was called in a dataloader worker. Add '
                "runner_type = 'GpuAugRunner' to the config, or set num_workers=0."
            )
        self.load(BuiltSteps())
        return super().transform(results)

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
                    f'RunInPreprocessor: {_name(config)!r} is not a registered transform. List its '
                    f"module in custom_imports, or write type='file.py:{_name(config)}'."
                ) from error


def _name(step: Any) -> str:
    kind = step.get('type') if isinstance(step, Mapping) else step
    if isinstance(kind, str):
        return kind.rpartition(':')[2].rpartition('.')[2]
    return getattr(kind, '__name__', type(kind).__name__)


def _typed(value: Any) -> Any:
    """A config in a form in which 1, 1.0 and True differ, and its scope does not count."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items() if key != '_scope_'}
    return type(value), list(map(_typed, value)) if isinstance(value, list | tuple) else value
