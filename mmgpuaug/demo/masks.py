"""The demo's dataset, which can leave loading to its pipeline. See ``ImageMaskDataset``."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from mmengine.registry import DATASETS, METRICS

from ..cropnet import MaskIoU
from ..errors import UsageError
from ..zoos.pretrain import ImageListDataset


@DATASETS.register_module()
class DemoMaskDataset(ImageListDataset):
    """``images/NAME.*`` with ``masks/NAME.png``, for ``LoadImageFromFile`` and ``LoadAnnotations``.

    Args:
        preload: A ``(width, height)``. The samples are then read once, shrunk to it and kept, with
            every non-zero mask value made 1, and the pipeline needs no load steps.
    """

    def __init__(self, data_root: str, preload: Sequence[int] | None = None, **kwargs: Any) -> None:
        self.preload = preload and tuple(preload)
        self._shrunk: list[dict] = []
        super().__init__(data_root=data_root, data_prefix='images', with_label=False, **kwargs)

    def load_data_list(self) -> list[dict]:
        infos = super().load_data_list()
        for info in infos:
            mask = Path(self.data_root, 'masks', f'{Path(info["img_path"]).stem}.png')
            if not mask.is_file():
                raise UsageError(f'{info["img_path"]} has no mask: {mask} is no file.')
            info['seg_map_path'] = str(mask)
        return infos

    def full_init(self) -> None:
        super().full_init()
        if self.preload and not self._shrunk:
            self._shrunk = [self._shrink(self.get_data_info(i)) for i in range(len(self))]

    def prepare_data(self, idx: int) -> Any:
        return self.pipeline(
            {**self.get_data_info(idx), **(self._shrunk[idx] if self.preload else {})}
        )

    def _shrink(self, info: dict) -> dict:
        image = mmcv.imresize(mmcv.imread(info['img_path']), self.preload, interpolation='area')
        mask = (mmcv.imread(info['seg_map_path'], 'grayscale') > 0).astype(np.uint8) * 255
        mask = mmcv.imresize(mask, self.preload, interpolation='area') > 127
        return dict(img=image, gt_seg_map=mask.astype(np.uint8))


@METRICS.register_module()
class DemoMaskIoU(MaskIoU):
    """``MaskIoU``, under its first name."""
