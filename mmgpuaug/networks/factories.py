"""Finds and calls what a config names as ``'package.module:name'`` or ``'file.py:name'``."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..errors import UsageError, suggest
from . import library


def is_reference(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r'.+:[A-Za-z_][\w.]*', name) is not None


def is_config(model: Any) -> bool:
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else ''
    return path.endswith(('.py', '.yaml', '.yml', '.json')) and not is_reference(path)


def resolve(reference: str) -> Any:
    """The object that ``reference`` names. A module may also lie in the working directory."""
    where, _, name = reference.rpartition(':')
    try:
        if where.endswith('.py'):
            return attrgetter(name)(_module_of_file(where))
        if not all(map(str.isidentifier, where.split('.'))):
            raise ImportError(f'{where!r} is no name of a module')
        with _on_path(Path.cwd()):
            return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, FileNotFoundError) as error:
        if isinstance(error, AttributeError) and error.name in name.split('.'):
            raise UsageError(
                f'Cannot find {reference!r}: {where} has no {name!r}.'
                f'{suggest(str(error.name), dir(error.obj))}'
            ) from error
        raise UsageError(
            f"Cannot find {reference!r}: {error}. Write 'package.module:name' for a module that "
            "is installed or in the working directory, or 'path/to/file.py:name'."
        ) from error


@contextlib.contextmanager
def _on_path(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(str(folder))]


def _module_of_file(where: str) -> Any:
    path = Path(where).resolve()
    for module in list(sys.modules.values()):  # a file that runs twice registers its classes twice
        file = getattr(module, '__dict__', {}).get('__file__')
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return module
    # Under its own name if an import finds it by that, so that a later import gets this module.
    found = (
        None if path.stem in sys.modules else importlib.machinery.PathFinder.find_spec(path.stem)
    )
    own = found is not None and Path(found.origin or '').resolve() == path
    name = path.stem if own else f'_mmgpuaug_file_{abs(hash(path))}'
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _on_path(path.parent):
            spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


def anchored(name: str, folder: Path) -> str:
    """A path or reference as it is or, if only ``folder`` has what it names, with that in it."""
    where, colon, attribute = name.rpartition(':') if is_reference(name) else (name, '', '')
    file = where
    if colon and not where.endswith('.py'):
        with _on_path(Path.cwd()):
            if where in sys.modules or importlib.util.find_spec(where.partition('.')[0]):
                return name
        file = f'{where.replace(".", "/")}.py'
    if os.path.exists(file) or not os.path.exists(folder / file):
        return name
    return f'{(folder / file).resolve()}{colon}{attribute}'


def build(config: Mapping[str, Any]) -> Any:
    """Build ``dict(type=..., **arguments)``: a MODELS config, or a reference with arguments."""
    arguments = dict(config)
    if is_reference(arguments.get('type')):
        arguments.pop('_scope_', None)
        return resolve(arguments.pop('type'))(**arguments)
    return library.current.registered_model(arguments)
