"""The ops of a batch become one Plan, which is a value, and whose stages belong to the recipe."""

import pickle
from dataclasses import is_dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import Config

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.compat import openmmlab
from mmgpuaug.kernels import Execution, select_kernels
from mmgpuaug.plan import Images, Pick, Plan, Stage
from mmgpuaug.plan.randomness import seed_globals

from ..support import CPU, noise, plan_for, stock
from .support import labelled, launches_of

STEPS = [
    dict(type='RandomResizedCrop', scale=20, backend='pillow'),
    dict(type='RandomFlip', prob=0.5),
    dict(type='RandAugment', policies='timm_increasing', num_policies=2, magnitude_level=9),
    dict(type='RandomErasing', mode='rand'),
    dict(type='ColorJitter', brightness=0.4, hue=0.1),
    dict(type='RandomCrop', crop_size=12, padding=2),
    dict(type='Letterbox', size=18),
]
ARRAYS = [noise(20 + i, 31 - i, 3, seed=i) for i in range(6)]
IMAGES, ROWS = Images.from_arrays(ARRAYS), np.arange(6)
HEAVY = 'swin_transformer/swin-tiny_16xb64_in1k.py'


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
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.integers(0, 99))
def test_a_plan_can_be_sent_run_twice_and_cut(steps, seed):
    whole = plan_for(steps, ARRAYS, seed)
    assert {type(leaf) for leaf in leaves(whole)} <= {np.ndarray, int, str, bool, type(None)}
    expected = pixels(whole)
    assert pixels(whole) == pixels(pickle.loads(pickle.dumps(whole))) == expected
    assert pixels(whole.take(ROWS[2:5]), IMAGES.take(ROWS[2:5])) == expected[2:5]


def shipped(name):
    cfg = Config.fromfile(openmmlab.stock_folder('configs') / name)
    return cfg, cfg.train_dataloader.dataset.pipeline[1:-1]


def kinds_of(plan):
    """A Pick launches nothing."""
    return tuple(type(op) for op in plan.stages if not isinstance(op, Pick))


def own_seed(results):
    """A sample then draws the same wherever it stands in its batch."""
    seed_globals(results['seed'])
    return results


@pytest.mark.parametrize(
    'name, most',
    [
        (HEAVY, 8),
        ('simclr/simclr_resnet50_8xb32-coslr-200e_in1k.py', 12),
        ('swav/swav_resnet50_8xb32-mcrop-coslr-200e_in1k-224px-96px.py', 13),
        ('mocov3/mocov3_resnet50_8xb512-amp-coslr-100e_in1k.py', 14),
    ],
    ids=['heavy', 'SimCLR', 'SwAV', 'MoCo v3'],
)
def test_the_stages_do_not_depend_on_the_order_of_arrival(name, most):
    steps, rng = [own_seed, *shipped(name)[1]], np.random.default_rng(0)
    orders = [rng.permutation(96).tolist() for _ in range(3)] + [range(100, 196)]
    plans = [plan_for(steps, [dict(img=ARRAYS[0], seed=k) for k in order]) for order in orders]
    (kinds,) = set(map(kinds_of, plans))
    assert len(kinds) == most
    few = plan_for(steps, [dict(img=ARRAYS[0], seed=k) for k in range(3)])
    assert len(kinds_of(few)) <= most


def test_the_heavy_recipe_takes_at_most_14_launches():
    cfg, steps = shipped(HEAVY)
    options = dict(cfg.data_preprocessor, batch_augments=cfg.model.train_cfg)
    counts = []
    for seed, size in enumerate((2, 8, 128, 256)):
        samples = labelled([ARRAYS[i % 6] for i in range(size)])
        launches = launches_of(steps, samples, seed, GpuDataPreprocessor(**options))
        counts.append(sum(name.endswith('_kernel') for name in launches))
    assert max(counts) == counts[-1] <= 14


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
    step = stock(config)
    again = eval(repr(step), {config['type']: type(step)})
    assert repr(vars(again)) == repr(vars(step))
