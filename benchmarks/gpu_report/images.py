"""The report's images: the user's if there are some, and generated ones for the rest.

They lie in the scratch folder. ``data/`` is laid out as the tests expect it, and ``photos/`` holds
files like ImageNet's for the classifiers' recipes.
"""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmgpuaug.demo.images import fundus

from ..recipes import write_like_imagenet
from ..zoo_recipes import CLASSES

_OF_EACH_CLASS = dict(train=80, val=30)
_SIZES = ((500, 375), (500, 333), (375, 500), (500, 500), (333, 500), (320, 241))  # width, height
_SCENES, _SCENE_SIDE, _EYES = 6, 1024, 6


def write_images(scratch: Path, given: Path | None) -> str:
    """Returns a sentence that says where they come from."""
    data, photos = scratch / 'data', scratch / 'photos'
    photos.mkdir()
    if given:
        data.symlink_to(given)
        write_like_imagenet(data / 'flowers', photos)
    else:
        _write_photographs(data / 'flowers')
        (photos / 'train').symlink_to(data / 'flowers/train')
    (photos / 'val').symlink_to(photos / 'train')
    has_eyes = (data / 'fundus/images').is_dir()
    if has_eyes:
        (scratch / 'eyes').symlink_to(data / 'fundus/images')
    else:
        _write_eyes(scratch / 'eyes')
    files = list(photos.glob('train/*/*'))
    kilobytes = sum(path.stat().st_size for path in files) / len(files) / 1000
    kind = 'given photographs, saved as 4:2:0' if given else 'generated JPEGs, most of them 4:2:0'
    return (
        f'{len(files)} {kind}, of {kilobytes:.0f} kB on average. '
        f'The fundus images are {"given" if has_eyes else "generated"}.'
    )


def _write_photographs(folder: Path) -> None:
    """Windows of a few scenes. Like a camera's files, nearly all have their colour subsampled."""
    rng = np.random.default_rng(0)
    scenes = [_scene(rng) for _ in range(_SCENES)]
    for part, count in _OF_EACH_CLASS.items():
        for name in CLASSES:
            (folder / part / name).mkdir(parents=True)
            for number in range(count):
                width, height = _SIZES[rng.integers(len(_SIZES))]
                x, y = rng.integers(_SCENE_SIDE - width), rng.integers(_SCENE_SIDE - height)
                window = scenes[rng.integers(_SCENES)][y : y + height, x : x + width]
                Image.fromarray(window).save(
                    folder / part / name / f'{number:02}.jpg',
                    quality=95,
                    subsampling='4:4:4' if number % 8 == 7 else '4:2:0',
                )


def _scene(rng: np.random.Generator) -> np.ndarray:
    """Coloured shapes under noise of every scale, which compresses about as a photograph does."""
    side = _SCENE_SIDE
    shapes = np.full((side, side, 3), 110, np.uint8)
    for radius in np.sort(rng.pareto(1.5, 500) * 14 + 8)[::-1].clip(max=300):
        centre, axes = rng.integers(side, size=2), radius * rng.uniform(0.4, 1.6, 2)
        colour = (rng.uniform(40, 210) + rng.normal(0, 30, 3)).tolist()
        cv2.ellipse(shapes, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), colour, -1)
    scene = cv2.GaussianBlur(shapes, (0, 0), 1.0).astype(np.float32)
    for cells in (4, 16, 64, 256, 512):
        grey = rng.normal(0, 9, (cells, cells)).astype(np.float32)
        scene += cv2.resize(grey, (side, side), interpolation=cv2.INTER_CUBIC)[..., None]
    return scene.clip(0, 255).astype(np.uint8)


def _write_eyes(folder: Path) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(_EYES):
        image = cv2.resize(fundus(rng, 0)[0], None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
        Image.fromarray(image[..., ::-1]).save(folder / f'{number}.jpg', subsampling='4:2:0')
