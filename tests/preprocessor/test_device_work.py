"""What a step asks of a CUDA device, counted with no GPU."""

import numpy as np
import pytest
import torch
from mmpretrain.structures import DataSample

from benchmarks.recipes import recipe
from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.engine import offload
from mmgpuaug.guards import batches
from mmgpuaug.guards.batches import to_host

from ..conftest import DATA
from ..fake_cuda import CUDA, fake_cuda
from ..networks.test_model_crops import Fixed
from ..support import batch_of, bright_crop, noise, preprocessor_for, set_moment
from ..targets.test_targets import marked
from ..transforms.test_common import CASES

NEEDS_FULL_FAKES = pytest.mark.skipif(
    torch.__version__ < '2.7',
    reason="this torch's fake CUDA tensors need a driver to be copied or indexed",
)


def heavy(**options):
    cfg = offload(recipe('heavy', DATA))
    arguments = {k: v for k, v in cfg.data_preprocessor.items() if k != 'type'}
    return GpuDataPreprocessor(**arguments, batch_augments=cfg.model.train_cfg, **options)


def on_fake_cuda(built, samples, seed=0):
    built._device, batch = CUDA, batch_of(samples)
    set_moment(seed)
    with fake_cuda() as device:
        assert built(batch, True)['inputs'].device.type == 'cuda'
    return device


def labelled(n):
    return [dict(img=noise(30 + i % 7, 40, 3, seed=i), gt_label=i % 5) for i in range(n)]


def test_the_harness_catches_waits():
    with fake_cuda() as device:
        tensor = torch.ones(3).to(CUDA)
        tensor.cpu()
        with pytest.raises(Exception, match='_local_scalar_dense'):
            tensor.sum().item()
    assert (device.waits, device.downloads) == (1, 1)


def test_the_heavy_recipe_takes_a_few_launches():
    """Every device operation counts, uploads too."""
    runs = [on_fake_cuda(heavy(), labelled(n), seed) for n in (8, 256) for seed in range(3)]
    kernels = [sum(name.endswith('_kernel') for name in one.launches) for one in runs]
    assert max(len(one.launches) for one in runs) <= 25 and max(kernels) == 14
    assert not any(one.waits or one.downloads for one in runs)


def test_a_turn_a_letterbox_and_the_normalisation_are_two_kernels():
    steps = [dict(type='RotateToPortrait'), dict(type='Letterbox', size=32)]
    device = on_fake_cuda(
        preprocessor_for(steps, ('auto', 'cpu'), mean=[1] * 3, std=[2] * 3), [noise(9, 20, 3)]
    )
    assert [name for name in device.launches if '_to_copy' not in name] == [
        'resample_kernel',
        'finish_kernel',
    ]


@NEEDS_FULL_FAKES
@pytest.mark.parametrize('kernels', ['triton', 'reference'])
@pytest.mark.slow
def test_no_transform_waits_for_the_device(kernels):
    for config in {str(one.config)[:32]: one.config for one in CASES}.values():
        device = on_fake_cuda(preprocessor_for([config], (kernels, 'cpu')), labelled(1))
        assert (device.waits, device.downloads) == (0, 0), config


@NEEDS_FULL_FAKES
@pytest.mark.parametrize('kernels', ['triton', 'reference'])
def test_targets_and_scores_do_not_wait_either(kernels):
    steps = [dict(type='Letterbox', size=32), dict(type='Rotate', angle=9.0, prob=1.0)]
    steps.append(dict(type='RandomFlip', prob=1.0, swap_seg_labels=[(0, 1)]))
    device = on_fake_cuda(preprocessor_for(steps, (kernels, 'cpu')), [marked(40, 50, 20, 20)] * 2)
    assert (device.waits, device.downloads) == (0, 0)
    samples = [dict(img=noise(8, 8, 3), gt_score=[0.5, 0.5], gt_seg_map=noise(8, 8))] * 2
    mixing = dict(augments=dict(type='CutMix', alpha=1.0))
    device = on_fake_cuda(preprocessor_for([], (kernels, 'cpu'), batch_augments=mixing), samples)
    assert (device.waits, device.downloads) == (0, 0)


def detect(images):
    return [dict(boxes=images.new_ones(9, 4), scores=images.new_ones(9))] * len(images)


@NEEDS_FULL_FAKES
@pytest.mark.parametrize('name, make', [('CropBySeg', lambda x: x), ('CropByDet', detect)])
def test_a_crop_makes_one_copy_on_a_miss_and_none_on_a_hit(name, make):
    steps = [bright_crop(type=name, model=Fixed(make), chunk_size=2), dict(type='Resize', scale=8)]
    built = preprocessor_for(steps, ('auto', 'cpu'))
    miss, hit = (on_fake_cuda(built, labelled(5)) for _ in range(2))
    assert (miss.downloads, hit.downloads, miss.waits, hit.waits) == (1, 0, 0, 0)


def test_results_reach_the_host_in_one_copy():
    with fake_cuda() as device:
        scores, labels = (
            torch.zeros(16, 5, device=CUDA).half(),
            torch.zeros(16, 1, device=CUDA).long(),
        )
        samples = [
            DataSample(pred_score=s, pred_label=t)
            for s, t in zip(scores.unbind(), labels.unbind(), strict=True)
        ]
        to_host(samples)
    assert device.downloads == 1
    found = {(x.device.type, x.dtype, x.shape) for sample in samples for x in sample.values()}
    assert found == {('cpu', torch.float16, (5,)), ('cpu', torch.int64, (1,))}


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def test_results_of_any_shape_and_stride_reach_the_host(device, monkeypatch):
    table = torch.arange(12.0, device=device).view(3, 4)
    values = dict(
        no_labels=table.long().as_strided((0,), (0,)),
        no_boxes=table[:0],
        one=table[1:2, 1],
        scalar=table.double()[2, 1],
        column=table[:, 2],
        turned=table.half().T,
        flags=table[0, :3] > 0,
    )
    if device == 'cpu':  # take the host for the device
        monkeypatch.setattr(batches, '_on_device', lambda s: [(s, *item) for item in s.items()])
    for chosen in [values, *({key: value} for key, value in values.items())]:
        sample = DataSample(**chosen)
        to_host([sample])
        for key, value in chosen.items():
            assert sample.get(key) is not value
            torch.testing.assert_close(sample.get(key), value.cpu(), rtol=0, atol=0)


@pytest.mark.gpu
def test_on_a_gpu_the_heavy_recipe_never_synchronises_and_matches_the_cpu():
    results = []
    for device in ('cpu', 'cuda'):
        built = heavy().to(device)
        set_moment(3, iteration=1)  # so that this call takes no key from the one that is compared
        built(batch_of(labelled(32)), True)  # compiles, and checks the kernels
        batch = batch_of(labelled(32))
        batch['inputs'] = batch['inputs'].pin_memory()
        set_moment(3)
        torch.cuda.set_sync_debug_mode('error')
        try:
            results.append(built(batch, True))
        finally:
            torch.cuda.set_sync_debug_mode('default')
    assert (results[0]['inputs'] - results[1]['inputs'].cpu()).abs().mean() * 58 < 1
    to_host(results[1]['data_samples'])
    for a, b in zip(*(result['data_samples'] for result in results), strict=True):
        assert np.allclose(a.gt_score, b.gt_score) and torch.equal(a.gt_label, b.gt_label)
