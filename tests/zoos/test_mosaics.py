"""The ops of mmseg and mmdet on every kernel set, against NumPy and OpenCV alone."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from mmgpuaug.errors import UnlikeImagesError
from mmgpuaug.files import Loaded
from mmgpuaug.kernels import Execution, select_kernels
from mmgpuaug.kernels.memory import upload
from mmgpuaug.lazy import LazyImage, ReadOptions
from mmgpuaug.lazy.bases import Source
from mmgpuaug.lazy.making import Planned, executed
from mmgpuaug.lazy.ops import from_histogram
from mmgpuaug.lazy.run import host_kernels
from mmgpuaug.plan import Border, ColourKind, Finish, Images, Interp, Pixel, Plan, Tint

from ..fake_cuda import CUDA, fake_cuda
from ..kernels.test_primitives import execute, smooth_images
from ..support import error, noise


def planned(images):
    """Their distinct sources, and their Plan."""
    found = Planned([images], ReadOptions())
    return [root.loaded.image for root in found.roots], found.plans[0]


def made(backend, images):
    return execute(backend, *planned(images))


def collage(rng, sources, depth):
    """A random chain of crops, flips, pads and pastes, as a lazy image and as an array."""
    if depth == 0 or rng.random() < 0.2:
        lazy, array = sources[rng.integers(len(sources))]
    else:
        parts = [collage(rng, sources, depth - 1) for _ in range(rng.integers(5))]
        corners, fill = rng.integers(4, size=(len(parts), 2)), rng.integers(256, size=3)
        size = np.max(
            [(1, 1), *(at + one.size for (one, _), at in zip(parts, corners, strict=True))], axis=0
        )
        total, count = np.zeros((*size, 3), int), np.zeros((*size, 1), int)
        for (_, piece), (top, left) in zip(parts, corners, strict=True):
            place = np.s_[top : top + len(piece), left : left + piece.shape[1]]
            total[place] += piece
            count[place] += 1
        pieces = [(one, *at) for (one, _), at in zip(parts, corners, strict=True)]
        lazy = LazyImage.pasted(pieces, size, fill)
        array = np.where(count, total // count.clip(1), fill)
    window = tuple(slice(rng.integers(side), None, rng.choice([1, -1])) for side in lazy.size)
    lazy, array, extra = lazy[window], array[window], rng.integers(3)
    array = np.pad(array, [(0, extra), (0, extra), (0, 0)], constant_values=7)
    return lazy.padded((0, 0), (extra, extra), (7, 7, 7)), array


@pytest.mark.parametrize('seed', range(3))
def test_pastes_within_pastes_are_exact(backend, seed):
    rng = np.random.default_rng(seed)
    arrays = [noise(*rng.integers(1, 20, 2), 3, seed=k) for k in range(4)]
    sources = [(LazyImage.of(array), array) for array in arrays]
    lazy, expected = zip(*(collage(rng, sources, 2) for _ in range(3)), strict=True)
    for ours, theirs in zip(made(backend, lazy), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def any_op(rng, image):
    size, kind = np.array(image.size), rng.integers(7)
    interp = Interp(rng.integers(Interp.CV2_AREA + 1))
    if kind == 0:
        return image.resized(size * rng.uniform(0.3, 2.5, 2), interp)
    if kind == 1:
        matrix = cv2.getRotationMatrix2D((9, 9), rng.uniform(-40, 40), rng.uniform(0.6, 3))
        return image.warped(matrix, Interp(rng.choice([0, 2, 3])), (5, 6, 7), (30, 40))
    if kind == 2:
        return image.padded(*rng.integers(20, size=(2, 2)), (1, 2, 3), Border(rng.integers(4)))
    if kind == 3:
        return image.flipped(*map(bool, rng.integers(2, size=2)))
    if kind == 4 and rng.random() < 0.3:
        return image.then(from_histogram, (ColourKind.EQUALIZE,))
    corner = rng.integers(size)
    return image.cropped(*corner.tolist(), *(rng.integers(size - corner) + 1).tolist())


def mosaic_with_ops(rng, read, depth=2):
    if depth == 0:
        source = Source(Loaded(noise(*rng.integers(20, 60, 2), 3, seed=rng.integers(99))), read)
        image = LazyImage(source, source.size, source.pixel)
    else:
        parts = [mosaic_with_ops(rng, read, rng.integers(depth)) for _ in range(rng.integers(1, 5))]
        pieces = [(part, *rng.integers(70, size=2).tolist()) for part in parts]
        size = np.max([np.add(part.size, at) for part, *at in pieces], axis=0)
        stencil = rng.random(parts[-1].size) < 0.5 if rng.random() < 0.3 else None
        image = LazyImage.pasted(pieces, size, 114, stencil)
    for _ in range(rng.integers(4)):
        image = any_op(rng, image)
    return image


def test_leaving_out_what_is_not_shown_changes_no_pixel():
    sent = {True: 0, False: 0}
    for seed in range(150):
        results = []
        for windows in sent:
            read = ReadOptions(windows=windows)
            image = mosaic_with_ops(np.random.default_rng(seed), read)
            sent[windows] += Planned([[image]], read).reading.nbytes
            results.append(executed([image], host_kernels).result().arrays()[0].copy())
        np.testing.assert_array_equal(*results, err_msg=f'seed {seed}')
    assert sent[True] < 0.7 * sent[False], sent


def test_a_scaled_source_that_several_mosaics_use_is_sent_once():
    piece = LazyImage.of(noise(9, 9, 3)).resized((16, 16))
    images = [LazyImage.pasted([(piece, 0, k)], (16, 20)) for k in range(3)]
    assert len(planned(images)[0]) == 1


def test_tables_of_hue_saturation_and_value(backend):
    """OpenCV rounds the last pixels of a row, which fill no vector, and truncates the others."""
    image, levels = noise(15, 64, 3), np.arange(256)
    tables = np.uint8([(levels + 77) % 180, (levels + 30).clip(0, 255), (levels - 30).clip(0)])
    ours, untouched = made(
        backend, [LazyImage.of(image).then(Plan.hsv_tables, (), tables), LazyImage.of(image)]
    )
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), tables.T[None].copy())
    assert error(ours, cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)) <= 0.2
    np.testing.assert_array_equal(untouched, image)


@pytest.mark.parametrize('shift, saturation, hue', [(-30, 1.4, -18), (20, 0.6, 18), (0, 1, 0)])
def test_a_tint_is_not_clipped(backend, shift, saturation, hue):
    image = noise(9, 20, 3)
    hsv = cv2.cvtColor((np.float32(image) + shift) * np.float32(1.3), cv2.COLOR_BGR2HSV)
    hsv[..., 0], hsv[..., 1] = (hsv[..., 0] + hue) % 360, hsv[..., 1] * saturation
    hsv[..., 1] = hsv[..., 1].clip(0, 1) if saturation > 1 else hsv[..., 1]
    theirs = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[..., [2, 0, 1]] * 0.9
    plan, amounts = Plan(np.array([(9, 20)]), 3), (shift, 1.3, saturation, hue, 0.9, (2, 0, 1))
    plan.convert(np.arange(1), Tint(*(np.array([one]) for one in amounts)), Pixel('float32'))
    (ours,) = execute(backend, [image], plan)
    assert error(ours, theirs) <= 0.01 and ours.max() > 255


def test_a_warp_to_another_size(backend):
    images, matrix = (
        smooth_images(np.random.default_rng(0), 4, 3)[2:],
        [[1.2, 0.2, -3], [0.1, 0.8, 2]],
    )
    sizes, fill = [(50, 9), (7, 44)], (114, 9, 0)
    lazy = [
        LazyImage.of(image).warped(matrix, Interp.CV2_BILINEAR, fill, size)
        for image, size in zip(images, sizes, strict=True)
    ]
    for ours, image, size in zip(made(backend, lazy), images, sizes, strict=True):
        theirs = cv2.warpAffine(image, np.array(matrix), size[::-1], borderValue=fill)
        assert error(ours, theirs) <= 0.2


def test_a_mosaic_recipe_takes_a_fixed_few_launches():
    def sample(seed):
        tiles = [LazyImage.of(noise(20 + k, 30, 3, seed=seed)).resized((16, 16)) for k in range(5)]
        mosaic = LazyImage.pasted([(tiles[k], k // 2 * 16, k % 2 * 16) for k in range(4)], (32, 32))
        image = mosaic.resized((40, 40))[seed % 9 :, :: (-1) ** seed].but(at=(1,))[:16, :16]
        image = image.but(at=(2,)).then(Plan.hsv_tables, (), np.zeros((3, 256), np.uint8))
        return LazyImage.pasted([(image, 0, 0), (tiles[4], 0, 0)], (16, 16))

    def launches(count):
        arrays, plan = planned([sample(seed) for seed in range(count)])
        images = Images.from_arrays(arrays)
        with fake_cuda() as device:
            images = replace(images, data=upload(images.data, CUDA))
            execution = Execution(select_kernels('triton', CUDA, deep=True), images)
            execution.run(plan.stages).finish(Finish((16, 16), np.ones(3), np.zeros(3)))
        assert not (device.waits or device.downloads)
        return device.launches

    few = launches(2)
    assert few == launches(32) and few.count('paste_kernel') == 2 and len(few) <= 14, few


def test_unlike_images_do_not_share_a_batch():
    with pytest.raises(UnlikeImagesError):
        planned([LazyImage.of(noise(4, 4, 3)), LazyImage.of(noise(4, 4))])


def test_a_slice_that_is_no_crop_or_flip_is_taken_from_the_pixels():
    image = noise(4, 4, 3)
    np.testing.assert_array_equal(LazyImage.of(image)[::2, :], image[::2, :])
