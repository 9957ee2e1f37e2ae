"""Finds and calls what a config names as ``'package.module:name'`` or ``'file.py:name'``."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from mmengine.registry import MODELS

from ..errors import UsageError, suggest


def is_reference(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r'.+:[A-Za-z_][\w.]*', name) is not None


def resolve(reference: str) -> Any:
    """The object that ``reference`` names. A module may also lie in the working directory."""
    where, _, name = reference.rpartition(':')
    try:
        return attrgetter(name)(_module(where))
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


def _module(where: str) -> Any:
    if where.endswith('.py'):
        key = f'_mmgpuaug_file_{abs(hash(Path(where).resolve()))}'
        if key not in sys.modules:
            spec = importlib.util.spec_from_file_location(key, where)
            assert spec is not None and spec.loader is not None
            sys.modules[key] = importlib.util.module_from_spec(spec)
            try:
                with _on_path(Path(where).resolve().parent):
                    spec.loader.exec_module(sys.modules[key])
            except BaseException:
                del sys.modules[key]
                raise
        return sys.modules[key]
    with _on_path(Path.cwd()):
        return importlib.import_module(where)


def build(config: Mapping[str, Any]) -> Any:
    """Build ``dict(type=..., **arguments)``: a MODELS config, or a reference with arguments."""
    arguments = dict(config)
    if is_reference(arguments.get('type')):
        arguments.pop('_scope_', None)
        return resolve(arguments.pop('type'))(**arguments)
    try:
        return MODELS.build(arguments)
    except KeyError as error:
        if 'registry' not in str(error) and 'type' in arguments:
            raise
        raise UsageError(
            f'{arguments.get("type")!r} is not a registered model. Register it in MODELS and list '
            "its module in custom_imports, or write type='package.module:name'."
        ) from error
