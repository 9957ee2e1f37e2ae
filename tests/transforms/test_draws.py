"""Random transforms draw their parameters from stock's distributions."""

from collections import Counter

import mmcv
import numpy as np
import pytest
import torch
from mmgpuaug.feed.steps import build_step
from mmpretrain.models.utils import CutMix, Mixup, RandomBatchAugment
from scipy import stats

from mmgpuaug.plan import ColourKind, Key, Plan
from mmgpuaug.preprocessor.mixing import draw_mix

from ..support import images_of, noise, run, stock

N = 10_000


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def planned(config, size=(60, 90)):
    plan = Plan(np.tile(size, (N, 1)), 3, Key())
    plan.apply([build_step(config)], np.arange(N))
    return plan


def assert_same_distribution(ours, theirs):
    ours, theirs = (np.reshape(draws, (len(draws), -1)).astype(float) for draws in (ours, theirs))
    for a, b in zip(ours.T, theirs.T, strict=True):
        assert stats.ks_2samp(a.round(5), b.round(5)).pvalue > 1e-3


@pytest.mark.parametrize('size', [(375, 500), (30, 400), (7, 5)])
@pytest.mark.parametrize('name', ['RandomResizedCrop', 'EfficientNetRandomCrop'])
def test_crop_windows(name, size):
    config, image = dict(type=name, scale=224), np.zeros(size)
    op, transform = planned(config, size).stages[0], stock(config)
    theirs = np.array([transform.rand_crop_params(image) for _ in range(N)]).astype(int)
    assert_same_distribution(np.column_stack([op.origin, op.length]), theirs)


def test_random_crop_corners():
    config = dict(type='RandomCrop', crop_size=(56, 80))
    transform = stock(config)
    theirs = [transform.rand_crop_params(np.zeros((60, 90)))[:2] for _ in range(N)]
    assert_same_distribution(planned(config).stages[0].first, theirs)


@pytest.mark.parametrize(
    'config',
    [
        dict(type='RandomErasing', erase_prob=0.4, fill_color=255, max_area_ratio=0.9),
        dict(type='Cutout', shape=9, pad_val=255, prob=0.7),
        dict(type='Cutout', magnitude_range=(1, 41), magnitude_std='inf', pad_val=255),
    ],
)
def test_painted_boxes(config):
    op, transform = planned(config, (12, 20)).stages[0], stock(config)
    painted = [
        transform(dict(img=np.zeros((12, 20, 3), np.uint8)))['img'][..., 0] for _ in range(N)
    ]
    theirs = [np.array(mmcv.image.geometric.cv2.boundingRect(one))[[1, 0, 3, 2]] for one in painted]
    assert_same_distribution(op.box * op.active[:, None], theirs)


@pytest.mark.parametrize('std', [None, (57.4, 10.0, 300.0)])
def test_erasing_noise(std, backend):
    config = dict(type='RandomErasing', erase_prob=1.0, min_area_ratio=1.0, max_area_ratio=1.0)
    config.update(
        aspect_range=(1.0, 1.0), mode='rand', fill_color=(103.5, 116.3, 123.7), fill_std=std
    )
    blank = np.zeros((90, 90, 3), np.uint8)
    first, second = images_of(run([config], [blank, blank], backend))
    assert_same_distribution(
        first.reshape(-1, 3), stock(config)(dict(img=blank))['img'].reshape(-1, 3)
    )
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a[..., 0].ravel(), b[..., 0].ravel())[0, 1]) < 0.04


@pytest.mark.parametrize('prob', [0.6, [0.1, 0.2, 0.4]])
def test_flip_directions(prob):
    names = [None, 'horizontal', 'vertical', 'diagonal']
    config = dict(type='RandomFlip', prob=prob, direction=names[1:])
    transform = stock(config)
    theirs = [names.index(transform._choose_direction()) for _ in range(N)]
    assert_same_distribution(planned(config).flips, theirs)


@pytest.mark.parametrize('std', [0.0, 3.0, 'inf'])
def test_magnitudes_signs_and_chances(std):
    config = dict(type='Contrast', magnitude_range=(0.1, 0.9), magnitude_level=8, magnitude_std=std)
    config.update(prob=0.7, random_negative_prob=0.3)
    op, one = planned(config).stages[0], stock(config)
    theirs = [
        0 if one.random_disable() else 1 + one.random_negative(one.random_magnitude())
        for _ in range(N)
    ]
    assert_same_distribution(op.amount, theirs)


def test_colour_jitter_orders_and_factors():
    config = dict(type='ColorJitter', brightness=0.4, contrast=0.3, hue=0.2)
    stages, transform = planned(config).stages, stock(config)
    kinds = np.stack([op.kind for op in stages], axis=1)
    assert stats.chisquare(list(Counter(map(tuple, kinds)).values())).pvalue > 1e-3
    assert len(set(map(tuple, kinds))) == 6
    amounts = np.stack([op.amount for op in stages], axis=1)
    ours = [amounts[kinds == kind] for kind in (ColourKind.CONTRAST, ColourKind.HUE)]
    theirs = [transform._rand_params() for _ in range(N)]
    assert_same_distribution(np.transpose(ours), [(c, int(h * 255)) for _, _, c, _, h in theirs])


@pytest.mark.parametrize(
    'config',
    [
        dict(type='RandAugment', policies='timm_increasing', num_policies=2, magnitude_level=9, magnitude_std=0.5),
        dict(type='AutoAugment', policies='imagenet', hparams=dict(pad_val=0)),
        dict(type='RandomChoice', transforms=[[dict(type='Invert')], [dict(type='Equalize')]], prob=[0.75, 0.25]),
        dict(type='RandomApply', transforms=[dict(type='Invert', prob=1.0)], prob=0.3),
        dict(type='RandomGrayscale', prob=0.3, keep_channels=True),
    ],
    ids=lambda config: config['type'],
)  # fmt: skip
def test_policies_give_the_same_population_of_images(config):
    image, transform = noise(20, 20, 3) // 2 + np.uint8([0, 40, 90]), stock(config)
    ours = np.array(images_of(run([config], [image] * 2000)))
    theirs = np.array([transform(dict(img=image.copy()))['img'] for _ in range(2000)])

    def summary(images):  # coarse enough that a last bit of rounding changes nothing
        change = np.abs(images.astype(int) - image).mean(axis=(1, 2))
        return np.column_stack([change, images.mean(axis=(1, 2))]) // 6

    assert_same_distribution(summary(ours), summary(theirs))


@pytest.mark.parametrize('options', [{}, dict(correct_lam=False), dict(cutmix_minmax=[0.2, 0.8])])
def test_cutmix_boxes(options):
    augment = CutMix(1.0, **options)
    mix, _ = draw_mix(RandomBatchAugment(augment), np.random.default_rng(0), N, (20, 30), True)
    theirs = [augment.cutmix_bbox_and_lam((20, 30), np.random.beta(1, 1)) for _ in range(N)]
    ours = np.column_stack([mix.box[:, [0, 2, 1, 3]], mix.label_weight])
    assert_same_distribution(ours, [(*box, share) for box, share in theirs])


def test_batch_augment_choice_and_mixup_share():
    augments, rng = RandomBatchAugment([Mixup(0.8)], probs=[0.7]), np.random.default_rng(0)
    mixes = [draw_mix(augments, rng, 2, (4, 4), False)[0] for _ in range(N)]
    torch.manual_seed(0)
    scores = [augments(torch.zeros(2, 1, 1, 1), torch.eye(2))[1] for _ in range(N)]
    # Half of the time an image's partner is itself, and it keeps its whole label.
    ours = [mix.weight[0] if mix and mix.partner[0] else 1 for mix in mixes]
    assert_same_distribution(ours, [score[0, 0].item() for score in scores])
