"""A user's own step that plans for a batch, with each method of the Plan."""

import cv2
import mmcv
import numpy as np
import pytest
from mmengine.registry import TRANSFORMS

from mmgpuaug import Border, ColourKind, DeviceTransform, Interp, UsageError, to_source

from ..support import error, images_of, noise, photos, run, stock, with_stock
from .support import assert_as_stock, labelled, recorded, through_loader

FLIP = dict(type='RandomFlip', prob=0.5)
TILT = cv2.getRotationMatrix2D((9, 7), 20, 1)


@TRANSFORMS.register_module()
class UsersGamma(DeviceTransform):
    def __init__(self, spread=0.3):
        self.spread = spread

    def plan(self, plan, index):
        gamma = np.exp(plan.rng.uniform(-self.spread, self.spread, (len(index), 1, 1)))
        plan.table(index, np.rint(255 * (np.arange(256) / 255) ** gamma))


@TRANSFORMS.register_module()
class Halve(DeviceTransform):
    random = False

    def plan(self, plan, index):
        plan.table(index, np.arange(256) // 2)


class Planner(DeviceTransform):
    def __init__(self, function):
        self.function = function

    def plan(self, plan, index):
        self.function(plan, index)

    def uniform_size(self, before):
        """Steps that were written for 0.2.0 may have it."""
        return True


def painted(image):
    image = image.copy()
    image[2:7, 3:9] = 1, 2, 3
    return image


def in_branches(plan, index):
    for axes, part in plan.branches([((True, False), index[::2]), ((True, False), index[1::2])]):
        plan.flip(part, axes)


def stock_steps(plan, index):
    configs = dict(type='mmgpuaug.Letterbox', size=(12, 9)), dict(type='Invert', prob=1.0)
    plan.apply([*map(stock, configs), Halve()], index)


METHODS = {
    'crop': (lambda p, i: p.crop(i, (2, 3), (9, 8)), lambda a: a[2:11, 3:11], 0),
    'scale': (lambda p, i: p.scale(i, (9, 30), Interp.CV2_BICUBIC), lambda a: mmcv.imresize(a, (30, 9), interpolation='bicubic'), 0.5),
    'flip': (lambda p, i: p.flip(i, (False, True)), lambda a: a[:, ::-1], 0),
    'turn': (lambda p, i: p.turn(i, clockwise=False), np.rot90, 0),
    'pad': (lambda p, i: p.pad(i, (1, 2), (3, 4), border=Border.REFLECT), lambda a: np.pad(a, ((1, 3), (2, 4), (0, 0)), 'reflect'), 0),
    'warp': (lambda p, i: p.warp(i, TILT, colour=(1, 2, 3)), lambda a: cv2.warpAffine(a, TILT, (24, 18), borderValue=(1, 2, 3)), 0.2),
    'table': (lambda p, i: p.table(i, np.arange(256) * 1.5 - 30), lambda a: np.floor(a * 1.5 - 30).clip(0, 255), 0),
    'mix_channels': (lambda p, i: p.mix_channels(i, [[0, 1, 0, 0.5], [0, 0, 1, 0.5], [1, 0, 0, 0.5]]), lambda a: a[..., [1, 2, 0]], 0),
    'grey': (lambda p, i: p.grey(i, (0.5, 0.25, 0.25)), lambda a: np.dstack([a.astype(int) @ (2, 1, 1) // 4] * 3), 0),
    'adjust': (lambda p, i: p.adjust(i, ColourKind.AUTOCONTRAST), mmcv.auto_contrast, 0),
    'filter': (lambda p, i: p.filter(i, 1, reflect=True), lambda a: cv2.blur(a, (3, 3)), 0.2),
    'fill': (lambda p, i: p.fill(i, (2, 3), (5, 6), (1, 2, 3)), painted, 0),
    'narrow': (lambda p, i: p.narrow(i), lambda a: a[..., :1], 0),
    'call': (lambda p, i: p.call(i, lambda pixels: 255 - pixels), lambda a: 255 - a, 0),
    'branches': (in_branches, lambda a: a[::-1], 0),
    'apply': (stock_steps, lambda a: (255 - mmcv.imresize(a, (12, 9))) // 2, 0.5),
}  # fmt: skip


@pytest.fixture(scope='module')
def images(data):
    return [image[:18, :24].copy() for image in photos(data, 2, shrink=6)]


@pytest.mark.parametrize('name', METHODS)
def test_each_method_of_the_plan(name, backend, images):
    function, oracle, bound = METHODS[name]
    steps = [dict(FLIP, prob=1.0), Planner(function), dict(FLIP, prob=1.0, direction='vertical')]
    ours = images_of(through_loader(steps, images, backend))
    for own, image in zip(ours, images, strict=True):
        assert error(own, oracle(image[:, ::-1].copy())[::-1]) <= bound


@pytest.mark.parametrize('name', METHODS)
def test_each_method_in_the_explicit_form_and_on_one_image(name, images):
    function, oracle, bound = METHODS[name]
    alone = np.atleast_3d(Planner(function)(dict(img=images[0]))['img'])
    for own in (images_of(run([Planner(function)], images))[0], alone):
        assert error(own, oracle(images[0])) <= bound


@pytest.mark.parametrize('workers', [0, 1])
def test_it_gets_the_whole_batch_and_the_steps_round_it_keep_their_draws(data, workers):
    sizes = []
    count = Planner(lambda plan, index: sizes.append(len(index)))
    steps = [dict(type='RandomResizedCrop', scale=16), Halve(), count, FLIP]
    ours, theirs, rows = recorded(steps, labelled(photos(data, 8, shrink=4)), workers=workers)
    assert_as_stock(ours, theirs, 0.5)
    assert [row.runs for row in rows] == ['device', *['training process'] * 2, 'device']
    assert sizes == [8] + [1] * 8


def test_its_draws_follow_the_seed_and_differ_between_images():
    steps, image = [dict(type='Resize', scale=8), dict(type='UsersGamma')], noise(9, 9, 3)
    first, again, other = (
        np.array(images_of(through_loader(steps, [image] * 4, seed=seed))) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert len(np.unique(first, axis=0)) == 4


@pytest.mark.parametrize('make', [run, through_loader])
def test_it_works_inside_a_policy(backend, make):
    image = noise(6, 7, 3)
    policy = dict(
        type='RandAugment', policies=[dict(type='Halve')], num_policies=2, magnitude_level=1
    )
    result = make([dict(type='Halve'), policy], [image], backend)
    assert np.array_equal(images_of(result)[0], image // 8)


def test_only_the_images_that_drew_it_get_it():
    steps = [dict(type='RandomApply', transforms=[dict(type='Halve')]), FLIP]
    ours, theirs = with_stock(steps, [noise(6, 7, 3)] * 16)
    assert_as_stock(ours, theirs, 0)
    assert {image.max() > 127 for image in images_of(ours)} == {False, True}


def test_what_it_may_ask_of_the_batch():
    seen = {}

    def look(plan, index):
        seen.update(
            labels=[sample.gt_label.item() for sample in plan.samples],
            values=plan.values('tilt', index).tolist(),
            name=plan.describe(1),
            facts=(len(plan), plan.sizes.tolist(), plan.channels, plan.pixel.dtype),
            targets=plan.target_keys,
            history=plan.history and [type(step).__name__ for step in plan.history],
        )

    samples = [
        dict(img=noise(6, 7, 3), gt_label=k + 3, tilt=k / 2, gt_seg_map=noise(6, 7))
        for k in range(2)
    ]
    through_loader([dict(type='Resize', scale=(5, 4)), Planner(look)], samples)
    assert seen == dict(
        labels=[3, 4],
        values=[[0], [0.5]],
        name='sample 1',
        facts=(2, [[4, 5]] * 2, 3, 'uint8'),
        targets=['gt_seg_map'],
        history=['Resize'],
    )
    through_loader([FLIP, Planner(look)], samples)
    assert seen['history'] is None


def test_targets_and_the_matrix_follow_its_geometry():
    def move(plan, index):
        plan.crop(index, (2, 4), (14, 18))
        plan.turn(index)
        plan.pad(index, (1, 0), (0, 2))

    mask, box = np.zeros((18, 24), np.uint8), np.float32([[8, 5, 13, 11]])
    mask[5:11, 8:13] = 1
    source = dict(img=np.dstack([mask] * 3), gt_seg_map=mask, gt_bboxes=box)
    pack = dict(type='PackInputs', algorithm_keys=['gt_seg_map', 'gt_bboxes'])
    result = through_loader([FLIP, Planner(move), FLIP], [source] * 6, pack=pack)
    for image, sample in zip(images_of(result), result['data_samples'], strict=True):
        assert image.shape == (19, 16, 3) and np.array_equal(image[..., 0], sample.gt_seg_map == 1)
        assert np.allclose(to_source(sample, boxes=sample.gt_bboxes), box)


def test_mistakes_are_named():
    images = [noise(8, 8, 3)] * 3
    with pytest.raises(ValueError, match='one per image'):
        through_loader([Planner(lambda p, i: p.table(i, np.zeros((3, 256))))], images)
    normalise = stock(dict(type='Normalize', mean=[0] * 3, std=[1] * 3))
    with pytest.raises(UsageError, match='Normalize needs the pixels'):
        through_loader([Planner(lambda p, i: p.apply([normalise], i))], images)
