"""A folder of images with a folder of masks."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from mmengine.registry import DATASETS
from PIL import Image, ImageOps

from ..errors import UsageError, require_choice
from ..files.formats import readable_endings
from ..registry import offered
from ..transforms.base import width_height
from ..zoos.mmcv.loading import load_image
from ..zoos.pretrain import ImageListDataset

_ONE_IN = 5  # one image in this many is for validation


@offered(DATASETS)
class ImageMaskDataset(ImageListDataset):
    """Gives each image as ``img``, and its mask as a ``gt_seg_map`` of 0 and 1.

    Its pipeline needs no load step. A mask has its image's name, with any ending.

    Args:
        data_root: Holds the two folders.
        images, masks: Their names.
        size: A ``(width, height)`` to shrink every sample to. They are then kept in memory.
        split: ``'val'`` is every fifth image by name, and ``'train'`` the rest; None is all.
        mask_suffix: What a mask's name has after its image's, such as ``'_mask'``.
        class_id: The value, or palette index, of the foreground. By default it is all that is not
            black or 0.
    """

    def __init__(
        self,
        data_root: str,
        images: str = 'images',
        masks: str = 'masks',
        size: Sequence[int] | int | None = None,
        split: str | None = None,
        mask_suffix: str = '',
        class_id: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_choice('ImageMaskDataset: split', split, (None, 'train', 'val'))
        self.size = None if size is None else width_height('ImageMaskDataset: size', size)
        self.masks, self.mask_suffix = Path(data_root, masks), mask_suffix
        self.split, self.class_id = split, class_id
        self._kept: dict[str, dict] = {}  # by path, since a subset numbers the images anew
        super().__init__(data_root=data_root, data_prefix=images, with_label=False, **kwargs)

    def load_data_list(self) -> list[dict]:
        infos = sorted(super().load_data_list(), key=lambda info: info['img_path'])
        masks = defaultdict(list)
        for path in sorted(self.masks.rglob('*')):
            if path.suffix.lower() in readable_endings():
                masks[path.relative_to(self.masks).with_suffix('')].append(path)
        for info in infos:
            name = Path(os.path.relpath(info['img_path'], self.img_prefix))
            wanted = name.with_name(name.stem + self.mask_suffix)
            if len(masks[wanted]) != 1:
                raise UsageError(
                    f'{info["img_path"]} needs one mask, {self.masks / wanted}.*, and has '
                    f'{len(masks[wanted])}. masks= names their folder, and mask_suffix= what '
                    "follows the image's name."
                )
            info['seg_map_path'] = str(masks[wanted][0])
        if self.split is not None:
            in_val = [n % _ONE_IN == min(_ONE_IN, len(infos)) - 1 for n in range(len(infos))]
            infos = [
                i for i, val in zip(infos, in_val, strict=True) if val == (self.split == 'val')
            ]
        if not infos:
            raise UsageError(f'{self.img_prefix} has no image for split={self.split!r}.')
        return infos

    def full_init(self) -> None:
        super().full_init()
        if self.size and not self._kept:
            infos = map(self.get_data_info, range(len(self)))
            self._kept = {info['img_path']: self._read(info) for info in infos}

    def prepare_data(self, idx: int) -> Any:
        info = self.get_data_info(idx)
        arrays = copy.deepcopy(self._kept[info['img_path']]) if self.size else self._read(info)
        shape = arrays['img'].shape[:2]
        return self.pipeline({**info, **arrays, 'img_shape': shape, 'ori_shape': shape})

    def _read(self, info: dict) -> dict[str, np.ndarray]:
        image: Any = load_image(info['img_path'])
        mask = read_mask(info['seg_map_path'], self.class_id)
        if mask.shape != image.shape[:2]:
            raise UsageError(
                f'{info["seg_map_path"]} is {mask.shape[1]} x {mask.shape[0]}, and its image is '
                f'{image.shape[1]} x {image.shape[0]} when upright. Save both at one size and turn.'
            )
        if self.size:
            image = mmcv.imresize(image, self.size, interpolation='area')
            mask = mmcv.imresize(mask.astype(np.uint8) * 255, self.size, interpolation='area') > 127
        return dict(img=image, gt_seg_map=mask.astype(np.uint8))


def read_mask(path: str, class_id: int | None = None) -> np.ndarray:
    """The foreground of a mask file, upright."""
    try:
        with Image.open(path) as file:
            lossy, picture = file.format == 'JPEG', ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f'Cannot read the mask {path}: {error}. Mend or remove it.') from error
    values = np.asarray(picture)
    if class_id is not None:
        values = np.atleast_3d(values)
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise UsageError(f'{path} is in colour, so class_id has no meaning. Leave that out.')
        return values[..., 0] == class_id
    if picture.mode == 'P':
        # An editor may order a palette as it likes; then black is the background, if there is one.
        colours = np.reshape(picture.getpalette() or (), (-1, 3)).any(axis=1)
        shown = colours.take(values, mode='clip')
        return shown if colours.any() and not shown.all() else values != 0
    if picture.has_transparency_data and values.ndim == 3:
        values, opaque = values[..., :-1], values[..., -1] > 127
        coloured = values.any(axis=2) & opaque
        return coloured if coloured.any() or opaque.all() else opaque
    brightest = values.max(axis=2) if values.ndim == 3 else values
    return brightest > (brightest.max() // 2 if lossy else 0)
