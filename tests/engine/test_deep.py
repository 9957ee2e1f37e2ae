"""16-bit, float and many-channel files through the real Runner, against stock."""

import copy
import re
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine.hooks import Hook
from mmengine.registry import TRANSFORMS

from mmgpuaug import GpuDataPreprocessor, offload
from mmgpuaug.cli.browse import sheet_rows
from mmgpuaug.kernels.reference import ReferenceKernels

from ..networks.test_ordinary import TWO_EPOCHS, assert_same, trained
from ..support import LOAD, PACK, BrightNet, bright_crop, deepened, flower_config, log_of, photos
from .test_hooks import waits

UNCHANGED = dict(LOAD, color_type='unchanged')
FLIP, RESIZE = dict(type='RandomFlip', prob=1.0), dict(type='Resize', scale=(32, 24))
GEOMETRY = [dict(type='ResizeEdge', scale=41), dict(type='CenterCrop', crop_size=33), FLIP]
INVERT = dict(type='Invert', prob=1.0)
LEVEL = 1 / 20000  # one of 65535, after the normalisation


@TRANSFORMS.register_module()
class LoadBands(BaseTransform):
    def transform(self, results):
        image = cv2.imread(results['img_path'], cv2.IMREAD_UNCHANGED)
        return {**results, 'img': np.dstack([image, image[::-1]]), 'ori_shape': image.shape[:2]}


def deep_config(data, folder, steps, load=UNCHANGED, kind=('uint16', 1, 'png'), workers=0, **rest):
    """Eight files of a `kind`, in two classes, with the same steps for training and validation."""
    dtype, channels, ending = kind
    for number, image in enumerate(photos(data, 8, shrink=3)):
        path = folder / 'images' / str(number % 2) / f'{number}.{ending}'
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), image if dtype == 'uint8' else deepened(image, dtype, channels))
    cfg = flower_config(data, folder, workers=workers, **rest)
    cfg.model.backbone = dict(type='AnyBands')
    cfg.data_preprocessor = dict(mean=[30000.0], std=[20000.0], to_rgb=True)
    for phase in ('train', 'val', 'test'):
        loader = cfg[f'{phase}_dataloader']
        loader.dataset = dict(type='CustomDataset', data_root=str(folder / 'images'), pipeline=[load, *steps, PACK])  # fmt: skip
        loader.batch_size = 4
    return cfg


def as_stock(cfg):
    cfg = copy.deepcopy(cfg)
    cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
    return trained(cfg, stock_runner=True)[1]


@pytest.mark.parametrize(
    'load, kind, workers',
    [
        (UNCHANGED, ('uint16', 1, 'png'), 1),
        (UNCHANGED, ('uint16', 4, 'tif'), 0),
        (UNCHANGED, ('float32', 3, 'tif'), 0),
        (dict(LOAD, to_float32=True), ('uint8', 3, 'jpg'), 1),
        (dict(UNCHANGED, to_float32=True), ('uint16', 1, 'png'), 0),
        (dict(type='LoadBands'), ('uint16', 4, 'png'), 0),
    ],
)
def test_deep_files_train_as_in_stock(data, tmp_path, either_device, load, kind, workers):
    cfg = deep_config(data, tmp_path, GEOMETRY, load, kind, workers, **TWO_EPOCHS)
    (runner, ours), theirs = trained(cfg), as_stock(cfg)
    exact = kind[0] == 'float32' or 'to_float32' in load
    assert_same(ours, theirs, atol=LEVEL * (0.02 if exact and kind[0] == 'uint8' else 1.1))
    assert [row.runs for row in runner.train_dataloader.rows()] == ['workers', *['device'] * 3]
    cache = runner.message_hub.get_info('cache/train', {})
    assert cache.get('hits') == (None if load['type'] == 'LoadBands' else 8)
    assert_same(trained(offload(cfg), stock_runner=True)[1], theirs, atol=1.1 * LEVEL)


class Peek(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        self.sent = waits(data_batch) and data_batch.unmade()['inputs'].sources.images
        self.seen = data_batch['inputs'].dtype, tuple(data_batch['inputs'].shape)
        data_batch['inputs'][0] = data_batch['inputs'][1]


@pytest.mark.parametrize('load, kind', [(dict(LOAD, to_float32=True), ('uint8', 3, 'jpg')), (UNCHANGED, ('uint16', 3, 'png'))])  # fmt: skip
def test_hooks_see_stocks_type_though_floats_travel_as_the_files_integers(
    data, tmp_path, load, kind
):
    cfg, hooks = deep_config(data, tmp_path, [RESIZE], load, kind), (Peek(), Peek())
    assert_same(
        trained(cfg, hooks[0])[1], trained(cfg, hooks[1], stock_runner=True)[1], 1.1 * LEVEL
    )
    assert hooks[0].seen == hooks[1].seen and hooks[0].sent.pixel.dtype == kind[0]


@TRANSFORMS.register_module()
class AddOddMask(BaseTransform):
    def transform(self, results):
        image = results['img'][:21, :23]
        return {**results, 'img': image, 'gt_seg_map': (image > 30000).astype(np.uint8)}


@pytest.mark.parametrize('finishing', [False, True])
def test_masks_of_odd_length_lie_between_floats(data, tmp_path, finishing):
    cfg = deep_config(data, tmp_path, [dict(type='AddOddMask'), FLIP], kind=('float32', 1, 'tif'))
    cfg.train_dataloader.dataset.pipeline[-1] = dict(PACK, algorithm_keys=['gt_seg_map'])
    kernels = mock.patch.object(GpuDataPreprocessor, 'new_kernels', lambda *_: ReferenceKernels(torch.device('cpu')))  # fmt: skip
    with kernels if finishing else torch.enable_grad():
        ours = trained(cfg)[1]
    assert_same(ours, as_stock(cfg))
    masks = torch.stack([sample.gt_seg_map for sample in ours.samples(True)])
    assert torch.equal(masks.bool(), torch.cat(ours.inputs(True))[:, 0] > 0)


def test_mixing_keeps_the_precision(data, tmp_path):
    augments = dict(augments=[dict(type='Mixup', alpha=1.0)])
    cfg = deep_config(
        data, tmp_path, [RESIZE], kind=('uint16', 4, 'tif'), **{'model.train_cfg': augments}
    )
    cfg.model.head.loss = dict(type='CrossEntropyLoss', use_soft=True)
    ours = trained(cfg)[1]
    cfg.model.train_cfg, cfg.model.head.loss = None, dict(type='CrossEntropyLoss')
    for mixed, plain in zip(ours.inputs(True), as_stock(cfg).inputs(True), strict=True):
        basis, wanted = (batch.flatten(1).double().T for batch in (plain, mixed))
        shares = torch.linalg.lstsq(basis, wanted).solution
        assert (basis @ shares - wanted).abs().max() < 0.1 * LEVEL and shares.diag().min() < 0.99


@pytest.mark.parametrize('workers', [0, 1])
def test_a_colour_step_stays_in_the_workers_and_the_log_says_so(data, tmp_path, workers):
    load, kind = (dict(LOAD, to_float32=True), ('uint8', 3, 'jpg')) if workers else (UNCHANGED, ('uint16', 1, 'png'))  # fmt: skip
    cfg = deep_config(data, tmp_path, [RESIZE, INVERT, FLIP], load, kind, workers)
    (runner, ours), theirs = trained(cfg), as_stock(cfg)
    assert_same(ours, theirs)
    table = r'train +Invert +workers.*it has no kernel for .*\ntrain +RandomFlip +device'
    assert len(re.findall(table, log_of(runner))) == 1
    assert_same(trained(offload(cfg), stock_runner=True)[1], theirs)


@pytest.mark.parametrize('later', [[], [INVERT, FLIP]])
def test_a_16_bit_image_trains_through_crop_by_seg(data, tmp_path, either_device, later):
    crop = bright_crop(
        model=dict(type='BrightNet', level=0.6 + len(later) / 99), std=65535, margin=1
    )
    cfg = deep_config(data, tmp_path, [crop, RESIZE, *later], workers=1, **TWO_EPOCHS)
    seen = BrightNet.seen
    runner, ours = trained(cfg)
    assert BrightNet.seen - seen == 8 + 1  # each image, and a trial
    first = ours.samples(True)[:8]
    assert len({sample.source_crop for sample in first}) > 4
    for inputs, sample in zip(torch.cat(ours.inputs(True)), ours.samples(True), strict=True):
        x0, y0, x1, y1 = sample.source_crop
        expected = cv2.resize(
            cv2.imread(sample.img_path, cv2.IMREAD_UNCHANGED)[y0:y1, x0:x1], (32, 24)
        )
        expected = (255 - expected)[:, ::-1] if later else expected
        assert np.abs(inputs[0].cpu().numpy() * 20000 + 30000 - expected).mean() <= 0.5
    assert bool(re.search('Invert +training process', log_of(runner))) == bool(later)


def test_datasets_that_each_change_the_type_share_batches(data, tmp_path):
    scale = dict(type='ScaleIntensity', percentiles=(1, 99), dtype='uint8')
    cfg = deep_config(data, tmp_path, [scale, RESIZE, INVERT])
    first, second = cfg.train_dataloader.dataset, copy.deepcopy(cfg.train_dataloader.dataset)
    second.pipeline.insert(1, FLIP)
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[first, second])
    runner, ours = trained(cfg)
    assert_same(ours, as_stock(cfg))
    assert re.search('the batch +workers.*since only some of its images become', log_of(runner))


def test_a_batch_of_8_and_16_bit_files_is_made_as_stock_makes_it(data, tmp_path):
    cfg = deep_config(data, tmp_path, [RESIZE], dict(UNCHANGED, to_float32=True))
    cv2.imwrite(str(tmp_path / 'images/0/0.png'), photos(data, 1)[0][..., 0])
    runner, ours = trained(cfg)
    assert_same(ours, as_stock(cfg))
    assert re.search('the batch +workers.*since .*uint(8|16).* and .*uint(8|16)', log_of(runner))


def test_browse_stretches_a_deep_image_and_draws_its_mask_channel(data, tmp_path):
    mask = bright_crop(type='MaskBySeg', model=dict(type='BrightNet', level=30000), mode='channel')
    (row,) = sheet_rows(deep_config(data, tmp_path, [RESIZE, mask]), 'train', 1)
    assert [cell.title for cell in row] == [
        'source',
        'Resize',
        'network',
        'MaskBySeg',
        'model input',
    ]
    assert all((cell.image.min(), cell.image.max()) == (0, 255) for cell in row)
    assert ' to ' in row[-1].caption and np.abs(row[-1].image.astype(int) - row[1].image).max() <= 1
    assert (
        np.array_equal(row[-1].targets['mask'], row[-2].targets['mask'])
        and row[-1].targets['mask'].any()
    )


@pytest.mark.parametrize('to_bgr', [False, True])
def test_a_grey_image_gets_three_channels_from_to_pil_as_in_stock(data, tmp_path, to_bgr):
    steps = [dict(type='ToPIL', to_rgb=True), dict(type='torchvision/Resize', size=(20, 20)), dict(type='ToNumpy', to_bgr=to_bgr), dict(type='Cutout', shape=99, pad_val=(10, 100, 200), prob=1.0)]  # fmt: skip
    cfg = deep_config(
        data, tmp_path, steps, dict(LOAD, color_type='grayscale'), ('uint8', 3, 'jpg')
    )
    theirs = as_stock(cfg)
    assert_same(trained(cfg)[1], theirs)
    assert_same(trained(offload(cfg), stock_runner=True)[1], theirs)


def test_the_explicit_form_of_unlike_deep_pipelines_runs(data, tmp_path):
    cfg = deep_config(data, tmp_path, [RESIZE, INVERT, FLIP])
    first, second = cfg.train_dataloader.dataset, copy.deepcopy(cfg.train_dataloader.dataset)
    second.pipeline = [UNCHANGED, RESIZE, PACK]
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[first, second])
    assert_same(trained(offload(cfg), stock_runner=True)[1], as_stock(cfg))
