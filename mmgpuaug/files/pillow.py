"""Files as Pillow decodes them for torchvision and timm: to RGB, with no turn by their EXIF."""

from __future__ import annotations

import io
import os
from typing import IO, Any, NamedTuple

import numpy as np
import PIL
from PIL import Image, ImageFile

from ..kernels.memory import is_out_of_memory
from .backends import Backend, Reach, read_file
from .decode import bad_file

FILE_SYSTEM = Backend(read_file, 'open', Reach.FILE_SYSTEM, thread_safe=True)


def decoded_by_pillow(file: str | bytes | os.PathLike | IO[bytes]) -> Image.Image:
    """An error is Pillow's own. A file that it opens is closed again, and one that is given not."""
    with Image.open(file) as image:
        return image.convert('RGB')


class PillowDecoder(NamedTuple):
    """Gives Pillow's pixels, in the order BGR. Its fields are all else that those depend on."""

    version: str
    loads_truncated: bool

    @classmethod
    def now(cls) -> PillowDecoder:
        return cls(PIL.__version__, bool(ImageFile.LOAD_TRUNCATED_IMAGES))

    @property
    def is_opencv_colour(self) -> bool:
        """Both libraries leave a plain JPEG to libjpeg-turbo, with its default settings."""
        return True

    def __call__(self, data: bytes, path: str) -> Any:
        try:
            image = decoded_by_pillow(io.BytesIO(data))
        except Exception as error:  # Pillow's readers raise many kinds
            if is_out_of_memory(error):
                raise
            raise bad_file(path, f'it cannot be decoded ({str(error).strip()})') from error
        pixels = np.frombuffer(bytearray(image.tobytes('raw', 'BGR')), np.uint8)
        return pixels.reshape(image.height, image.width, 3)
