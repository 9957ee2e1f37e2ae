"""A device with no quick kernels: Triton cannot be built, or it is no CUDA card."""

import warnings
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmgpuaug.cli import machine
from mmgpuaug.kernels import select
from mmgpuaug.kernels.reference import ReferenceKernels
from mmgpuaug.lazy import ReadOptions
from mmgpuaug.preprocessor import GpuDataPreprocessor

from ..engine.test_repeats import AUGMENT
from ..support import MIXING, Watch, bright_crop, build, flower_config, noise, photo_paths, python
from .support import CPU, file_loader, model_input


def inputs_of(cfg):
    watch = Watch()
    build(cfg, watch).train()
    return [(x, [one.gt_label for one in samples]) for _, x, samples in watch.batches]


def without_triton():
    return mock.patch.object(GpuDataPreprocessor, 'new_kernels', lambda *_: ReferenceKernels(CPU))


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize('workers', [0, 1])
def test_the_workers_make_the_same_batches(data, tmp_path, workers):
    cfg = flower_config(data, tmp_path, AUGMENT, workers=workers, samples=(16, 4))
    cfg.model.train_cfg, cfg.train_cfg.max_epochs = MIXING, 2
    with (
        without_triton(),
        mock.patch.object(ReferenceKernels, 'resample', side_effect=AssertionError),
    ):
        ours = inputs_of(cfg)
    assert len(ours) == 6
    torch.testing.assert_close(ours, inputs_of(cfg), rtol=0, atol=1e-5)


def test_a_crop_network_still_runs_and_later_epochs_need_no_kernel(data, tmp_path):
    cfg = flower_config(data, tmp_path, [bright_crop(), *AUGMENT], workers=1, samples=(8, 2))
    cfg.train_cfg.max_epochs, epochs, real = 2, [], ReferenceKernels.resample
    with without_triton():
        runner = build(cfg)
        with mock.patch.object(ReferenceKernels, 'resample', lambda *a: epochs.append(runner.epoch) or real(*a)):  # fmt: skip
            runner.train()
    assert set(epochs) == {0} and runner.train_dataloader.num_workers == 1


def test_the_training_thread_makes_no_more_calls_than_stock_whatever_the_batch(data, tmp_path):
    def calls(size, **options):
        cfg = flower_config(data, tmp_path, AUGMENT)
        cfg.train_dataloader.batch_size, cfg.data_preprocessor.num_classes = size, 5
        cfg.model.train_cfg = dict(augments=MIXING['augments'][:1])
        with without_triton():
            runner = build(cfg, **options)
            batch = next(iter(runner.train_dataloader))
            with Calls() as counted:
                runner.model.data_preprocessor(batch, True)
        return counted.count

    assert calls(4) == calls(24) <= calls(24, stock_runner=True)


def test_masks_and_images_of_several_sizes_come_out_the_same(data):
    def fields(path):
        from PIL import Image

        return dict(gt_seg_map=noise(*Image.open(path).size[::-1]) % 5)

    steps = [dict(type='ResizeEdge', scale=40), dict(type='Rotate', angle=20.0, prob=1.0), dict(type='Equalize')]  # fmt: skip
    loaders = [file_loader(photo_paths(data, 4), steps, fields=fields) for _ in range(2)]
    loaders[0].options.read = ReadOptions(finishes=True)
    (sources, ours), (_, usual) = map(model_input, loaders)
    assert sources.images.sizes.min() == 40 and torch.equal(ours['inputs'], usual['inputs'])
    for one, other in zip(ours['data_samples'], usual['data_samples'], strict=True):
        assert torch.equal(one.gt_seg_map, other.gt_seg_map)


def test_doctor_runs_what_it_reports(nvimgcodec):
    triton = pytest.importorskip('mmgpuaug.kernels.triton')
    broken = mock.patch.object(triton, 'TritonKernels', side_effect=RuntimeError('no C compiler'))
    with broken, mock.patch.object(machine, 'triton_problem', select.triton_problem.__wrapped__):
        assert 'fail, so the workers make the pixels: RuntimeError: no C' in machine.triton_state(
            CPU
        )
    assert 'not tried' in machine.triton_state(None)
    assert machine.decoder_state(CPU) == 'decodes windows; decodes on cpu'
    with mock.patch.object(machine, 'decodes_on', side_effect=RuntimeError('built for CUDA 12')):
        assert machine.decoder_state(CPU).endswith('fails on cpu: built for CUDA 12')


@pytest.mark.gpu
def test_on_a_gpu_with_no_c_compiler_training_goes_on(data, tmp_path):
    script = f"""
from pathlib import Path
from tests.support import build, flower_config
runner = build(flower_config(Path({str(data)!r}), {str(tmp_path)!r}, workers=1))
runner.train()
assert runner.train_dataloader.lacks_kernels()
"""
    with warnings.catch_warnings():
        done = python('-c', script, CC='/bin/false', TRITON_CACHE_DIR=str(tmp_path / 'cache'))
    assert done.stderr.count('cannot use its Triton kernels') == 1
