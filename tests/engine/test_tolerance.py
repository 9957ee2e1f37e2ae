"""A run is stopped only if stock would fail, or would give a wrong result."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.registry import DATA_SAMPLERS, FUNCTIONS
from mmpretrain.datasets import CustomDataset
from mmpretrain.models import ClsDataPreprocessor
from mmpretrain.registry import DATASETS, MODELS, TRANSFORMS

from mmgpuaug import UsageError, log, offload
from mmgpuaug.cli import main

from ..networks.test_ordinary import assert_as_stock
from ..support import LOAD, PACK, BrightNet, build, flower_config, log_of, photo_paths

RESIZE, CROP = dict(type='Resize', scale=32), dict(type='EfficientNetCenterCrop', crop_size=32)


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(log, '_said', set())


@TRANSFORMS.register_module()
class Adds:
    def __init__(self, **shapes):
        self.shapes = shapes

    def __call__(self, results):
        return {
            **results,
            **{key: np.ones(shape, np.float32) for key, shape in self.shapes.items()},
        }


@pytest.mark.parametrize(
    'shapes',
    [dict(gt_bboxes=(4,)), dict(gt_seg_map=(7, 7)), dict(gt_keypoints=(5, 2)), dict(gt_bboxes=(2, 4), gt_bboxes_labels=(1,))],
)  # fmt: skip
def test_a_target_in_a_form_of_the_users_own(data, tmp_path, shapes):
    def edit(cfg):
        cfg.train_dataloader.dataset.pipeline[1:] = [dict(type='Adds', **shapes), CROP, dict(PACK, algorithm_keys=list(shapes))]  # fmt: skip

    runner, watch = assert_as_stock(data, tmp_path, [CROP], edit=edit)
    assert all(watch.samples(True)[0].get(key).shape == shapes[key] for key in shapes)
    assert log_of(runner).count('a target does not follow its image, as in stock') == 1


@TRANSFORMS.register_module()
class Sets:
    def __init__(self, **values):
        self.values = values

    def __call__(self, results):
        return {**results, **self.values}


@pytest.mark.parametrize(
    'values',
    [dict(gt_masks=[[0, 0, 5, 5, 0, 5], [1, 2, 3, 4]]), dict(gt_bboxes_labels=['cat']), dict(gt_ignore_flags=False), dict(gt_seg_map=[[2**33 + 1] * 32] * 32)],
)  # fmt: skip
def test_a_target_that_is_no_plain_array(data, tmp_path, values):
    def edit(cfg):
        cfg.train_dataloader.dataset.pipeline[1:] = [dict(type='Resize', scale=32), dict(type='Sets', **values), CROP, dict(PACK, algorithm_keys=list(values))]  # fmt: skip

    runner, watch = assert_as_stock(data, tmp_path, [CROP], edit=edit)
    assert all(watch.samples(True)[0].get(key) == values[key] for key in values)
    has_a_place = not values.keys().isdisjoint(['gt_masks', 'gt_seg_map'])
    assert ('a target does not follow its image, as in stock' in log_of(runner)) == has_a_place


@pytest.mark.parametrize(
    'route, turn, after, options, warned',
    [
        (offload, 'Rotate', [], {}, False),
        (offload, 'Rotate', [dict(type='Sets')], {}, True),
        (offload, 'mmgpuaug.Rotate', [dict(type='Sets')], {}, False),
        (build, 'Rotate', [dict(type='Sets')], {}, False),
        (build, 'Rotate', [], dict(offload=False), True),
    ],
)
def test_a_step_that_leaves_a_target_behind_is_pointed_out(
    data, tmp_path, route, turn, after, options, warned
):
    cfg = flower_config(
        data, tmp_path, [RESIZE, dict(type=turn, angle=90.0), *after], gpuaug=options
    )
    cfg.train_dataloader.dataset.pipeline[-1] = dict(PACK, algorithm_keys=['gt_seg_map'])
    with mock.patch.object(log, 'warn_once') as warn:
        route(cfg)
    assert ('not its gt_seg_map' in str(warn.call_args_list)) == warned


def test_with_nothing_moved_the_metrics_still_stream(data, tmp_path):
    cfg = flower_config(data, tmp_path, gpuaug=dict(offload=False, channels_last=True))
    with mock.patch.object(log, 'warn_once') as warn:
        runner = build(cfg)
    assert 'gpuaug.channels_last has no effect' in str(warn.call_args_list)
    assert type(runner.val_evaluator.metrics[0]).__name__ == 'StreamingAccuracy'
    assert runner.val() == build(cfg, stock_runner=True).val()


def test_doctor_passes_a_missing_file_that_the_load_step_skips(data, tmp_path):
    names = [f'{path} 0\n' for path in [*photo_paths(data, 8), tmp_path / 'gone.jpg']]
    (tmp_path / 'list.txt').write_text(''.join(names))
    cfg, steps = flower_config(data, tmp_path), [dict(LOAD, ignore_empty=True), RESIZE, PACK]
    cfg.train_dataloader.dataset = dict(type='CustomDataset', ann_file=str(tmp_path / 'list.txt'), pipeline=steps)  # fmt: skip
    cfg.dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py'), '--scan']) == 0


@TRANSFORMS.register_module()
class SomeGrey:
    def __call__(self, results):
        return {**results, 'img': results['img'][..., 0] if results['sample_idx'] % 2 else results['img']}  # fmt: skip


def test_grey_and_colour_images_in_one_batch(data, tmp_path):
    def edit(cfg):
        cfg.train_dataloader.collate_fn = cfg.val_dataloader.collate_fn = dict(
            type='pseudo_collate'
        )

    assert_as_stock(data, tmp_path, [dict(type='SomeGrey'), RESIZE], edit=edit)


def test_a_fault_in_a_loader_that_the_run_never_builds(data, tmp_path):
    def edit(cfg):
        cfg.test_dataloader.dataset.pipeline = [LOAD, dict(RESIZE, sacle=3), PACK]

    runner, _ = assert_as_stock(data, tmp_path, [RESIZE], 0, edit, gpu_aug=True)
    assert 'test_dataloader will fail' in log_of(runner)
    with pytest.raises(UsageError, match="Did you mean 'scale'"):
        runner.test()


def test_a_key_that_looks_like_ours_is_pointed_out(data, tmp_path):
    with mock.patch.object(log, 'warn') as warn:
        build(flower_config(data, tmp_path, gpu_aug=dict(prefetch=False)))
    assert "Did you mean 'gpuaug'" in warn.call_args[0][0]


@DATASETS.register_module()
class Particular(CustomDataset):
    """It has a language of its own for steps, may try CUDA, and may want keys that are pairs."""

    def __init__(self, pipeline, pairs=False, **arguments):
        self.pairs = pairs
        super().__init__(pipeline=[s for s in pipeline if s['type'] != 'Mine'], **arguments)

    def __getitem__(self, key):
        with contextlib.suppress(RuntimeError, AssertionError):
            torch.zeros(1).cuda()
        return super().__getitem__(key[0] if self.pairs else key)


@DATA_SAMPLERS.register_module()
class Pairs(torch.utils.data.Sampler):
    def __init__(self, dataset, seed):
        self.length = len(dataset)

    def __len__(self):
        return self.length

    def __iter__(self):
        return ((index, 'a view') for index in range(self.length))


@pytest.mark.parametrize('pairs', [False, True])
def test_a_dataset_with_ways_of_its_own(data, tmp_path, pairs):
    def edit(cfg):
        cfg.train_dataloader.dataset.update(type='Particular', pairs=pairs)
        cfg.train_dataloader.dataset.pipeline.insert(1, dict(type='Mine'))
        if pairs:
            cfg.train_dataloader.sampler = dict(type='Pairs')

    runner, _ = assert_as_stock(data, tmp_path, [RESIZE], edit=edit)
    assert ('could not measure a batch' in log_of(runner)) == pairs


@FUNCTIONS.register_module()
def collate_to_an_object(samples):
    return SimpleNamespace(**default_collate(samples))


@MODELS.register_module()
class TakesAnObject(ClsDataPreprocessor):
    def forward(self, data, training=False):
        return super().forward(vars(data), training)


def test_a_batch_of_the_users_own_class(data, tmp_path):
    def edit(cfg):
        cfg.data_preprocessor.type = 'TakesAnObject'
        cfg.train_dataloader.collate_fn = cfg.val_dataloader.collate_fn = dict(type='collate_to_an_object')  # fmt: skip

    assert_as_stock(data, tmp_path, [RESIZE], edit=edit)


def test_a_checkpoint_that_does_not_fit_stops_a_test_and_not_a_training(data, tmp_path):
    torch.save(BrightNet().state_dict(), tmp_path / 'other.pth')
    runner, _ = assert_as_stock(data, tmp_path, [RESIZE], 0, load_from=str(tmp_path / 'other.pth'))
    assert 'No weight in' in log_of(runner)
    with pytest.raises(UsageError, match='No weight in'):
        build(flower_config(data, tmp_path, load_from=str(tmp_path / 'other.pth'))).test()


@pytest.mark.parametrize(
    'error',
    [
        torch.OutOfMemoryError('CUDA out of memory'),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError('CUDA error: an illegal memory access was encountered'),
        PermissionError(13, 'Permission denied'),
    ],
)
def test_an_error_in_a_resume_that_is_not_the_files_fault_stays_as_it_is(data, tmp_path, error):
    torch.save({}, tmp_path / 'a.pth')
    runner = build(flower_config(data, tmp_path))
    with mock.patch('torch.load', side_effect=error), pytest.raises(type(error)) as raised:
        runner.resume(str(tmp_path / 'a.pth'))
    assert raised.value is error


@pytest.mark.parametrize('kept', [0, 100, 0.5])
def test_a_checkpoint_that_is_cut_short_is_named(data, tmp_path, kept):
    torch.save(dict(a=torch.zeros(9999)), tmp_path / 'a.pth')
    whole = (tmp_path / 'a.pth').read_bytes()
    (tmp_path / 'a.pth').write_bytes(whole[: int(kept * len(whole)) if kept < 1 else kept])
    with pytest.raises(UsageError, match=r'a\.pth cannot be read as a checkpoint'):
        build(flower_config(data, tmp_path)).resume(str(tmp_path / 'a.pth'))
