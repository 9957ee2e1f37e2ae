"""mmseg's and mmdet's recipes, with small models, on collages of the flowers."""

from __future__ import annotations

import csv
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine import Config

from mmgpuaug.compat import openmmlab

ZOO_RECIPES = {
    'ADE20K': ('mmseg', 'pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py'),
    'Mask R-CNN': ('mmdet', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'),
    'YOLOX': ('mmdet', 'yolox/yolox_s_8xb8-300e_coco.py'),
    'RTMDet': ('mmdet', 'rtmdet/rtmdet_s_8xb32-300e_coco.py'),
    'CopyPaste': ('mmdet', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'),
}
# CopyPaste's own config has a model that only runs distributed, so only its loader is taken.
_COPY_PASTE_DATA = 'common/ssj_scp_270k_coco-instance.py'
CLASSES = ('daisy', 'dandelion', 'roses', 'sunflowers', 'tulips')
_FUNDUS_COLUMNS = ('x0', 'y0', 'x1', 'y1', 'width', 'height')
_SMALL_RESNET = dict(depth=18, stem_channels=8, base_channels=8)
_SMALL_CSP = {
    'backbone.deepen_factor': 0.1,
    'backbone.widen_factor': 0.125,
    'neck.in_channels': [32, 64, 128],
    'neck.out_channels': 16,
    'bbox_head.in_channels': 16,
    'bbox_head.feat_channels': 16,
    'bbox_head.num_classes': 5,
}
_SMALL_MODELS: dict[str, dict[str, Any]] = {
    'ADE20K': {
        'pretrained': None,
        'backbone': _SMALL_RESNET,
        'decode_head': dict(in_channels=64, channels=8),
        'auxiliary_head': dict(in_channels=32, channels=8),
    },
    'Mask R-CNN': {
        'backbone': dict(_SMALL_RESNET, init_cfg=None, frozen_stages=-1, norm_eval=False),
        'neck': dict(in_channels=[8, 16, 32, 64], out_channels=8),
        'rpn_head': dict(in_channels=8, feat_channels=8),
        'roi_head.bbox_roi_extractor.out_channels': 8,
        'roi_head.mask_roi_extractor.out_channels': 8,
        'roi_head.bbox_head': dict(in_channels=8, fc_out_channels=16, num_classes=5),
        'roi_head.mask_head': dict(in_channels=8, conv_out_channels=8, num_convs=1, num_classes=5),
    },
    'YOLOX': _SMALL_CSP,
    'RTMDet': {**_SMALL_CSP, 'backbone.init_cfg': None},
}
_SMALL_MODELS['CopyPaste'] = _SMALL_MODELS['Mask R-CNN']


def write_collages(
    flowers: Path, folder: Path, count: int, size: tuple[int, int], polygons: int = 7
) -> None:
    """Flowers cut out onto a ground of four others: images/, maps/ and COCO-style instances.json.

    In a map, 0 is unlabelled, as in ADE20K.
    """
    rng, paths, (width, height) = np.random.default_rng(0), sorted(flowers.glob('train/*/*')), size
    records: dict[str, list] = dict(images=[], annotations=[])
    records['categories'] = [dict(id=k + 1, name=name) for k, name in enumerate(CLASSES)]

    def photograph(size: tuple[int, int]) -> tuple[np.ndarray, int]:
        path = paths[rng.integers(len(paths))]
        image = cv2.imread(str(path))
        assert image is not None
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA), CLASSES.index(
            path.parent.name
        ) + 1

    for part in ('images', 'maps'):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image, labels = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
        for y, x in np.ndindex(2, 2):
            quarter = np.s_[y * height // 2 :, x * width // 2 :]
            image[quarter][: height // 2, : width // 2], label = photograph(
                (width // 2, height // 2)
            )
            labels[quarter] = (label + 5) * (y + x < 2)
        for _ in range(polygons):
            centre, radii = rng.uniform(0.1, 0.9, 2) * size, rng.uniform(0.04, 0.25, 2) * size
            angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            outline = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(
                0.7, 1, (24, 1)
            )
            points, (flower, label) = (
                (centre + radii * outline).clip(0, size).round(2),
                photograph(size),
            )
            inside = cv2.fillPoly(np.zeros_like(labels), [points.astype(np.int32)], [1]) > 0
            image[inside], labels[inside] = flower[inside], label
            records['annotations'].append(
                dict(
                    id=len(records['annotations']) + 1,
                    image_id=number,
                    category_id=label,
                    bbox=[*points.min(axis=0), *np.ptp(points, axis=0)],
                    segmentation=[points.ravel().tolist()],
                    area=int(inside.sum()),
                    iscrowd=0,
                )
            )
        cv2.imwrite(str(folder / f'images/{number}.jpg'), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        cv2.imwrite(str(folder / f'maps/{number}.png'), labels)
        records['images'].append(
            dict(id=number, file_name=f'{number}.jpg', width=width, height=height)
        )
    (folder / 'instances.json').write_text(json.dumps(records))


def link_fundus(fundus: Path, folder: Path) -> None:
    """Lay out the 12-megapixel photographs as the collages are, with their optic discs' boxes."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / 'images').symlink_to((fundus / 'images').resolve())
    records: dict[str, list] = dict(images=[], annotations=[])
    records['categories'] = [dict(id=k + 1, name=name) for k, name in enumerate(CLASSES)]
    for number, row in enumerate(csv.DictReader((fundus / 'boxes.csv').read_text().splitlines())):
        x0, y0, x1, y1, width, height = (int(row[key]) for key in _FUNDUS_COLUMNS)
        name, box = Path(row['image']).name, [x0, y0, x1 - x0, y1 - y0]
        records['images'].append(dict(id=number, file_name=name, width=width, height=height))
        records['annotations'].append(
            dict(id=number + 1, image_id=number, category_id=1, bbox=box, area=box[2] * box[3])
        )
    (folder / 'instances.json').write_text(json.dumps(records))


def zoo_recipe(name: str, folder: Path) -> Config:
    """The stock config with a small model, reading the collages in ``folder`` in every phase."""
    library, path = ZOO_RECIPES[name]
    configs = openmmlab.stock_folder('configs', library)
    cfg = Config.fromfile(configs / path)
    if name == 'CopyPaste':
        data = Config.fromfile(configs / _COPY_PASTE_DATA)
        cfg.train_dataloader.update(batch_sampler=None)
        cfg.train_dataloader.dataset = data.train_dataloader.dataset
    cfg.merge_from_dict({f'model.{key}': value for key, value in _SMALL_MODELS[name].items()})
    for phase in ('train', 'val', 'test'):
        dataset = cfg[f'{phase}_dataloader'].dataset
        dataset = dataset.get('dataset', dataset)
        dataset.data_root = str(folder)
        if library == 'mmseg':
            dataset.data_prefix = dict(img_path='images', seg_map_path='maps')
            continue
        dataset.update(ann_file='instances.json', data_prefix=dict(img='images'))
        dataset.metainfo = dict(classes=CLASSES)
        if phase != 'train':
            cfg[f'{phase}_evaluator'].ann_file = str(folder / 'instances.json')
    return cfg
