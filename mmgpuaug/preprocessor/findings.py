"""What the preprocessor learns from the first batches, and tells the user once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .. import log
from ..loader.receiving import Warnings

_ENOUGH_MASKS, _BATCHES = 2, 4


class Findings:
    """It also logs each finding.

    Attributes:
        mask_problem: What is wrong with the segmentation maps so far, and its mend; or nothing.
    """

    def __init__(self) -> None:
        self.mask_problem = ''
        self._masks: Counter[str] = Counter()
        self._batches, self._warned = 0, Warnings('data_preprocessor')

    def warn_once_each(self, warnings: Collection[str]) -> None:
        for warning in filter(None, warnings):
            self._warned.warn(warning)

    def note_masks(self, samples: Sequence[Any], ignore: int) -> None:
        """Look at the segmentation maps of a batch, while they are on the host."""
        self._batches += 1
        if self.mask_problem or ignore != 255 or self._batches > _BATCHES:
            return
        for labels in (vars(sample).get('gt_seg_map') for sample in samples):
            if not isinstance(labels, np.ndarray):
                continue
            if ((labels != 0) & (labels != 255)).any():
                self._masks['classes'] += 1
            elif labels.any():
                self._masks['0 and 255'] += 1
        if self._masks['0 and 255'] >= _ENOUGH_MASKS and not self._masks['classes']:
            self.mask_problem = (
                'every gt_seg_map so far holds only 0 and 255, and 255 is the value that losses '
                "ignore, so nothing is foreground. Use dict(type='ImageMaskDataset'), which reads "
                'such files as 0 and 1, or save the masks that way.'
            )
            log.warn(self.mask_problem)
