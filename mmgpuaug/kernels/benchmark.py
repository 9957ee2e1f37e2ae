"""Times each primitive against the time that moving its bytes alone would take.

Run ``python -m mmgpuaug.kernels.benchmark``. On a GPU it needs torch, NumPy and Triton alone.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from ..structures import PALETTE_SIZE, ColourKind, Finish, Images, Interp, Mix, Plan
from . import KERNEL_SETS, Execution, Kernels, select_kernels

SIDE, SOURCE = 224, (375, 500)
Case = tuple[str, float, Callable[[Kernels], object]]  # name, bytes read and written, work


def _cases(n: int, kernels: Kernels) -> Iterator[Case]:
    rng, every = np.random.default_rng(0), np.arange(n)
    source = Images.from_arrays([rng.integers(256, size=(*SOURCE, 3), dtype=np.uint8)] * n)
    source = replace(source, data=source.data.to(kernels.device))
    dense = kernels.allocate(np.full((n, 2), SIDE), 3, spare=True)
    dense.data.random_(256)
    size = 3 * n * SIDE * SIDE

    def planned(images: Images, step: Callable[[Plan], None]) -> Callable[[Kernels], object]:
        plan = Plan(images.sizes, 3, rng)
        step(plan)
        return lambda kernels: Execution(kernels, images).run(plan.stages).result()

    for interp in (Interp.CV2_BILINEAR, Interp.PILLOW_BICUBIC):
        work = planned(source, lambda plan, i=interp: plan.scale(every, (SIDE, SIDE), i))  # type: ignore[misc]
        yield f'resample, {interp.name.lower()}', len(source.data) + size, work
    turn = [[0.9, -0.4, 55], [0.4, 0.9, -35]]
    noise = rng.integers(256, size=(3, PALETTE_SIZE), dtype=np.uint8)
    steps: dict[str, tuple[float, Callable[[Plan], None]]] = {
        'warp, bicubic': (2, lambda plan: plan.warp(every, turn, Interp.CV2_BICUBIC)),
        'colour, table': (2, lambda plan: plan.table(every, np.arange(256)[::-1])),
        'statistics and colour, equalize': (3, lambda p: p.adjust(every, ColourKind.EQUALIZE)),
        'filter, 3 x 3': (2, lambda plan: plan.filter(every, 1, centre=4, factor=1.5)),
        'fill, noise': (0.25, lambda plan: plan.fill(every, 0, SIDE // 2, palette=noise)),
    }
    for name, (passes, step) in steps.items():
        yield name, passes * size, planned(dense, step)
    mix = replace(Mix.none(n), partner=rng.permutation(n), weight=np.full(n, 0.7))
    for name, passes, mixing in (('finish', 5, None), ('finish, Mixup', 6, mix)):
        op = Finish((SIDE, SIDE), np.ones(3), np.zeros(3), mix=mixing)
        yield name, passes * size, lambda k, op=op: Execution(k, dense).finish(op, True)  # type: ignore[misc]


def _seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Wall time of a call in a queue of them, so the host's part counts only if it is slower."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == 'cuda':
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return median(times[1:])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--batch', type=int, default=256)
    parser.add_argument('--kernels', choices=KERNEL_SETS, default='auto')
    args = parser.parse_args(arguments)
    cuda = torch.cuda.is_available() and args.kernels != 'cpu'
    device, repeats = (torch.device('cuda', 0), 20) if cuda else (torch.device('cpu'), 1)
    kernels = select_kernels(args.kernels, device)
    first, second = torch.zeros(2, 1 << 26, dtype=torch.int32, device=device)
    bandwidth = 2 * first.nbytes / _seconds(lambda: second.copy_(first), device, repeats)
    where = torch.cuda.get_device_name(device) if cuda else f'{torch.get_num_threads()} thread(s)'
    print(f'{type(kernels).__name__} on {where}, batch {args.batch}, {bandwidth / 1e9:.0f} GB/s')
    print(f'{"primitive":34}{"ms":>9}{"floor ms":>10}{"ratio":>8}')
    for name, moved, work in _cases(args.batch, kernels):
        taken, floor = _seconds(partial(work, kernels), device, repeats), moved / bandwidth
        print(f'{name:34}{1e3 * taken:9.3f}{1e3 * floor:10.3f}{taken / floor:8.1f}')


if __name__ == '__main__':
    main()
