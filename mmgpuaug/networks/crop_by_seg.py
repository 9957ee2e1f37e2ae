"""A crop round a segmentation network's mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from .model_crop import ModelCrop
from .segmenting import Segmenting


class CropBySeg(Segmenting, ModelCrop):
    """Crop the full-resolution image round what a frozen segmentation network finds.

    Args:
        model: A MODELS config, an ``nn.Module``, ``'package.module:factory'``,
            ``'file.py:factory'``, a ``.pt2`` or TorchScript file, or an mmseg config file, which
            brings its own normalisation.
        checkpoint: A file of weights for it.
        resize_shape: The ``(height, width)`` that the network sees.
        mean, std, to_rgb: The network's input convention. None leaves 0 to 255.
        threshold: On the sigmoid of an N x 1 x h x w output.
        class_id: For an N x K x h x w output; None is any class but 0.
        margin: Added on each side. An int is source pixels; a float is a fraction of the box.
        keep: ``'largest'`` connected region, or ``'all'``.
        square: Whether to widen the shorter side of the crop, as far as the image allows.
        on_empty: For an empty mask: the ``'full'`` image, its ``'center'`` square, or ``'error'``.
        chunk_size: Images in one call of the network. It halves when memory runs out.
        cache: Whether to remember boxes; or a file to keep them in.
        interpolation, backend: How the network's view is scaled, as in ``Resize``.
        adapter: A function, or ``'file.py:name'``, that turns the network's output into logits.
        amp: Whether to run the network under autocast: float16 on CUDA, bfloat16 on the CPU.
        background: The class of an mmseg model's prediction outside the crop. By default it is 0,
            or 255 for a dataset that has ``reduce_zero_label``.

    Example:
        >>> step = dict(type='CropBySeg', model='my_nets:UNet', checkpoint='unet.pth', std=255)
    """

    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        resize_shape: int | Sequence[int] = (512, 512),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        to_rgb: bool = True,
        threshold: float = 0.5,
        class_id: int | None = None,
        margin: float = 20,
        keep: str = 'largest',
        square: bool = False,
        on_empty: str = 'full',
        chunk_size: int | None = None,
        cache: bool | str = True,
        interpolation: str = 'bilinear',
        backend: str = 'pillow',
        adapter: Callable | str | None = None,
        amp: bool = False,
        background: int | None = None,
    ) -> None:
        super().__init__(
            model, checkpoint, resize_shape, mean, std, to_rgb, on_empty, chunk_size, cache,
            interpolation, backend, adapter, amp,
            threshold=threshold, class_id=class_id, keep=keep, margin=margin, square=square,
            background=background,
        )  # fmt: skip

    def box(self, reduced: np.ndarray) -> np.ndarray:
        x, y, width, height = cv2.boundingRect(self.mask(reduced))
        return np.array([x, y, x + width, y + height]) / (reduced.shape[::-1] * 2)
