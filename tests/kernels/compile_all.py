"""Compiles every launch that the kernels make, with no GPU, and prints each one's resources.

It runs as a script: the interpreter and the compiler cannot share a process.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mmgpuaug.kernels import Execution
from mmgpuaug.kernels.triton import TritonKernels
from mmgpuaug.kernels.triton.launch import LaunchQueue
from mmgpuaug.plan import (
    Clahe,
    ColourKind,
    Finish,
    Images,
    Interp,
    Paste,
    Pixel,
    Plan,
    Rescale,
    Tint,
)

TYPES = dict(
    uint8='u8',
    uint16='u16',
    int32='i32',
    int64='i64',
    float64='fp64',
    float32='fp32',
    float16='fp16',
    bfloat16='bf16',
)
CUOBJDUMP = Path(triton.__file__).parent / 'backends/nvidia/bin/cuobjdump'


def launches(capability):
    dtypes = [torch.float32, torch.float16]
    if capability >= 80 or not triton.__version__.startswith('3.2'):  # 3.2 has no bfloat16 below
        dtypes.append(torch.bfloat16)
    found = []
    with mock.patch.object(LaunchQueue, 'issue', lambda _, launch: found.append(launch)):
        for channels in (1, 3, 4):  # four are the bytes of a depth map or an int32 mask
            images = Images.from_arrays([np.zeros((8, 8, channels), dtype=np.uint8)])
            plan, one = Plan(images.sizes, channels, np.random.default_rng()), np.arange(1)
            plan.warp(one, np.eye(2, 3))
            if channels == 3:
                plan.scale(one, (8, 8), Interp.CV2_LANCZOS)
            if channels < 4:
                plan.adjust(one, ColourKind.EQUALIZE)
                plan.filter(one, 1)
                plan.fill(one, 0, 2)
            execution = Execution(TritonKernels(torch.device('cpu')), images).run(plan.stages)
            for dtype in dtypes if channels < 4 else ():
                for last in (False, True):
                    ones = np.ones(channels)
                    execution.finish(Finish((8, 8), ones, ones, dtype=dtype, channels_last=last))
            execution.result()
        for pixel in (Pixel('uint16', 1), Pixel('float32', 16), Pixel()):
            deep_batch(pixel)
    return list({(one.kernel, str(one.options), signature_of(one)): one for one in found}.values())


def deep_batch(pixel):
    images = Images.from_arrays([np.zeros((8, 8, pixel.channels), dtype=pixel.dtype)])
    plan, one = Plan(images.sizes, pixel, np.random.default_rng()), np.arange(1)
    plan.scale(one, (8, 8), Interp.CV2_LANCZOS)
    plan.warp(one, np.eye(2, 3))
    plan.fill(one, 0, 2)
    stages = [Clahe(one == 0, 2, (2, 2), pixel.is_plain)] * (pixel.dtype != 'float32')
    stages += [*plan.stages, Rescale(one == 0, [[1, 99]], (0, 1), pixel.dtype, True, True, True)]
    if pixel.is_plain:
        plan.hsv_tables(one, np.zeros((3, 256)))
        pieces, corners = np.zeros((1, 4), int), np.zeros((1, 4, 2), int)
        stages += [plan.stages[-1], Paste(plan.sizes, pixel.fills(1), pieces, corners)]
        stages += [Tint(*np.ones((5, 1)), np.array([[0, 1, 2]]))]
    ones = np.ones(pixel.channels)
    Execution(TritonKernels(torch.device('cpu')), images).run(stages).finish(
        Finish((8, 8), ones, ones)
    )


def signature_of(launch):
    return tuple(
        f'*{TYPES[str(value.dtype)[6:]]}' if isinstance(value, torch.Tensor) else 'i32'
        for value in launch.arguments
    )


def compiled(launch, capability):
    names = launch.kernel.arg_names
    constants = {key: value for key, value in launch.options.items() if key in names}
    options = {key: value for key, value in launch.options.items() if key not in names}
    signature = dict(zip(names, signature_of(launch), strict=False))
    signature |= dict.fromkeys(constants, 'constexpr')
    target = GPUTarget('cuda', capability, 32)
    return triton.compile(ASTSource(launch.kernel, signature, constants), target, options)


def resources(launch, capability):
    with tempfile.NamedTemporaryFile(suffix='.cubin') as file:
        file.write(compiled(launch, capability).asm['cubin'])
        file.flush()
        usage = subprocess.check_output([CUOBJDUMP, '-res-usage', file.name], text=True)
    numbers = {key: int(re.search(rf'{key}:(\d+)', usage)[1]) for key in ('REG', 'STACK', 'LOCAL')}
    return dict(kernel=launch.kernel.fn.__name__, options=launch.options, **numbers)


if __name__ == '__main__':
    wanted = int(sys.argv[1])
    print(json.dumps([resources(launch, wanted) for launch in launches(wanted)]))
