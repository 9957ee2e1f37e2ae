"""A Plan is a value, and a step's draws do not depend on where or with what it is planned."""

import pickle
from collections import Counter
from dataclasses import is_dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmgpuaug.feed.steps import build_step

from mmgpuaug.kernels import Execution, select_kernels
from mmgpuaug.plan import Facts, Images, Key, Plan, Stage
from mmgpuaug.transforms import TWINS, Track, make_plan

from ..support import CPU, noise, stock
from .test_common import CASES

STEPS = [
    build_step(config)
    for config in (
        dict(type='RandomResizedCrop', scale=20, backend='pillow'),
        dict(type='RandomFlip', prob=0.5),
        dict(type='RandAugment', policies='timm_increasing', num_policies=2, magnitude_level=9),
        dict(type='RandomErasing', mode='rand'),
        dict(type='ColorJitter', brightness=0.4, hue=0.1),
        dict(type='RandomCrop', crop_size=12, padding=2),
        dict(type='Letterbox', size=18),
    )
]
ARRAYS = [noise(20 + i, 31 - i, 3, seed=i) for i in range(6)]
IMAGES = Images.from_arrays(ARRAYS)
FACTS, ROWS = Facts(IMAGES.sizes), np.arange(6)


def pixels(plan, images=IMAGES):
    result = Execution(select_kernels(*CPU), images).follow(plan).result()
    return [image.tolist() for image in result.arrays()]


def leaves(value):
    if isinstance(value, Plan | Stage) or is_dataclass(value):
        value = list(vars(value).values())
    return (
        [x for item in value for x in leaves(item)] if isinstance(value, list | tuple) else [value]
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.integers(0, 4), st.integers(0, 99))
def test_a_plan_can_be_sent_run_twice_cut_and_continued(steps, stop, batch):
    key, stop = Key(batch=batch), min(stop, len(steps))
    whole = make_plan([Track('a', steps, ROWS)], FACTS, key)
    assert {type(leaf) for leaf in leaves(whole)} <= {
        np.ndarray,
        int,
        str,
        bool,
        Counter,
        dict,
        type(None),
    }
    expected = pixels(whole)
    assert pixels(whole) == pixels(pickle.loads(pickle.dumps(whole))) == expected
    assert pixels(whole.take(ROWS[2:5]), IMAGES.take(ROWS[2:5])) == expected[2:5]

    begun = make_plan([Track('a', steps[:stop], ROWS)], FACTS, key)
    before = pickle.dumps(begun)
    assert pixels(make_plan([Track('a', steps, ROWS, stop)], FACTS, key, begun)) == expected
    assert pickle.dumps(begun) == before


def test_a_steps_draws_do_not_depend_on_what_the_others_drew():
    flip, facts = STEPS[1], Facts(np.full((64, 2), 30))

    def flips(before, name='a', beside=()):
        tracks = [*beside, Track(name, [before, flip], np.arange(32))]
        return make_plan(tracks, facts, Key()).flips[:32].tolist()

    other = Track('0', STEPS[:4], np.arange(32, 64))
    assert flips(STEPS[0]) == flips(STEPS[2]) == flips(STEPS[6], beside=[other])
    assert flips(STEPS[0]) != flips(STEPS[0], name='b')
    assert any(flips(flip)), 'two uses of one step would undo each other if they shared a stream'


@pytest.mark.parametrize('one', CASES, ids=lambda one: one.config['type'])
def test_every_twin_plans_on_a_plain_plan_and_shows_its_arguments(one):
    step, plan = build_step(one.config), Plan(IMAGES.sizes, 3, np.random.default_rng(0))
    step.plan(plan, ROWS)
    assert [np.shape(image)[:2] for image in pixels(plan)] == list(map(tuple, plan.sizes))
    theirs = stock(one.config)
    shown = [key for key in one.config if key != 'type' and hasattr(theirs, key)]
    assert repr(step).startswith(f'{one.config["type"]}(')
    assert [key for key in shown if key not in repr(step)] in ([], ['hparams'])


def test_help_on_a_twin_says_what_it_does():
    summaries = {vars(twin)['__doc__'].splitlines()[0] for twin in TWINS.values()}
    assert len(summaries) == len(set(TWINS.values()))


@pytest.mark.parametrize(
    'config',
    [
        dict(type='Letterbox', size=(8, 6), position='top', pad_val=3),
        dict(type='CropWindow', size=4, anchor=(1, 2), align='left'),
        dict(type='RandomBatchResize', sizes=[(8, 6)]),
        dict(type='RotateToPortrait', clockwise=False),
    ],
)
def test_the_repr_of_a_step_of_ours_builds_the_same_step(config):
    step = build_step(config)
    again = eval(repr(step), {config['type']: type(step)})
    assert again.signature() == step.signature()
