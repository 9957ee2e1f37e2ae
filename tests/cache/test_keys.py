"""Recipes that share a cache, and a file, never get each other's pixels."""

import random

import mmcv
import numpy as np

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.cache import CacheRoom

from ..support import LOAD, PACK, InMemory, noise, our_loader

# The image is one pixel larger than the crop, which therefore starts at its top left corner.
CORNER = [dict(type='CenterCrop', crop_size=32), dict(type='Resize', scale=32)]
STEPS = [
    *CORNER,
    dict(type='Resize', scale=33),
    dict(type='Resize', scale=32, interpolation='nearest'),
    dict(type='Resize', scale=32, backend='pillow'),
    dict(type='CenterCrop', crop_size=30),
    dict(type='mmcv.Pad', size=(36, 36)),
    dict(type='mmcv.Pad', size=(36, 36), pad_val=9),
    dict(type='mmcv.Pad', size=(36, 36), padding_mode='edge'),
]
LOADS = [LOAD, {**LOAD, 'to_float32': True}, {**LOAD, 'color_type': 'grayscale'}]


def test_each_recipe_gets_what_it_would_with_no_cache(tmp_path):
    path, draw = str(tmp_path / 'image.png'), random.Random(0)
    mmcv.imwrite(noise(33, 33, 3), path)
    shared = CacheRoom(10**7).open((), 0)

    def made(steps, cache):
        loader = our_loader(InMemory([path], [*steps, PACK]))
        loader.cache.cache = cache
        (batch,) = loader
        return GpuDataPreprocessor(kernels='cpu')(batch, True)['inputs'], loader.cache.use['hits']

    recipes = [[LOAD, *CORNER], [LOAD], *([LOAD, step] for step in STEPS)]
    recipes += [[draw.choice(LOADS), *draw.sample(STEPS, draw.randrange(4))] for _ in range(30)]
    expected = [made(steps, None)[0] for steps in recipes]
    for is_filled in (False, True):
        for steps, wanted in zip(recipes, expected, strict=True):
            found, hits = made(steps, shared)
            assert np.array_equal(found, wanted) and hits >= is_filled, steps
