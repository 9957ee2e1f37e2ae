"""Hard geometry, and the transforms that have no stock version."""

from unittest import mock

import mmcv
import numpy as np
import pytest
import torch

from mmgpuaug import UsageError, log

from ..support import (
    batch_of,
    error,
    images_of,
    noise,
    photos,
    plan_for,
    preprocessor_for,
    run,
    stock,
)
from .support import assert_as_stock, labelled, through_loader, waited


def stock_result(steps, image):
    return mmcv.transforms.Compose([stock(step) for step in steps])(dict(img=image.copy()))


@pytest.mark.parametrize('library', ['cv2', 'pillow'])
def test_a_checkerboard_aliases_as_its_backend_does(backend, library):
    board = (np.indices((1024, 1024)).sum(axis=0) % 2 * 255).astype(np.uint8)
    steps = [dict(type='Resize', scale=224, backend=library)]
    ours = images_of(through_loader(steps, [board], backend))[0]
    assert error(ours, stock_result(steps, board)['img']) <= 0.5
    assert (ours.std() > 20) == (library == 'cv2')


def test_identity_flip_and_quarter_turn_are_exact(backend):
    image = noise(21, 34, 3)
    for steps, expected in [
        ([], image),
        ([dict(type='Resize', scale=(34, 21), interpolation='bicubic', backend='pillow')], image),
        ([dict(type='Rotate', angle=0.0, prob=1.0, interpolation='bicubic')], image),
        ([dict(type='RandomFlip', prob=1.0)], image[:, ::-1]),
        ([dict(type='RotateToPortrait')], np.rot90(image, -1)),
        ([dict(type='RotateToPortrait', clockwise=False)] * 2, np.rot90(image)),
    ]:
        assert np.array_equal(images_of(through_loader(steps, [image], backend))[0], expected)


@pytest.mark.parametrize(
    'steps',
    [
        [dict(type='RandomResizedCrop', scale=224)],
        [dict(type='ResizeEdge', scale=256), dict(type='CenterCrop', crop_size=224)],
        [dict(type='Letterbox', size=224)],
    ],
    ids=lambda steps: steps[0]['type'],
)
def test_extreme_sizes_in_one_batch(backend, steps):
    images = [np.full((*size, 3), 77, np.uint8) for size in ((1, 1), (147, 190), (3, 5000))]
    inputs = through_loader(steps, images, backend)['inputs']
    assert inputs.shape == (3, 3, 224, 224)
    assert (inputs[:, :, 111, 111] == 77).all()


def test_copies_of_one_image_draw_differently(data):
    inputs = through_loader([dict(type='RandomResizedCrop', scale=32)], photos(data, 1) * 64)[
        'inputs'
    ]
    assert len(inputs.unique(dim=0)) == 64


@pytest.mark.parametrize(
    'steps',
    [
        [dict(type='Resize', scale=30), dict(type='Resize', scale=50, backend='pillow')],
        [dict(type='CenterCrop', crop_size=20), dict(type='Resize', scale=64, interpolation='bicubic')],
        [dict(type='ResizeEdge', scale=70, backend='pillow'), dict(type='CenterCrop', crop_size=51)],
        [dict(type='RandomFlip', prob=1.0), dict(type='Resize', scale=33, interpolation='nearest')],
        [dict(type='Pad', pad_to_square=True, pad_val=255), dict(type='Resize', scale=33, backend='pillow')],
        [dict(type='Equalize', prob=1.0), dict(type='Resize', scale=33), dict(type='Invert', prob=1.0)],
        [dict(type='RandomGrayscale', prob=1.0), dict(type='Invert', prob=1.0)],
    ],
)  # fmt: skip
def test_merged_steps_match_stock_one_after_the_other(backend, steps, data):
    assert_as_stock(*waited(steps, photos(data, 2, shrink=4), backend), 0.5)


FLIP = dict(type='RandomFlip', prob=1.0)


@pytest.mark.parametrize(
    'steps',
    [
        [dict(type='ResizeEdge', scale=40), dict(type='CenterCrop', crop_size=32), dict(FLIP, direction='vertical')],
        [dict(type='Resize', scale_factor=0.5), FLIP, dict(type='Resize', scale=(48, 8)), FLIP],
        [dict(type='RandomResizedCrop', scale=20), dict(type='Pad', size_divisor=16)],
    ],
)  # fmt: skip
def test_metainfo_is_stocks_in_both_forms(data, steps):
    images = labelled(photos(data, 4, shrink=3))
    ours, theirs = waited(steps, images)
    assert_as_stock(ours, theirs, 0.5)
    for sample, stocks in zip(run(steps, images)['data_samples'], theirs, strict=True):
        assert stocks['data_samples'].metainfo.items() <= sample.metainfo.items()


def test_metainfo_includes_what_the_worker_did():
    head = stock_result([dict(type='Resize', scale_factor=2.0), FLIP], noise(8, 8, 3))
    sample = run([dict(type='Resize', scale=(48, 8))], [head])['data_samples'][0]
    assert (sample.scale_factor, sample.flip, sample.img_shape) == ((3, 0.5), True, (8, 48))


@pytest.mark.parametrize(
    'position, top', [('center', 8), ('top-left', 0), ('bottom', 16), ((0, 0.25), 4)]
)
def test_letterbox(backend, position, top, data):
    image = photos(data, 1)[0][:50, :100]
    step = dict(type='Letterbox', size=(48, 40), pad_val=(1, 2, 3), position=position)
    ours = images_of(through_loader([step], [image], backend))[0]
    assert error(ours[top : top + 24], mmcv.imresize(image, (48, 24))) <= 0.5
    assert (np.delete(ours, np.s_[top : top + 24], axis=0) == (1, 2, 3)).all()


def test_a_turn_and_a_letterbox_are_one_resample(backend, data):
    steps = [dict(type='RotateToPortrait'), dict(type='Letterbox', size=(30, 64), backend='pillow')]
    image = photos(data, 1)[0][:50, :100]
    assert len(plan_for(steps, [image]).stages) == 1
    expected = mmcv.imresize(np.rot90(image, -1), (30, 60), backend='pillow')
    assert error(images_of(through_loader(steps, [image], backend))[0][2:62], expected) <= 0.5


@pytest.mark.parametrize(
    'arguments, corner',
    [
        (dict(anchor=(-3, 4)), (4, -3)),
        (dict(anchor=(25, -2)), (-2, 25)),
        (dict(anchor=(-40, 40)), (40, -40)),
        (dict(anchor=(0.5, 0.25), relative=True), (5, 15)),
        (dict(anchor=(1.0, 0.0), relative=True, align='center'), (-4, 25)),
    ],
)
def test_a_window_may_leave_the_image(backend, arguments, corner):
    image, step = noise(20, 30, 3), dict(type='CropWindow', size=(10, 8), pad_val=9, **arguments)
    canvas = np.pad(image, ((50, 50), (50, 50), (0, 0)), constant_values=9)
    expected = canvas[50 + corner[0] :, 50 + corner[1] :][:8, :10]
    assert np.array_equal(images_of(through_loader([step], [image], backend))[0], expected)


@pytest.mark.parametrize('explicit', [False, True])
def test_parameters_from_the_sample(backend, explicit):
    image = noise(20, 20, 3)
    samples = [
        dict(img=image, angle=90, shift=0.1, box=[2, 4, 12, 9]),
        dict(img=image, angle=-90, shift=-0.25, box=(0, 0, 10, 5)),
    ]

    def result(type, **step):
        if explicit:
            pack = dict(meta_keys=['angle', 'shift', 'box'])
            made = run([dict(step, type=type)], samples, backend, pack=pack)
        else:
            made = through_loader([dict(step, type=f'mmgpuaug.{type}')], samples, backend)
        for sample, given in zip(made['data_samples'], samples, strict=True):
            assert sample.get(step['from_key']) == given[step['from_key']]
        return images_of(made)

    assert np.array_equal(
        result(type='Rotate', from_key='angle'), [np.rot90(image, -1), np.rot90(image)]
    )
    right, left = result(type='Translate', from_key='shift')
    assert np.array_equal(right[:, 2:], image[:, :-2]) and np.array_equal(
        left[:, :-5], image[:, 5:]
    )
    assert np.array_equal(
        result(type='CropWindow', from_key='box'), [image[4:9, 2:12], image[:5, :10]]
    )
    shears = [mmcv.imshear(image, m, border_value=128) for m in (0.1, -0.25)]
    sheared = result(type='Shear', from_key='shift', interpolation='bilinear')
    assert max(map(error, sheared, shears)) <= 0.2
    with pytest.raises(UsageError, match='from_key replaces angle'):
        result(type='Rotate', from_key='angle', angle=3.0)
    with pytest.raises(UsageError, match=r"from_key='tilt'.*meta_keys"):
        result(type='Rotate', from_key='tilt')


def test_one_size_for_the_batch(backend):
    images = [noise(10, 12, 3), noise(20, 14, 3), noise(9, 30, 3)]
    for sizes, expected in (
        ([16, (8, 24)], {(16, 16), (24, 8)}),
        (None, {(10, 12)}),
    ):
        step = [dict(type='RandomBatchResize', sizes=sizes)]
        drawn = [plan_for(step, images, seed).sizes for seed in range(20)]
        assert all((one == one[0]).all() for one in drawn)
        assert {tuple(one[0]) for one in drawn} == expected
        for ours, image in zip(
            images_of(through_loader(step, images, backend)), images, strict=True
        ):
            assert error(ours, mmcv.imresize(image, tuple(drawn[0][0][::-1].tolist()))) <= 0.5


def test_any_callable_on_a_dense_batch(backend):
    def no_red(batch):
        assert batch.shape[1:] == (3, 6, 7) and batch.max() <= 1
        return batch * torch.tensor([0, 1, 1], device=batch.device)[:, None, None]

    images = [noise(6, 7, 3, seed=seed) for seed in range(3)]
    ours = images_of(run([no_red, dict(type='Invert', prob=1.0)], images, backend))
    assert np.array_equal(ours, 255 - np.array(images) * (1, 1, 0))
    with pytest.raises(UsageError, match='one size'):
        run([no_red], [noise(6, 7, 3), noise(7, 7, 3)], backend)
    with pytest.raises(UsageError, match='in the shape'):
        run([lambda batch: batch[:, :1]], images, backend)


@pytest.mark.parametrize('order', [1, -1])
def test_a_callable_beside_a_branch_that_changes_the_size(backend, order):
    invert = dict(type='ApplyToBatch', function=lambda batch: 1 - batch)
    step = dict(
        type='RandomChoice', transforms=[[invert], [dict(type='CenterCrop', crop_size=4)]][::order]
    )
    image = noise(8, 8, 3)
    results = {one.tobytes() for one in images_of(run([step], [image] * 8, backend))}
    assert results == {one.astype(int).tobytes() for one in (255 - image, image[2:6, 2:6])}


@pytest.mark.parametrize('gain, warnings', [(1.2, 0), (5, 1)])
def test_a_callable_that_leaves_the_range_is_reported_once(gain, warnings):
    preprocessor = preprocessor_for([lambda batch: (batch - 0.5) * gain + 0.5])
    with mock.patch.object(log, 'warn') as warn:
        for _ in range(2):
            preprocessor(batch_of([noise(8, 8, 3)]))
    assert warn.call_count == warnings


def test_a_kornia_module_follows_the_random_key():
    pytest.importorskip('kornia')
    module = dict(type='kornia.augmentation:RandomPlanckianJitter', p=1.0)
    step = dict(type='RandomApply', transforms=[dict(type='ApplyToBatch', function=module)])
    images, state = [noise(8, 8, 3)] * 16, torch.get_rng_state()
    first, again, other = (run([step], images, seed=seed)['inputs'] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert 0 < sum(np.array_equal(one.permute(1, 2, 0), images[0]) for one in first) < 16
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    'step, message',
    [
        (
            dict(type='RandomFlipp', prob=0.5),
            "not a registered transform. Did you mean 'RandomFlip'",
        ),
        (dict(type='Rotate', angel=3), "no argument 'angel'. Did you mean 'angle'"),
        (
            dict(type='Resize', scale=8, interpolation='hamming', backend='pillow'),
            'hamming.*Leave it in the dataset',
        ),
        (dict(type='Normalize', mean=[0], std=[1]), 'no adapter'),
        (
            dict(
                type='RandomApply',
                transforms=[dict(type='Transpose', keys=['img'], order=[1, 0, 2])],
            ),
            'in its Transpose, it has no adapter',
        ),
        (dict(type='torchvision/Resize', sise=3), "Did you mean 'size'"),
        (dict(type='RandomGrayscale', prob=0.2), 'keep_channels=True'),
        (dict(type='RandomFlip', prob=2.0), 'RandomFlip cannot be built'),
        (dict(type='Letterbox', size=0), 'positive whole'),
        (dict(type='CropWindow', size=4, anchor=(0.5, 0.5)), 'relative=True'),
    ],
)
def test_a_bad_step_is_refused_by_name_and_place(step, message):
    with pytest.raises(UsageError, match=rf"pipelines\['train'\]\[0\].*{message}"):
        run([step], [noise(4, 4, 3)])


@pytest.mark.parametrize('make', [run, through_loader])
def test_a_scale_of_minus_one_is_told_of_resize_edge(make):
    with pytest.raises(UsageError, match=r'Resize: .*must be positive.*ResizeEdge'):
        make([dict(type='Resize', scale=(256, -1))], [noise(4, 4, 3)])


def batch_resize(*sizes):
    return dict(type='RandomBatchResize', sizes=list(sizes))


@pytest.mark.parametrize(
    'steps, sides',
    [
        ([batch_resize(32), batch_resize(64)], {64}),
        (
            [dict(type='RandomApply', transforms=[batch_resize(32)], prob=0.0), batch_resize(64)],
            {64},
        ),
        (
            [dict(type='RandomApply', transforms=[batch_resize(32)], prob=0.5), batch_resize(64)],
            {64},
        ),
        ([dict(type='RandomChoice', transforms=[batch_resize(32), batch_resize(64)])], {32, 64}),
    ],
)
def test_each_batch_resize_gives_one_of_its_own_sizes(steps, sides):
    assert {
        len(image) for image in images_of(through_loader(steps, [noise(9, 9, 3)] * 16))
    } == sides


def test_two_like_batch_resizes_in_a_row_draw_apart():
    steps = [batch_resize(8, 16)] * 2
    plans = [plan_for(steps, [noise(9, 9, 3)], seed) for seed in range(20)]
    assert len({tuple(op.size[0, 0] for op in plan.stages) for plan in plans}) == 4
