"""What it takes to train a crop network: a dataset of masks, a small UNet, a model and a metric."""

from .dataset import ImageMaskDataset
from .labels import BinarizeLabels
from .model import BinarySegmentor, MaskIoU, SmallUNet

__all__ = ['BinarizeLabels', 'BinarySegmentor', 'ImageMaskDataset', 'MaskIoU', 'SmallUNet']
