"""torchvision's recipes from files to batches, against the dataset's own samples."""

import random
from unittest import mock

import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mmgpuaug
from mmgpuaug.lazy import making
from mmgpuaug.lazy.reading import Reading
from mmgpuaug.plan.randomness import seed_globals

from .test_torchvision import MEAN, STD, VERSIONS, levels, presets, random_compose, to_floats

LEVEL = 1 / 255 / max(STD)


@pytest.fixture(scope='module')
def root(data, tmp_path_factory):
    root = tmp_path_factory.mktemp('recipes')
    for number, path in enumerate(sorted((data / 'flowers').rglob('*.jpg'))[::23][:8]):
        (root / 'ab'[number % 2]).mkdir(exist_ok=True)
        image = Image.open(path)
        image.reduce(3).save(root / 'ab'[number % 2] / f'{number}.jpg')
    return root


@pytest.fixture
def made_early():
    """It is called for each image whose pixels do not wait for its batch."""
    with mock.patch.object(making, 'rendered', wraps=making.rendered) as rendered:
        yield rendered


def one_batch(loader):
    """Ours, and the library's from the same seeds."""
    key, (ours,) = loader.first_key(), list(loader)
    samples = []
    for row in range(len(loader.dataset)):
        seed_globals(key.sample_seed(row))
        samples.append(loader.dataset[row])
    return ours, default_collate(samples)


def loader_of(root, transform, **options):
    torch.manual_seed(0)
    return mmgpuaug.DataLoader(ImageFolder(root, transform), 8, **{'cache': False, **options})


def worst(ours, theirs, level=LEVEL):
    return levels(ours, theirs, level).mean(dim=(1, 2, 3)).max()


@VERSIONS
@pytest.mark.parametrize('name', presets(v1))
def test_a_preset_gives_the_librarys_batch(T, name, root, made_early):
    ours, theirs = one_batch(loader_of(root, T.Compose(presets(T)[name])))
    assert worst(ours[0], theirs[0]) < 1 and torch.equal(ours[1], theirs[1])
    assert not made_early.called


@VERSIONS
@pytest.mark.parametrize('cache', [False, '10MB'])
def test_two_views_wait_and_their_file_is_decoded_once(T, cache, root, made_early):
    first, second = (T.Compose(presets(T)[name]) for name in ('simclr', 'trivial'))
    loader = loader_of(root, lambda x: [first(x), first(x), second(x)], cache=cache)
    write = Reading.write_image
    with mock.patch.object(Reading, 'write_image', autospec=True, side_effect=write) as read:
        for _ in range(2):
            (ours, _), (theirs, _) = one_batch(loader)
            assert max(map(worst, ours, theirs)) < 1 and not torch.equal(ours[0], ours[1])
    assert read.call_count == 16 and not made_early.called
    assert not cache or loader.cache.use['hits'] == 8


@VERSIONS
def test_the_ops_of_random_composes_merge_into_the_librarys_batches(T, root):
    for seed in range(100, 112):
        steps = random_compose(T, random.Random(seed)).transforms
        ours, theirs = one_batch(loader_of(root, T.Compose([*steps, T.CenterCrop(20)])))
        assert levels(ours[0], theirs[0], 4 / 255).mean() < 1, (seed, steps)


@pytest.mark.parametrize('dtype', [torch.uint8, torch.float16, torch.bfloat16])
def test_the_batch_has_the_librarys_type(dtype, root, made_early):
    steps = [v2.RandomResize(40, 50), v2.ScaleJitter((60, 60), (1, 2)), v2.RandomCrop(24)]
    steps += [v2.Grayscale(), v2.RGB(), v2.ToImage(), v2.RandomErasing(1)]
    floats = (
        [] if dtype == torch.uint8 else [*to_floats(v2), v2.Normalize(MEAN, STD), v2.ToDtype(dtype)]
    )
    ours, theirs = one_batch(loader_of(root, v2.Compose([torch.nn.Sequential(*steps), *floats])))
    assert worst(ours[0], theirs[0], LEVEL if floats else 1) < 1 and not made_early.called


def test_the_table_gives_a_mend_that_needs_no_config(root):
    loader = loader_of(root, v1.Compose([v1.CenterCrop(9), lambda x: x.rotate(9), v1.ToTensor()]))
    list(loader)
    (advice,) = (row.why for row in loader.rows() if row.step == '<lambda>')
    assert "with torchvision's steps" in advice


def test_the_table_tells_that_a_mixing_collate_fn_keeps_the_steps_in_the_workers(root):
    mix = v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)])
    steps = v1.Compose([v1.CenterCrop(9), v1.ToTensor()])
    loader = loader_of(root, steps, collate_fn=lambda samples: mix(*default_collate(samples)))
    list(loader)
    assert {row.runs for row in loader.rows()} == {'workers'}


@pytest.mark.parametrize('side, made', [(32, 1), (100, 8)])
def test_once_a_small_image_is_read_the_batchs_others_are_the_librarys(
    side, made, root, made_early
):
    """As with CIFAR and a Cutout of the user's. To make each alone takes five times as long."""
    steps = v1.Compose([v1.RandomCrop(side, 2), v1.ToTensor(), torch.neg, v1.Normalize(MEAN, STD)])  # fmt: skip
    dataset = ImageFolder(root, steps, loader=lambda path: Image.open(path).resize((side, side)))  # fmt: skip
    ours, theirs = one_batch(mmgpuaug.DataLoader(dataset, 8, cache=False))
    assert worst(ours[0], theirs[0]) < 0.01 and made_early.call_count == made


def test_a_channel_permutation_is_the_librarys(root):
    steps = [v2.CenterCrop(32), v2.RandomPhotometricDistort(), v2.PILToTensor()]
    ours, theirs = one_batch(loader_of(root, v2.Compose(steps)))
    assert worst(ours[0], theirs[0], 1) < 0.5
