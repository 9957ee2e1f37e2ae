"""A crop round a segmentation network's mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.registry import TRANSFORMS

from .. import log
from ..errors import UsageError, require_choice
from .model_crop import ModelCrop

_DOUBTFUL = 2  # in place of 1, in a mask that seems to come from probabilities


@TRANSFORMS.register_module()
class CropBySeg(ModelCrop):
    """Crop the full-resolution image round what a frozen segmentation network finds.

    Args:
        model: A MODELS config, an ``nn.Module``, ``'package.module:factory'``,
            ``'file.py:factory'``, or a ``.pt2`` or TorchScript file.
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
    ) -> None:
        super().__init__(
            model, checkpoint, resize_shape, mean, std, to_rgb, margin, square, on_empty,
            chunk_size, cache, interpolation, backend,
        )  # fmt: skip
        require_choice('CropBySeg: keep', keep, ('largest', 'all'))
        if not isinstance(threshold, int | float) or not 0 < threshold < 1:
            raise UsageError(f'CropBySeg: threshold={threshold!r} must lie between 0 and 1.')
        self.threshold, self.class_id, self.keep = threshold, class_id, keep

    def settings(self) -> tuple:
        return self.threshold, self.class_id, self.keep

    def reduce(self, output: Any, images: int) -> torch.Tensor:
        logits = output
        if isinstance(output, Mapping):  # torchvision's and Hugging Face's
            logits = output.get('out', output.get('logits'))
        elif isinstance(output, list | tuple) and output:  # with auxiliary heads
            logits = output[0]
        if isinstance(logits, torch.Tensor) and logits.ndim == 3:
            logits = logits.unsqueeze(1)
        if (
            not isinstance(logits, torch.Tensor)
            or logits.ndim != 4
            or len(logits) != images
            or not logits.is_floating_point()
            or logits.shape[1:3] == self.resize_shape != logits.shape[2:]  # channels last
        ):
            found = (logits.dtype, tuple(logits.shape)) if torch.is_tensor(logits) else type(output)
            raise UsageError(
                f'CropBySeg: for {images} image(s) the network returned {found}. It must return '
                'float logits, N x 1 x h x w or N x K x h x w, alone, first in a tuple, or under '
                "the key 'out'."
            )
        classes = logits.shape[1]
        if self.class_id is not None and not 0 <= self.class_id < classes:
            raise UsageError(
                f'CropBySeg: class_id={self.class_id}, but the network has {classes} output '
                f'channel(s). Use 0 to {classes - 1}, or None.'
            )
        if classes == 1:
            return self._mask(logits.squeeze(1).float())
        if self.threshold != 0.5:
            raise UsageError(
                f'CropBySeg: threshold={self.threshold} is for a network with one output channel. '
                f'This one has {classes}, and each pixel takes its best class. Remove threshold.'
            )
        score, best = logits.max(dim=1)
        return (best != 0 if self.class_id is None else best == self.class_id) & ~score.isnan()

    def _mask(self, logits: torch.Tensor) -> torch.Tensor:
        """The doubt travels inside the mask, so that the host still needs one copy."""
        mask = logits.sigmoid() > self.threshold
        in_range = ((logits >= 0) & (logits <= 1)).flatten(1).all(dim=1)
        doubtful = in_range & (mask & (logits < 0.5)).flatten(1).any(dim=1)
        return mask * torch.where(doubtful, _DOUBTFUL, 1).byte().view(-1, 1, 1)

    def boxes(self, reduced: np.ndarray) -> np.ndarray:
        if reduced.max() == _DOUBTFUL:
            log.warn_once(
                "CropBySeg: the network's output lies between 0 and 1 on a whole image, like "
                'probabilities. It is read as logits, which makes the crops too large. Remove the '
                "network's last sigmoid, or set threshold=0.6225, which cuts probabilities at 0.5."
            )
        boxes = np.zeros((len(reduced), 4))
        for box, mask in zip(boxes, reduced.view(np.uint8), strict=True):
            x, y, width, height = cv2.boundingRect(mask)
            if width and self.keep == 'largest':
                regions = cv2.connectedComponentsWithStats(mask, connectivity=8)[2][1:]
                x, y, width, height = regions[regions[:, cv2.CC_STAT_AREA].argmax(), :4]
            box[:] = x, y, x + width, y + height
        return boxes / (reduced.shape[:0:-1] * 2)
