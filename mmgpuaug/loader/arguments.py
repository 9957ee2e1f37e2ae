"""Checks the options that a config and ``mmgpuaug.DataLoader`` have in common."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ..errors import UsageError

DECODERS = ('auto', 'worker', 'device')
_SIZE = re.compile(r'(\d+(?:\.\d+)?) ?([KMGT])(I?)B?')


def cache_size(key: str, cache: Any) -> str | int:
    """``'auto'``, or the bytes that the image cache may take. Errors call the option ``key``."""
    if cache is True or cache == 'auto':
        return 'auto'
    if cache in (False, None):
        return 0
    size = _SIZE.fullmatch(cache.strip().upper()) if isinstance(cache, str) else None
    if size is None:
        raise UsageError(
            f"{key}={cache!r} must be 'auto', False, or a size with its unit, such as '16GB' or "
            "'512MiB'."
        )
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ('KMGT'.index(size[2]) + 1))


def cache_folder(key: str, folder: Any) -> Path | None:
    """Where the image cache lies, if it is on disk. Errors call the option ``key``."""
    if folder is None:
        return None
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else ''
    if not text or '://' in text or '\0' in text:
        raise UsageError(f'{key}={folder!r} must be None, or a folder on a local disk.')
    return Path(os.path.abspath(os.path.expanduser(text)))
