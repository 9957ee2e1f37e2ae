"""The draws that are not stock's own, of noise and of mixing, have stock's distributions."""

import numpy as np
import pytest
import torch
from mmpretrain.models.utils import CutMix, Mixup, RandomBatchAugment
from scipy import stats

from mmgpuaug.preprocessor.mixing import draw_mix

from ..support import images_of, noise, stock_images
from .support import waited

N = 10_000


def assert_same_distribution(ours, theirs):
    ours, theirs = (np.reshape(draws, (len(draws), -1)).astype(float) for draws in (ours, theirs))
    for a, b in zip(ours.T, theirs.T, strict=True):
        assert stats.ks_2samp(a.round(5), b.round(5)).pvalue > 1e-3


@pytest.mark.parametrize('std', [None, (57.4, 10.0, 300.0)])
def test_erasing_noise(std, backend):
    config = dict(type='RandomErasing', erase_prob=1.0, min_area_ratio=1.0, max_area_ratio=1.0)
    config.update(
        aspect_range=(1.0, 1.0), mode='rand', fill_color=(103.5, 116.3, 123.7), fill_std=std
    )
    blank = np.zeros((90, 90, 3), np.uint8)
    ours, theirs = waited([config], [blank, blank], backend)
    first, second = images_of(ours)
    assert_same_distribution(first.reshape(-1, 3), stock_images(theirs)[0].reshape(-1, 3))
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a[..., 0].ravel(), b[..., 0].ravel())[0, 1]) < 0.04


def test_noise_fills_stocks_box():
    image, config = noise(20, 30, 3) // 2, dict(type='RandomErasing', mode='rand')
    ours, theirs = waited([dict(config, fill_color=200, fill_std=5)], [image] * 16)
    erased = np.array(images_of(ours)) != image
    assert np.array_equal(erased, np.array(stock_images(theirs)) != image)
    assert 0 < erased.any(axis=(1, 2, 3)).sum() < 16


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
