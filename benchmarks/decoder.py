"""What it costs the training process to hand a batch of JPEGs to a card's decoder."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mmgpuaug.bench.sampling import batches_of
from mmgpuaug.engine.inspection import loader_of, quiet_runner
from mmgpuaug.files import nvcodec
from mmgpuaug.loader import stage
from mmgpuaug.loader.decoding import DeviceDecoder

from .host import BATCH_SIZE
from .recipes import recipe

_CALLS = 20  # in a round


class _IdleDecoder:
    def __init__(self, **_: Any) -> None:
        pass

    def decode(self, sources: list, *, images: list, **_: Any) -> list:
        assert len(sources) == len(images) == BATCH_SIZE
        return list(images)


class _IdleStream:
    def __init__(self, *_: Any) -> None:
        pass

    def get_sub_code_stream(self, image_idx: int, region: Any) -> _IdleStream:
        return _IdleStream()


_STAND_INS: dict[str, dict[str, Any]] = {
    'to a stand-in for nvImageCodec': dict(
        Decoder=_IdleDecoder,
        CodeStream=_IdleStream,
        Region=lambda *corners: corners,
        as_images=lambda views, *_, **__: list(views),
    ),
    "to a stand-in decoder, in nvImageCodec's own wrappers": dict(Decoder=_IdleDecoder),
}


def handing_over(photographs: Path, rounds: int) -> dict[str, float]:
    """The median CPU ms that staging an encoded batch of the light recipe takes, with no decoding.

    The library wraps each file, window and result in an object of its own, which the second figure
    includes. It uses no GPU.
    """
    cfg = recipe('light', photographs)
    cfg.gpuaug = dict(decode='device', prefetch=False)
    with quiet_runner(cfg, level='ERROR') as runner:
        runner.model.cpu()
        loader = loader_of(runner, 'train', **{**batches_of(BATCH_SIZE, 1), 'num_workers': 0})
        sources = next(iter(loader)).to_upload()[0].sources
    found = {}
    for name, stand_ins in _STAND_INS.items():
        own, times = replace(sources, decoder=DeviceDecoder()), []
        with mock.patch.multiple(nvcodec.library(), **stand_ins):
            for _ in range(rounds * _CALLS):
                start = time.thread_time()
                stage(own, torch.device('cpu'))
                times.append(time.thread_time() - start)
        tally = own.decoder.take_tally()
        assert tally.files == len(times) * BATCH_SIZE and not tally.failures, tally
        found[name] = 1000 * statistics.median(times)
    return found
