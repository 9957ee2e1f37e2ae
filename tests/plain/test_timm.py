"""timm's recipes through the loader, against timm's own samples from the same seeds."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment, create_transform
from timm.data import transforms as steps
from timm.data.dataset import AugMixDataset
from torchvision import transforms

import mmgpuaug
from mmgpuaug.lazy import making
from mmgpuaug.plan.randomness import seed_globals

STD = 0.224  # near enough to each channel's, to turn a normalised value into grey levels
TRAIN = dict(input_size=64, is_training=True)
RECIPES = {
    'default': TRAIN,
    'rand-augment': dict(
        TRAIN,
        auto_augment='rand-m9-mstd0.5-inc1',
        interpolation='bicubic',
        re_prob=0.25,
        re_mode='pixel',
    ),
    'weighted': dict(
        TRAIN, auto_augment='rand-m7-n3-t3aw', interpolation='random', color_jitter=None
    ),
    'auto-augment': dict(
        TRAIN, auto_augment='originalr-mstd0.5', re_prob=1, re_count=3, re_mode='rand'
    ),
    'three-augment': dict(TRAIN, auto_augment='3a', color_jitter=0.3, vflip=0.5, re_prob=0.5),
    'augmix': dict(TRAIN, auto_augment='augmix-m5-w3-d2'),
    'blended-augmix': dict(TRAIN, auto_augment='augmix-m5-w2-b1'),
    'simclr-like': dict(
        TRAIN,
        color_jitter=(0.4, 0.4, 0.4, 0.1),
        color_jitter_prob=0.8,
        grayscale_prob=0.2,
        gaussian_blur_prob=0.5,
    ),
    'centre-crop-or-pad': dict(TRAIN, train_crop_mode='rkrc', interpolation='random'),
    'random-crop-or-pad': dict(TRAIN, train_crop_mode='rkrr', use_prefetcher=True),
    'no-aug': dict(TRAIN, no_aug=True, normalize=False),
    'naflex': dict(TRAIN, naflex=True, max_seq_len=16),
    'validation': dict(input_size=64, interpolation='bicubic', crop_border_pixels=9),
    'oblong': dict(input_size=(3, 48, 80), interpolation='lanczos'),
    'squash': dict(input_size=64, crop_mode='squash', interpolation='nearest'),
    'border': dict(input_size=64, crop_mode='border'),
    'naflex-validation': dict(naflex=True, max_seq_len=16),
}
ROUNDED = ('Color', 'ColorIncreasing', 'Desaturate')  # otherwise than by Pillow


class Seeded(torch.utils.data.Dataset):
    """Each index has its own draws, whoever asks for it."""

    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        seed_globals(index)
        image = self.transform(mmgpuaug.open_image(self.paths[index]))
        return image, (random.random(), np.random.rand(), torch.rand(()).item())


@pytest.fixture(scope='module')
def paths(data):
    return sorted(data.glob('flowers/train/*/*'))[::10]


def compared(dataset):
    """Each image's mean error in grey levels, and how often pixels were made by the way."""
    loader = mmgpuaug.DataLoader(dataset, len(dataset), collate_fn=list, cache=False)
    with mock.patch.object(making, 'rendered', wraps=making.rendered) as rendered:
        (batch,) = loader
    errors = []
    for index, (ours, later_draws) in enumerate(batch):
        theirs, their_draws = dataset[index]
        assert (ours.shape, ours.dtype, later_draws) == (theirs.shape, theirs.dtype, their_draws)
        scale = 1 if ours.dtype == torch.uint8 else 255 * STD
        errors.append(scale * (ours.float() - theirs).abs().mean().item())
    return np.array(errors), rendered.call_count


@pytest.mark.parametrize('name', RECIPES)
def test_a_recipe_gives_timms_samples_and_makes_no_pixels_on_the_way(paths, name):
    some = paths if 'aug' in name or name == 'default' else paths[::4]
    errors, made = compared(Seeded(some, create_transform(**RECIPES[name])))
    assert made == 0
    assert errors.mean() < 0.5 and errors.max() < 2


@pytest.mark.parametrize('name', auto_augment.NAME_TO_OP)
def test_each_operation_gives_timms_pixels(paths, name):
    operation = auto_augment.AugmentOp(name, 1, 7, dict(translate_const=20, magnitude_std=4))
    recipe = [transforms.CenterCrop((48, 64)), operation, steps.MaybePILToTensor()]
    errors, made = compared(Seeded(paths[:4], transforms.Compose(recipe)))
    assert made == 0
    assert errors.max() < (0.3 if name in ROUNDED else 0.1)


def test_an_operation_of_the_users_and_an_edit_of_the_policy_are_followed(paths):
    policy = auto_augment.rand_augment_transform('rand-m9-n2-p1', transforms=['Invert', 'Rotate'])
    policy.ops[0].aug_fn = lambda image, **_: image.transpose(Image.Transpose.TRANSPOSE)
    policy.ops[1].kwargs['fillcolor'] = 'teal'
    policy.ops.append(lambda image: image.point(lambda level: level // 2))
    recipe = transforms.Compose([transforms.CenterCrop(48), policy, steps.MaybePILToTensor()])
    errors, made = compared(Seeded(paths[:8], recipe))
    assert made and errors.max() == 0


def test_a_filter_that_pillow_refuses_raises_its_error(paths):
    recipe = create_transform(**TRAIN, auto_augment='rand-n9-p1', interpolation='lanczos')
    with pytest.raises(ValueError, match='cannot be used'):
        list(mmgpuaug.DataLoader(Seeded(paths[:2], recipe), 2))


def test_the_splits_of_an_augmix_dataset_are_timms(paths):
    parts = create_transform(**TRAIN, auto_augment='rand-m9', re_prob=0.5, separate=True)
    dataset = AugMixDataset(Seeded(paths[:6], parts), num_splits=3)
    with mock.patch.object(making, 'rendered', wraps=making.rendered) as rendered:
        ((splits, _),) = mmgpuaug.DataLoader(dataset, 6, cache=False)
    theirs, _ = torch.utils.data.default_collate([dataset[index] for index in range(6)])
    assert not rendered.called
    assert 255 * STD * (torch.stack(splits) - torch.stack(theirs)).abs().mean() < 0.3
