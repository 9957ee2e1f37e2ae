"""Views through the real Runner, against stock."""

import copy
from unittest import mock

import pytest
import torch
from mmengine.hooks import Hook
from mmpretrain.registry import MODELS

from mmgpuaug import UsageError, offload
from mmgpuaug.cli.browse import sheet_rows
from mmgpuaug.files import EncodedImage
from mmgpuaug.kernels.reference import ReferenceKernels
from mmgpuaug.zoos.pretrain import GpuSelfSupDataPreprocessor

from ..support import (
    PACK,
    InMemory,
    Watch,
    batch_of,
    bright_crop,
    build,
    log_of,
    noise,
    our_loader,
    photos,
    stock_samples,
)
from ..transforms.support import assert_same_fields, labelled, launches_of
from .support import NORM, views_config

FLIP, INVERT = dict(type='RandomFlip', prob=1.0), dict(type='Invert', prob=1.0)
LARGE, SMALL = dict(type='Resize', scale=(40, 32)), dict(type='Resize', scale=16, backend='pillow')
VIEWS = dict(type='MultiView', num_views=[2, 1], transforms=[[LARGE, FLIP], [SMALL, INVERT]])
CROPS = dict(type='MultiView', num_views=2, transforms=[[dict(type='RandomResizedCrop', scale=16)]])
TWO_PIC = dict(type='RandomResizedCropAndInterpolationWithTwoPic', size=(32, 24), second_size=16)
WHOLE_TWO_PIC = dict(TWO_PIC, scale=(2, 3), ratio=(0.9, 1.1))  # no attempt fits
MASK = dict(type='SimMIMMaskGenerator', input_size=32, mask_patch_size=8, mask_ratio=1.0)
TWO_NORM = dict(type='TwoNormDataPreprocessor', **NORM, second_mean=[-3.0], second_std=[300.0])
PILLOW = [dict(type='ToPIL', to_rgb=True), dict(type='torchvision/Resize', size=(20, 24)), dict(type='ToNumpy', to_bgr=True)]  # fmt: skip


def trained(cfg, *hooks, **options):
    watch = Watch()
    runner = build(cfg, *hooks, watch, **options)
    runner.train()
    return runner, watch


def assert_as_stock(ours, theirs):
    """The same structure and samples, and pixels within half a level."""
    assert len(ours.batches) == len(theirs.batches) > 0
    for (_, a, own), (_, b, stocks) in zip(ours.batches, theirs.batches, strict=True):
        assert type(a) is type(b) and len(a) == len(b)
        for x, y in zip(a, b, strict=True):
            assert (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
            assert (x - y).abs().mean() * 56 <= 0.5
        for x, y in zip(own, stocks, strict=True):
            assert set(x.keys()) == set(y.keys()) and x.img_path == y.img_path
            assert all(torch.equal(x.get(key), value) for key, value in y.items())


@pytest.mark.parametrize(
    'steps, preprocessor, workers, moved',
    [
        ([FLIP, VIEWS], None, 1, True),
        ([dict(type='CenterCrop', crop_size=99), INVERT, dict(VIEWS, num_views=1, transforms=[[LARGE]])], None, 0, True),
        ([MASK, FLIP, WHOLE_TWO_PIC], TWO_NORM, 1, True),
        ([VIEWS, dict(type='RandomApply', transforms=[MASK], prob=1.0)], TWO_NORM, 0, True),
        ([LARGE, MASK, FLIP], dict(type='SelfSupDataPreprocessor', bgr_to_rgb=True, pad_size_divisor=64), 0, True),
        ([*PILLOW, dict(CROPS, transforms=[[*PILLOW, FLIP]])], None, 0, True),
        ([dict(CROPS, transforms=[[LARGE]])], dict(type='ClsDataPreprocessor', **NORM), 0, True),
        ([PILLOW[0], dict(type='torchvision/RandomInvert', p=1.0), *PILLOW[1:], FLIP], None, 0, False),
        ([dict(CROPS, transforms=[[LARGE, dict(type='Transpose', keys=['img'], order=[1, 0, 2])]])], None, 0, False),
        ([VIEWS, dict(type='ApplyToList', transforms=[FLIP], scatter_key='img', collate_keys=[])], None, 0, False),
    ],
)  # fmt: skip
def test_the_model_gets_what_stock_gives(
    data, tmp_path, either_device, steps, preprocessor, workers, moved
):
    cfg = views_config(data, tmp_path, steps, preprocessor, workers)
    (runner, ours), (_, theirs) = trained(cfg), trained(cfg, stock_runner=True)
    assert_as_stock(ours, theirs)
    staying = {row.step for row in runner.train_dataloader.rows() if row.runs != 'device'}
    assert moved == (staying <= {'LoadImageFromFile', 'SimMIMMaskGenerator', 'RandomApply'})
    assert not moved or 'stays stock' not in log_of(runner)
    assert_as_stock(trained(offload(cfg), stock_runner=True)[1], theirs)


def check_views(steps, images, backend, bound):
    built = GpuSelfSupDataPreprocessor(kernels=backend[0]).to(backend[1])
    ours, theirs = (InMemory(labelled(images), [*steps, PACK]) for _ in range(2))
    loader = our_loader(ours, built)
    (batch,) = loader
    result = built(batch, True)
    assert {row.runs for row in loader.rows()} == {'device'}
    for row, sample in enumerate(stock_samples(theirs, range(len(images)), batch.key)):
        for view, expected in zip(result['inputs'], sample['inputs'], strict=True):
            assert view[row].shape == expected.shape
            assert (view[row].cpu() - expected).abs().mean() <= bound
        assert_same_fields(result['data_samples'][row], sample['data_samples'])


def test_the_same_seed_gives_stocks_views(data, backend):
    def pipeline(scale, *rest):
        jitter = dict(type='ColorJitter', saturation=(1.3, 1.3))
        return [dict(type='RandomResizedCrop', scale=scale, backend='pillow'), jitter, *rest]

    blur, grey = dict(type='GaussianBlur', radius=1.3, prob=1.0), dict(type='RandomGrayscale', prob=1.0, keep_channels=True)  # fmt: skip
    config = dict(type='MultiView', num_views=[2, 1], transforms=[pipeline(32, blur), pipeline(20, grey, FLIP)])  # fmt: skip
    check_views([dict(FLIP, prob=0.5), config], photos(data, 2, shrink=4), backend, 0.5)


def test_the_same_seed_gives_stocks_two_pictures(data, backend):
    images = photos(data, 4, shrink=4)
    images[2:] = images[2][:7, :5], images[3][:9]
    check_views([dict(TWO_PIC, interpolation='random')], images, backend, 0.5)


def test_a_source_is_decoded_once_and_the_workers_change_no_draw(data, tmp_path):
    with mock.patch.object(
        EncodedImage, '_decode_whole', autospec=True, side_effect=EncodedImage._decode_whole
    ) as decode:
        alone = trained(
            views_config(data, tmp_path, [CROPS], gpuaug=dict(cache=False, decode='worker'))
        )[1]
    assert decode.call_count == 8
    with_workers = trained(views_config(data, tmp_path, [CROPS], workers=2))[1]
    with (
        mock.patch.object(
            GpuSelfSupDataPreprocessor,
            'new_kernels',
            lambda *_: ReferenceKernels(torch.device('cpu')),
        ),
        mock.patch.object(ReferenceKernels, 'resample', None),
    ):
        finished = trained(views_config(data, tmp_path, [CROPS]))[1]
    for other in (with_workers, finished):
        assert_as_stock(other, alone)
    assert not torch.equal(*alone.inputs(True)[0])


def test_all_views_share_a_fixed_few_launches_and_one_upload():
    jitter = dict(
        type='RandomApply', transforms=[dict(type='ColorJitter', brightness=0.8, hue=0.2)]
    )

    def launches(n, views):
        steps = [[dict(type='RandomResizedCrop', scale=side), jitter, dict(type='GaussianBlur', radius=1)] for side in (24, 12)]  # fmt: skip
        samples = [dict(img=noise(30, 40 + i, 3), gt_label=i, mask=noise(4, 4)) for i in range(n)]
        step = dict(type='MultiView', num_views=views, transforms=steps)
        found = launches_of([step], samples, preprocessor=GpuSelfSupDataPreprocessor())
        return [name for name in found if 'split' not in name]

    few = launches(8, [1, 1])
    assert few == launches(64, [2, 6]) and few.count('finish_kernel') == 2 and len(few) == 16, (
        ' '.join(few)
    )


class EditViews(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        views = data_batch['inputs']
        self.seen = len(views), [tuple(view.shape) for view in views]
        if batch_idx:
            views[1][:, :, :4] = 7
            views.append(views[0].flip(0))


def test_a_hook_sees_and_edits_stocks_list_of_views(data, tmp_path):
    hooks, cfg = (EditViews(), EditViews()), views_config(data, tmp_path, [VIEWS])
    assert_as_stock(trained(cfg, hooks[0])[1], trained(cfg, hooks[1], stock_runner=True)[1])
    assert hooks[0].seen == hooks[1].seen


@pytest.mark.parametrize('inside', [False, True])
def test_a_network_may_stand_before_the_views_or_inside_them(data, tmp_path, inside):
    crop = bright_crop(model=dict(type='BrightNet', level=100 + inside), cache=not inside)
    steps = [dict(VIEWS, transforms=[[crop, LARGE], [SMALL]])] if inside else [crop, VIEWS]
    cfg = views_config(
        data, tmp_path, [FLIP, *steps] if inside else steps, **{'train_cfg.max_epochs': 2}
    )
    theirs = trained(cfg, stock_runner=True)[1]
    cfg.train_dataloader.num_workers = 1
    assert_as_stock(trained(cfg)[1], theirs)


def test_datasets_with_views_of_their_own_share_batches(data, tmp_path):
    cfg = views_config(data, tmp_path, [VIEWS])
    first, second = cfg.train_dataloader.dataset, copy.deepcopy(cfg.train_dataloader.dataset)
    second.pipeline[1:2] = INVERT, dict(VIEWS, transforms=[[LARGE], [SMALL, FLIP]])
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[first, second])
    (runner, ours), (_, theirs) = trained(cfg), trained(cfg, stock_runner=True)
    assert_as_stock(ours, theirs)
    assert 'stays stock' not in log_of(runner)


@pytest.mark.parametrize(
    'steps, preprocessor, message',
    [
        ([VIEWS, FLIP], {}, r"\['train'\]\[1\]: RandomFlip takes one image.*MultiView.*last step"),
        ([LARGE], TWO_NORM, 'needs two views.*second_size'),
    ],
)
def test_mistakes_are_named(steps, preprocessor, message):
    kind = 'Gpu' + preprocessor.get('type', 'SelfSupDataPreprocessor')
    with pytest.raises(UsageError, match=message):
        MODELS.build({**preprocessor, 'type': kind, 'pipelines': dict(train=steps)})(
            batch_of([noise(9, 9, 3)])
        )


def test_browse_shows_each_view_with_its_own_normalisation_undone(data, tmp_path):
    cfg = views_config(data, tmp_path, [FLIP, WHOLE_TWO_PIC, MASK], TWO_NORM)
    (row,) = sheet_rows(cfg, 'train', 1, stock=True)
    views = [f'{route}, view {number}' for route in ('model input', 'stock') for number in (1, 2)]
    assert [cell.title for cell in row] == ['source', 'RandomFlip', *views]
    height, width = row[1].image.shape[:2]
    for cell in row[2:]:
        centre = (
            row[1].image[:, (width - height) // 2 :][:, :height] if width > height else row[1].image
        )
        assert abs(cell.image.mean(axis=(0, 1)) - centre.mean(axis=(0, 1))).max() < 12
    assert row[2].targets['mask'].all() and not row[3].targets
