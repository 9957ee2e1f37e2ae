"""The file of a box cache.

Format 1 is a NumPy ``.npz`` with ``version``, ``keys`` (N x 16 uint8) and ``boxes`` (N x 4 int32:
x0, y0, x1, y1, all 0 for "nothing found"). A key hashes an image's pixels together with the network
and every setting that can change its box, so one file can serve several networks. The zip format's
checksums reveal damage. These arrays may be missing:

- ``owners`` (N x 8 uint8): a hash of the network and settings alone; zeros if unknown.
- ``file_keys``, ``file_boxes`` and ``file_owners``: the same by a hash of the image's file, which
  needs no decoding.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from .. import log
from ..errors import UsageError

FORMAT_VERSION = 1
BOX_BYTES, NO_OWNER = 16, bytes(8)
_PREFIXES = ('', 'file_')
# By the keys of pixels, and by the keys of files: each box, with its owner after it.
Entries = tuple[dict[bytes, bytes], dict[bytes, bytes]]


def write(path: Path, entries: Entries) -> None:
    """A reader sees the old file or the new one. The caller must hold the file's lock."""
    arrays: dict[str, Any] = {}
    for prefix, found in zip(_PREFIXES, entries, strict=True):
        keys, values = (np.frombuffer(b''.join(one), np.uint8) for one in (found, found.values()))
        boxes, owners = np.hsplit(values.reshape(-1, BOX_BYTES + len(NO_OWNER)), [BOX_BYTES])
        columns = dict(keys=keys.reshape(-1, 16), boxes=boxes.copy().view('<i4'), owners=owners)
        arrays.update({prefix + name: column for name, column in columns.items()})
    draft = path.with_name(f'{path.name}.{os.getpid()}.draft')
    for leftover in path.parent.iterdir():  # of a writer that was killed
        if leftover.name.startswith(f'{path.name}.') and leftover.suffix == '.draft':
            leftover.unlink(missing_ok=True)
    try:
        with draft.open('wb') as file:
            np.savez(file, version=FORMAT_VERSION, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> Entries | None:
    """None if it is missing or damaged. A damaged file is set aside."""
    if not path.exists():
        return None
    if path.is_dir():
        raise UsageError(f"cache='{path}' is a folder. Name a file, such as 'boxes.npz'.")
    try:
        with path.open('rb') as file, np.load(file) as content:
            version = int(content['version'])
            if version == FORMAT_VERSION:
                by_file = _entries(content, 'file_') if 'file_keys' in content else {}
                return _entries(content, ''), by_file
    except PermissionError as error:
        raise UsageError(f'The box cache {path} may not be read; check its owner.') from error
    except Exception as error:  # a damaged zip fails in many ways
        _set_aside(path, error)
        return None
    raise UsageError(
        f'The box cache {path} has format {version}, and this release reads format '
        f'{FORMAT_VERSION}. Upgrade mmgpuaug, or name another file.'
    )


def _entries(content: Any, prefix: str) -> dict[bytes, bytes]:
    keys, boxes = content[f'{prefix}keys'], content[f'{prefix}boxes'].view(np.uint8)
    owners = content.get(f'{prefix}owners', np.zeros((len(keys), len(NO_OWNER)), np.uint8))
    values = np.ascontiguousarray(np.hstack([boxes, owners]))
    columns = (one.view(f'V{one.shape[1]}').ravel().tolist() for one in (keys, values))
    return dict(zip(*columns, strict=True))


def _set_aside(path: Path, error: Exception) -> None:
    names = (path.with_name(f'{path.name}.damaged{n or ""}') for n in range(1000))
    aside = next(name for name in names if not name.exists())
    try:
        path.rename(aside)
    except OSError:  # another rank was first, or the folder is read-only
        aside = path
    log.warn(
        f'the box cache {path} is damaged ({type(error).__name__}) and will be rebuilt. The old '
        f'file is kept as {aside}.'
    )
