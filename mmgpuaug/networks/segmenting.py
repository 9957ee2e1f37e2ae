"""What CropBySeg and MaskBySeg share: the way from a network's output to a mask."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from .. import log
from ..errors import UsageError, require_choice
from . import outputs
from .viewing import Reduced, ViewingStep


class Segmenting(ViewingStep):
    """See ``CropBySeg`` for the arguments."""

    def __init__(
        self,
        *args: Any,
        threshold: float = 0.5,
        class_id: int | None = None,
        keep: str = 'largest',
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        require_choice(f'{self.name}: keep', keep, ('largest', 'all'))
        if not isinstance(threshold, int | float) or not 0 < threshold < 1:
            raise UsageError(f'{self.name}: threshold={threshold!r} must lie between 0 and 1.')
        self.threshold, self.class_id, self.keep = threshold, class_id, keep

    def reduction(self) -> tuple:
        return self.threshold, self.class_id

    def settings(self) -> tuple:
        return (self.keep,)

    def reduce(self, output: Any, images: int) -> Reduced:
        logits = outputs.logits_of(output, images, self.resize_shape, self.name)
        classes = logits.shape[1]
        if self.class_id is not None and not 0 <= self.class_id < classes:
            raise UsageError(
                f'{self.name}: class_id={self.class_id}, but the network has {classes} output '
                f'channel(s). Use 0 to {classes - 1}, or None.'
            )
        if classes == 1:
            logits = logits.squeeze(1).float()
            mask, in_range = logits.sigmoid() > self.threshold, (logits >= 0) & (logits <= 1)
            like_probabilities = in_range.all(dim=(1, 2)) & (mask & (logits < 0.5)).any(dim=(1, 2))
            return Reduced(mask, like_probabilities)
        if self.threshold != 0.5:
            raise UsageError(
                f'{self.name}: threshold={self.threshold} is for a network with one channel. '
                f'This one has {classes}, and each pixel takes its best class. Remove threshold.'
            )
        score, best = logits.max(dim=1)
        mask = best != 0 if self.class_id is None else best == self.class_id
        return Reduced(mask & ~score.isnan())

    def mention_doubt(self) -> None:
        log.warn_once(
            f"{self.name}: the network's output lies between 0 and 1 on a whole image, like "
            'probabilities. It is read as logits, which makes the masks too large. Remove the '
            "network's last sigmoid, or set threshold=0.6225, which cuts probabilities at 0.5."
        )

    def mask(self, reduced: np.ndarray) -> np.ndarray:
        """The regions that it keeps of one image's reduced output, as 0 and 1."""
        if not reduced.any() or self.keep == 'all':
            return reduced.view(np.uint8)
        _, labels, regions, _ = cv2.connectedComponentsWithStats(reduced.view('u1'), connectivity=8)
        return (labels == 1 + regions[1:, cv2.CC_STAT_AREA].argmax()).view(np.uint8)
