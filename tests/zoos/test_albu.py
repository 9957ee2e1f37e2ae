"""Albu: the pixels wait unless a sample draws a transform that needs them."""

import albumentations
import numpy as np
import pytest
from mmengine.dataset import pseudo_collate

from mmgpuaug.lazy.record import Outcome
from tests.support import PACK, InMemory, error, our_loader, photos, stock_images, stock_samples

FLIP = dict(type='RandomFlip', prob=0.5)
BLUR, TURN = dict(type='Blur', p=0.5), dict(type='RandomRotate90', p=0.4)


class Darker(albumentations.RandomGamma):
    def apply(self, img, **params):
        return np.minimum(img, img[::-1])


def compared(images, transforms, seed=0):
    """Each image's error, how many Albu made, and how many stock's Albu changed."""
    steps = [FLIP, dict(type='Albu', transforms=transforms), PACK]
    own, plain, without = (InMemory(images, one) for one in (steps, steps, [FLIP, PACK]))
    loader = our_loader(own, seed=seed, collate=pseudo_collate)
    (batch,) = loader
    theirs, unchanged = (stock_images(stock_samples(one, range(len(images)), batch.key)) for one in (plain, without))  # fmt: skip
    ours = [one.permute(1, 2, 0).numpy() for one in batch['inputs']]
    (line,) = (one for one in loader.findings.record.lines.values() if 'Albu' in one.name)
    changed = sum(not np.array_equal(*pair) for pair in zip(theirs, unchanged, strict=True))
    return [error(*pair) for pair in zip(ours, theirs, strict=True)], line.outcomes[Outcome.MADE], changed  # fmt: skip


@pytest.fixture(scope='module')
def images(data):
    return photos(data, 16, shrink=6)


@pytest.mark.parametrize(
    'transforms',
    [
        [BLUR, dict(type='Transpose', p=0.2)],
        [dict(type='OneOf', transforms=[BLUR, dict(type='Transpose')], p=0.4)],
        [dict(type='SomeOf', transforms=[BLUR, dict(type='Transpose', p=0.3)], n=2, p=0.7)],
        [
            dict(
                type='Compose',
                transforms=[dict(type='Sequential', transforms=[BLUR], p=0.9)],
                p=0.9,
            )
        ],
        [dict(type='RandomBrightnessContrast', brightness_by_max=False)],
        [dict(type=Darker)],
    ],
)
def test_only_the_images_that_draw_a_transform_are_made(images, transforms):
    errors, made, changed = compared(images, transforms)
    assert max(errors) == 0 and 0 < made == changed < len(images)


@pytest.mark.parametrize(
    'name', ['InvertImg', 'RandomBrightnessContrast', 'RandomGamma', 'RandomToneCurve', 'Solarize', 'HueSaturationValue']
)  # fmt: skip
def test_tables_of_levels_wait(images, name):
    errors, made, changed = compared(images, [dict(type=name, p=0.7)])
    assert max(errors) <= 0.2 * (name == 'HueSaturationValue') and made == 0 and changed > 4


@pytest.mark.parametrize('seed', range(4))
def test_any_mixture_gives_stocks_pixels(images, seed):
    kinds = [BLUR, TURN, dict(type='RandomGamma'), dict(type='InvertImg'), dict(type='GaussNoise', p=0.2)]  # fmt: skip
    first, *rest = np.random.default_rng(seed).permutation(kinds)
    transforms = [first, dict(type='OneOf', transforms=rest[:2]), dict(type='RandomOrder', transforms=rest[2:], n=2)]  # fmt: skip
    assert max(compared(images, transforms, seed)[0]) == 0


def test_grey_images_are_made_for_a_table(images):
    grey = [image[..., 0] for image in images]
    errors, made, changed = compared(grey, [dict(type='InvertImg')])
    assert max(errors) == 0 and 0 < made == changed < len(images)
