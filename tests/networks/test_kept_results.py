"""What the training process has made for a sample in the first epoch is a hit in the second."""

import cv2
import pytest
import torch
from mmengine.registry import TRANSFORMS

from ..files.support import copies, listed_config, trained
from ..support import bright_crop

CROP = bright_crop(model=dict(type='BrightNet', level=200), margin=3)
RESIZE, RANDOM = dict(type='Resize', scale=40), dict(type='RandomResizedCrop', scale=32)
PILLOW = dict(type='ResizeEdge', scale=90, backend='pillow', interpolation='bicubic')
PAD = dict(type='Pad', pad_to_square=True, padding_mode='reflect')


@TRANSFORMS.register_module()
class Inverts:
    def __call__(self, results):
        return {**results, 'img': 255 - results['img']}


@TRANSFORMS.register_module()
class Enlarges:
    calls = 0

    def __call__(self, results):
        Enlarges.calls += 1
        return {**results, 'img': cv2.resize(results['img'], None, fx=3, fy=3)}


@pytest.mark.parametrize(
    'steps, workers',
    [
        ([CROP, RANDOM], 2),
        ([CROP, RESIZE, dict(type='CLAHE'), RANDOM], 0),
        ([CROP, dict(type='Inverts'), RESIZE], 0),
        ([PILLOW, CROP, RESIZE], 0),
        ([PAD, PILLOW, CROP, PAD, RESIZE, RANDOM], 1),
    ],
)
def test_a_crop_is_a_hit_in_the_second_epoch(data, tmp_path, steps, workers):
    paths = copies(data, tmp_path / 'files', 12)
    run = trained(listed_config(data, tmp_path, paths, steps, workers))
    assert (run.count('hits')[1], run.count('images')[1]) == (12, 12)
    assert torch.equal(run.images, trained(listed_config(data, tmp_path, paths, steps, cache=False)).images)  # fmt: skip


@pytest.mark.parametrize('options', [dict(cache='4GB'), dict(cache='auto'), dict(cache_dir='cache')])  # fmt: skip
def test_results_that_are_larger_than_their_sources_all_fit(data, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    step = dict(type='RunInPreprocessor', transforms=[dict(type='Enlarges')], cache=True)
    paths, before = copies(data, tmp_path / 'files', 8), Enlarges.calls
    run = trained(listed_config(data, tmp_path, paths, [step, RESIZE], 1, **options))
    assert Enlarges.calls - before == 8 and run.count('hits') == [0, 8]
    assert torch.equal(run.images[:8], run.images[8:])
    on_disk = [path for path in tmp_path.glob('cache/**/*') if path.is_file()]
    assert not any(b'img_shape' in path.read_bytes() for path in on_disk), 'no pickle is there'
