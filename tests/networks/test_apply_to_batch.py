"""ApplyToBatch with a network."""

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from torch import nn

from mmgpuaug import UsageError, to_source

from ..support import batch_of, deepened, error, images_of, noise, preprocessor_for, run

MEAN, STD = [120, 110, 100], [60, 50, 40]
IMAGES = [noise(12, 16, 3, seed=seed) for seed in range(5)]


@MODELS.register_module()
class Denoiser(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout(0.5))


def applied(**options):
    return dict(type='ApplyToBatch', **options)


@pytest.mark.parametrize('key', ['function', 'model'])
def test_a_network_of_mmpretrains_registry_is_found_loaded_and_frozen(tmp_path, backend, key):
    torch.manual_seed(3)
    network = Denoiser().eval()
    torch.save(network.state_dict(), tmp_path / 'w.pth')
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    rgb = torch.from_numpy(np.array(IMAGES)).flip(3).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = (network((rgb - mean) / std) * std + mean).round().clamp(0, 255).flip(1)
    step = applied(
        **{key: dict(type='Denoiser')}, checkpoint=tmp_path / 'w.pth', mean=MEAN, std=STD
    )
    preprocessor = preprocessor_for([step], backend)
    for training in (True, False, True):
        found = preprocessor.train(training)(batch_of(IMAGES), training)['inputs'].cpu()
        assert (found - expected).abs().max() <= 1 and (found != expected).float().mean() < 0.05
    assert not preprocessor.state_dict()


@pytest.mark.parametrize('module, frozen', [(nn.Dropout(0.5), True), (Denoiser(), False)])
def test_an_augmentation_or_a_network_that_is_not_frozen_follows_the_phase(module, frozen):
    preprocessor = preprocessor_for([applied(function=module, frozen=frozen)])
    for training in (True, False, True):
        zeros = (preprocessor(batch_of(IMAGES), training)['inputs'] == 0).float().mean()
        assert module.training == training and (not frozen or (zeros > 0.4) == training)


def test_the_result_may_have_another_size_which_targets_follow(backend):
    sample = dict(img=IMAGES[0], gt_seg_map=IMAGES[0][..., 0] % 3, gt_bboxes=np.float32([[1, 2, 5, 6]]))  # fmt: skip
    steps = [applied(function=nn.Upsample(scale_factor=2), keeps_geometry=True), dict(type='RandomFlip', prob=1.0)]  # fmt: skip
    result = run(steps, [sample], backend)
    found, doubled = result['data_samples'][0], IMAGES[0].repeat(2, 0).repeat(2, 1)[:, ::-1]
    assert error(images_of(result)[0], doubled) == 0
    assert np.array_equal(found.gt_seg_map.cpu(), doubled[..., 0] % 3)
    assert to_source(found, boxes=found.gt_bboxes).tolist() == [[1, 2, 5, 6]]


def test_chunks_an_adapter_and_half_precision():
    network, seen = nn.Conv2d(3, 3, 1), []
    network.register_forward_hook(lambda _, __, out: seen.append((len(out), out.dtype)))
    step = applied(model=network, chunk_size=2, amp=True, adapter=lambda out: out * 0 + 0.25)
    assert (run([step], IMAGES)['inputs'] == 64).all()
    assert seen == [(count, torch.bfloat16) for count in (2, 2, 1)]


def test_a_size_that_changes_between_chunks_is_named():
    step = applied(function=lambda batch: batch[..., : 4 * len(batch)], chunk_size=2)
    with pytest.raises(UsageError, match=r'several sizes.*\(12, 4\), \(12, 8\).*chunk_size=5'):
        run([step], IMAGES)


@pytest.mark.parametrize('dtype, channels', [('uint16', 3), ('float32', 5)])
def test_deep_images_keep_their_precision(backend, dtype, channels):
    image = deepened(noise(6, 7, 3), dtype, channels)
    step = dict(type='ApplyToBatch', function=lambda batch: 1 - batch, std=65535)
    found = run([step], [image], backend)['inputs'][0].permute(1, 2, 0).cpu().numpy()
    assert abs(found - (65535 - image)).max() <= (dtype == 'float32') * 0.01
