"""What a file is, and how large, from its first bytes. Its name is never consulted."""

from __future__ import annotations

import contextlib
import functools
import io
import struct
import warnings
from typing import NamedTuple

import cv2
import imagesize
import numpy as np
from PIL import Image

from .formats import boxed_format, has_heif_reader

_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended, progressive
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # of any coding
_SAMPLINGS = {
    b'\x11\x11\x11': '4:4:4',
    b'\x21\x11\x11': '4:2:2',
    b'\x22\x11\x11': '4:2:0',
    b'\x12\x11\x11': '4:4:0',
    b'\x41\x11\x11': '4:1:1',
}
_APP1, _ADOBE, _SCAN = 0xE1, 0xEE, 0xDA
USUAL_KINDS = frozenset(
    kind + scans for kind in ('grey', *_SAMPLINGS.values()) for scans in ('', ' progressive')
)


class JpegHeader(NamedTuple):
    """An 8-bit grey or YCbCr JPEG: the kind on which all our decoders agree."""

    size: tuple[int, int]  # upright height and width
    orientation: int
    exif_markers: list[int]  # where the marker byte of each APP1 segment is
    scan: int
    kind: str  # what decoders may treat differently, such as '4:2:0 progressive'
    height_at: int  # where the two bytes of the stored height are


def jpeg_header(data: bytes, turns: bool = True) -> JpegHeader | None:
    """The header of a plain JPEG, or None for any other file.

    Args:
        turns: Whether its EXIF says which way is up. If not, it is upright as it is stored.
    """
    if data[:2] != b'\xff\xd8':
        return None
    position, size, exif, markers, kind = 2, (0, 0), b'', [], ''
    try:
        while True:
            lead, marker, length = struct.unpack_from('>BBH', data, position)
            if lead != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _SCAN:
                break
            if marker in _FRAMES:
                if kind or marker not in _HUFFMAN_FRAMES:  # decoders differ on a second frame
                    return None
                depth, height, width, components = struct.unpack_from('>BHHB', data, position + 4)
                if depth != 8 or components not in (1, 3) or data[position + 10] == ord('R'):
                    return None
                size, factors = (height, width), data[position + 11 : position + 18 : 3]
                height_at = position + 5
                kind = 'grey' if components == 1 else _SAMPLINGS.get(factors, f'0x{factors.hex()}')
                kind += ' progressive' * (marker == _HUFFMAN_FRAMES[2])
            elif marker == _ADOBE and data[position + 15] != 1:
                return None
            elif marker == _APP1:
                exif += data[position : position + 2 + length]
                markers.append(position + 1)
            position += 2 + length
    except (struct.error, IndexError):
        return None
    if 0 in size:
        return None
    orientation = _orientation(exif) if exif and turns else 1
    size = size[::-1] if orientation > 4 else size
    return JpegHeader(size, orientation, markers, position, kind, height_at)


@functools.cache
def _probe() -> tuple[bytes, dict[bytes, int]]:
    """A 2 x 2 JPEG without its first marker, and its pixels in each of the eight orientations."""
    jpeg = cv2.imencode('.jpg', np.array([[0, 80], [160, 240]], dtype=np.uint8))[1]
    image = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
    assert image is not None
    views = [m[::y, ::x] for m in (image, image.T) for y, x in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    return jpeg.tobytes()[2:], {view.tobytes(): n for n, view in enumerate(views, 1)}


def _orientation(segments: bytes) -> int:
    """The orientation that OpenCV reads in these segments, found by grafting them on the probe.

    EXIF parsers disagree on damaged and repeated segments; asking OpenCV cannot differ from stock.
    """
    if b'\x01\x12' not in segments and b'\x12\x01' not in segments:  # its tag, in either byte order
        return 1
    jpeg, orientations = _probe()
    image = cv2.imdecode(np.frombuffer(b'\xff\xd8' + segments + jpeg, 'u1'), cv2.IMREAD_GRAYSCALE)
    return 1 if image is None else orientations[image.tobytes()]


def declared_size(data: bytes) -> tuple[int, int] | None:
    """Height and width from the header of any file that Pillow knows."""
    # Pillow's WebP reader allocates the whole image, and its PNG reader gives up at a long text.
    if data.startswith((b'\x89PNG', b'RIFF')):
        with contextlib.suppress(ValueError, struct.error):
            width, height = imagesize.get(io.BytesIO(data))
            return (height, width) if width > 0 else None
        return None
    if boxed_format(data):
        has_heif_reader()
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # the caller has its own
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            return Image.open(io.BytesIO(data)).size[::-1]
    except Exception:  # the decoder has the last word on a file that Pillow does not know
        return None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
