"""``open_image``: the load step of a dataset of plain PyTorch's."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from dataclasses import replace
from typing import IO

from PIL import Image

from ..files import BadFileError, LoadOptions, Opener, is_packable
from ..files.backends import Backend, Reach
from ..files.pillow import FILE_SYSTEM, PillowDecoder, decoded_by_pillow
from ..lazy import LazyImage, Run, waiting
from ..lazy.run import active_run


def open_image(file: str | bytes | os.PathLike | IO[bytes]) -> Image.Image:
    """``Image.open(file).convert('RGB')``, for a dataset of your own.

    While a ``mmgpuaug.DataLoader`` fetches the sample, only the header is looked at. What the
    transforms need of the image is decoded later, or comes from the image cache. Code of yours that
    reads the pixels gets them. Anywhere else the result is an ordinary PIL image. Either way the
    pixels and the errors are Pillow's, and the image is not turned by its EXIF.

    Args:
        file: A path, or a binary file that is open. That stays open, and may be closed at once.

    Example:
        >>> file = io.BytesIO()
        >>> Image.new('L', (4, 3)).save(file, 'PNG')
        >>> open_image(file).mode
        'RGB'
    """
    run = active_run()
    if run is None or not (run.lazy and run.defers):
        return decoded_by_pillow(file)
    if isinstance(file, str | bytes | os.PathLike):
        backend, path = FILE_SYSTEM, os.fsdecode(file)
    else:
        with contextlib.suppress(AttributeError, io.UnsupportedOperation):
            file.seek(0)  # Pillow reads from the start if it can
        path, data = str(getattr(file, 'name', 'an open file')), file.read()
        backend, file = Backend(lambda _: data, 'given', Reach.UNKNOWN, True), io.BytesIO(data)
    image = _put_off(run, backend, path)
    return decoded_by_pillow(file) if image is None else waiting(image)


def _put_off(run: Run, backend: Backend, path: str) -> LazyImage | None:
    """None for a file that is bad or vast, of which Pillow then says what it would have said."""
    options = LoadOptions(max_pixels=Image.MAX_IMAGE_PIXELS or sys.maxsize)
    opener = Opener(options, run.reader(), backend, PillowDecoder.now(), turns=False)
    try:
        image = opener.put_off(path)
    except BadFileError:
        return None
    if not is_packable(image):
        return None
    read = run.read if opener.keeps_pixels(path) else replace(run.read, cache=None)
    return LazyImage.of(image, 0, read).but(pillow=True)
