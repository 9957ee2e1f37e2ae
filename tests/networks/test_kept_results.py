"""What the training process has made for a sample in the first epoch is a hit in the second."""

import random

import cv2
import pytest
import torch
from mmengine.registry import TRANSFORMS

from ..files.support import cached, copies, listed_config, trained
from ..loader.support import jpeg
from ..support import LOAD, PACK, InMemory, bright_crop, our_loader, photos

CROP = bright_crop(model=dict(type='BrightNet', level=200), margin=3)
RESIZE, RANDOM = dict(type='Resize', scale=40), dict(type='RandomResizedCrop', scale=32)


@TRANSFORMS.register_module()
class Inverts:
    def __call__(self, results):
        return {**results, 'img': 255 - results['img']}


@TRANSFORMS.register_module()
class Enlarges:
    calls = 0

    def __call__(self, results):
        Enlarges.calls += 1
        return {**results, 'img': cv2.resize(results['img'], None, fx=2, fy=2)}


def test_a_crop_is_a_hit_in_the_second_epoch(data, tmp_path):
    paths, steps = copies(data, tmp_path / 'files', 12), [CROP, RESIZE]
    run = trained(listed_config(data, tmp_path, paths, steps, workers=2))
    assert (run.count('hits')[1], run.count('images')[1]) == (12, 12)
    assert torch.equal(run.images, run.as_they_are_now().repeat(2, 1, 1, 1))


def some_geometry(rng):
    filters = [('cv2', 'bilinear'), ('cv2', 'area'), ('pillow', 'bicubic'), ('pillow', 'nearest')]
    backend, interpolation = rng.choice(filters)
    steps = [
        dict(type='ResizeEdge', scale=rng.randint(50, 100), backend=backend, interpolation=interpolation),
        dict(type='Pad', pad_to_square=True, padding_mode=rng.choice(['reflect', 'constant'])),
        dict(type='CenterCrop', crop_size=rng.randint(40, 90)),
    ]  # fmt: skip
    return rng.sample(steps, rng.randint(0, 2))


@pytest.mark.parametrize('seed', range(12))
def test_a_kept_crop_is_what_a_worker_would_make(data, tmp_path, seed):
    rng, paths = random.Random(seed), [tmp_path / f'{number}.jpg' for number in range(3)]
    for path, image in zip(paths, photos(data, 3, shrink=2), strict=True):
        path.write_bytes(jpeg(image, turn=rng.randint(1, 8)))
    colour = rng.choice([[], [dict(type='CLAHE'), RESIZE], [dict(type='Inverts')]])
    steps = [LOAD, *some_geometry(rng), CROP, *some_geometry(rng), *colour, RANDOM, PACK]

    def second_epoch(loader):
        return [next(iter(loader))['inputs'] for _ in range(2)][1]

    loader, plain = (our_loader(InMemory(map(str, paths), steps)) for _ in range(2))
    ours, uncached = second_epoch(cached(loader)), second_epoch(plain)
    assert loader.cache.use['hits'] == 3 and torch.equal(ours, uncached)


@pytest.mark.parametrize('options', [dict(cache='4GB'), dict(cache_dir='cache')])  # fmt: skip
def test_results_that_are_larger_than_their_sources_all_fit(data, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    step = dict(type='RunInPreprocessor', transforms=[dict(type='Enlarges')], cache=True)
    paths, before = copies(data, tmp_path / 'files', 8), Enlarges.calls
    run = trained(listed_config(data, tmp_path, paths, [step, RESIZE], **options))
    assert Enlarges.calls - before == 8 and run.count('hits') == [0, 8]
    assert torch.equal(run.images[:8], run.images[8:])
    on_disk = [path for path in tmp_path.glob('cache/**/*') if path.is_file()]
    assert not any(b'img_shape' in path.read_bytes() for path in on_disk), 'no pickle is there'
