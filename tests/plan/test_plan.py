import numpy as np
import pytest

from mmgpuaug.plan import ColourKind, Images, Plan


def new_plan(n=4):
    return Plan(np.tile([40, 60], (n, 1)), 3, np.random.default_rng(0)), np.arange(n)


def kinds(plan):
    return [type(stage).__name__ for stage in plan.stages]


def test_neighbouring_geometry_is_one_resample():
    plan, every = new_plan()
    plan.turn(every)
    plan.crop(every, (1, 2), (30, 30))
    plan.scale(every, (20, 10))
    plan.flip(every, (False, True))
    plan.pad(every, 3, 4)
    plan.crop(every, (1, 1), (20, 12))
    assert kinds(plan) == ['Resample']
    assert plan.sizes.tolist() == [[20, 12]] * 4


def test_a_resample_holds_one_scaling_and_no_padding_before_it():
    plan, every = new_plan()
    plan.scale(every, (20, 20))
    plan.scale(every, (10, 10))
    plan.pad(every, 1, 1)
    plan.scale(every, (8, 8))
    assert kinds(plan) == ['Resample'] * 3


@pytest.mark.parametrize('owner', range(4))
def test_branches_share_stages_whatever_was_drawn(owner):
    plan, every = new_plan()
    steps = [
        lambda index: plan.table(index, 0),
        lambda index: plan.warp(index, np.eye(2, 3)),
        lambda index: plan.adjust(index, ColourKind.EQUALIZE),
        lambda index: plan.warp(index, np.eye(2, 3)),
    ]
    for number, step in plan.branches(enumerate(steps)):
        step(every if number == owner else every[:0])
    assert kinds(plan) == ['Colour', 'Warp']


def test_a_crop_outside_the_image_is_refused():
    plan, every = new_plan()
    with pytest.raises(ValueError, match='pad before'):
        plan.crop(every, (30, 0), (11, 5))


def test_exif_views_are_the_eight_symmetries():
    image = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    views = Images.from_arrays([image] * 8).oriented(np.arange(1, 9))
    expected = [
        image, image[:, ::-1], image[::-1, ::-1], image[::-1], image.swapaxes(0, 1),
        np.rot90(image, -1), np.rot90(image, -1)[::-1], np.rot90(image),
    ]  # fmt: skip
    for i, wanted in enumerate(expected):
        assert np.array_equal(views.arrays()[i], wanted)
        assert np.array_equal(views.tensor(i), wanted)
