"""Builds device steps from configs, by a strict lookup: never a CPU class by accident."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmengine.registry import DefaultScope, Registry
from mmpretrain.datasets.transforms.auto_augment import AUTOAUG_POLICIES, RANDAUG_POLICIES
from mmpretrain.registry import TRANSFORMS as STOCK_TRANSFORMS

from ..errors import UsageError, suggest
from ..networks import ApplyToBatch, RunInPreprocessor, model_crops
from ..registry import TRANSFORMS
from ..transforms import TWINS, DeviceTransform
from ..transforms.fitting import OUT_OF_FORM, out_of_form
from ..transforms.policies import uniform_size

_NESTING = ('transforms', 'policies')
# Other steps may have a `transforms` too, in a language of their own: Albumentations does.
_CONTAINERS = (
    'Compose', 'RandomApply', 'RandomChoice', 'RandAugment', 'AutoAugment', 'TestTimeAug',
    'KeyMapper', 'TransformBroadcaster', 'MultiView', 'ApplyToList',
)  # fmt: skip


class CannotMoveError(UsageError):
    """A step that is valid but has no device version. ``reason`` says why, in a few words."""

    def __init__(self, name: str, reason: str = '') -> None:
        super().__init__(
            f'{name} cannot run on the device: {reason}. Leave it in the dataset pipeline, before '
            'PackRawInputs.'
            if reason
            else name  # a DataLoader re-raises an error from its message alone
        )
        self.name, self.reason = name, reason


def type_name(config: Any) -> str:
    """The bare name of a config's type, or of an object's class."""
    kind = config.get('type') if isinstance(config, Mapping) else config
    if isinstance(kind, str):
        return kind.rpartition('.')[2]
    return getattr(kind, '__name__', type(kind).__name__)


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


def device_config(config: Any, scope: str | None = 'mmgpuaug') -> Any:
    """``config``, as ``scope`` reads it, with every type named as the device lookup reads it."""
    if isinstance(config, list | tuple):
        return [device_config(item, scope) for item in config]
    if isinstance(config, DeviceTransform):
        return config
    if not isinstance(config, Mapping):
        raise CannotMoveError(type_name(config), 'it is an object, not a config')
    found = lookup(config, scope=scope)
    if found is None:
        raise CannotMoveError(type_name(config), 'no transform of that name is registered')
    cls = TWINS.get(found, found)
    if not (inspect.isclass(cls) and issubclass(cls, DeviceTransform)):
        raise CannotMoveError(type_name(config), 'it has no device twin')
    result = {key: value for key, value in config.items() if key != '_scope_'}
    if cls in TWINS.values():
        result['type'] = cls.__name__
    elif lookup(result, TRANSFORMS) is not cls:  # it is registered under another scope
        name = f'{STOCK_TRANSFORMS.scope}.{type_name(config)}'  # unlike a class, it can be dumped
        result['type'] = name if TRANSFORMS.get(name) is cls else cls
    for key in (key for key in _NESTING if key in result and cls is not RunInPreprocessor):
        value = result[key]
        if isinstance(value, str):  # its operations could have been registered anew
            named = RANDAUG_POLICIES if 'RandAugment' in cls.__name__ else AUTOAUG_POLICIES
            device_config(named.get(value, []), config.get('_scope_', scope))
        else:
            result[key] = device_config(value, config.get('_scope_', scope))
    return result


def build_step(config: Any) -> DeviceTransform:
    """A device transform from a config, with stock names meaning their twins."""
    if not isinstance(config, Mapping | DeviceTransform):
        return ApplyToBatch(config)
    for step in nested_steps(config):
        if lookup(step, scope='mmgpuaug') is None:
            raise unknown_transform(step)
    name, built = type_name(config), config
    if isinstance(config, Mapping):
        config = device_config(_without_scopes(config))
        for step in nested_steps(config):
            _check_arguments(step)
        try:
            with DefaultScope.overwrite_default_scope('mmgpuaug'):
                built = TRANSFORMS.build(config)
        except UsageError:
            raise
        except (AssertionError, TypeError, ValueError) as error:
            raise UsageError(f'{name} cannot be built from {config}: {error}') from error
    assert isinstance(built, DeviceTransform)
    obstacle = built.obstacle()
    if obstacle:
        raise CannotMoveError(name, obstacle)
    return built


def _without_scopes(config: Any) -> Any:
    """``mmpretrain::`` bases stamp their scope on steps, where it would hide the twins."""
    if isinstance(config, list | tuple):
        return [_without_scopes(item) for item in config]
    if not isinstance(config, Mapping):
        return config
    return {
        key: _without_scopes(value) if key in _NESTING else value
        for key, value in config.items()
        if (key, value) != ('_scope_', 'mmpretrain')
    }


def _check_arguments(step: Any) -> None:
    """Name a misspelt argument, which stock reports from whichever base class meets it last."""
    if not isinstance(step, Mapping):
        return
    known = {'type', 'magnitude_key'}
    kind = lookup(step, scope='mmgpuaug')
    for cls in getattr(kind, 'wrapped', kind).__mro__[:-1]:
        if '__init__' in vars(cls):
            parameters = inspect.signature(cls.__init__).parameters
            known |= set(parameters)
            if all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
                break
    else:
        if len(known) > 2:
            return  # it takes any keyword
    if unknown := set(step) - known:
        key = min(unknown)
        raise UsageError(f'{type_name(step)} has no argument {key!r}.{suggest(key, known)}')


class DevicePipeline:
    """The checked steps of one of the preprocessor's own pipelines."""

    def __init__(self, name: str, configs: Sequence[Any]) -> None:
        self.steps = []
        if not isinstance(configs, list | tuple):
            raise UsageError(f'pipelines[{name!r}] must be a list of steps, not {configs!r}.')
        for position, config in enumerate(configs):
            try:
                self.steps.append(build_step(config))
            except UsageError as error:
                raise UsageError(f'pipelines[{name!r}][{position}]: {error}') from error
        if wrong := out_of_form(self.steps):
            step = type_name(self.steps[wrong[0]])
            raise UsageError(
                f'pipelines[{name!r}][{wrong[0]}]: {step} cannot stand there, since {OUT_OF_FORM}.'
            )
        check_size_is_fixed(self.steps, f'pipelines[{name!r}]')


def check_size_is_fixed(steps: Sequence[DeviceTransform], where: str) -> None:
    """Refuse a model-driven crop whose crops, each of its own size, would reach the model."""
    crops = model_crops(steps)
    if crops and not uniform_size(steps, False):
        raise UsageError(
            f'{where}: {type(crops[-1]).__name__} gives every image its own size, and no later '
            "step fixes it. Add dict(type='Resize', scale=224), a RandomResizedCrop or a "
            'Letterbox after it.'
        )
