"""The common suite: every transform, on every kernel set, against stock with the same parameters.

To add a transform, add a line to CASES.
"""

import itertools
from typing import NamedTuple
from unittest import mock

import cv2
import mmcv
import numpy as np
import pytest
import torch
from mmengine.utils import digit_version
from mmgpuaug.feed.steps import build_step, nested_steps

from mmgpuaug.plan import Key
from mmgpuaug.registry import TRANSFORMS
from mmgpuaug.transforms.base import TWINS

from ..support import error, images_of, photos, plan_for, run, stock

FILTERS = [
    dict(interpolation=interpolation, backend=backend)
    for interpolation in ('nearest', 'bilinear', 'bicubic')
    for backend in ('cv2', 'pillow')
]
EIGEN = dict(
    eigval=[55.46, 4.79, 1.15], eigvec=[[-0.58, -0.69, 0.42], [-0.58, 0, -0.81], [-0.57, 0.72, 0.4]]
)
# The departure in docs/transforms.md: an early OpenCV blends in another precision.
BLEND = 0.05 * (digit_version(cv2.__version__) < digit_version('4.14'))
INVERT, BLEACH = dict(type='Invert', prob=1.0), dict(type='Solarize', thr=90, prob=1.0)


def same(transform, image, plan, i):
    yield transform(dict(img=image))['img']


def same_window(transform, image, plan, i):
    """Stock, told to draw the window that the Plan holds."""
    window = (*plan.stages[0].origin[i], *plan.stages[0].length[i])
    with mock.patch.object(transform, 'rand_crop_params', return_value=tuple(map(int, window))):
        yield transform(dict(img=image))['img']


def any_window(transform, image, plan, i):
    """Every window of stock's padded image that has the drawn size."""
    with mock.patch.object(transform, 'rand_crop_params', lambda img: (0, 0, *img.shape[:2])):
        padded = np.atleast_3d(transform(dict(img=image))['img'])
    height, width = plan.sizes[i]
    for y, x in np.ndindex(padded.shape[0] - height + 1, padded.shape[1] - width + 1):
        yield padded[y : y + height, x : x + width]


def same_patch(transform, image, plan, i):
    with mock.patch.object(transform, 'random_patch', return_value=plan.stages[0].box[i]):
        yield transform(dict(img=image))['img']


def same_centre(transform, image, plan, i):
    centre = plan.stages[0].box[i, :2] + np.divide(transform.shape, 2)
    with mock.patch.object(np.random, 'uniform', side_effect=list(centre)):
        yield transform(dict(img=image))['img']


def any_order(transform, image, plan, i):
    """Stock overflows on a negative hue shift, so it gets the same shift taken the long way."""
    spans = (transform.brightness, transform.contrast, transform.saturation, transform.hue)
    values = [span and span[0] for span in spans]
    with mock.patch(
        'mmcv.image.photometric.np', wraps=np, ndarray=np.ndarray, float32=np.float32
    ) as numpy:
        numpy.uint8 = _WrappingUint8()
        for order in itertools.permutations(range(4)):
            with mock.patch.object(transform, '_rand_params', return_value=(order, *values)):
                yield transform(dict(img=image))['img']


class _WrappingUint8:
    dtype = np.dtype(np.uint8)

    def __call__(self, value):
        return np.uint8(int(value) % 256)


def same_light(transform, image, plan, i):
    """With the drawn weights, and clipped where stock wraps round."""
    rng = Key(loader='train').generator('steps', 'train', 1)
    alpha = rng.normal(0, transform.alphastd, (len(plan), 3))[i]
    with mock.patch.object(np.random, 'normal', return_value=alpha):
        yield transform(dict(img=image.astype(np.float32)))['img'].clip(0, 255).astype(np.uint8)


def any_branch(transform, image, plan, i):
    """Each sequence of its operations, all of which are deterministic here."""
    branches = getattr(transform.transforms, 'transforms', None)
    branches = [transform.transforms, lambda results: results] if branches else transform.transforms
    for steps in itertools.product(branches, repeat=getattr(transform, 'num_policies', 1)):
        yield mmcv.transforms.Compose(steps)(dict(img=image.copy()))['img']


def same_two_pic_window(transform, image, plan, i):
    window = tuple(map(int, (*plan.stages[0].origin[i], *plan.stages[0].length[i])))
    with mock.patch.object(transform, 'get_params', return_value=window):
        yield transform(dict(img=image))['img']


def same_torchvision_window(transform, image, plan, i):
    op, step = plan.stages[-1], transform.transforms[1].t
    corner, size = (op.origin, op.length) if hasattr(step, 'ratio') else (op.first, op.size)
    if hasattr(step, 'padding'):  # the Plan counts from the image, and torchvision from its padding
        unpadded = np.add(image.shape[:2], 2 * (step.padding or 0) * (len(plan.stages) > 1))
        margin = np.maximum(step.size - unpadded, 0) if step.pad_if_needed else step.padding
        corner = op.first + margin
    with mock.patch.object(
        step, 'get_params', return_value=(*map(int, corner[i]), *map(int, size[i]))
    ):
        yield transform(dict(img=image))['img']


class Case(NamedTuple):
    config: dict
    bound: float
    oracle: object = same


def case(name, bound, oracle=same, **arguments):
    return Case(dict(type=name, **arguments), bound, oracle)


def operation(name, bound, sign=0.0, **arguments):
    return case(name, bound, prob=1.0, random_negative_prob=sign, **arguments)


def resizing(name, oracle=same, **arguments):
    return [
        case(name, 0.5 * (f['interpolation'] != 'nearest'), oracle, **f, **arguments)
        for f in FILTERS
    ]


def in_pillow(name, bound, oracle=same, to_rgb=True, to_bgr=True, **arguments):
    step = dict(type=f'torchvision/{name}', **arguments)
    run = [dict(type='NumpyToPIL', to_rgb=to_rgb), step, dict(type='PILToNumpy', to_bgr=to_bgr)]
    return case('Compose', bound, oracle, transforms=run)


CASES = [
    in_pillow('Resize', 0.5, size=41),
    in_pillow('Resize', 0, size=(30, 70), interpolation='nearest', to_bgr=False),
    in_pillow('CenterCrop', 0, size=(25, 201), to_rgb=False),
    in_pillow('RandomCrop', 0, same_torchvision_window, size=38, padding=4, padding_mode='reflect', pad_if_needed=True),
    in_pillow('RandomCrop', 0, same_torchvision_window, size=(30, 700), padding=2, pad_if_needed=True, fill=9),
    in_pillow('RandomResizedCrop', 0.5, same_torchvision_window, size=(40, 56), interpolation='bicubic'),
    *[in_pillow(f'Random{axis}Flip', 0, p=1.0) for axis in ('Horizontal', 'Vertical')],
    case('RandomResizedCropAndInterpolationWithTwoPic', 0.5, same_two_pic_window, size=(40, 56)),
    case('Resize', 0.5, scale=(40, 25), interpolation='area'),
    case('Resize', 0.5, scale=(30, 150), interpolation='area'),
    case('Resize', 0.5, scale=(70, 30), interpolation='lanczos'),
    case('Resize', 0.5, scale=(30, 90), interpolation='lanczos', backend='pillow'),
    *resizing('Resize', scale=(50, 36)),
    case('Resize', 0.5, scale=(300, 90), keep_ratio=True, backend='pillow'),
    case('Resize', 0.5, scale_factor=(1.3, 0.6), interpolation='bicubic'),
    *resizing('ResizeEdge', scale=41),
    *[case('ResizeEdge', 0.5, scale=45, edge=edge) for edge in ('long', 'width', 'height')],
    *resizing('RandomResizedCrop', same_window, scale=(40, 56)),
    case('EfficientNetRandomCrop', 0.5, same_window, scale=48),
    case('EfficientNetRandomCrop', 0.5, scale=48, max_attempts=0, backend='pillow'),
    case('RandomResizedCrop', 0.5, scale=48, max_attempts=0, aspect_ratio_range=(1.0, 1.1)),
    case('EfficientNetCenterCrop', 0.5, crop_size=48),
    case('EfficientNetCenterCrop', 0.5, crop_size=37, crop_padding=0, backend='pillow'),
    case('CenterCrop', 0, crop_size=(31, 24)),
    case('CenterCrop', 0, crop_size=(900, 25)),
    case('CenterCrop', 0, crop_size=(31, 130), auto_pad=True, pad_cfg=dict(type='Pad', pad_val=7)),
    case('RandomCrop', 0, any_window, crop_size=(40, 50)),
    case('RandomCrop', 0, any_window, crop_size=900, padding=(1, 2, 3, 4), pad_val=128, padding_mode='edge'),
    *[
        case('RandomCrop', 0, any_window, crop_size=(131, 130), padding=2, pad_if_needed=True, padding_mode=mode)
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
    *[case('Posterize', 0, bits=bits, prob=1.0) for bits in (0, 2.2, 8)],
    *[operation(n, b, s, magnitude=m) for n, b in (('Brightness', 0), ('Contrast', BLEND)) for s, m in ((0.0, 0.81), (1.0, 0.3))],
    *[operation(n, 0.5, s, magnitude=0.81) for n in ('ColorTransform', 'Sharpness') for s in (0.0, 1.0)],
    *[case('GaussianBlur', 0.2, radius=radius, prob=1.0) for radius in (0.4, 2.5)],
    case('Cutout', 0, same_centre, shape=(20, 31), pad_val=(3, 4, 5), prob=1.0),
    case('Cutout', 0, same_centre, shape=(60, 61), pad_val=(103.53, 116.28, 123.675), prob=1.0),
    case('RandomErasing', 0, same_patch, erase_prob=1.0, fill_color=(103.9, 5, 250)),
    *[
        case('ColorJitter', bound, any_order, backend=backend, **arguments)
        for backend in ('pillow', 'cv2')
        for bound, arguments in [
            (BLEND * (backend == 'cv2'), dict(brightness=(1.3, 1.3), contrast=(0.7, 0.7))),
            (0.5, dict(saturation=(1.35, 1.35))),
            (0.5, dict(hue=(-0.2, -0.2))),
            (1, dict(brightness=(0.8, 0.8), contrast=(1.4, 1.4), saturation=(0.6, 0.6), hue=(0.1, 0.1))),
        ]
    ],
    *[case('Lighting', 0, same_light, **EIGEN, alphastd=0.5, to_rgb=swap) for swap in (False, True)],
    case('RandomGrayscale', 0, prob=1.0, keep_channels=True),
    case('RandomGrayscale', 0, prob=1.0, channel_weights=(0.114, 0.587, 0.299)),
    case('Compose', 0, transforms=[INVERT, BLEACH]),
    case('RandomApply', 0, any_branch, transforms=[INVERT, BLEACH]),
    case('RandomChoice', 0, any_branch, transforms=[[INVERT, dict(type='CenterCrop', crop_size=9)], BLEACH]),
    case('AutoAugment', 0, any_branch, policies=[[INVERT, BLEACH], [BLEACH, dict(type='Equalize', prob=1.0)]]),
    case(
        'RandAugment', 0, any_branch, num_policies=2, magnitude_level=6, hparams=dict(pad_val=7),
        policies=[BLEACH, dict(type='Translate', magnitude_range=(0, 0.5), prob=1.0, random_negative_prob=0.0)],
    ),
]  # fmt: skip
IDS = [f'{one.config["type"]}-{number}' for number, one in enumerate(CASES)]


@pytest.fixture(scope='module')
def small(data):
    return photos(data, 3, shrink=4)


def check(one, images, backend, expected_from=lambda image: image):
    ours, plan = images_of(run([one.config], images, backend)), plan_for([one.config], images)
    for i, image in enumerate(images):
        candidates = map(
            np.atleast_3d, one.oracle(stock(one.config), expected_from(image.copy()), plan, i)
        )
        errors = [
            error(ours[i], c[..., : ours[i].shape[2]])
            for c in candidates
            if c.shape[:2] == ours[i].shape[:2]
        ]
        assert min(errors) <= one.bound


@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_colour_photographs(one, backend, small):
    check(one, small[:2] if backend == ('triton', torch.device('cpu')) else small, backend)


@pytest.mark.slow
@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_full_size_photographs(one, data):
    if one.oracle in (any_window, any_order):
        check(one, [image[:150, :150] for image in photos(data, 2)], ('cpu', 'cpu'))
    else:
        check(one, photos(data, 10), ('cpu', 'cpu'))


@pytest.mark.parametrize('one', CASES, ids=IDS)
def test_grey_photographs(one, backend, small):
    """Many stock steps crash on one channel, so the oracle is the first of three equal ones."""
    if one.config['type'] == 'Lighting':
        grey = small[0][..., 0] // 2 + 64
        shift = images_of(run([one.config], [grey], backend))[0][..., 0] - grey
        assert np.ptp(shift) == 0 and shift.any()
    elif one.config['type'] == 'RandomGrayscale':
        check(one, [small[0][..., 1]], backend)
        check(one, [np.dstack([small[0][..., 1]] * 3)], backend)
    else:
        if one.config['type'] == 'Compose' and 'PIL' in one.config['transforms'][0]['type']:
            # Stock's conversions would make three channels, and then stay in the workers.
            steps = [dict(type='NumpyToPIL'), one.config['transforms'][1], dict(type='PILToNumpy')]
            one = case('Compose', one.bound, one.oracle, transforms=steps)
        check(one, [small[0][..., 1]], backend, lambda grey: np.dstack([grey] * 3))


def test_the_suite_holds_every_twin():
    held = {step['type'] for one in CASES for step in nested_steps(one.config)}
    held |= {'MultiView'}  # test_views.py has it, since it gives no one image
    assert held == {twin.__name__ for twin in TWINS.values()}
    assert all(TRANSFORMS.get(twin.__name__) is twin for twin in TWINS.values())


@pytest.mark.parametrize(
    'one', [c for c in CASES if c.oracle is same], ids=lambda c: c.config['type']
)
def test_a_twin_is_also_an_ordinary_transform(one, small):
    ours = build_step(one.config)(dict(img=small[0].copy()))
    assert (
        error(np.atleast_3d(ours['img']), stock(one.config)(dict(img=small[0].copy()))['img'])
        <= one.bound
    )
    assert ours['img_shape'] == ours['img'].shape[:2]
