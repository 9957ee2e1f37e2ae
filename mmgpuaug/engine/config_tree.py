"""Finds things in a config: its pipelines, its preprocessor, its metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config, ConfigDict
from torch import nn

from ..bindings import RunInPreprocessor
from ..compat import openmmlab
from ..errors import type_name
from ..loader import key_of
from ..networks import NetworkStep, factories
from ..networks.network import module_handle
from ..preprocessor.building import lookup
from ..zoos import MODULES

_FILE_KEYS = ('model', 'function', 'checkpoint', 'adapter', 'cache')
# Where validation and test have one pipeline, the explicit form names it after the first of them.
_PHASES_IN_ORDER = ('train', 'test', 'val')


class Site(NamedTuple):
    """A pipeline is ``holder[key]``; ``path`` is its key in the config."""

    holder: Any
    key: str
    path: str

    @property
    def steps(self) -> list:
        return list(self.holder[self.key])


class Feed(NamedTuple):
    """The pipelines whose samples may share a batch, and the name to give their device part."""

    name: str
    sites: list[Site]
    loader: Any


def detached(cfg: Config | Mapping) -> Config:
    """A copy that shares no container, within itself or with ``cfg``, and copies no object.

    A step's nn.Module is replaced by a handle: mmengine would copy it, and cannot print it.
    """

    def copied(value: Any) -> Any:
        if isinstance(value, dict):  # dict.items leaves the objects of a lazy config unbuilt
            result = ConfigDict({key: copied(item) for key, item in dict.items(value)})
            for key in ('model', 'function') if 'type' in result else ():
                if isinstance(dict.get(result, key), nn.Module) and _is_a(result, NetworkStep):
                    result[key] = module_handle(result[key])
            return result
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return value

    if not isinstance(cfg, Config):
        return Config(copied(dict(cfg)))
    return openmmlab.with_config_dict(cfg, copied(openmmlab.config_dict(cfg)))


def _is_a(step: Any, *kinds: type) -> bool:
    found = lookup(step)
    return isinstance(found, type) and issubclass(found, kinds)


def names_files(config: Any) -> bool:
    """Whether it is the config of a step of ours that takes a network, or other steps."""
    if not isinstance(config, dict) or 'type' not in config:
        return False
    likely = any(key in config for key in ('model', 'function', 'transforms'))
    return likely and _is_a(config, NetworkStep, RunInPreprocessor)


def anchor_paths(cfg: Config) -> None:
    """Look beside the config for any file that our steps name and the working folder lacks."""

    def visit(value: Any, holders: tuple[str, ...]) -> None:
        if isinstance(value, dict):
            ours = names_files(value)
            for key, item in list(dict.items(value)):
                names_code = key in holders and factories.is_reference(item)
                if isinstance(item, str) and (names_code or (ours and key in _FILE_KEYS)):
                    value[key] = factories.anchored(item, Path(cfg.filename).parent)
                visit(item, ('type', 'network') if ours or key == 'network' else ('network',))
        elif isinstance(value, list | tuple):
            for item in value:
                visit(item, holders)

    if cfg.filename:
        visit(openmmlab.config_dict(cfg), ())


def dataset_configs(dataset: Any, path: str = '') -> Iterator[tuple[Any, str]]:
    """A dataset's config and those inside it, each with its path."""
    if not isinstance(dataset, Mapping):
        return
    yield dataset, path
    yield from dataset_configs(dataset.get('dataset'), f'{path}.dataset')
    for number, inner in enumerate(dataset.get('datasets') or ()):
        yield from dataset_configs(inner, f'{path}.datasets[{number}]')


def sites(dataset: Any, path: str) -> Iterator[Site]:
    """The pipelines of a dataset's config, inside any wrappers."""
    for config, own_path in dataset_configs(dataset, path):
        if isinstance(config.get('pipeline'), list | tuple):
            yield Site(config, 'pipeline', f'{own_path}.pipeline')


def inner_model(cfg: Config) -> Any:
    """The model's config, from inside a test-time augmentation model."""
    model = cfg.get('model')
    wraps = isinstance(model, Mapping) and isinstance(model.get('module'), Mapping)
    return model['module'] if wraps else model


def library_of(cfg: Config) -> str:
    """'mmseg' or 'mmdet' if the config's scope or model class is theirs; else 'mmpretrain'."""
    model = inner_model(cfg)
    kind = model.get('type') if isinstance(model, Mapping) else type(model)
    names = cfg.get('default_scope'), getattr(kind, '__module__', '').partition('.')[0]
    return next((name for name in names if name in MODULES), 'mmpretrain')


def loader_defaults(cfg: Config) -> dict[str, Any]:
    """What the library's train.py gives a dataloader that does not say otherwise."""
    if library_of(cfg) != 'mmpretrain':
        return {}
    return dict(collate_fn=dict(type='default_collate'), persistent_workers=True)


def loaders_in(value: Any, name: str) -> dict[str, Any]:
    """The configs of the dataloaders in a value, by name. A user's loop may take several."""
    if isinstance(value, Mapping) and 'dataset' in value:
        return {name: value}
    found: dict[str, Any] = {}
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            found.update(loaders_in(inner, f'{name}.{key}'))
    return found


def loader_configs(cfg: Config | Mapping) -> dict[str, Any]:
    """All the dataloaders of a config, by name."""
    found = (loaders_in(cfg.get(f'{phase}_dataloader'), phase) for phase in _PHASES_IN_ORDER)
    return {name: config for some in found for name, config in some.items()}


def take_name(loaders: dict[str, Any], wanted: Any) -> str | None:
    """Take the loader that ``wanted`` is a copy of out of ``loaders``, and return its name."""
    dataset = repr(wanted.get('dataset')) if isinstance(wanted, Mapping) else None
    name = next((n for n, one in loaders.items() if repr(one['dataset']) == dataset), None)
    if name is not None:
        del loaders[name]
    return name


def feeds(cfg: Config) -> Iterator[Feed]:
    """The dataloaders, the recipes that hooks switch to, and a retrieval gallery."""
    loaders = [(name, key_of(name), loader) for name, loader in loader_configs(cfg).items()]
    model = inner_model(cfg)
    if isinstance(model, Mapping):
        loaders.append(('prototype', 'model.prototype', model.get('prototype')))
    for name, path, loader in loaders:
        if isinstance(loader, Mapping):
            yield Feed(name, list(sites(loader.get('dataset'), f'{path}.dataset')), loader)
    for number, hook in enumerate(cfg.get('custom_hooks') or ()):
        if type_name(hook) == 'PipelineSwitchHook':
            site = Site(hook, 'switch_pipeline', f'custom_hooks[{number}].switch_pipeline')
            yield Feed(
                f'train_from_epoch_{hook.get("switch_epoch")}', [site], cfg.get('train_dataloader')
            )
        recipes = hook.get('schedule') if type_name(hook) == 'SwitchRecipeHook' else None
        for position, recipe in enumerate(recipes or ()):
            if recipe.get('train_pipeline'):
                path = f'custom_hooks[{number}].schedule[{position}].train_pipeline'
                name = f'train_from_epoch_{recipe.get("action_epoch")}'
                yield Feed(
                    name, [Site(recipe, 'train_pipeline', path)], cfg.get('train_dataloader')
                )


def preprocessor_holders(cfg: Config) -> list[Any]:
    """The mappings that have a ``data_preprocessor``, the one that takes effect first.

    The model's own wins over the top-level one, with no merge. Under test-time augmentation the
    wrapper's wins, then the top-level one, and the inner model's comes last.
    """
    model, inner = cfg.get('model'), inner_model(cfg)
    order = [model, cfg] if inner is model else [model, cfg, inner]
    holders = [one for one in order if one.get('data_preprocessor') is not None]
    if 'data_preprocessor' in model and model['data_preprocessor'] is None:
        return [model]  # the Runner only sets a default, so this None hides the top-level one
    return holders or [cfg]


def rewrite_metrics(evaluator: Any, rewrite: Callable[[Any], None]) -> None:
    """Call ``rewrite`` on the config of each metric of an evaluator."""
    if isinstance(evaluator, list | tuple):
        for metric in evaluator:
            rewrite_metrics(metric, rewrite)
    elif isinstance(evaluator, Mapping):
        if 'metrics' in evaluator:
            rewrite_metrics(evaluator['metrics'], rewrite)
        else:
            rewrite(evaluator)


def add_our_import(cfg: Config, module: str = 'mmgpuaug') -> None:
    imports = cfg.get('custom_imports') or {}
    names = imports.get('imports') or []
    names = [names] if isinstance(names, str) else list(names)
    if module not in names:
        cfg.custom_imports = {**imports, 'imports': [*names, module]}
