"""Times each primitive against the time that moving its bytes alone would take.

Run ``python -m mmgpuaug.kernels.benchmark``. It needs torch, NumPy and Triton alone. On a GPU it
gives the card's time apart from the time that the host takes to prepare and launch the work.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from time import perf_counter

import numpy as np
import torch

from ..plan import PALETTE_SIZE, ColourKind, Finish, Images, Interp, Mix, Pixel, Plan
from . import KERNEL_SETS, Execution, Kernels, select_kernels

SIDE, SOURCE = 224, (375, 500)
COPY_BYTES = 1 << 28  # several times a card's cache
MOST_DELAYS = 256  # well short of filling CUDA's queue of launches, which would block the host
GPU_REPEATS = 20
Work = Callable[[], object]
Case = tuple[str, float, Work]  # name, bytes read and written, work


def _cases(n: int, kernels: Kernels) -> Iterator[Case]:
    rng, every = np.random.default_rng(0), np.arange(n)
    source = Images.from_arrays([rng.integers(256, size=(*SOURCE, 3), dtype=np.uint8)] * n)
    source = replace(source, data=source.data.to(kernels.device))
    dense = kernels.allocate(np.full((n, 2), SIDE), Pixel(), spare=True)
    dense.data.random_(256)
    size = 3 * n * SIDE * SIDE

    def planned(images: Images, step: Callable[[Plan], None]) -> Work:
        plan = Plan(images.sizes, 3, rng)
        step(plan)
        return lambda: Execution(kernels, images).run(plan.stages).result()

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
        yield name, passes * size, lambda op=op: Execution(kernels, dense).finish(op, True)  # type: ignore[misc]


def host_seconds(work: Work, device: torch.device, repeats: int) -> float:
    """The median time until ``work`` returns. On a GPU, the card is idle when each call starts."""
    times = []
    for _ in range(1 + repeats):
        if device.type == 'cuda':
            torch.cuda.synchronize(device)
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return median(times[1:])  # the first call compiles and allocates


def card_seconds(work: Work, delay: Work, repeats: int) -> float | None:
    """The median time that the card spends on ``work``, with no gap where it waits for the host.

    Calls of ``delay`` keep the card busy while the host queues ``work`` between two events. A
    trial counts only if the card has not reached the first event when the second is queued;
    otherwise the delay is doubled. None means that the host never got ahead, because ``work``
    waits for the card or makes very many launches.
    """
    times: list[float] = []
    delays = 1
    while len(times) < repeats:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(delays):
            delay()
        start.record()
        work()
        end.record()
        host_was_ahead = not start.query()
        end.synchronize()
        if host_was_ahead:
            times.append(start.elapsed_time(end) / 1e3)
        elif delays < MOST_DELAYS:
            delays *= 2
        elif times:  # earlier trials got ahead, so the host was only held up
            break
        else:
            return None
    return median(times)


def report_cpu(cases: Iterable[Case], copy: Work) -> None:
    """Print the table for kernels that compute on the host. ``copy`` copies COPY_BYTES."""
    seconds = partial(host_seconds, device=torch.device('cpu'), repeats=3)
    bandwidth = 2 * COPY_BYTES / seconds(copy)
    print(f'floor: the bytes read and written, at the {bandwidth / 1e9:.0f} GB/s of a plain copy')
    _print_row('primitive', 'cpu ms', 'floor ms', 'cpu/floor')
    for name, moved, work in cases:
        taken, floor = seconds(work), moved / bandwidth
        _print_row(name, _ms(taken), _ms(floor), f'{taken / floor:.1f}')


def report_cuda(cases: Iterable[Case], copy: Work, device: torch.device) -> None:
    """Print the table for kernels that compute on the card. ``copy`` copies COPY_BYTES there."""
    # As the delay, the copy also pushes the images out of the card's cache.
    seconds = partial(card_seconds, delay=copy, repeats=GPU_REPEATS)
    copying = seconds(copy)
    if copying is None:
        raise SystemExit(
            'The card cannot be timed while launches block. Unset CUDA_LAUNCH_BLOCKING.'
        )
    bandwidth, untimed = 2 * COPY_BYTES / copying, False
    print(f'floor: the bytes read and written, at the {bandwidth / 1e9:.0f} GB/s of a plain copy')
    _print_row('primitive', 'host ms', 'card ms', 'floor ms', 'card/floor')
    for name, moved, work in cases:
        host, card, floor = (
            host_seconds(work, device, GPU_REPEATS),
            seconds(work),
            moved / bandwidth,
        )
        if card is None:
            untimed = True
            _print_row(name, _ms(host), '-', _ms(floor), '-')
        else:
            _print_row(name, _ms(host), _ms(card), _ms(floor), f'{card / floor:.1f}')
    if untimed:
        print('-: the host could not get ahead of the card, so host ms may include waits for it')


def _ms(seconds: float) -> str:
    return f'{1e3 * seconds:.3f}'


def _print_row(name: str, *cells: str) -> None:
    print(f'{name:32}' + ''.join(f'{cell:>12}' for cell in cells))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--batch', type=int, default=256)
    parser.add_argument('--kernels', choices=KERNEL_SETS, default='auto')
    args = parser.parse_args(arguments)
    if args.batch < 1:
        parser.error(f'--batch must be at least 1, not {args.batch}')
    cuda = torch.cuda.is_available() and args.kernels != 'cpu'
    if args.kernels == 'auto' and not cuda and not find_spec('cv2'):
        args.kernels = 'reference'  # the cpu kernels need OpenCV
    device = torch.device('cuda', 0) if cuda else torch.device('cpu')
    kernels = select_kernels(args.kernels, device)
    where = torch.cuda.get_device_name(device) if cuda else f'{torch.get_num_threads()} thread(s)'
    print(f'{type(kernels).__name__} on {where}, batch {args.batch}')
    first, second = torch.zeros(2, COPY_BYTES // 4, dtype=torch.int32, device=device)
    cases, copy = _cases(args.batch, kernels), partial(second.copy_, first)
    if cuda:
        report_cuda(cases, copy, device)
    else:
        report_cpu(cases, copy)


if __name__ == '__main__':
    main()
