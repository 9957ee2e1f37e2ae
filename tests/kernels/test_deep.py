"""The kernel sets on 16-bit, float and many-channel images, and rescale and CLAHE."""

import numpy as np
import pytest
import torch

from mmgpuaug.kernels import select, select_kernels
from mmgpuaug.kernels.reference import ReferenceKernels
from mmgpuaug.plan import (
    PALETTE_SIZE,
    Border,
    Clahe,
    Finish,
    Images,
    Interp,
    Mix,
    Paste,
    Pixel,
    Plan,
    Rescale,
)

from .test_primitives import CPU, execute

PIXELS = [Pixel('uint16', 1), Pixel('uint16', 4), Pixel('float32', 3), Pixel('float32', 16), Pixel('uint8', 2), Pixel('uint16', 7)]  # fmt: skip
TOPS = dict(uint8=255, uint16=65535, float32=1)
each_pixel = pytest.mark.parametrize('pixel', PIXELS, ids=lambda p: f'{p.dtype}x{p.channels}')


def images_and_plan(pixel, sizes=((1, 1), (13, 22), (19, 9))):
    """Noise, on which the least shift of a position shows."""
    rng = np.random.default_rng(0)
    arrays = [pixel.saturated(rng.random((*size, pixel.channels)) * TOPS[pixel.dtype]) for size in sizes]  # fmt: skip
    return arrays, Plan(Images.from_arrays(arrays).sizes, pixel, rng), np.arange(len(sizes))


@each_pixel
def test_copies_keep_every_bit(backend, pixel):
    arrays, plan, every = images_and_plan(pixel, [(13, 22), (19, 9)])
    if pixel.dtype == 'float32':
        arrays[0][5, 5], arrays[0][6, 5], arrays[1][5, 5] = np.nan, np.inf, -1e30
    fill = pixel.saturated(np.linspace(0.2, 0.9, pixel.channels) * TOPS[pixel.dtype])
    plan.turn(every)
    plan.pad(every, 2, 1, fill)
    plan.crop(every, 1, (11, 10))
    plan.scale(every, (11, 10), Interp.CV2_LANCZOS)
    plan.pad(every, 0, 3, border=Border.REFLECT)
    plan.warp(every, [[1, 0, 1], [0, 1, 0]], Interp.CV2_NEAREST, fill)
    plan.fill(every, (0, 4), (2, 3), fill[::-1])
    for ours, image in zip(execute(backend, arrays, plan), arrays, strict=True):
        framed = np.tile(fill, (image.shape[1] + 3, image.shape[0] + 3, 1))
        framed[2:-1, 2:-1] = np.rot90(image, -1)
        expected = np.roll(np.pad(framed[1:12, 1:11], [(0, 3), (0, 3), (0, 0)], 'reflect'), 1, axis=1)  # fmt: skip
        expected[:, 0], expected[:2, 4:7] = fill, fill[::-1]
        np.testing.assert_array_equal(ours, expected)


@each_pixel
def test_filters_agree_with_the_reference(backend, pixel):
    if backend == ('reference', CPU):
        pytest.skip('this is the reference')
    scalings, warps = list(Interp)[:-1], (Interp.CV2_BILINEAR, Interp.CV2_BICUBIC)
    arrays, plan, every = images_and_plan(pixel, [(1, 1), *[(13, 22)] * (len(scalings) + 4)])
    top = TOPS[pixel.dtype]
    for row, interp in plan.branches(enumerate([Interp.CV2_BICUBIC, *scalings])):
        plan.scale(every[[row]], (9, 14 if interp == Interp.CV2_AREA else 29), interp)
    plan.scale(every[[-4]], (20, 15), Interp.CV2_AREA)
    for row, interp in plan.branches(enumerate(warps, -3)):
        plan.warp(every[[row]], [[0.9, 0.2, 1], [0.1, 1, -2]], interp, top // 3)
    noise = np.random.default_rng(1).random((pixel.channels, PALETTE_SIZE)) * top
    plan.fill(every[[-1]], 2, 9, palette=pixel.saturated(noise))
    pairs = zip(*(execute(one, arrays, plan) for one in (backend, ('reference', CPU))), strict=True)
    for row, (ours, theirs) in enumerate(pairs):
        assert np.abs(ours - theirs).max() <= (2e-5 if top == 1 else 2), row


@each_pixel
@pytest.mark.parametrize('weight', [1, 0.3])
def test_finish_takes_the_values_as_they_are(backend, pixel, weight):
    arrays, plan, _ = images_and_plan(pixel, [(5, 7), (4, 7)])
    if pixel.dtype == 'float32' and weight == 1:
        arrays[0][0, 0], arrays[0][4, 6] = np.nan, np.inf
    gain, bias = np.linspace(1, 2, pixel.channels), np.linspace(-3, 3, pixel.channels)
    mix = Mix(np.array([1, 0]), np.full(2, weight), np.tile([1, 1, 3, 4], (2, 1)), np.ones(2))
    plain = np.full((2, 5, 7, pixel.channels), 9.0)
    for place, image in zip(plain, arrays, strict=True):
        place[: len(image)] = (image[..., ::-1] if pixel.channels == 3 else image) * gain + bias
    expected = weight * plain + (1 - weight) * plain[::-1] if weight < 1 else plain.copy()
    expected[:, 1:3, 1:4] = plain[::-1, 1:3, 1:4]
    ours = execute(backend, arrays, plan, Finish((5, 7), gain, bias, 9, mix))
    np.testing.assert_allclose(ours.permute(0, 2, 3, 1), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize('per_channel', [False, True])
@pytest.mark.parametrize('dtype', TOPS)
def test_percentiles_are_numpys(backend, dtype, per_channel):
    arrays, plan, _ = images_and_plan(Pixel(dtype, 2), [(1, 1), (23, 22), (4, 4)])
    if dtype == 'float32':
        arrays[1] = (arrays[1] - 0.4) * np.float32([1e4, 1e-3])
        arrays[1][0, :3, 0] = np.nan, np.inf, -np.inf
    active = np.array([True, True, False])
    plan.stages = [Rescale(active, [[2.5, 90]], (-1, 1), 'float32', False, True, per_channel)]
    single, ours, untouched = execute(backend, arrays, plan)
    finite = np.where(np.isfinite(arrays[1]), arrays[1].astype(float), np.nan)
    low, high = np.nanpercentile(finite, [2.5, 90], axis=(0, 1) if per_channel else None)
    np.testing.assert_allclose(ours, (arrays[1] - low) / (high - low) * 2 - 1, atol=2e-6)
    np.testing.assert_array_equal(untouched, arrays[2])
    assert not per_channel or (single == -1).all()


@pytest.mark.parametrize('dtype', TOPS)
def test_a_window_for_each_channel_is_clipped_and_rounded(backend, dtype):
    arrays = [np.float32([[[np.nan, 0], [-5, 1.26], [0.3, 1.9], [9, 9]]])]
    plan = Plan(np.array([[1, 4]]), Pixel('float32', 2), np.random.default_rng())
    plan.stages = [Rescale(np.array([True]), [[0, 1], [1, 2]], (110, 10), dtype)]
    expected = [[[np.nan if dtype == 'float32' else 0, 110], [110, 84], [80, 20], [10, 10]]]
    np.testing.assert_allclose(execute(backend, arrays, plan)[0], expected, atol=1e-4)


@pytest.mark.parametrize('pixel, limit', [(Pixel('uint8', 1), 2), (Pixel('uint8', 2), 0), (Pixel('uint16', 1), 2), (Pixel('uint16', 2), 9000), (Pixel(), 4)])  # fmt: skip
def test_clahe_is_opencvs(backend, pixel, limit):
    cv2 = pytest.importorskip('cv2')
    arrays, plan, _ = images_and_plan(pixel, [(60, 45), (64, 47), (1, 2), (5, 5)])
    arrays = [image // 8 + image[:1] // 2 for image in arrays]  # so that bins pass the limit
    plan.stages = [Clahe(np.arange(4) < 3, limit, (2, 3), pixel == Pixel())]
    *results, untouched = execute(backend, arrays, plan)
    equalise = cv2.createCLAHE(limit, (3, 2)).apply
    for ours, image in zip(results, arrays, strict=False):
        if pixel == Pixel():
            lab = cv2.cvtColor(image, cv2.COLOR_BGR2Lab)
            lab[..., 0] = equalise(lab[..., 0])
            error = np.abs(ours - cv2.cvtColor(lab, cv2.COLOR_Lab2BGR))
            assert error.max() <= 3 and (error.mean() <= 0.2 or error.size < 10)
        else:
            error = np.abs(ours - np.dstack([equalise(plane) for plane in cv2.split(image)]))
            assert error.max() <= 1 and error.mean() <= 0.01
    np.testing.assert_array_equal(untouched, arrays[3])


def test_the_deep_kernels_pass_their_own_check(backend):
    assert type(select_kernels(*backend, deep=True)) is type(select_kernels(*backend))


@pytest.mark.slow
def test_wrong_deep_kernels_fall_back_alone_with_one_warning(monkeypatch):
    triton = pytest.importorskip('mmgpuaug.kernels.triton')
    monkeypatch.setattr(triton.TritonKernels, 'clahe', lambda *_: None)
    monkeypatch.setattr(select, 'triton_problem', select.triton_problem.__wrapped__)
    monkeypatch.setattr(select, 'checked_deep', select.functools.cache(select.checked_deep.__wrapped__))  # fmt: skip
    with pytest.warns(UserWarning, match='nor for CLAHE.*differ from the reference') as caught:
        chosen = [type(select_kernels('triton', torch.device('cpu'), deep)) for deep in (True, True, False)]  # fmt: skip
    assert chosen == [ReferenceKernels, ReferenceKernels, triton.TritonKernels] and len(caught) == 1


def test_a_stencilled_piece_hides_the_others_only_where_its_bits_are_set(backend):
    arrays, plan, _ = images_and_plan(Pixel(), [(13, 22), (13, 22), (7, 11), (5, 17)])
    rng = np.random.default_rng(1)
    stencils = {k: rng.random(arrays[k].shape[:2]) < 0.5 for k in (2, 3)}
    pieces, corners = np.array([[0, 1, 2, -1], [3, -1, -1, -1]]), np.zeros((2, 4, 2), int)
    corners[0, 2], corners[1, 0], fill = (4, 9), (8, 3), np.full((2, 4), 77, np.uint8)
    bits = {k: np.packbits(one, axis=1) for k, one in stencils.items()}
    plan.add(Paste(plan.sizes[:2], fill, pieces, corners, bits))
    first = ((arrays[0].astype(int) + arrays[1]) // 2).astype(np.uint8)
    second = np.full_like(first, 77)
    np.copyto(first[4:11, 9:20], arrays[2], where=stencils[2][..., None])
    np.copyto(second[8:13, 3:20], arrays[3], where=stencils[3][..., None])
    for ours, expected in zip(execute(backend, arrays, plan), (first, second), strict=True):
        np.testing.assert_array_equal(ours, expected)
