"""All that decides an entry's pixels, beside its file and its ops."""

from __future__ import annotations

import functools
import platform
import re
from importlib import metadata
from pathlib import Path

import cv2
import torch
import xxhash

# By the names under which they are installed, of which OpenCV and nvImageCodec have several.
_LIBRARIES = re.compile(
    r'opencv|simplejpeg|pillow|pi.heif|nvidia.nv(imgcodec|jpeg)|pyturbojpeg|tifffile|imagecodecs'
    r'|numpy$|torch$|torchvision|mmcv|onedl.mmcv',
    re.IGNORECASE,
)
_OUR_PIXEL_CODE = ('files', 'plan', 'kernels/cpu', 'kernels', 'lazy', 'zoos/mmcv')


@functools.cache
def pixel_versions() -> bytes:
    """A hash that goes into every key on disk.

    It holds our source and not our version number, which an edited checkout would keep. The
    processor counts too, since resizing takes other paths with other vector instructions.
    """
    names = {one.name: one for one in metadata.distributions() if _LIBRARIES.match(one.name or '')}
    found = [
        sorted((name, metadata.version(name)) for name in names),
        (cv2.__version__, torch.__version__),  # a system's own build may have no metadata
        (platform.machine(), torch.backends.cpu.get_cpu_capability()),
    ]
    digest, package = xxhash.xxh3_128(repr(found).encode()), Path(__file__).parent.parent
    for room in _OUR_PIXEL_CODE:
        for source in sorted((package / room).glob('*.py')):
            digest.update(source.read_bytes())
    return digest.digest()
