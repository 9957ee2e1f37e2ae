"""Which files count as images, and the formats that OpenCV cannot read."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec

from ..errors import printable

_COMMON = '.jpg .jpeg .jpe .jfif .pjpeg .mpo .png .ppm .pgm .pbm .pnm .bmp .tif .tiff .webp .gif'
_HEIF_ENDINGS = ('.heic', '.heif', '.hif')
_HEIF_BRANDS = (b'heic', b'heix', b'hevc', b'hevx', b'heim', b'heis', b'mif1', b'msf1')
IMAGE_ENDINGS = (*_COMMON.split(), '.jp2', '.avif', *_HEIF_ENDINGS)
INSTALL_HEIF = '`pip install pillow-heif`'


def readable_endings() -> tuple[str, ...]:
    """Those of IMAGE_ENDINGS whose format can be decoded here."""
    return tuple(one for one in IMAGE_ENDINGS if one not in _HEIF_ENDINGS or has_heif_reader())


@functools.cache
def has_heif_reader() -> bool:
    """Whether Pillow reads HEIC files. It does from this call on, if pillow-heif is installed."""
    if find_spec('pillow_heif') is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def boxed_format(data: bytes) -> str | None:
    """'AVIF' or 'HEIC', by the brands at the start of such a file; else None."""
    brands = data[8 : int.from_bytes(data[:4], 'big')][:64] if data[4:8] == b'ftyp' else b''
    return 'AVIF' if b'avif' in brands else 'HEIC' if brands[:4] in _HEIF_BRANDS else None


def is_hidden(path: str) -> bool:
    """Jupyter's and macOS's by-products, such as .ipynb_checkpoints and ._photo.jpg."""
    return any(part.startswith('.') or part == '__MACOSX' for part in re.split(r'[/\\]', path))


def count_by_ending(names: Iterable[str]) -> str:
    """A sentence that counts these left-out files by their endings; nothing if there are none."""
    counts = Counter(os.path.splitext(name)[1].lower() or 'with none' for name in names)
    if not counts:
        return ''
    listed = ', '.join(f'{count} {printable(ending)}' for ending, count in counts.most_common(8))
    lacks_heif = not (counts.keys().isdisjoint(_HEIF_ENDINGS) or has_heif_reader())
    advice = f' HEIC files need {INSTALL_HEIF}.' * lacks_heif
    more = ', ...' * (len(counts) > 8)
    return f'{counts.total()} file(s) are left out for their endings: {listed}{more}.{advice}'
