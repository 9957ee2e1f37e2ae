"""The table of ``doctor`` that says what this machine has. Each optional part is really run."""

from __future__ import annotations

from importlib.util import find_spec

import cv2
import torch
from mmengine.utils import digit_version

from .. import log
from ..files import nvcodec
from ..kernels.select import triton_problem
from ..loader.upload import decodes_on
from ..tuning.limits import Limits

# The oldest and the newest of each that the tests have passed with.
TESTED = {'OpenCV': ('4.10', '5.1'), 'torch': ('2.6', '2.14'), 'Triton': ('3.2', '3.8')}


def machine_table(limits: Limits) -> str:
    card = torch.device('cuda', torch.cuda.current_device()) if torch.cuda.is_available() else None
    rows = [
        ('cores', f'{limits.cores}, from {limits.cores_reason}'),
        ('free RAM', log.amount(limits.memory)),
        ('free /dev/shm', f"{log.amount(limits.shared_memory)}; only stock's batches use it"),
        ('free file descriptors', limits.descriptors),
        ('CUDA devices', torch.cuda.device_count()),
        ('torch', _version('torch', torch.__version__)),
        ('OpenCV', _version('OpenCV', cv2.__version__)),
        ('Triton', triton_state(card)),
        ('nvImageCodec', decoder_state(card)),
        ('nvidia-ml-py', _nvml_state()),
    ]
    return log.table((f'for each of {limits.ranks} rank(s)', ''), rows)


def _version(name: str, version: str) -> str:
    oldest, newest = TESTED[name]
    known = digit_version(oldest)[:2] <= digit_version(version)[:2] <= digit_version(newest)[:2]
    return version if known else f'{version}, outside the tested {oldest} to {newest}'


def triton_state(card: torch.device | None) -> str:
    loss = 'so the workers make the pixels'
    if not find_spec('triton'):
        return f'missing, {loss}' if card else 'missing'
    import triton

    version = _version('Triton', triton.__version__)
    if card is None:
        return f'{version}; not tried, since there is no CUDA device'
    problem = triton_problem(card)
    return f'{version}; the kernels ' + (f'fail, {loss}: {problem}' if problem else 'run')


def decoder_state(card: torch.device | None) -> str:
    if nvcodec.library() is None:
        return 'missing: workers decode whole images, and the GPU decodes none'
    state = 'decodes windows' if nvcodec.window_decoder() else 'fails to decode windows'
    if card is None:
        return state
    try:
        works = decodes_on(card)
    except Exception as error:
        return f'{state}; fails on {card}: {error}'
    return f'{state}; {"decodes" if works else "fails"} on {card}'


def _nvml_state() -> str:
    loss = 'the memory report cannot tell processes apart'
    if not find_spec('pynvml'):
        return f'missing: {loss}'
    import pynvml

    try:
        pynvml.nvmlInit()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f'{error}, so {loss}'
    return 'runs'
