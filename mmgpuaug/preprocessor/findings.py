"""What the preprocessor learns from the first batches, and tells the user once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median

from .. import log

_ENOUGH_MASKS = 2


class Findings:
    """It also logs each finding.

    Attributes:
        mask_problem: What is wrong with the segmentation maps so far, and its mend; or nothing.
    """

    def __init__(self) -> None:
        self.mask_problem = ''
        self._masks: Counter[str] = Counter()
        self._timed: set[str] = set()

    def note_masks(self, tally: Mapping[str, int], ignore: int) -> None:
        """Take in a worker's ``mask_census``."""
        if self.mask_problem or ignore != 255 or not tally:
            return
        self._masks.update(tally)
        if self._masks['0 and 255'] >= _ENOUGH_MASKS and not self._masks['classes']:
            self.mask_problem = (
                'every gt_seg_map so far holds only 0 and 255, and 255 is the value that losses '
                "ignore, so nothing is foreground. Use dict(type='ImageMaskDataset'), which reads "
                'such files as 0 and 1, or save the masks that way.'
            )
            log.warn(self.mask_problem)

    def note_times(self, seconds: Mapping[str, Sequence[float]]) -> None:
        """Log what each ordinary transform costs. The median leaves out its first, slow call."""
        for name in seconds.keys() - self._timed:
            self._timed.add(name)
            each = max(median(seconds[name]), 1e-6)
            log.info(
                f'{name} takes {1e3 * each:.1f} ms an image in the training process. While it runs '
                f'there, training cannot pass {1 / each:.0f} images a second.'
            )
