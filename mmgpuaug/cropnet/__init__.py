"""What it takes to train a crop network: a dataset of masks, a small UNet, a model and a metric.

``first.py`` must not change by a byte, since the box caches of 0.1.0 hash a network's source file.
"""

from .dataset import ImageMaskDataset
from .model import BinarySegmentor, MaskIoU, SmallUNet

__all__ = ['BinarySegmentor', 'ImageMaskDataset', 'MaskIoU', 'SmallUNet']
