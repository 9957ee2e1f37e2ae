"""Steps on 16-bit, float and many-channel images, against stock from the same seeds."""

import cv2
import numpy as np
import pytest

from mmgpuaug import DeviceTransform, UsageError

from ..support import CPU, deepened, noise, photos, plan_for, run, stock, stock_images
from .support import assert_same_fields, launches_of, recorded, through_loader, waited
from .test_common import CASES, case, operation

GEOMETRY = ('Resize', 'RandomResize', 'ResizeEdge', 'RandomResizedCrop', 'EfficientNetRandomCrop', 'EfficientNetCenterCrop', 'CenterCrop', 'RandomCrop', 'Pad', 'RandomFlip', 'Rotate', 'Shear', 'Translate', 'RandomResizedCropAndInterpolationWithTwoPic')  # fmt: skip
# Stock refuses Pillow's filters on such images, and three fill values on other than three channels.
DEEP_CASES = [
    *(one for one in CASES if one.config['type'] in GEOMETRY and one.config.get('backend') != 'pillow' and not isinstance(one.config.get('pad_val'), tuple | list | dict)),
    case('Pad', 0, size=(140, 50), pad_val=30000),
    case('RandomCrop', 0, crop_size=900, padding=2, pad_val=30000),
    operation('Shear', 0.2, magnitude=0.3, pad_val=30000, interpolation='bilinear'),
    case('Cutout', 0, shape=(20, 31), pad_val=30000.6, prob=1.0),
]  # fmt: skip
KINDS = [('uint16', 1), ('uint16', 4), ('float32', 3)]


def pixels_of(result):
    pixels, samples = result['inputs'].permute(0, 2, 3, 1).cpu().numpy(), result['data_samples']
    shapes = [one.get('output_shape') or one.img_shape[:2] for one in samples]
    return [one[:height, :width] for one, (height, width) in zip(pixels, shapes, strict=True)]


def outputs(steps, images, backend=CPU):
    return pixels_of(through_loader(steps, images, backend))


def check(one, images, backend):
    """Within rounding: a mean of half a level of 65535, and exact wherever 8 bits are."""
    ours, theirs = waited([one.config], images, backend)
    for own, expected in zip(pixels_of(ours), stock_images(theirs), strict=True):
        assert own.shape == expected.shape
        assert np.abs(own - expected).mean() <= 0.5 * bool(one.bound)
    for own, sample in zip(ours['data_samples'], theirs, strict=True):
        assert_same_fields(own, sample['data_samples'])


@pytest.fixture(scope='module')
def small(data):
    return photos(data, 2, shrink=5)


@pytest.mark.parametrize('dtype, channels', KINDS)
@pytest.mark.parametrize('one', DEEP_CASES, ids=lambda one: one.config['type'])
def test_geometry_matches_stock(one, dtype, channels, small):
    images = [deepened(image, dtype, channels) for image in small]
    for kernels in ('cpu', 'reference'):
        check(one, images, (kernels, 'cpu'))


@pytest.mark.gpu
@pytest.mark.parametrize('dtype, channels', KINDS)
@pytest.mark.parametrize('one', DEEP_CASES, ids=lambda one: one.config['type'])
def test_geometry_matches_stock_on_the_card(one, dtype, channels, small):
    check(one, [deepened(image, dtype, channels) for image in small], ('triton', 'cuda'))


def test_far_into_a_large_image_positions_are_still_fine_enough(backend):
    image = np.random.default_rng(0).integers(65536, size=(2, 9001), dtype=np.uint16)
    at = (np.arange(700) + 0.5) * 9001 / 700 - 0.5
    expected = [np.interp(at, np.arange(9001), row) for row in image]
    error = np.abs(
        outputs([dict(type='Resize', scale=(700, 2))], [image], backend)[0][..., 0] - expected
    )
    # OpenCV's own positions may be float32, which is up to 1/2048 of a pixel off here.
    assert error.max() <= (33 if backend[0] == 'cpu' else 0.6)


@pytest.mark.parametrize('interpolation', ['bilinear', 'bicubic', 'lanczos'])
def test_pillows_filters_work_on_16_bits_as_pillow_has_them(small, interpolation):
    from PIL import Image

    image = deepened(small[0], 'uint16', 1) // 2 + 9000  # Pillow wraps round where it overshoots
    ours = outputs(
        [dict(type='Resize', scale=(30, 21), interpolation=interpolation, backend='pillow')],
        [image],
    )
    theirs = Image.fromarray(image).resize((30, 21), Image.Resampling[interpolation.upper()])
    assert np.abs(ours[0][..., 0] - np.array(theirs)).max() <= 1


def test_erasing_paints_what_stock_paints_and_more_where_stock_fails(small, backend):
    check(case('RandomErasing', 0, erase_prob=1.0, fill_color=(103.9, 5, 250)), [deepened(small[0], 'float32', 3)], backend)  # fmt: skip
    erase = dict(type='RandomErasing', erase_prob=1.0, min_area_ratio=0.4, mode='rand', fill_color=30000, fill_std=900)  # fmt: skip
    painted = outputs([erase], [np.zeros((50, 50, 5), np.uint16)], backend)[0]
    values = painted[painted.any(axis=2)]
    assert values.mean(axis=0) == pytest.approx(
        [30000] * 5, abs=150
    ) and values.std() == pytest.approx(900, rel=0.1)
    assert outputs([erase], [np.zeros((9, 9, 3), np.uint16)], backend)[0].max() == 255


def test_new_steps_pad_with_a_value_of_the_images_own_type():
    steps = [dict(type='Letterbox', size=4, pad_val=-0.25), dict(type='CropWindow', size=5, pad_val=(1e4, 2e4))]  # fmt: skip
    image = outputs(steps, [np.ones((2, 4, 2), np.float32)])[0]
    assert image[0, 0].tolist() == [-0.25] * 2 and image[4, 4].tolist() == [1e4, 2e4]


@pytest.mark.parametrize(
    'config, image',
    [
        (dict(type='Invert', prob=1.0), noise(9, 9, 3).astype(np.float32) + 0.5),
        (dict(type='RandomGrayscale', prob=1.0, channel_weights=(1, 2, 3, 4)), noise(9, 9, 4)),
        (dict(type='Resize', scale=5, backend='pillow'), noise(9, 9, 4)),
        (dict(type='RandomApply', transforms=[dict(type='Solarize', thr=99, prob=1.0)], prob=1.0), noise(9, 9).astype(np.uint16) * 3),
    ],
)  # fmt: skip
def test_a_step_with_no_meaning_for_the_images_runs_as_stock_runs_it(config, image, backend):
    flip = dict(type='RandomFlip', prob=1.0)
    ours, theirs, rows = recorded([flip, config, flip], [image], backend)
    np.testing.assert_array_equal(pixels_of(ours)[0], stock_images(theirs)[0])
    assert [row.runs for row in rows] == ['workers', 'workers', 'device']


@pytest.mark.parametrize(
    'image, options, dtype, expected',
    [
        (np.uint16([[0, 1500, 4000]]), dict(window=(1000, 3000)), 'float32', [0, 63.75, 255]),
        (np.uint16([[0, 1500, 4000]]), dict(window=(1000, 3000), to=(1, 0), clip=False), 'float32', [1.5, 0.75, -0.5]),
        (np.uint8([[10, 21, 50]]), dict(percentiles=(0, 100)), 'uint8', [0, 70, 255]),
        (np.uint8([[10, 20, 50]]), dict(percentiles=(0, 100), to=(0, 1)), 'float32', [0, 0.25, 1]),
        (np.float32([[-3, 0.2, 1]]), dict(window=(0, 1), to=(0, 65535), dtype='uint16'), 'uint16', [0, 13107, 65535]),
        (np.uint16([[7, 7, 7]]), dict(percentiles=(1, 99), to=(5, 9)), 'float32', [5, 5, 5]),
    ],
)  # fmt: skip
def test_scale_intensity(image, options, dtype, expected):
    result = stock(dict(type='ScaleIntensity', **options))(dict(img=image))['img']
    assert result.dtype == dtype and result[0] == pytest.approx(expected, abs=1e-5)


def test_an_x_ray_that_is_scaled_to_bytes_takes_colour_steps_on_the_device(small, backend):
    image = deepened(small[0], 'uint16', 1)
    steps = [dict(type='CLAHE', clip_limit=900, tile_grid_size=(2, 1)), dict(type='ScaleIntensity', window=(0, 65535), dtype='uint8'), dict(type='Invert', prob=1.0)]  # fmt: skip
    expected = 255 - np.rint(cv2.createCLAHE(900, (2, 1)).apply(image) / 257)
    assert np.abs(outputs(steps, [image], backend)[0][..., 0] - expected).mean() <= 0.01
    assert len(plan_for(steps, [image]).stages) == 3


def test_clahe_on_the_lightness_of_a_fundus_photograph(data, backend):
    image = cv2.resize(cv2.imread(str(min((data / 'fundus').rglob('*.jpg')))), (107, 71), interpolation=cv2.INTER_AREA)  # fmt: skip
    lab = cv2.cvtColor(image, cv2.COLOR_BGR2Lab)
    lab[..., 0] = cv2.createCLAHE(3, (4, 2)).apply(lab[..., 0])
    ours = outputs([dict(type='CLAHE', clip_limit=3, tile_grid_size=(4, 2))], [image], backend)[0]
    assert np.abs(ours - cv2.cvtColor(lab, cv2.COLOR_Lab2BGR)).mean() <= 0.2


def test_a_deep_recipe_takes_a_fixed_few_launches():
    steps = [
        dict(type='CLAHE', clip_limit=2, prob=0.5),
        dict(type='ScaleIntensity', percentiles=(1, 99)),
        dict(type='RandomResizedCrop', scale=16),
        dict(type='Rotate', angle=9.0),
        dict(type='RandomErasing', mode='rand'),
    ]
    images = [noise(30, 20 + i, seed=i).astype(np.uint16) for i in range(64)]
    few, many = (launches_of(steps, images[:n]) for n in (16, 64))
    assert few == many and sum(name.endswith('_kernel') for name in many) == 14


class Halve(DeviceTransform):
    def plan(self, plan, index):
        plan.table(index, np.arange(256) // 2)


@pytest.mark.parametrize(
    'step, kind, message',
    [
        (dict(type='CLAHE'), ('float32', 1), "whole levels.*dtype='uint16'"),
        (dict(type='CLAHE'), ('uint16', 3), 'per_channel=True'),
        (dict(type='CLAHE', tile_grid_size=128), ('uint8', 1), 'counts tiles'),
        (dict(type='CLAHE', clip_limit=(1, 4)), ('uint8', 1), 'one number'),
        (dict(type='ScaleIntensity'), ('uint16', 1), 'either window'),
        (dict(type='ScaleIntensity', window=(9, 1)), ('uint16', 1), 'the lower first'),
        (dict(type='ScaleIntensity', percentiles=(1, 199)), ('uint16', 1), 'from 0 to 100'),
        (dict(type='ScaleIntensity', window=[(0, 1)] * 3), ('uint16', 4), 'has 3 windows.*4 channels'),
        (dict(type='ScaleIntensity', window=(0, 1), to=(-1, 1), dtype='uint8'), ('uint16', 1), 'cannot hold'),
        (dict(type='Cutout', prob=1.0, shape=2, pad_val=(1, 2, 3)), ('uint16', 4), 'one for each channel'),
        (Halve(), ('uint16', 1), 'no meaning for uint16 images with 1 channel'),
    ],
)  # fmt: skip
def test_mistakes_are_named(step, kind, message):
    with pytest.raises(UsageError, match=message):
        outputs([step], [np.zeros((4, 4, kind[1]), kind[0])])


def test_unlike_images_and_a_wrong_mean_are_named():
    with pytest.raises(UsageError, match='uint16 images with 1 channel and float32 images'):
        run([], [np.zeros((4, 4), dtype) for dtype in ('uint16', 'float32')])
    with pytest.raises(UsageError, match='mean and std for 3 channels, and the images have 4'):
        run([], [noise(4, 4, 4)], mean=[0] * 3, std=[1] * 3)
