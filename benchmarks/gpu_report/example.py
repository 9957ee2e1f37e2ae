"""Images a second of the plain PyTorch example's training, by each route."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import RandomSampler
from torchvision import datasets, models

import mmgpuaug
from examples.train_folder import train_step, train_transform
from mmgpuaug.bench.routes import ON_DEVICE, OURS, STOCK
from mmgpuaug.bench.stopwatch import Speed, children_cpu, stretch
from mmgpuaug.bench.timing import synchronize
from mmgpuaug.bench.training import MODEL_ALONE
from mmgpuaug.files import nvcodec

_SIDE, _CLASSES = 224, 1000


def example_routes(
    folder: Path, batch_size: int, workers: int, batches: int
) -> dict[str, Callable[[], Speed]]:
    """Each times at least so many batches, of ResNet-50 on a card and else of a tiny model."""
    gpu = torch.cuda.is_available()
    device, torch.backends.cudnn.benchmark = torch.device('cuda' if gpu else 'cpu'), gpu
    model = models.resnet50() if gpu else _tiny_model()
    model.to(device).to(memory_format=torch.channels_last)
    step = partial(train_step, model, torch.optim.AdamW(model.parameters(), 1e-3))

    skipped, timed = stretch(batches, workers, None)
    length = 2 * skipped + timed  # so the workers are as busy at the timing's end as at its start
    dataset = datasets.ImageFolder(folder / 'train', train_transform(_SIDE))
    sampler = RandomSampler(dataset, num_samples=length * batch_size)
    how: dict[str, Any] = dict(sampler=sampler, num_workers=workers, persistent_workers=True)

    def at_hand() -> list[tuple[torch.Tensor, torch.Tensor]]:
        images = torch.randn(batch_size, 3, _SIDE, _SIDE, device=device)
        return [(images, torch.randint(_CLASSES, (batch_size,), device=device))] * length

    ours = partial(mmgpuaug.DataLoader, dataset, batch_size, device=device, cache=False, **how)
    sources: dict[str, Callable[[], Iterable]] = {
        MODEL_ALONE: at_hand,
        STOCK: partial(torch.utils.data.DataLoader, dataset, batch_size, pin_memory=gpu, **how),
        OURS: ours,
    }
    if gpu and nvcodec.library() is not None:
        sources[ON_DEVICE] = partial(ours, decode='device')

    def speed(source: Callable[[], Iterable]) -> Speed:
        loader = source()

        def train(some: Iterable) -> None:
            for batch in some:
                step(*(tensor.to(device, non_blocking=True) for tensor in batch))
            synchronize()

        train(loader)  # the warm-up, in which decode='auto' makes its choice
        epoch = iter(loader)
        train(itertools.islice(epoch, skipped))
        before, start, start_cpu = children_cpu(), time.perf_counter(), time.process_time()
        train(itertools.islice(epoch, timed))
        rate = timed * batch_size / (time.perf_counter() - start)
        cpu = time.process_time() - start_cpu, children_cpu() - before
        return Speed(
            rate, 1e3 * cpu[0] / timed, 1e3 * cpu[1] / timed, getattr(loader, 'num_workers', 0)
        )

    return {name: partial(speed, source) for name, source in sources.items()}


def _tiny_model() -> torch.nn.Module:
    layers = torch.nn.Conv2d(3, 32, 16, 16), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, _CLASSES))
