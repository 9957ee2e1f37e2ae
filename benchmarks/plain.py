"""Plain PyTorch: our loader beside torch's and the peers, from file to batch on the CPU."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torchvision import datasets, transforms

import mmgpuaug
from mmgpuaug import log
from mmgpuaug.bench.stopwatch import Speed, children_cpu
from mmgpuaug.bench.timing import Clock, frozen_heap
from mmgpuaug.cli.common import positive

from .peers import MEAN, STD, peer_routes

BATCH_SIZE = 64
BASIC, RAND_AUGMENT = "torchvision's basic recipe", "timm's RandAugment"
TORCH, OURS, LATER = "torch's loader", 'mmgpuaug', 'mmgpuaug, a later epoch'
FOR_A_CARD = 'mmgpuaug, with no kernels in the workers'
_BATCHES_A_WORKER = 8  # in an epoch. With fewer, its start and its end would count for much
_KORNIAS_BATCHES = 1  # it takes longer over those than the others over all


class Target(NamedTuple):
    name: str
    ratio: float
    least: float


def basic_recipe() -> transforms.Compose:
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def rand_augment_recipe() -> transforms.Compose:
    """That of DeiT and Swin."""
    from timm.data import create_transform

    return create_transform(
        224,
        is_training=True,
        auto_augment='rand-m9-mstd0.5-inc1',
        interpolation='bicubic',
        re_prob=0.25,
        re_mode='pixel',
    )


def loader_speeds(folder: Path, workers: int, rounds: int) -> dict[str, dict[str, Speed]]:
    """For each recipe and route, the medians of its epochs over ``folder``'s classes."""
    recipes = {BASIC: basic_recipe}
    if find_spec('timm'):
        recipes[RAND_AUGMENT] = rand_augment_recipe
    return {
        name: _in_turns(_routes(datasets.ImageFolder(folder, recipe()), name, workers), rounds)
        for name, recipe in recipes.items()
    }


def targets(speeds: Mapping[str, Mapping[str, Speed]]) -> Iterator[Target]:
    wanted = (BASIC, OURS, 1.5), (BASIC, LATER, 4), (RAND_AUGMENT, OURS, 2.5)
    for recipe, route, least in wanted:
        if recipe in speeds:
            ratio = speeds[recipe][route].rate / speeds[recipe][TORCH].rate
            yield Target(f'{recipe}: {route} / {TORCH}', ratio, least)
    if routes := speeds.get(RAND_AUGMENT):
        ratio = routes[TORCH].workers_cpu / routes[FOR_A_CARD].workers_cpu
        yield Target(f"{RAND_AUGMENT}, the workers' CPU time: torch's / ours", ratio, 3)


def table(speeds: Mapping[str, Speed]) -> str:
    rows = [
        (
            route,
            f'{speed.rate:.0f}',
            f'{speed.rate / speeds[TORCH].rate:.2f}x',
            f'{speed.process_cpu / BATCH_SIZE:.2f}',
            f'{speed.workers_cpu / BATCH_SIZE:.2f}' if speed.workers else '',
        )
        for route, speed in speeds.items()
    ]
    header = '', 'images/s', 'speed-up', 'CPU ms an image: this process', 'in workers'
    return log.table(header, rows)


def _routes(dataset: Any, recipe: str, workers: int) -> dict[str, Callable[[], Speed]]:
    """Each route times one epoch. All go through the same files, in the same order."""
    count = BATCH_SIZE * _BATCHES_A_WORKER * workers
    shuffled = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
    order = [shuffled[n % len(shuffled)] for n in range(count)]
    how: dict[str, Any] = dict(sampler=order, num_workers=workers, persistent_workers=True)
    ours = partial(mmgpuaug.DataLoader, dataset, BATCH_SIZE, **how)
    loaders = {
        TORCH: torch.utils.data.DataLoader(dataset, BATCH_SIZE, **how),
        OURS: ours(cache=False),
    }
    if recipe == BASIC:
        loaders[LATER] = ours(cache='1GB')
    else:  # its workers then do just what they do beside a card
        loaders[FOR_A_CARD] = for_a_card = ours(cache=False)
        for_a_card.options.shares_plans = False
    routes: dict[str, Callable[[], Speed]] = {
        name: partial(_epoch, one.__iter__, workers) for name, one in loaders.items()
    }

    paths = [dataset.samples[index][0] for index in order]
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, count, BATCH_SIZE)]
    for name, some in (('DALI', batches), ('kornia', batches[:_KORNIAS_BATCHES])):
        peers = peer_routes(some, recipe != BASIC, torch.device('cpu'), name, workers, mixes=False)
        if peers:
            routes[name] = partial(_epoch, partial(peers[name], Clock()), 0)
    return routes


def _epoch(batches: Callable[[], Iterable], workers: int) -> Speed:
    before, start, start_cpu = children_cpu(), time.perf_counter(), time.process_time()
    count = sum(1 for _ in batches())
    seconds, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    in_workers = children_cpu() - before
    return Speed(count * BATCH_SIZE / seconds, 1e3 * cpu / count, 1e3 * in_workers / count, workers)


def _in_turns(routes: Mapping[str, Callable[[], Speed]], rounds: int) -> dict[str, Speed]:
    """The first round starts the workers, and fills the cache. It is not counted."""
    with frozen_heap():
        runs = [{name: route() for name, route in routes.items()} for _ in range(rounds + 1)]
    return {
        name: Speed._make(map(median, zip(*(run[name] for run in runs[1:]), strict=True)))
        for name in routes
    }


def main() -> None:
    parser = argparse.ArgumentParser('python -m benchmarks.plain', description=__doc__)
    parser.add_argument('folder', type=Path, help='it has a folder of images for each class')
    parser.add_argument('--workers', type=positive, default=2)
    parser.add_argument('--rounds', type=positive, default=3)
    args = parser.parse_args()
    speeds = loader_speeds(args.folder, args.workers, args.rounds)
    for recipe, routes in speeds.items():
        print(f'\n{recipe}, {args.workers} worker(s)\n{table(routes)}')
    rows = [(name, f'{ratio:.2f}', f'>= {least}') for name, ratio, least in targets(speeds)]
    print(f'\n{log.table(("ratio", "measured", "target"), rows)}')


if __name__ == '__main__':
    main()
