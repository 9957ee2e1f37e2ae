"""All that decides an entry's pixels, beside its file and its ops."""

from __future__ import annotations

import contextlib
import functools
import platform
from importlib import metadata
from pathlib import Path

import cv2
import torch
import xxhash

_LIBRARIES = (
    'numpy', 'simplejpeg', 'pillow', 'pillow-simd', 'pillow-heif', 'pi-heif', 'PyTurboJPEG',
    'tifffile', 'imagecodecs', 'mmcv', 'mmcv-lite', 'onedl-mmcv',
    'nvidia-nvimgcodec-cu11', 'nvidia-nvimgcodec-cu12', 'nvidia-nvimgcodec-cu13',
)  # fmt: skip


@functools.cache
def pixel_versions() -> bytes:
    """A hash that goes into every key on disk.

    It holds our source and not our version number, which an edited checkout would keep. The
    processor counts too, since resizing takes other paths with other vector instructions.
    """
    found = [cv2.getBuildInformation(), torch.__version__]
    found += [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f'{name} {metadata.version(name)}')
    digest = xxhash.xxh3_128(repr(found).encode())
    for source in sorted(Path(__file__).parent.parent.rglob('*.py')):
        digest.update(source.read_bytes())
    return digest.digest()
