"""Builds the steps of the preprocessor's own pipelines from their configs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmengine.registry import DefaultScope, Registry
from mmpretrain.registry import TRANSFORMS as STOCK_TRANSFORMS

from ..bindings import RunInPreprocessor
from ..errors import UsageError, suggest, type_name
from ..lazy import ADAPTERS, LazyImage, PausingStep, adapter_for, steps_in, unpaused_in
from ..lazy.record import Outcome
from ..networks import ApplyToBatch
from ..registry import TRANSFORMS
from .trial import check_size_is_fixed

_NESTING = ('transforms', 'policies')
# Other steps may have a `transforms` too, in a language of their own: Albumentations does.
_CONTAINERS = (
    'Compose', 'RandomApply', 'RandomChoice', 'RandAugment', 'AutoAugment', 'TestTimeAug',
    'KeyMapper', 'TransformBroadcaster', 'MultiView', 'ApplyToList',
)  # fmt: skip


def lookup(config: Any, registry: Registry = STOCK_TRANSFORMS, scope: str | None = None) -> Any:
    """What ``registry`` would build for a config under ``scope``, or None. An object's class."""
    if not isinstance(config, Mapping):
        return type(config)
    kind = config.get('type')
    if not isinstance(kind, str):
        return kind
    scope = config.get('_scope_', scope)
    found = None
    if scope not in (None, 'mmengine', registry.scope):
        with registry.switch_scope_and_registry(scope) as scoped:
            found = scoped.get(kind)
    return found or registry.get(kind)


def nested_steps(config: Any) -> Iterator[Any]:
    """A step's config, and the configs of all the steps inside it."""
    if isinstance(config, list | tuple):
        for item in config:
            yield from nested_steps(item)
    elif config is not None and not isinstance(config, str):
        yield config
        if isinstance(config, Mapping) and type_name(config) in _CONTAINERS:
            for key in _NESTING:
                yield from nested_steps(config.get(key))


def unknown_transform(config: Any) -> UsageError:
    known = [*STOCK_TRANSFORMS.module_dict, *ROOT_TRANSFORMS.module_dict]
    return UsageError(
        f'{type_name(config)!r} is not a registered transform.{suggest(type_name(config), known)} '
        'If it is your own, list its module in custom_imports.'
    )


def with_from_key(config: Any) -> Any:
    """A copy in which a stock step that has ``from_key`` names our subclass, which takes that."""
    if isinstance(config, list | tuple):
        return type(config)(map(with_from_key, config))
    if not isinstance(config, Mapping):
        return config
    named = {key: with_from_key(one) if key in _NESTING else one for key, one in config.items()}
    is_stock = getattr(lookup(config), '__module__', '').startswith('mmpretrain.')
    if 'from_key' in config and is_stock and type_name(config) in TRANSFORMS.module_dict:
        named['type'] = f'{TRANSFORMS.scope}.{type_name(config)}'
    return named


def build_step(config: Any) -> Any:
    """A step from its config, in mmpretrain's scope. A function stands for an ApplyToBatch."""
    if not isinstance(config, Mapping):
        is_step = isinstance(config, PausingStep) or type(config) in ADAPTERS
        return config if is_step else ApplyToBatch(config)
    config = with_from_key(config)
    for step in nested_steps(config):
        if lookup(step) is None:
            raise unknown_transform(step)
        _check_arguments(step)
    try:
        with DefaultScope.overwrite_default_scope(STOCK_TRANSFORMS.scope):
            return STOCK_TRANSFORMS.build(config)
    except UsageError:
        raise
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f'{type_name(config)} cannot be built from {config}: {error}') from error


def why_not_lazy(step: Any) -> str:
    """Why a built step would need the pixels of an 8-bit colour image, if it would."""
    for one in unpaused_in([step]):
        adapter, image = adapter_for(one), LazyImage.of(np.zeros((8, 8, 3), np.uint8))
        if adapter is None or adapter.outcome is not Outcome.WAITED:
            why = 'it has no adapter'
        else:
            why = adapter.declines(image.but(pillow=False) if adapter.takes_pillow else image)
        if why:
            return why if one is step else f'in its {type_name(one)}, {why}'
    return ''


def build_pipeline(name: str, configs: Sequence[Any]) -> list[Any]:
    """The checked steps of one of the preprocessor's own pipelines."""
    if not isinstance(configs, list | tuple):
        raise UsageError(f'pipelines[{name!r}] must be a list of steps, not {configs!r}.')
    steps = []
    for position, config in enumerate(configs):
        try:
            steps.append(build_step(config))
            if why := why_not_lazy(steps[-1]):
                raise UsageError(
                    f'{type_name(config)} cannot run on the device: {why}. Leave it in the dataset '
                    f'pipeline, before PackRawInputs, or wrap it in {RunInPreprocessor.__name__}.'
                )
            before = [adapter_for(one) for one in steps_in(steps[-2:-1])]
            if adapter_for(steps[-1]) and any(one and one.makes_views for one in before):
                raise UsageError(
                    f'{type_name(config)} takes one image, and {type_name(steps[-2])} leaves a '
                    'list of views. Make that the last step.'
                )
        except UsageError as error:
            raise UsageError(f'pipelines[{name!r}][{position}]: {error}') from error
    check_size_is_fixed(steps, f'pipelines[{name!r}]')
    return steps


def _check_arguments(step: Any) -> None:
    """Name a misspelt argument, which stock reports from whichever base class meets it last."""
    kind = lookup(step)
    kind = getattr(kind, 'keywords', {}).get('transform', kind)  # a torchvision step is a partial
    if not isinstance(step, Mapping) or not inspect.isclass(kind):
        return
    known = {'type', 'magnitude_key', '_scope_'}
    for cls in kind.__mro__[:-1]:
        if '__init__' in vars(cls):
            parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
            known |= set(parameters)
            if all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
                break
    else:
        if len(known) > 3:
            return  # it takes any keyword
    if unknown := set(step) - known:
        key = min(unknown)
        raise UsageError(f'{type_name(step)} has no argument {key!r}.{suggest(key, known)}')
