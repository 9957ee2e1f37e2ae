"""What counts as running out of memory, and what the validation guard then frees."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from mmengine.model import MMDistributedDataParallel, MMFullyShardedDataParallel
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mmgpuaug import log
from mmgpuaug.guards import validation
from mmgpuaug.kernels.memory import is_out_of_memory
from mmgpuaug.loader import upload

from ..loader.test_prefetch import calls  # noqa: F401
from ..support import build, flower_config, log_of
from .test_validation import OUT, limited

NO_ENGINE = 'GET was unable to find an engine to execute this computation'
NO_CAUSE = 'torch_call_dispatcher( "aten::empty", "memory_format", stack.data()) API call failed at ops.h'  # fmt: skip


@pytest.mark.parametrize(
    'text, verdict',
    [
        ('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED', True),
        ('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED', True),
        ('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`', True),
        ('CUDA driver error: out of memory', True),
        ('MPS backend out of memory (MPS allocated: 9.00 GB)', True),
        ('HIP out of memory. Tried to allocate 2.00 GiB', True),
        ('NVJPEG_STATUS_ALLOCATOR_FAILURE', True),
        ('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR', False),
        ('could not create a primitive descriptor for a convolution', False),
        (NO_ENGINE, False),
    ],
)
def test_each_librarys_words(text, verdict):
    wrapped = RuntimeError('backend raised')
    wrapped.__cause__ = RuntimeError(text)
    assert is_out_of_memory(wrapped.__cause__) == is_out_of_memory(wrapped) == verdict


@pytest.mark.parametrize('text', [NO_ENGINE, NO_CAUSE])
def test_a_doubtful_error_is_a_lack_of_memory_only_if_a_smaller_batch_runs(data, tmp_path, text):
    runner = build(flower_config(data, tmp_path))
    sizes = limited(runner, 4, RuntimeError(text))
    assert runner.val() and sizes == [8, 4, 4, 2] and 'now takes 4' in log_of(runner)
    runner = build(flower_config(data, tmp_path))
    sizes = limited(runner, 0, error := RuntimeError(text))
    with pytest.raises(RuntimeError) as raised:
        runner.val()
    assert raised.value is error and sizes == [8, 4, 2, 1] and 'ran out' not in log_of(runner)


@pytest.mark.parametrize('decode', ['worker', 'device'])
def test_prefetched_batches_leave_the_device_and_return_in_parts(data, tmp_path, monkeypatch, calls, nvimgcodec, decode):  # noqa: F811  # fmt: skip
    """The device has room for 5 validation images, counting those that wait."""
    on_device, ahead, real = weakref.WeakKeyDictionary(), upload.stage, upload.start_copy
    cfg = flower_config(data, tmp_path, workers=1, samples=(32, 24), gpuaug=dict(decode=decode))
    cfg.train_cfg = dict(by_epoch=False, max_iters=4, val_interval=2)
    cfg.train_dataloader.sampler = dict(type='InfiniteSampler')

    def counted(stage):
        def call(sources, device):
            staged = sources.staged
            sources = stage(sources, device)
            if not staged:
                on_device[sources.data.untyped_storage()] = len(sources)
            return sources

        return call

    def check(model, arguments):
        if not model.training and gc.collect() >= 0 and sum(on_device.values()) > 5:
            raise OUT

    expected = build(cfg).train().state_dict()
    monkeypatch.setattr(upload, 'start_copy', lambda data, device: real(data, device).clone())
    monkeypatch.setattr(upload, 'stage', counted(ahead))
    runner = build(cfg)
    runner.model.backbone.register_forward_pre_hook(check)
    with mock.patch.object(validation, '_joined', wraps=validation._joined) as joined:
        torch.testing.assert_close(runner.train().state_dict(), expected)
    assert joined.call_count == 6 and 'now takes 4' in log_of(runner)
    assert runner.train_dataloader.options.prefetch and not runner.val_dataloader.options.prefetch


def unbuilt(cls):
    model = object.__new__(cls)
    nn.Module.__init__(model)
    return model


def test_which_models_take_their_steps_together():
    from mmengine._strategy.deepspeed import MMDeepSpeedEngineWrapper

    inner = nn.Sequential(
        type('FSDPLinear', (FSDPModule, nn.Module), {'__new__': object.__new__})()
    )
    engine = object.__new__(MMDeepSpeedEngineWrapper)
    engine.model = nn.Linear(1, 1)
    assert all(map(validation._is_collective, [unbuilt(MMFullyShardedDataParallel), inner, engine]))
    assert not any(
        map(validation._is_collective, [unbuilt(MMDistributedDataParallel), engine.model])
    )


@pytest.mark.parametrize('ranks', [1, 2])
def test_a_sharded_model_is_not_split(data, tmp_path, monkeypatch, ranks):
    runner = build(flower_config(data, tmp_path))
    runner.model.sharded = type(
        'FSDPIdentity', (FSDPModule, nn.Module), {'__new__': object.__new__}
    )()
    sizes = limited(runner, 4)
    monkeypatch.setattr(log, '_said', set())
    monkeypatch.setattr(validation, 'get_world_size', lambda: ranks)
    if ranks == 1:
        assert runner.val()
    else:
        with pytest.raises(torch.OutOfMemoryError):
            runner.val()
        assert sizes == [8]
    assert ('is not split' in log_of(runner)) == (ranks == 2)
