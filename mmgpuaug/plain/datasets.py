"""torchvision's and timm's datasets open their files with ``open_image``, while a batch is fetched.

The dataset is neither copied nor changed. So it may lie inside any wrapper of the user's, an edit
of it is seen as in torch, and indexing it gives an ordinary sample.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import IO, Any

from PIL import Image
from torchvision.datasets import folder

from ..compat import pytorch
from ..compat.functions import with_globals
from .opening import open_image


class _Unopened:
    """What ``Image.open`` gives to code whose very next call is ``convert('RGB')``."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def convert(self, _: str) -> Image.Image:
        """By its path, the image cache can tell of a distant file that it need not be read."""
        file = self._file
        is_named = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
        return open_image(file.name if is_named and isinstance(file.name, str) else file)


_PILLOW = SimpleNamespace(open=_Unopened)


@contextlib.contextmanager
def opening_lazily() -> Iterator[None]:
    """What is replaced already, by the user or by an outer block, stays as it is."""
    with contextlib.ExitStack() as stack:
        if folder.Image is Image:  # its one use is in ``pil_loader``, which all their datasets call
            stack.enter_context(pytorch.replaced(folder, 'Image', _PILLOW))
        timm = sys.modules.get('timm.data.dataset')
        if timm is not None and vars(timm)['Image'] is Image:
            stock = timm.ImageDataset.__getitem__
            if getattr(stock, '__globals__', None) is vars(timm):
                ours = _for_timm(stock)
                stack.enter_context(pytorch.replaced(timm.ImageDataset, '__getitem__', ours))
        yield


def _for_timm(stock: Callable) -> Callable:
    lazy = with_globals(stock, Image=_PILLOW)

    def get(dataset: Any, index: Any) -> Any:
        mode = getattr(dataset, 'input_img_mode', None)
        return (lazy if mode == 'RGB' else stock)(dataset, index)

    return get
