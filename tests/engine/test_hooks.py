"""Code round the pipeline finds what it finds in stock: hooks, planners and tools."""

import contextlib
import re
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose
from mmengine.registry import TRANSFORMS
from mmpretrain.datasets import PackInputs, RandomResizedCrop
from mmpretrain.models.utils import ClsDataPreprocessor, Mixup, RandomBatchAugment
from mmpretrain.structures import DataSample
from torchvision.utils import make_grid

from mmgpuaug import DeviceTransform
from mmgpuaug.loader import Batch, PackedBatch

from ..support import (
    LOAD,
    NO_VALIDATION,
    PACK,
    Watch,
    are_equal,
    bright_crop,
    build,
    flower_config,
    hook,
    log_of,
)
from .test_runner import INVERT, RESIZE, assert_same_inputs

TWO_EPOCHS = {'train_cfg.max_epochs': 2}


def config(data, tmp_path, train=(RESIZE,), **options):
    changes = dict(NO_VALIDATION, samples=(16, 4))
    return flower_config(data, tmp_path, list(train), **{**changes, **options})


def waits(batch):
    """Whether its pixels are yet to be made. Asking makes none."""
    return isinstance(batch, Batch) and isinstance(batch.unmade()['inputs'], PackedBatch)


def as_in_stock(cfg, packed=True, **methods):
    """Trains by both routes with the hook. Returns our runner, and what our model received."""
    watches, kinds = (Watch(), Watch()), set()
    census = hook(before_train_iter=lambda _, batch: kinds.add(waits(batch)))
    ours = build(cfg, census, hook(**methods), watches[0])
    ours.train()
    build(cfg, hook(**methods), watches[1], stock_runner=True).train()
    assert_same_inputs(*(watch.inputs(True) for watch in watches))
    for a, b in zip(*(watch.samples(True) for watch in watches), strict=True):
        assert a.gt_label.tolist() == b.gt_label.tolist() and a.img_shape == b.img_shape
    assert packed is None or (kinds == {True}) == packed
    return ours, watches[0]


def steps_of(runner):
    return runner.train_dataloader.dataset.pipeline.transforms


@pytest.mark.parametrize(
    'workers, persistent, network, sizes',
    [
        (0, False, [], [32, 48, 64]),
        (2, False, [], [32, 48, 64]),
        (2, False, [bright_crop()], [32, 48, 64]),
        (1, True, [], [32, 32, 32]),  # stock's persistent workers never see an edit
        (1, True, [bright_crop()], [32, 32, 32]),
    ],
)
def test_a_hook_that_edits_a_step_each_epoch(data, tmp_path, workers, persistent, network, sizes):
    def grow(runner):
        crop = next(step for step in steps_of(runner) if isinstance(step, RandomResizedCrop))
        assert type(crop) is RandomResizedCrop
        crop.scale = (32 + 16 * runner.epoch,) * 2

    steps = [*network, dict(type='RandomResizedCrop', scale=16)]
    cfg = config(
        data, tmp_path, steps, workers=workers, samples=(8, 4), **{'train_cfg.max_epochs': 3}
    )
    cfg.train_dataloader.persistent_workers = persistent
    for stock_runner in (False,) if network else (False, True):
        watch = Watch()
        build(cfg, hook(before_train_epoch=grow), watch, stock_runner=stock_runner).train()
        assert [inputs.shape[-1] for inputs in watch.inputs(True)] == sizes


@TRANSFORMS.register_module()
class DarkLeftHalf(BaseTransform):
    def transform(self, results):
        results['img'] = results['img'].copy()
        results['img'][:, : results['scale'][0] // 2] = 0  # only stock's Resize writes this key
        return results


def edit(change):
    def before_train_epoch(runner):
        if runner.epoch == 1:
            change(runner.train_dataloader.dataset)
            runner.train_dataloader._iterator = None

    return before_train_epoch


EDITS = dict(
    add_a_stock_step=lambda d: d.pipeline.transforms.insert(-1, mmcv.RandomFlip(prob=1.0)),
    add_a_step_of_the_users=lambda d: d.pipeline.transforms.insert(-1, DarkLeftHalf()),
    remove_a_step=lambda d: d.pipeline.transforms.pop(1),
    give_an_argument_with_no_kernel=lambda d: vars(d.pipeline.transforms[2]).update(interpolation='box', backend='pillow'),
    replace_the_list=lambda d: setattr(d.pipeline, 'transforms', [d.pipeline.transforms[i] for i in (0, 2, 3)]),
    replace_the_pipeline=lambda d: setattr(d, 'pipeline', Compose([LOAD, dict(type='CenterCrop', crop_size=24), PACK])),
)  # fmt: skip


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('name', EDITS)
def test_a_hook_that_changes_the_pipeline(data, tmp_path, name, workers):
    cfg = config(data, tmp_path, [INVERT, RESIZE], workers=workers, samples=(8, 4), **TWO_EPOCHS)
    cfg.train_dataloader.persistent_workers = bool(workers)
    runner, _ = as_in_stock(cfg, before_train_epoch=edit(EDITS[name]))
    assert log_of(runner).count('where each step of train runs') == 2


def top_left(*arguments):
    assert isinstance(arguments[-1], np.ndarray)
    return 0, 0, 40, 50


def mirrored_corner(*arguments):
    results = arguments[-1]
    return {**results, 'img': results['img'][:32, 31::-1].copy(), 'img_shape': (32, 32)}


@pytest.mark.parametrize('on_the_class, workers', [(False, 1), (True, 0)])
@pytest.mark.parametrize('name, method', [('rand_crop_params', top_left), ('transform', mirrored_corner)])  # fmt: skip
def test_a_hook_that_replaces_a_method(data, tmp_path, name, method, on_the_class, workers):  # fmt: skip
    def patch(runner):
        owner = RandomResizedCrop if on_the_class else steps_of(runner)[1]
        patches.enter_context(mock.patch.object(owner, name, method))

    steps = [dict(type='RandomResizedCrop', scale=32), INVERT]
    cfg = config(data, tmp_path, steps, workers=workers, samples=(8, 4))
    with contextlib.ExitStack() as patches:
        runner, _ = as_in_stock(cfg, before_train_epoch=patch)
    table = (
        r'RandomResizedCrop +workers.*one of its methods has been replaced\ntrain +Invert +device'
    )
    assert re.search(table, log_of(runner))


def reversing(*arguments):
    inputs, scores = arguments[-2:]
    return inputs.flip(0), scores.flip(0).float()


def doubling(self, data, training=False, forward=ClsDataPreprocessor.forward):
    result = forward(self, data, training)
    return {**result, 'inputs': 2 * result['inputs']}


@pytest.mark.parametrize(
    'owner, name, method',
    [(Mixup, 'mix', reversing), (RandomBatchAugment, '__call__', reversing), (ClsDataPreprocessor, 'forward', doubling)],
)  # fmt: skip
def test_a_replaced_method_of_the_preprocessor_is_called(data, tmp_path, owner, name, method):
    cfg = config(data, tmp_path, samples=(8, 4))
    if name != 'forward':
        cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=1.0))
        cfg.data_preprocessor.num_classes = 5
    with mock.patch.object(owner, name, method):
        as_in_stock(cfg)


def test_a_hook_that_makes_the_images_float(data, tmp_path):
    change = edit(lambda dataset: setattr(dataset.pipeline.transforms[0], 'to_float32', True))
    as_in_stock(config(data, tmp_path, **TWO_EPOCHS), before_train_epoch=change)


def test_without_workers_an_edit_counts_from_the_next_batch(data, tmp_path):
    def change(runner, _):
        runner.train_dataloader.dataset.pipeline = Compose([LOAD, INVERT, RESIZE, PACK])

    as_in_stock(config(data, tmp_path), after_train_iter=change)


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('decode', ['worker', 'device'])
def test_a_hook_reads_stocks_batch(data, tmp_path, workers, decode):
    seen = []

    def read(_, batch):
        inputs, samples = batch['inputs'], batch['data_samples']
        assert (
            type(inputs) is torch.Tensor
            and type(samples) is list
            and type(samples[0]) is DataSample
        )
        facts = (
            inputs.shape,
            inputs.size(0),
            inputs.dtype,
            samples[0].img_shape[:2],
            samples[0].flip,
        )
        seen.append((facts, [inputs, make_grid(inputs)]))

    steps = [dict(type='CenterCrop', crop_size=(40, 32)), INVERT, dict(type='RandomFlip', prob=1.0)]
    cfg = config(data, tmp_path, steps, workers=workers, gpuaug=dict(decode=decode))
    as_in_stock(cfg, before_train_iter=read)
    for ours, theirs in zip(seen[:2], seen[2:], strict=True):
        assert ours[0] == theirs[0] and are_equal(ours[1], theirs[1])


def blank_a_corner(_, batch):
    batch['inputs'][1][:, :9, :9] = 0


def blank_through_numpy(_, batch):
    batch['inputs'][2].numpy()[0] = 0


def swap_an_image(_, batch):
    batch['inputs'][0] = batch['inputs'][3].flip(2)


def halve(_, batch):
    batch['inputs'] //= 2


def replace_the_inputs(_, batch):
    batch['inputs'] = batch['inputs'].float().roll(1, 0)


def edit_the_labels(_, batch):
    batch['data_samples'][0].gt_label += 1
    batch['data_samples'][0].gt_label %= 5
    batch['data_samples'][1] = DataSample(metainfo=dict(img_shape=(1, 1))).set_gt_label(4)


def drop_samples(_, batch):
    batch.update(inputs=batch['inputs'][:5], data_samples=batch['data_samples'][:5])


@pytest.mark.parametrize(
    'change',
    [blank_a_corner, blank_through_numpy, swap_an_image, halve, replace_the_inputs, edit_the_labels, drop_samples],
)  # fmt: skip
def test_a_hooks_edit_of_the_batch_reaches_the_model(data, tmp_path, change, either_device):
    as_in_stock(config(data, tmp_path, [RESIZE, INVERT], workers=1), before_train_iter=change)


def test_a_hook_gets_the_finished_batch_of_a_pipeline_with_a_network(data, tmp_path):
    before, after, watches = [], [], (Watch(), Watch())

    def read_and_edit(_, batch):
        before.append(batch['inputs'].float())
        batch['inputs'][0] = 200

    steps = [dict(type='Resize', scale=48), bright_crop(margin=0, resize_shape=48, cache=False), RESIZE]  # fmt: skip
    cfg = config(data, tmp_path, steps, workers=1, data_preprocessor=dict(_delete_=True))
    note = hook(after_train_iter=lambda _, batch: after.append(batch['inputs'].float()))
    build(cfg, hook(before_train_iter=read_and_edit), watches[0]).train()
    build(cfg, note, watches[1]).train()
    assert len(before) == 2
    for read, later, edited, plain in zip(before, after, *(w.inputs(True) for w in watches), strict=True):  # fmt: skip
        assert torch.equal(read, plain) and torch.equal(later, plain)
        assert (edited[0] == 200).all() and torch.equal(edited[1:], plain[1:])


@TRANSFORMS.register_module()
class DarkerEachStep(DeviceTransform):
    def __init__(self):
        self.iteration = lambda: 0  # no worker may need it: it cannot be pickled

    def plan(self, plan, index):
        plan.table(index, np.minimum(np.arange(256), 100 - self.iteration()))


def test_a_users_planner_reads_the_iteration_that_it_is_for(data, tmp_path):
    cfg, watch = (
        config(data, tmp_path, [dict(type='DarkerEachStep'), RESIZE], workers=2, **TWO_EPOCHS),
        Watch(),
    )
    cfg.data_preprocessor = {}
    runner = build(cfg, watch)
    steps_of(runner)[1].iteration = lambda: runner.iter
    runner.train()
    assert [inputs.max() for inputs in watch.inputs(True)] == [100, 99, 98, 97]


@pytest.mark.slow
@pytest.mark.parametrize('method', ['spawn', 'forkserver'])
@pytest.mark.processes
def test_workers_that_are_not_forked_use_the_ring_and_get_no_network(data, tmp_path, method):
    steps = [dict(type='RandomFlip', prob=0.5), dict(type='DarkerEachStep'), bright_crop(), RESIZE]
    cfg, watches, slots = config(data, tmp_path, steps), (Watch(), Watch()), []
    build(cfg, watches[0]).train()
    cfg.train_dataloader.update(num_workers=1, multiprocessing_context=method)
    cfg.gpuaug = dict(workers=False)  # its probe would start one more Python
    runner = build(
        cfg,
        watches[1],
        hook(before_train_iter=lambda _, b: slots.append(b.to_upload()[0].sources.slot)),
    )
    runner.train_dataloader.ring.slot_bytes = 16 << 20
    runner.train()
    assert are_equal(*(watch.inputs(True) for watch in watches)) and len(slots) == 2 and all(slots)


def test_a_parameter_from_the_sample_in_a_typed_pipeline(data, tmp_path):
    turn = dict(type='RandomApply', prob=1.0, transforms=[dict(type='Rotate', from_key='tilt')])
    cfg, watches = config(data, tmp_path, [RESIZE, turn], workers=1), (Watch(), Watch())
    runner = build(cfg, watches[0])
    steps_of(runner).insert(0, lambda results: {**results, 'tilt': 180})
    runner.train()
    build(config(data, tmp_path), watches[1], stock_runner=True).train()
    assert_same_inputs(
        [inputs.flip(2, 3) for inputs in watches[0].inputs(True)], watches[1].inputs(True)
    )


def test_the_pipeline_prints_its_steps_with_their_arguments(data, tmp_path):
    steps = [
        bright_crop(margin=7),
        dict(type='RandomResizedCrop', scale=24),
        dict(type='Letterbox', size=32),
    ]
    pipeline = build(config(data, tmp_path, steps)).train_dataloader.dataset.pipeline
    assert re.fullmatch(
        r"Compose\(\n +LoadImageFromFile\(.*color_type='color'.*\n +CropBySeg\(.*BrightNet.*margin=7.*\n"
        r' +RandomResizedCrop\(scale=\(24, 24\).*\n +Letterbox\(size=\(32, 32\).*\n +PackInputs\(.*\n\)',
        str(pipeline),
    )
    assert [type(pipeline.transforms[k]) for k in (2, 4)] == [RandomResizedCrop, PackInputs]
