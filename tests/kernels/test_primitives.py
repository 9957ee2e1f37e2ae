"""Every kernel set against NumPy where the result is exact, and against the reference elsewhere."""

import gc
import importlib.metadata
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from mmgpuaug.kernels import Execution, host_buffer, select, select_kernels
from mmgpuaug.kernels.exercises import plain_exercise
from mmgpuaug.kernels.reference import ReferenceKernels
from mmgpuaug.plan import PALETTE_SIZE, Border, ColourKind, Finish, Images, Interp, Mix, Paste, Plan
from mmgpuaug.plan.geometry import WHOLE

CPU = torch.device('cpu')
CANARY, FENCE = 0xAB, 4096


def smooth_images(rng, n, channels):
    """Sizes from 1 up. A photograph's neighbouring pixels are alike, and so are these."""
    images = []
    for height, width in [(1, 1), (2, 37), *rng.integers(8, 40, (n - 2, 2))]:
        steps = rng.normal(0, 4, (height, width, channels)).cumsum(0).cumsum(1)
        images.append((128 + 100 * np.sin(steps / 60)).astype(np.uint8))
    return images


def fenced(backend):
    """Kernels whose every buffer lies between canaries, and a check of them."""
    kernels, blocks = select_kernels(*backend), []

    def empty(size):
        blocks.append(torch.full((size + 2 * FENCE,), CANARY, dtype=torch.uint8, device=backend[1]))
        return blocks[-1][FENCE:-FENCE]

    def check():
        assert all((torch.cat([b[:FENCE], b[-FENCE:]]) == CANARY).all() for b in blocks)

    kernels.empty = empty
    return kernels, check


def execute(backend, arrays, plan, finish=None):
    kernels, check = fenced(backend)
    source = Images.from_arrays(arrays)
    data = kernels.empty(len(source.data)).copy_(source.data)
    execution = Execution(kernels, replace(source, data=data)).run(plan.stages)
    if finish is None:
        images = execution.result()
        result = [images.tensor(i).cpu().numpy().astype(float) for i in range(len(images))]
    else:
        result = execution.finish(finish, reverse_channels=True).cpu()
    check()
    assert torch.equal(data.cpu(), source.data), 'the source was written'
    return result


def plan_of(arrays, rng):
    return Plan(Images.from_arrays(arrays).sizes, arrays[0].shape[2], rng), np.arange(len(arrays))


@pytest.mark.parametrize('seed', range(8))
def test_chains_of_exact_geometry_in_branches_match_numpy(backend, seed):
    rng = np.random.default_rng(seed)
    arrays = smooth_images(rng, 4, (1, 3)[seed % 2])
    (plan, every), expected = plan_of(arrays, rng), list(arrays)

    def step(index):
        kind, sizes = rng.integers(6), plan.sizes[index]
        if kind == 0:
            size = rng.integers(1, sizes + 1)
            corner = rng.integers(sizes - size + 1)
            plan.crop(index, corner, size)
            pairs = zip(corner, size, strict=True)
            return [lambda a, c=c, s=s: a[c[0] :, c[1] :][: s[0], : s[1]] for c, s in pairs]
        if kind == 1:
            axes = rng.integers(2, size=2)
            plan.flip(index, axes)
            return [lambda a: np.flip(a, np.flatnonzero(axes))] * len(index)
        if kind == 2:
            clockwise = bool(rng.integers(2))
            plan.turn(index, clockwise)
            return [lambda a: np.rot90(a, -1 if clockwise else 1)] * len(index)
        if kind == 3:
            border, (before, after) = Border(rng.integers(4)), rng.integers(7, size=(2, 2))
            plan.pad(index, before, after, 0, border)
            widths = [*zip(before, after, strict=True), (0, 0)]
            return [lambda a: np.pad(a, widths, border.name.lower())] * len(index)
        if kind == 4:
            plan.scale(index, 2 * sizes, Interp(rng.integers(2)))
            return [lambda a: a.repeat(2, 0).repeat(2, 1)] * len(index)
        plan.table(index, np.arange(256)[::-1])
        return [lambda a: 255 - a] * len(index)

    for _ in range(2):
        picks = rng.integers(2, size=len(arrays))
        for number in plan.branches(range(2)):
            index = every[picks == number]
            for _ in range(3):
                for i, change in zip(index, step(index), strict=True):
                    expected[i] = change(expected[i])
    for ours, theirs in zip(execute(backend, arrays, plan), expected, strict=True):
        assert np.array_equal(ours, theirs)


def _scaling(interp):
    def step(plan, index):
        plan.turn(index[::2])
        plan.scale(index, plan.rng.integers(5, 50, (len(index), 2)), interp)
        plan.flip(index[1:], (True, False))
        plan.pad(index, (2, 0), (1, 3), (9, 8, 7), Border(interp % 4))

    return step


def _warping(interp):
    def step(plan, index):
        matrix = np.eye(2, 3) + plan.rng.normal(0, 0.2, (len(index) - 1, 2, 3)) * (1, 1, 20)
        plan.warp(index[1:], matrix, interp, (9, 80, 200))

    return step


NOISE = np.random.default_rng(0).integers(256, size=(3, PALETTE_SIZE), dtype=np.uint8)
# name: (the most mean error on an image, the step)
PRIMITIVES = {
    **{
        f'scale-{i.name}': (0.3 * (i > Interp.PILLOW_NEAREST), _scaling(i))
        for i in list(Interp)[:-1]
    },
    **{f'warp-{Interp(i).name}': (0.2, _warping(Interp(i))) for i in (0, 2, 3)},
    **{
        f'slide-{x}-{y}': (
            0.1,
            lambda p, i, x=x, y=y: p.warp(i, [[1, 0, x], [0, 1, y]], 3, (9, 80, 200)),
        )
        for x, y in [(0, 0), (2.3, 0), (-7.8, 0), (0, 0.4), (0, -3), (-500.5, 0), (0, 500.5)]
    },
    'table': (0, lambda p, i: p.table(i, p.rng.integers(256, size=(len(i), p.channels, 256)))),
    'matrix': (0.2, lambda p, i: p.mix_channels(i, p.rng.uniform(-0.2, 0.7, (len(i), 3, 4)))),
    'autocontrast': (0, lambda p, i: p.adjust(i, ColourKind.AUTOCONTRAST)),
    'equalize': (0, lambda p, i: p.adjust(i[1:], ColourKind.EQUALIZE)),
    'contrast': (0, lambda p, i: p.adjust(i, ColourKind.CONTRAST, p.rng.uniform(0, 2, len(i)))),
    'contrast-pillow': (0, lambda p, i: p.adjust(i, ColourKind.CONTRAST, 1.3, pillow=True)),
    'grey': (0, lambda p, i: p.grey(i[1:], np.ones(3) / 3)),
    'hue': (0.3, lambda p, i: p.adjust(i, ColourKind.HUE, -40)),
    'hue-pillow': (0.3, lambda p, i: p.adjust(i, ColourKind.HUE, 90, pillow=True)),
    'sharpen': (0.1, lambda p, i: p.filter(i, 1, centre=4, factor=1.7, reflect=True)),
    'blur': (0.1, lambda p, i: p.filter(i[1:], (0, 3), edge=0.4)),
    'fill': (0, lambda p, i: p.fill(i, (0, 3), (9, 90), (1, 2, 3))),
    'noise': (0, lambda p, i: p.fill(i, (-1, 0), (9, 12), palette=NOISE)),
    'nothing-drawn': (0, lambda p, i: (p.warp(i[:0], np.eye(2, 3)), p.adjust(i[:0], 5))),
}


@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize('name', PRIMITIVES)
def test_primitive_agrees_with_the_reference(backend, name, channels):
    if backend == ('reference', CPU):
        pytest.skip('this is the reference')
    rng, (bound, step) = np.random.default_rng(1), PRIMITIVES[name]
    arrays = smooth_images(rng, 4, channels)
    plan, every = plan_of(arrays, rng)
    step(plan, every)
    pairs = zip(
        execute(backend, arrays, plan), execute(('reference', CPU), arrays, plan), strict=True
    )
    for ours, theirs in pairs:
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).sum() <= np.ceil(bound * ours.size)


@pytest.mark.parametrize('weights', [[0.3, 1, 1], [0.3] * 3, [1] * 3])
@pytest.mark.parametrize('ragged', [False, True])
@pytest.mark.parametrize(
    'dtype, channels_last',
    [(torch.float32, False), (torch.float32, True), (torch.float16, False), (torch.bfloat16, True)],
)
def test_finish_normalises_pads_then_mixes(backend, dtype, channels_last, ragged, weights):
    rng = np.random.default_rng(2)
    sizes = [(9, 12), (4, 12), (9, 5)] if ragged else [(9, 12)] * 3
    arrays = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    gain, bias = np.array([0.01, 0.02, 0.015]), np.array([-1.0, -2.0, -1.5])
    boxes = np.array([[0, 0, 0, 0], [2, 3, 7, 8], [0, 0, 0, 0]])
    mix = Mix(np.array([1, 2, 0]), np.array(weights), boxes, np.ones(3))
    op = Finish((9, 12), gain, bias, 0.5, mix, dtype, channels_last)
    result = execute(backend, arrays, plan_of(arrays, rng)[0], op)

    plain = np.full((3, 9, 12, 3), 0.5)
    for canvas, array in zip(plain, arrays, strict=True):
        canvas[: array.shape[0], : array.shape[1]] = array[..., ::-1] * gain + bias
    expected = np.stack(
        [w * plain[i] + (1 - w) * plain[(i + 1) % 3] for i, w in enumerate(weights)]
    )
    expected[1, 2:7, 3:8] = plain[2, 2:7, 3:8]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert result.dtype == dtype and result.is_contiguous(memory_format=layout)
    difference = result.double().permute(0, 2, 3, 1).numpy() - expected
    assert np.abs(difference).max() < 4 * torch.finfo(dtype).eps + 1e-6


def test_images_larger_than_one_tile(backend):
    if backend == ('triton', CPU) and importlib.metadata.version('triton').startswith('3.2'):
        pytest.skip("this interpreter's histogram is 64 bits wide where it claims 32")
    rng = np.random.default_rng(3)
    arrays = [rng.integers(40, 200, (200, 190, 3), dtype=np.uint8)]
    plan, every = plan_of(arrays, rng)
    plan.flip(every, (True, True))
    plan.adjust(every, ColourKind.EQUALIZE)
    plan.warp(every, [[1, 0, 3], [0, 1, -2]], Interp.CV2_NEAREST)
    plan.fill(every, 5, (150, 150), palette=NOISE)
    op = Finish((200, 190), np.ones(3), np.zeros(3), channels_last=True)
    assert torch.equal(
        execute(backend, arrays, plan, op), execute(('reference', CPU), arrays, plan, op)
    )


def test_offsets_past_2_gib(backend):
    """Source, work buffer and spare slot all lie past 2**31. Untouched pages cost nothing."""
    rng, far = np.random.default_rng(4), (1 << 31) + 4096
    arrays = smooth_images(rng, 3, 3)[2:]
    plan, every = plan_of(arrays, rng)
    plan.flip(every, (False, True))
    plan.adjust(every, ColourKind.AUTOCONTRAST)
    plan.warp(every, [[1, 0, 1], [0, 1, 0]], Interp.CV2_NEAREST)
    plan.filter(every, 1, factor=1)
    plan.fill(every, 1, 3, 7)
    op = Finish(tuple(plan.sizes[0]), np.ones(3), np.zeros(3))

    kernels, data = (
        select_kernels(*backend),
        torch.empty(far + 99999, dtype=torch.uint8, device=backend[1]),
    )
    source = Images.from_arrays(arrays)
    data[far : far + len(source.data)] = source.data
    allocate = kernels.allocate

    def allocate_far(*args):
        near = allocate(*args)
        return replace(
            near, data=data, offsets=near.offsets + far + 9999, spare=near.spare + far + 9999
        )

    kernels.allocate = allocate_far
    execution = Execution(kernels, replace(source, data=data, offsets=source.offsets + far))
    result = execution.run(plan.stages).finish(op, True).cpu()
    assert torch.equal(result, execute(('reference', CPU), arrays, plan, op))


@pytest.mark.parametrize('fault', ['wrong pixels', 'no compiler'])
def test_triton_falls_back_with_one_warning(fault, monkeypatch):
    triton = pytest.importorskip('mmgpuaug.kernels.triton')

    class Broken(ReferenceKernels):
        def warp(self, source, op, out):
            if fault == 'no compiler':
                raise RuntimeError('Failed to find C compiler')
            out.tensor(0).zero_()

    check = select.functools.cache(select.checked_triton.__wrapped__)
    monkeypatch.setattr(
        select, 'triton_problem', select.functools.cache(select.triton_problem.__wrapped__)
    )
    with (
        mock.patch.object(triton, 'TritonKernels', Broken),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter('always')
        assert check(CPU) is check(CPU) is ReferenceKernels
    assert len(said) == 1 and 'reference kernels' in str(said[0].message)


@pytest.mark.parametrize(
    'text', ['CUDA error: out of memory', 'Triton Error [CUDA]: out of memory']
)
def test_a_passing_lack_of_memory_does_not_rule_triton_out(text, monkeypatch):
    triton = pytest.importorskip('mmgpuaug.kernels.triton')
    check = select.functools.cache(select.checked_triton.__wrapped__)
    monkeypatch.setattr(
        select, 'triton_problem', select.functools.cache(select.triton_problem.__wrapped__)
    )
    outcomes = [RuntimeError(text), ReferenceKernels(CPU)]
    with mock.patch.object(triton, 'TritonKernels', side_effect=outcomes) as kernels:
        with pytest.raises(RuntimeError, match='out of memory'):
            check(CPU)
        assert check(CPU) is kernels


def test_a_host_buffer_is_not_reused_while_any_view_lives():
    size = 3_000_001
    view = host_buffer(size)[5:].numpy()[:10]
    view[:] = 7
    gc.collect()
    host_buffer(size).zero_()
    assert (view == 7).all()


def test_a_kernel_set_on_the_wrong_device_is_refused():
    with pytest.raises(ValueError, match="kernels='auto'"):
        select_kernels('cpu', torch.device('cuda'))


@pytest.mark.slow
def test_the_reference_asks_apples_gpu_for_no_float64():
    """Its tensors are fakes, and whatever is copied to the host comes back as ones."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            target, source = getattr((kwargs or {}).get('device'), 'type', None), args and args[0]
            if target == 'mps' and func is torch.ops.aten._to_copy.default:
                result = torch.empty(
                    source.shape, dtype=kwargs.get('dtype') or source.dtype, device='mps'
                )
            elif target == 'mps' or (
                target is None and any(isinstance(a, FakeTensor) for a in args)
            ):
                result = func(*args, **(kwargs or {}))
            else:
                with _disable_current_modes():
                    is_download = isinstance(source, FakeTensor)
                    return torch.ones(tuple(source.shape), dtype=source.dtype) if is_download else func(*args, **(kwargs or {}))  # fmt: skip
            dtypes.add(getattr(result, 'dtype', None))
            return result

    dtypes = set()
    aten = torch.ops.aten  # Tensor's own forms of these two want a real mps
    plain = dict(copy_=lambda a, b: aten.copy_(a, b), __invert__=lambda a: aten.bitwise_not(a))
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        Watch(),
        mock.patch.multiple(FakeTensor, **plain),
    ):
        plain_exercise(ReferenceKernels(torch.device('mps', 0)))
    assert torch.float32 in dtypes and torch.float64 not in dtypes


@pytest.mark.parametrize('shape', [(1000, 1000), (1, 40_000)])
def test_the_cpu_kernels_look_up_exactly_pillows_hsv(shape):
    colour, pillow = (
        pytest.importorskip(name) for name in ('mmgpuaug.kernels.cpu.colour', 'PIL.Image')
    )
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    expected = pillow.fromarray(image[..., ::-1]).convert('HSV')
    assert np.array_equal(np.dstack(colour._pillow_hsv(image)), expected)


def test_the_cpu_kernels_hold_back_opencvs_threads_only_while_they_run():
    cv2 = pytest.importorskip('cv2')
    from mmgpuaug.kernels.cpu.threads import for_each

    before, during = cv2.getNumThreads(), []
    cv2.setNumThreads(3)
    try:
        for_each(lambda _: during.append(cv2.getNumThreads()), range(2))
        assert (during, cv2.getNumThreads()) == ([1, 1], 3)
    finally:
        cv2.setNumThreads(before if before > 1 else 0)


def test_a_paste_can_weigh_its_pieces(backend):
    rng = np.random.default_rng(0)
    arrays = list(rng.integers(256, size=(3, 9, 11, 3), dtype=np.uint8))
    plan, _ = plan_of(arrays, rng)
    pieces, corners = np.array([[0, 1, 2, -1], [1, 2, -1, -1]]), np.zeros((2, 4, 2), int)
    blends = {0: (WHOLE // 2, WHOLE // 8, 3 * WHOLE // 8, -WHOLE // 4)}
    plan.add(Paste(plan.sizes[:2], plan.pixel.fills(2), pieces, corners, blends=blends))
    weighed, mean = execute(backend, arrays, plan)
    a, b, c = np.array(arrays, dtype=float)
    assert np.array_equal(weighed, np.floor(a / 2 + b / 8 + 3 * c / 8 - 0.25).clip(0))
    assert np.array_equal(mean, (b + c) // 2)
