"""Reads a config as mmengine does, with errors that name the file among its bases."""

from __future__ import annotations

import linecache
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import mmengine.config.config
import yaml
from mmengine import Config

from ..errors import UsageError, printable
from .pytorch import replaced


def read_config_file(path: str) -> Config:
    """``Config.fromfile``, which also takes the byte order mark that Windows editors write."""
    read_one = partial(_naming_faults, Config._file2dict)
    checked_bases = partial(_checked_bases, Config._get_base_files)
    vars(mmengine.config.config).setdefault('open', open)  # so that there is one to replace
    with (
        replaced(mmengine.config.config, 'open', _open_without_mark),
        replaced(Config, '_file2dict', read_one),
        replaced(Config, '_get_base_files', checked_bases),
    ):
        _naming_faults(Config._is_lazy_import, path)  # it parses the file before all else
        return Config.fromfile(path)


class _BadContent(Exception):
    """A fault that is found in mmengine's temporary copy of a file, which has another name."""


def _open_without_mark(file: str, mode: str = 'r', **options: Any) -> IO:
    return open(file, mode, **(dict(options, encoding='utf-8-sig') if mode == 'r' else options))


def _checked_bases(find: Callable[[str], list], filename: str) -> list:
    try:
        bases = find(filename)
    except AttributeError as error:
        if error.name != 'get':  # which mmengine calls on whatever a YAML or JSON file holds
            raise
        held = 'is empty' if error.obj is None else f'holds one {type(error.obj).__name__}'
        raise _BadContent(f'it {held}. Write its settings as keys with values') from None
    if not all(isinstance(base, str) and base for base in bases):
        raise _BadContent(f'its _base_ is {bases}. Name config files there, or remove the key')
    return bases


def _naming_faults(read: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return read(filename, *args, **kwargs)
    except Exception as error:
        # Either a base has been named already, or the file that asks for this one is at fault.
        if isinstance(error, UsageError) or not os.path.isfile(filename):
            raise
        cause = printable(_cause(error, filename).rstrip('.'))
        raise UsageError(f'The config {printable(filename)} cannot be read: {cause}.') from error


def _cause(error: Exception, filename: str) -> str:
    if isinstance(error, _BadContent):
        return str(error)
    if isinstance(error, UnicodeDecodeError):
        return 'it is not UTF-8 text. Save it in that encoding'
    if isinstance(error, RecursionError):
        return 'it is among its own bases. Mend _base_'
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        number = error.problem_mark.line + 1  # its repr shows a tab or a no-break space
        return f'line {number}: {error.problem}, at {linecache.getline(filename, number)[:80]!r}'
    if isinstance(error, SyntaxError) and error.lineno:
        return f'line {error.lineno}: {error.msg}'
    frames = traceback.extract_tb(error.__traceback__)
    own = [f'line {frame.lineno}: ' for frame in frames if frame.filename.endswith(filename)]
    return f'{"".join(own[-1:])}{type(error).__name__}: {error}'
