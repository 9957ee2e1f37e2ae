"""Every adapter, on every kernel set: the same seed gives stock's sample.

To add an adapter, add a line to CASES.
"""

import pickle
from typing import NamedTuple

import mmcv
import numpy as np
import pytest
from mmengine.registry import TRANSFORMS as ROOT_TRANSFORMS
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper
from PIL import Image

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.lazy import ADAPTERS, steps_in
from mmgpuaug.lazy.record import Outcome
from mmgpuaug.plan.randomness import seed_globals
from mmgpuaug.registry import TRANSFORMS
from mmgpuaug.zoos.pretrain.pillow import TORCHVISION

from ..support import (
    CPU,
    PACK,
    InMemory,
    error,
    images_of,
    our_loader,
    photos,
    stock,
    stock_images,
    stock_samples,
)
from .support import assert_as_stock, labelled, mend_stocks_hue, recorded, waited

FILTERS = [
    dict(interpolation=interpolation, backend=backend)
    for interpolation in ('nearest', 'bilinear', 'bicubic')
    for backend in ('cv2', 'pillow')
]
EIGEN = dict(
    eigval=[55.46, 4.79, 1.15], eigvec=[[-0.58, -0.69, 0.42], [-0.58, 0, -0.81], [-0.57, 0.72, 0.4]]
)
INVERT, BLEACH = dict(type='Invert', prob=1.0), dict(type='Solarize', thr=90, prob=1.0)


class Case(NamedTuple):
    config: dict
    bound: float


def case(name, bound, **arguments):
    return Case(dict(type=name, **arguments), bound)


def operation(name, bound, sign=0.0, **arguments):
    return case(name, bound, prob=1.0, random_negative_prob=sign, **arguments)


def resizing(name, **arguments):
    return [case(name, 0.5 * (f['interpolation'] != 'nearest'), **f, **arguments) for f in FILTERS]


def in_pillow(name, bound, to_rgb=True, to_bgr=True, **arguments):
    step = dict(type=f'torchvision/{name}', **arguments)
    run = [dict(type='NumpyToPIL', to_rgb=to_rgb), step, dict(type='PILToNumpy', to_bgr=to_bgr)]
    return case('Compose', bound, transforms=run)


CASES = [
    in_pillow('Resize', 0.5, size=41),
    in_pillow('Resize', 0.5, size=20, max_size=22),
    in_pillow('Resize', 0, size=(30, 70), interpolation='nearest', to_bgr=False),
    in_pillow('CenterCrop', 0, size=(25, 201), to_rgb=False),
    in_pillow('RandomCrop', 0, size=38, padding=4, padding_mode='reflect', pad_if_needed=True),
    in_pillow('RandomCrop', 0, size=(30, 700), padding=2, pad_if_needed=True, fill=9),
    in_pillow('RandomResizedCrop', 0.5, size=(40, 56), interpolation='bicubic'),
    *[in_pillow(f'Random{axis}Flip', 0, p=1.0) for axis in ('Horizontal', 'Vertical')],
    case('RandomResizedCropAndInterpolationWithTwoPic', 0.5, size=(40, 56)),
    case('Resize', 0.5, scale=(40, 25), interpolation='area'),
    case('Resize', 0.5, scale=(30, 150), interpolation='area'),
    case('Resize', 0.5, scale=(70, 30), interpolation='lanczos'),
    case('Resize', 0.5, scale=(30, 90), interpolation='lanczos', backend='pillow'),
    *resizing('Resize', scale=(50, 36)),
    case('Resize', 0.5, scale=(300, 90), keep_ratio=True, backend='pillow'),
    case('RandomResize', 0.5, scale=(60, 40), ratio_range=(0.5, 1.5), keep_ratio=True),
    case('RandomChoiceResize', 0.5, scales=[(20, 30), (50, 33)], backend='pillow'),
    case('Resize', 0.5, scale_factor=(1.3, 0.6), interpolation='bicubic'),
    *resizing('ResizeEdge', scale=41),
    *[case('ResizeEdge', 0.5, scale=45, edge=edge) for edge in ('long', 'width', 'height')],
    *resizing('RandomResizedCrop', scale=(40, 56)),
    case('EfficientNetRandomCrop', 0.5, scale=48),
    case('EfficientNetRandomCrop', 0.5, scale=48, max_attempts=0, backend='pillow'),
    case('RandomResizedCrop', 0.5, scale=48, max_attempts=0, aspect_ratio_range=(1.0, 1.1)),
    case('EfficientNetCenterCrop', 0.5, crop_size=48),
    case('EfficientNetCenterCrop', 0.5, crop_size=37, crop_padding=0, backend='pillow'),
    case('CenterCrop', 0, crop_size=(31, 24)),
    case('CenterCrop', 0, crop_size=(900, 25)),
    case('CenterCrop', 0, crop_size=(31, 130), auto_pad=True, pad_cfg=dict(type='Pad', pad_val=7)),
    case('RandomCrop', 0, crop_size=(40, 50)),
    case('RandomCrop', 0, crop_size=900, padding=(1, 2, 3, 4), pad_val=128, padding_mode='edge'),
    *[
        case('RandomCrop', 0, crop_size=(131, 130), padding=2, pad_if_needed=True, padding_mode=mode)
        for mode in ('constant', 'edge', 'reflect', 'symmetric')
    ],
    case('Pad', 0, size=(140, 50), pad_val=9),
    case('Pad', 0, size_divisor=16, padding_mode='reflect'),
    case('Pad', 0, pad_to_square=True, size_divisor=7, pad_val=dict(img=(1, 2, 3))),
    *[case('RandomFlip', 0, prob=1.0, direction=d) for d in ('horizontal', 'vertical', 'diagonal')],
    case('RandomFlip', 0, prob=0.0),
    *[operation('Rotate', 0.2, angle=27.0, interpolation=f['interpolation']) for f in FILTERS[::2]],
    operation('Rotate', 0.2, 1.0, angle=100.0, center=(9.0, 30.0), scale=1.2, pad_val=(1, 99, 200)),
    *[operation('Shear', 0.2, magnitude=0.27, interpolation=f['interpolation']) for f in FILTERS[::2]],
    operation('Shear', 0.2, 1.0, magnitude=0.3, direction='vertical', pad_val=[104, 116, 124]),
    *[operation('Rotate', 0, angle=90.0, pad_val=fill) for fill in ((9.6, 20), (1, 2, 3, 4))],
    operation('Translate', 0, magnitude=0.25),
    operation('Translate', 0.2, 1.0, magnitude=0.413, direction='vertical', interpolation='bicubic'),
    operation('Translate', 0.2, magnitude=0.131, interpolation='bicubic', pad_val=(1, 99, 200)),
    *[case(name, 0, prob=1.0) for name in ('AutoContrast', 'Invert', 'Equalize')],
    case('Solarize', 0, thr=113.7, prob=1.0),
    case('Solarize', 0, magnitude_range=(256, 0), magnitude_level=7, prob=1.0),
    case('SolarizeAdd', 0, magnitude=99.5, thr=200, prob=1.0),
    *[case('SolarizeAdd', 0, magnitude=wraps, thr=200, prob=1.0) for wraps in (110, -60.5)],
    *[case('Posterize', 0, bits=bits, prob=1.0) for bits in (0, 2.2, 8)],
    *[operation(n, 0, s, magnitude=m) for n in ('Brightness', 'Contrast') for s, m in ((0.0, 0.81), (1.0, 0.3))],
    *[operation(n, 0.5, s, magnitude=0.81) for n in ('ColorTransform', 'Sharpness') for s in (0.0, 1.0)],
    *[case('GaussianBlur', 0.2, radius=radius, prob=1.0) for radius in (0.4, 2.5)],
    case('Cutout', 0, shape=(20, 31), pad_val=(3, 4, 5), prob=1.0),
    case('Cutout', 0, shape=(60, 61), pad_val=(103.53, 116.28, 123.675), prob=1.0),
    case('RandomErasing', 0, erase_prob=1.0, fill_color=(103.9, 5, 250)),
    *[
        case('ColorJitter', bound, backend=backend, **arguments)
        for backend in ('pillow', 'cv2')
        for bound, arguments in [
            (0, dict(brightness=(1.3, 1.3), contrast=(0.7, 0.7))),
            (0.5, dict(saturation=(1.35, 1.35))),
            (0.5, dict(hue=(-0.2, -0.2))),
            (1, dict(brightness=(0.8, 0.8), contrast=(1.4, 1.4), saturation=(0.6, 0.6), hue=(0.1, 0.1))),
        ]
    ],
    *[case('Lighting', 0, **EIGEN, alphastd=0.9, to_rgb=swap) for swap in (False, True)],
    case('RandomGrayscale', 0, prob=1.0, keep_channels=True),
    case('RandomGrayscale', 0, prob=1.0, channel_weights=(0.114, 0.587, 0.299)),
    case('Compose', 0, transforms=[INVERT, BLEACH]),
    case('RandomApply', 0, transforms=[INVERT, BLEACH]),
    case('RandomChoice', 0, transforms=[[INVERT, dict(type='CenterCrop', crop_size=9)], BLEACH]),
    case('AutoAugment', 0, policies=[[INVERT, BLEACH], [BLEACH, dict(type='Equalize', prob=1.0)]]),
    case(
        'RandAugment', 0, num_policies=2, magnitude_level=6, hparams=dict(pad_val=7),
        policies=[BLEACH, dict(type='Translate', magnitude_range=(0, 0.5), prob=1.0, random_negative_prob=0.0)],
    ),
]  # fmt: skip
IDS = [f'{one.config["type"]}-{number}' for number, one in enumerate(CASES)]
RANGE = dict(magnitude_level=8, magnitude_std=3.0, prob=0.7)
# Steps with every draw left to chance. One kernel set is enough to show that those are stock's.
DRAWING = [
    *[in_pillow(f'Random{axis}Flip', 0) for axis in ('Horizontal', 'Vertical')],
    case('RandomResizedCropAndInterpolationWithTwoPic', 0.5, size=24, interpolation='random'),
    case('RandomFlip', 0, prob=[0.1, 0.2, 0.4], direction=['horizontal', 'vertical', 'diagonal']),
    case('RandomGrayscale', 0, prob=0.4, keep_channels=True),
    case('RandomErasing', 0, erase_prob=0.6, max_area_ratio=0.9),
    case('Cutout', 0, magnitude_range=(1, 41), magnitude_std='inf'),
    case('SolarizeAdd', 0, magnitude_range=(0, 110), **RANGE),
    case('GaussianBlur', 0.2, magnitude_range=(0.1, 2), magnitude_std='inf'),
    case('Translate', 0.2, magnitude_range=(0.1, 0.4), random_negative_prob=0.3, **RANGE),
    *[case('ColorJitter', 1, brightness=0.4, contrast=0.3, saturation=0.4, hue=0.2, backend=b) for b in ('pillow', 'cv2')],
    case('RandomChoice', 0, transforms=[[dict(type='Invert')], [dict(type='Equalize')]], prob=[0.75, 0.25]),
    case('RandomApply', 0, transforms=[INVERT], prob=0.3),
    case('RandAugment', 0.5, policies='timm_increasing', num_policies=2, magnitude_level=9, magnitude_std=0.5),
]  # fmt: skip


def name_of(one):
    return one.config['type']


@pytest.fixture(autouse=True)
def stock_takes_a_negative_hue(monkeypatch):
    mend_stocks_hue(monkeypatch)


@pytest.fixture(scope='module')
def small(data):
    return photos(data, 3, shrink=4)


@pytest.fixture(scope='module')
def full_size(data):
    return photos(data, 10)


def check(one, images, backend=CPU):
    assert_as_stock(*waited([one.config], labelled(images), backend), one.bound)


@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_colour_photographs(one, backend, small):
    check(one, small[:2] if (backend[0], backend[1].type) == ('triton', 'cpu') else small, backend)


@pytest.mark.slow
@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_full_size_photographs(one, full_size):
    check(one, full_size)


@pytest.mark.parametrize('one', DRAWING, ids=name_of)
def test_every_draw_is_stocks(one, small):
    """The flip that follows shows that the step has also drawn no more and no less than stock's."""
    steps = [one.config, dict(type='RandomFlip', prob=0.5)]
    assert_as_stock(*waited(steps, labelled(small * 16)), one.bound)


def test_a_steep_step_magnifies_rounding_on_few_images(small):
    """Such as Solarize after ColorTransform. The bound is then for the mean over the images."""
    policy = dict(type='AutoAugment', policies='imagenet', hparams=dict(pad_val=0))
    ours, theirs = waited([policy, dict(type='RandomFlip', prob=0.5)], small * 32)
    errors = np.array(list(map(error, images_of(ours), stock_images(theirs))))
    assert errors.mean() <= 0.1 and errors.max() <= 2


@pytest.mark.parametrize('name', ['RandomResizedCrop', 'EfficientNetRandomCrop'])
def test_crop_windows_of_odd_shapes(name, full_size):
    images = [full_size[0][:30], full_size[1][:7, :5], full_size[2][:, :9]]
    check(case(name, 0.5, scale=24), images * 8)


@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_grey_photographs(one, backend, small):
    """Many stock steps crash on one channel, so the oracle is the first of three equal ones."""
    grey, config = small[0][..., 1], one.config
    if config['type'] == 'RandomGrayscale':
        check(one, [grey], backend)
        check(one, [np.dstack([grey] * 3)], backend)
        return
    if config['type'] == 'Compose' and 'PIL' in config['transforms'][0]['type']:
        # Stock's conversions would make three channels, and then need the pixels.
        steps = [dict(type='NumpyToPIL'), config['transforms'][1], dict(type='PILToNumpy')]
        config = dict(type='Compose', transforms=steps)
    grey = grey // 4 + 96 if config['type'] == 'Lighting' else grey
    preprocessor = GpuDataPreprocessor(kernels=backend[0]).to(backend[1])
    loader = our_loader(InMemory([grey], [config, PACK]), preprocessor)
    (batch,) = loader
    (ours,) = images_of(preprocessor(batch, True))
    assert [row.runs for row in loader.rows()] == ['device']
    three = InMemory([np.dstack([grey] * 3)], [config, PACK])
    (theirs,) = stock_images(stock_samples(three, [0], batch.key))
    if config['type'] == 'Lighting':
        shift = ours[..., 0] - grey
        assert np.ptp(shift) == 0 and shift.any() and error(ours, theirs.mean(axis=2)) < 1
    else:
        assert error(ours, theirs[..., :1]) <= one.bound


def test_lighting_wraps_round_as_stocks_does(backend):
    """Stock casts to bytes without clipping, so a bright sky turns black."""
    levels = np.dstack([np.arange(256, dtype=np.uint8).reshape(16, 16)] * 3)
    step = dict(type='Lighting', eigval=[55, 4, 1], eigvec=np.eye(3).tolist(), alphastd=0.5)
    ours, theirs = waited([step], [levels] * 8, backend)
    assert_as_stock(ours, theirs, 0)
    shifts = np.array(images_of(ours)) - levels
    assert shifts.min() < -200 and shifts.max() > 200


@pytest.mark.parametrize(
    'config, why',
    [
        (dict(type='Resize', scale=20, interpolation='hamming', backend='pillow'), 'hamming'),
        (dict(type='Rotate', angle=9.0, prob=1.0, interpolation='lanczos'), 'lanczos'),
        (dict(type='RandomGrayscale', prob=1.0, color_format='hsv'), 'hsv'),
        (dict(type='RandomGrayscale', prob=1.0, channel_weights=(3, -1, -1)), 'channel_weights'),
        (dict(type='RandomGrayscale', prob=0.999), 'keep_channels=True'),
        (dict(type='GaussianBlur', radius=(1, 3), prob=1.0), 'each axis'),
        (dict(type='CenterCrop', crop_size=300, auto_pad=True, pad_cfg=dict(type='OwnPad')), 'pad_cfg'),
        (in_pillow('RandomCrop', 0, size=20, padding=-1).config, 'negative'),
        (in_pillow('RandomCrop', 0, size=20, padding=9, fill=(1, 2, 3)).config, 'fill'),
        (in_pillow('RandomRotation', 0, degrees=30).config, 'no adapter'),
    ],
)  # fmt: skip
def test_an_argument_with_no_kernel_runs_as_in_stock_and_the_table_says_why(config, why, small):
    flip = dict(type='RandomFlip', prob=0.5)
    ours, theirs, rows = recorded([flip, config, flip], labelled(small))
    assert_as_stock(ours, theirs, 0)
    assert [row.runs for row in rows] == ['workers', 'workers', 'device'] and why in rows[1].why


@pytest.mark.parametrize('to_rgb', [False, True])
def test_a_pil_image_may_be_read_or_packed(to_rgb, small):
    def transposed(results):
        return {**results, 'img': results['img'].transpose(Image.Transpose.TRANSPOSE)}

    steps = [dict(type='ToPIL', to_rgb=to_rgb), dict(type='torchvision/RandomCrop', size=(20, 31))]
    assert_as_stock(*waited(steps, labelled(small)), 0)
    back = [dict(type='ToNumpy', to_bgr=True), dict(type='CenterCrop', crop_size=18)]
    assert_as_stock(*recorded([*steps, transposed, *back], labelled(small))[:2], 0)


@ROOT_TRANSFORMS.register_module()
class OwnPad(mmcv.Pad):
    pass


def test_the_suite_holds_every_adapter():
    held = list(steps_in(stock(one.config) for one in CASES))
    adapted = {
        cls
        for cls, (adapter, _) in ADAPTERS.items()
        if cls.__module__.startswith(('mmcv.', 'mmpretrain.')) and adapter.outcome is Outcome.WAITED
    }
    elsewhere = {'Albumentations', 'MultiView', 'TestTimeAug', 'TransformBroadcaster'}
    assert {cls.__name__ for cls in adapted - set(map(type, held))} == elsewhere
    assert {type(step.t) for step in held if hasattr(step, 't')} == set(TORCHVISION)
    for cls in adapted - {mmcv.TestTimeAug, TorchVisonTransformWrapper}:
        assert issubclass(TRANSFORMS.get(cls.__name__), cls)


def test_test_time_views_are_stocks(small):
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    sizes = [dict(type='Resize', scale=side) for side in (20, 31)]
    steps = [dict(type='TestTimeAug', transforms=[sizes, flips, [PACK]])]
    loader = our_loader(InMemory(labelled(small), steps))
    (batch,) = loader
    assert [row.runs for row in loader.rows()] == ['device']
    theirs = stock_samples(InMemory(labelled(small), steps), range(3), batch.key)
    views = zip(batch.unmade()['inputs'], batch['data_samples'], strict=True)
    for view, (inputs, samples) in enumerate(views):
        ours = GpuDataPreprocessor()(dict(inputs=inputs, data_samples=samples))
        assert_as_stock(ours, [{key: one[key][view] for key in one} for one in theirs], 0.5)
    assert view == 3


def by_our_name(config):
    named = {**config, 'type': f'mmgpuaug.{config["type"]}'}
    if config['type'] == 'Compose':
        named['transforms'] = list(map(by_our_name, config['transforms']))
    return named


@pytest.mark.parametrize('one', CASES, ids=name_of)
def test_under_our_name_it_is_also_an_ordinary_transform(one, small):
    named, results = pickle.loads(pickle.dumps(stock(by_our_name(one.config)))), []
    for step in (named, stock(one.config)):
        seed_globals(1)
        results.append(step(dict(img=small[0].copy())))
    ours, theirs = results
    assert type(ours['img']) is np.ndarray and ours['img'].shape == theirs['img'].shape
    assert error(np.atleast_3d(ours.pop('img')), theirs.pop('img')) <= one.bound
    assert (
        ours.pop('source_shape') == small[0].shape[:2] and len(ours.pop('homography_matrix')) == 3
    )
    assert ours == theirs


@pytest.mark.parametrize('one', CASES, ids=name_of)
def test_under_our_name_it_waits_too(one, small):
    ours, _ = waited([by_our_name(one.config)], labelled(small[:1]))
    assert_as_stock(ours, waited([one.config], labelled(small[:1]))[1], one.bound)
