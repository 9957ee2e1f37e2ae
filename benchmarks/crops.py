"""What a crop network costs in its first epoch, and once its boxes are cached."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import mmcv
import torch

from mmgpuaug.bench.routes import OURS, STOCK, Route, config_routes
from mmgpuaug.bench.stages import WORKER, StagedEpoch
from mmgpuaug.bench.timing import Clock, Epoch, Result, compare
from mmgpuaug.demo.networks import DemoUNet

from .recipes import recipe

CACHED, DECODING = 'CropBySeg, cached', 'decoding alone (stock)'
_BATCH_SIZE = 4


def crop_epochs(fundus: Path, flowers: Path, rounds: int) -> dict[str, Result]:
    """An epoch of the fundus photographs: cropped in three ways, and decoded only."""
    network, files = _network(), sorted((fundus / 'images').iterdir())
    batches = len(files) // _BATCH_SIZE

    def routes(cache: bool) -> dict[str, Route]:
        cfg = recipe('light', flowers, _BATCH_SIZE)
        load, *rest = cfg.train_dataloader.dataset.pipeline
        cfg.train_dataloader.dataset = dict(
            type='CustomDataset',
            data_root=str(fundus / 'images'),
            with_label=False,
            pipeline=[load, dict(type='CropBySeg', model=network, std=255, cache=cache), *rest],
        )
        return config_routes(cfg, 'train')

    def decode_only(clock: Clock) -> Iterator[None]:
        for batch in range(batches):
            with clock.stage(WORKER):
                for file in files[batch * _BATCH_SIZE :][:_BATCH_SIZE]:
                    mmcv.imfrombytes(file.read_bytes())
            clock.images += _BATCH_SIZE
            yield

    uncached = routes(cache=False)
    cropped = {
        'UNet per image, as in a worker': uncached[STOCK],
        'CropBySeg, first epoch': uncached[OURS],
        CACHED: routes(cache=True)[OURS],
    }
    with contextlib.ExitStack() as stack:
        epochs: dict[str, Epoch] = {
            name: StagedEpoch(stack, route, 'train', batches) for name, route in cropped.items()
        }
        return compare({**epochs, DECODING: decode_only}, rounds)


def _network() -> torch.nn.Module:
    """Its weights are random, so its output is replaced by a disc of the real size."""
    network = DemoUNet(width=16).eval()
    y, x = torch.meshgrid(torch.arange(512.0), torch.arange(512.0), indexing='ij')
    disc = 1 - ((y - 240) / 50) ** 2 - ((x - 350) / 32) ** 2
    network.register_forward_hook(lambda _, __, logits: logits * 0 + disc.to(logits.device))
    return network
