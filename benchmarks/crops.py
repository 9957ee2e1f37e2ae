"""Large photographs: what a crop network costs in its first epoch and later, and padding."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import mmcv
import torch

from mmgpuaug.bench.routes import CACHED, OURS, STOCK, Route, config_routes
from mmgpuaug.bench.stages import WORKER, StagedEpoch
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.timing import Clock, Epoch, Result, compare
from mmgpuaug.bench.training import speeds, with_model_alone
from mmgpuaug.demo.networks import DemoUNet

from .recipes import recipe

LATER, BOXES_ONLY = 'CropBySeg, a later epoch', 'CropBySeg, a later epoch, cache=False'
DECODING = 'decoding and one resize (stock)'
BATCH_SIZE, _BATCHES = 16, 2


class Fundus:
    """The light recipe on the fundus photographs, with steps of its own after the load step."""

    def __init__(self, fundus: Path, flowers: Path, rounds: int) -> None:
        self.folder, self.flowers, self.rounds = fundus / 'images', flowers, rounds
        self.files, self.network = sorted(self.folder.iterdir()), _network()

    def training(self) -> dict[str, Speed]:
        """The whole job. Stock runs the network on each image, with no workers."""
        routes = with_model_alone(self._cropped(cache=True))
        return speeds(routes, 'train', _BATCHES, 1)

    def crop_epochs(self) -> dict[str, Result]:
        cold, warm = self._cropped(cache=False), self._cropped(cache=True)
        routes = {
            'UNet per image, as in a worker': cold[STOCK],
            'CropBySeg, first epoch': cold[OURS],
            BOXES_ONLY: warm[OURS],
            LATER: warm[CACHED],
        }
        return self._compare(routes, {DECODING: self._decode_and_resize})

    def padding(self) -> dict[str, Result]:
        pad = dict(type='Pad', pad_to_square=True, padding_mode='reflect')
        routes = self._routes([pad, dict(type='Resize', scale=224), dict(type='PackInputs')])
        return self._compare({name: routes[name] for name in (STOCK, OURS)}, {})

    def _cropped(self, cache: bool) -> dict[str, Route]:
        crop = dict(type='CropBySeg', model=self.network, std=255, cache=cache)
        light = recipe('light', self.flowers).train_dataloader.dataset.pipeline
        routes = self._routes([crop, *light[1:]])
        return {name: routes[name] for name in (STOCK, OURS, CACHED)}

    def _routes(self, steps: list[dict]) -> dict[str, Route]:
        cfg = recipe('light', self.flowers, BATCH_SIZE)
        cfg.train_dataloader.dataset = dict(
            type='CustomDataset',
            data_root=str(self.folder.parent),
            pipeline=[dict(type='LoadImageFromFile'), *steps],
            indices=len(self.files),  # its folders are the classes, and the masks come last
        )
        return config_routes(cfg, 'train')

    def _compare(self, routes: dict[str, Route], others: dict[str, Epoch]) -> dict[str, Result]:
        with contextlib.ExitStack() as stack:
            epochs = {
                name: StagedEpoch(stack, one, 'train', _BATCHES) for name, one in routes.items()
            }
            return compare({**epochs, **others}, self.rounds)

    def _decode_and_resize(self, clock: Clock) -> Iterator[None]:
        files = itertools.cycle(self.files)
        for _ in range(_BATCHES):
            with clock.stage(WORKER):
                for file in itertools.islice(files, BATCH_SIZE):
                    mmcv.imresize(mmcv.imfrombytes(file.read_bytes()), (224, 224))
            clock.images += BATCH_SIZE
            yield


def _network() -> torch.nn.Module:
    """Its weights are random, so its output is replaced by a disc of the real size."""
    network = DemoUNet(width=16).eval()
    y, x = torch.meshgrid(torch.arange(512.0), torch.arange(512.0), indexing='ij')
    disc = 1 - ((y - 240) / 50) ** 2 - ((x - 350) / 32) ** 2
    network.register_forward_hook(lambda _, __, logits: logits * 0 + disc.to(logits.device))
    return network
