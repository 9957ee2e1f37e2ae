"""Ordinary transforms in the training process: typed, found to use CUDA, or after a network."""

import os
import re
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.registry import FUNCTIONS, Registry
from mmpretrain.datasets import CustomDataset
from mmpretrain.registry import DATASETS, TRANSFORMS
from torch._subclasses.fake_tensor import FakeTensorMode

from mmgpuaug import UsageError, offload, registry
from mmgpuaug.lazy import peek
from mmgpuaug.loader import PackedBatch
from mmgpuaug.loader.cuda_use import holds_cuda
from mmgpuaug.networks import CropBySeg

from ..support import (
    LOAD,
    PACK,
    Watch,
    bright_crop,
    build,
    error,
    flower_config,
    hook,
    images_of,
    log_of,
    photos,
    run,
    stock_images,
    with_stock,
)
from .test_model_crops import scene
from .users_code import MyCrop, Segmenter

MINE, RESIZE = dict(type='MyCrop'), dict(type='Resize', scale=32)
AUGMENT = [dict(type='RandomResizedCrop', scale=32), dict(type='RandomFlip', prob=0.5)]
HAMMING = dict(type='Resize', scale=48, interpolation='hamming', backend='pillow')
TWO_EPOCHS = {'train_cfg.max_epochs': 2}
HANDED_BACK = 'the training process loads batches itself'


def hosted(*transforms, **options):
    return dict(type='RunInPreprocessor', transforms=list(transforms), **options)


def trained(cfg, *hooks, **options):
    watch = Watch()
    runner = build(cfg, watch, *hooks, **options)
    runner.train()
    return runner, watch


def config(data, tmp_path, steps, workers=0, **rest):
    return flower_config(data, tmp_path, steps, steps, workers, samples=(16, 6), **rest)


def assert_same(ours, theirs, atol=1e-5):
    assert ours.batches
    for training in (True, False):
        pairs = ours.inputs(training), theirs.inputs(training)
        torch.testing.assert_close(*pairs, atol=atol, rtol=0, check_device=False)
        labels = [[s.gt_label.tolist() for s in one.samples(training)] for one in (ours, theirs)]
        assert labels[0] == labels[1]


def assert_as_stock(data, tmp_path, steps, workers=1, edit=lambda cfg: None, **rest):
    """Against the stock Runner with no workers, on steps that draw nothing."""
    cfgs = [config(data, tmp_path, steps, count, **rest) for count in (workers, 0)]
    list(map(edit, cfgs))
    runner, ours = trained(cfgs[0])
    assert_same(ours, trained(cfgs[1], stock_runner=True)[1])
    return runner, ours


@pytest.mark.parametrize('step', [MINE, hosted(MINE)], ids=['found', 'typed'])
def test_a_users_cuda_class_trains_validates_and_tests_unchanged(data, tmp_path, step, either_device):  # fmt: skip
    steps = [dict(type='ResizeEdge', scale=160), step, dict(type='CenterCrop', crop_size=32)]
    built = Segmenter.built
    runner, ours = trained(config(data, tmp_path, steps, workers=2))
    training = list(ours.batches)
    runner.test()
    ours.batches += training
    assert Segmenter.built == built + 1
    assert runner.train_dataloader.num_workers == runner.test_dataloader.num_workers == 2
    steps[1] = MINE
    stock, theirs = trained(config(data, tmp_path, steps), stock_runner=True)
    training = list(theirs.batches)
    stock.test()
    theirs.batches += training
    assert_same(ours, theirs)
    assert {sample.process for sample in ours.samples(True)} == {os.getpid()}
    log = log_of(runner)
    assert re.search(r'MyCrop +training process.*\ntrain +CenterCrop +device', log)
    assert re.search(r'MyCrop.*takes [\d.]+ ms an image', log) and 'holds a network' not in log
    weights = torch.load(tmp_path / 'epoch_1.pth')['state_dict']
    assert weights.keys() == runner.model.state_dict().keys() and not any('net.' in k for k in weights)  # fmt: skip


def test_a_cuda_step_that_its_container_seldom_runs_is_found(data, tmp_path):
    steps = [dict(type='RandomApply', transforms=[MINE], prob=1e-9), RESIZE]
    runner = build(config(data, tmp_path, steps, workers=1))
    assert [type(s).__name__ for s in runner.train_dataloader.cuda_steps()] == ['RandomApply']


def test_cuda_memory_is_found_behind_wrappers_closures_and_slots():
    class Slotted:
        __slots__ = ('inner',)

    def holder(tensor):
        wrapper = Slotted()
        wrapper.inner = dict(run=[lambda image: tensor])
        return mock.NonCallableMock(wrapper=wrapper)

    with FakeTensorMode():
        on_card = torch.empty(1, device='cuda')
    assert holds_cuda(holder(on_card)) and not holds_cuda(holder(torch.empty(1)))


@TRANSFORMS.register_module()
class NoteProcess:
    def __call__(self, results):
        return {**results, 'process': os.getpid()}


def test_a_users_cpu_step_stays_in_the_workers(data, tmp_path):
    cfg = config(data, tmp_path, [dict(type='NoteProcess'), RESIZE], workers=1)
    cfg.train_dataloader.dataset.pipeline[-1] = dict(PACK, meta_keys=['process'])
    assert next(iter(build(cfg).train_dataloader))['data_samples'][0].process != os.getpid()


def test_its_draws_depend_on_the_seed_and_not_on_the_workers(data, tmp_path):
    steps = [hosted(dict(MINE, jitter=40)), *AUGMENT]
    runs = [
        trained(flower_config(data, tmp_path, steps, workers=n, samples=(8, 2), randomness=dict(seed=seed), **TWO_EPOCHS))[1]
        for n, seed in ((0, 1), (2, 1), (0, 2))
    ]  # fmt: skip
    assert_same(runs[0], runs[1], atol=0)
    corners = [sorted((s.img_path, s.corner) for s in one.samples(True)) for one in runs]
    assert corners[0] == corners[1] != corners[2] and len(set(corners[0])) > 8


@TRANSFORMS.register_module()
class Relabel:
    def __call__(self, results):
        assert results['img'].dtype == np.uint8 and type(results['gt_label']) is int
        results['gt_label'] = int(results['img'][0, 0, 0]) % 5 if results['sample_idx'] % 2 else results['gt_label']  # fmt: skip
        return results


@TRANSFORMS.register_module()
class ToFloat:
    def __call__(self, results):
        return {**results, 'img': results['img'].astype(np.float32) + 0.5}


@pytest.mark.parametrize(
    'steps',
    [
        [hosted(dict(type='Relabel')), RESIZE],
        [hosted(MINE), RESIZE, hosted(dict(type='Relabel')), dict(type='Invert', prob=1.0)],
        [hosted(MINE, dict(type='ToFloat')), RESIZE],
        [dict(type='ToFloat'), hosted(MINE), RESIZE],
        [hosted(dict(type='tests.networks.users_code:MyCrop')), HAMMING, RESIZE],
        [RESIZE, hosted(dict(type='Relabel'))],
        [bright_crop(), HAMMING, RESIZE],
        [bright_crop(), RESIZE, dict(type='Normalize', mean=[9] * 3, std=[2] * 3)],
        [bright_crop(), MINE, RESIZE],
        [dict(type='RandomApply', transforms=[bright_crop(), HAMMING], prob=1.0), RESIZE],
    ],
    ids=['labels', 'twice', 'float out', 'float in', 'then no kernel', 'last', 'after a crop',
         'float after a crop', 'cuda after a crop', 'in a container'],
)  # fmt: skip
def test_wherever_it_stands_it_gives_stocks_batches(data, tmp_path, steps):
    runner, _ = assert_as_stock(data, tmp_path, steps, **TWO_EPOCHS)
    assert runner.train_dataloader.num_workers == 1 and HANDED_BACK not in log_of(runner)


def test_a_hooks_edit_of_a_label_stays_unless_the_step_sets_another(data, tmp_path):
    def edit(_, batch):
        for sample in batch['data_samples']:
            sample.set_gt_label(4)

    steps, seen = [hosted(MINE), RESIZE], []
    after = hook(before_train_iter=edit, after_train_iter=lambda _, b: seen.append(b['inputs'].shape))  # fmt: skip
    watch = trained(config(data, tmp_path, steps), after)[1]
    assert {int(s.gt_label) for s in watch.samples(True)} == {4} and set(seen) == {(8, 3, 32, 32)}


def test_datasets_with_and_without_one_share_a_batch(data, tmp_path):
    def edit(cfg):
        own = cfg.train_dataloader.dataset
        plain = {**own, 'pipeline': [LOAD, dict(type='Invert', prob=1.0), RESIZE, PACK]}
        cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[own, plain])

    assert_as_stock(data, tmp_path, [hosted(MINE), RESIZE], edit=edit)


def test_test_time_views_each_get_it(data, tmp_path):
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    cfg = config(data, tmp_path, [RESIZE], workers=1)
    cfg.test_dataloader.dataset.pipeline = [LOAD, MINE, dict(type='TestTimeAug', transforms=[[RESIZE], flips, [PACK]])]  # fmt: skip
    cfg.model = dict(type='AverageClsScoreTTA', module=dict(cfg.model, data_preprocessor=cfg.pop('data_preprocessor')))  # fmt: skip
    ours, theirs = Watch(), Watch()
    build(cfg, ours).test()
    cfg.test_dataloader.num_workers = 0
    build(cfg, theirs, stock_runner=True).test()
    assert len(ours.batches) == 2
    assert_same(ours, theirs)


def test_masks_reach_it_and_follow_the_steps_round_it():
    def check_and_flip(results):
        assert np.array_equal(results['gt_seg_map'] > 0, results['img'][..., 0] > 0)
        return {**results, 'img': results['img'][::-1], 'gt_seg_map': results['gt_seg_map'][::-1]}

    images = [scene((60, 40, 90, 50), (60, 40, 70, 70 + k)) for k in range(2)]
    samples = [dict(img=one, gt_seg_map=one[..., 0] // 255) for one in images]
    steps = [bright_crop(margin=9), hosted(check_and_flip), dict(type='CenterCrop', crop_size=30)]
    result = run(steps, samples, pack=dict(keep_results=True))
    for pixels, sample in zip(result['inputs'], result['data_samples'], strict=True):
        assert torch.equal(sample.gt_seg_map > 0, pixels[0] > 0) and pixels[0, -1, -5] == 255
    with pytest.raises(UsageError, match='keep_results=True'):
        run(steps, samples)


def test_the_explicit_form_runs_under_the_stock_runner_with_workers(data, tmp_path):
    steps = [hosted(MINE, dict(type='Relabel')), HAMMING, RESIZE]
    explicit = offload(config(data, tmp_path, steps, workers=1))
    assert offload(explicit).to_dict() == explicit.to_dict()
    built, ours = Segmenter.built, trained(explicit, stock_runner=True)[1]
    assert Segmenter.built == built + 1
    assert_same(ours, trained(config(data, tmp_path, steps), stock_runner=True)[1])


@pytest.mark.parametrize('workers', [0, 2])
@pytest.mark.parametrize('before', [[], [dict(type='ResizeEdge', scale=160)]])
def test_with_cache_it_runs_once_for_each_image(data, tmp_path, workers, before):
    def runs(cache):
        steps, calls = [*before, hosted(MINE, cache=cache)], MyCrop.calls
        cfg = flower_config(data, tmp_path, steps + AUGMENT, [*steps, RESIZE], workers, (16, 6), **TWO_EPOCHS)  # fmt: skip
        return *trained(cfg), MyCrop.calls - calls

    (runner, cached, once), (_, plain, twice) = runs(True), runs(False)
    assert (once, twice) == (22, 44) and 'train: 100% of 16 images' in log_of(runner)
    assert_same(cached, plain, atol=0)
    assert [s.corner for s in cached.samples(True)] == [s.corner for s in plain.samples(True)]


def test_once_the_boxes_are_known_the_workers_run_the_steps_after_a_crop(data, tmp_path):
    random = dict(type='RandomResize', scale=[(40, 40), (60, 60)])
    steps, planned = [bright_crop(), random, *AUGMENT], []
    note = hook(
        before_train_iter=lambda _, batch: planned.append(
            type(peek(batch, 'inputs')) is PackedBatch
        )
    )
    runner, ours = trained(flower_config(data, tmp_path, steps, workers=1, samples=(16, 2), **TWO_EPOCHS), note)  # fmt: skip
    assert planned == [False, False, True, True]
    assert 'train: 16 images, 0 through the network' in log_of(runner)
    steps[0] = bright_crop(cache=False)
    assert_same(ours, trained(flower_config(data, tmp_path, steps, samples=(16, 2), **TWO_EPOCHS))[1], atol=0)  # fmt: skip


@FUNCTIONS.register_module()
def collate_of_my_own(samples):
    return default_collate(samples)


@pytest.mark.parametrize('step', [MINE, hosted(MINE), bright_crop()])
def test_for_a_users_collate_fn_the_workers_hand_the_batches_back(data, tmp_path, step):
    def edit(cfg):
        cfg.train_dataloader.collate_fn = dict(type='collate_of_my_own')

    runner, _ = assert_as_stock(data, tmp_path, [step, RESIZE], workers=2, edit=edit)
    assert log_of(runner).count(HANDED_BACK) == 1


@DATASETS.register_module()
class MirrorsItsSamples(CustomDataset):
    def prepare_data(self, idx):
        sample = super().prepare_data(idx)
        return dict(sample, inputs=sample['inputs'].flip(-1))


def test_so_they_do_for_a_dataset_that_works_on_the_result(data, tmp_path):
    def edit(cfg):
        cfg.train_dataloader.dataset.type = 'MirrorsItsSamples'

    runner, _ = assert_as_stock(data, tmp_path, [MINE, RESIZE], edit=edit)
    assert re.search(f'{HANDED_BACK}.*MyCrop', log_of(runner))


@pytest.mark.parametrize('workers', [0, 1])
def test_with_random_steps_round_it_the_same_seed_gives_stocks_sample(data, workers):
    invert = dict(type='Invert', prob=0.5)
    steps = [invert, hosted(dict(MINE, jitter=40)), invert, bright_crop(), *AUGMENT]
    ours, theirs = with_stock(steps, photos(data, 6), workers=workers)
    assert max(map(error, images_of(ours), stock_images(theirs))) == 0


@pytest.mark.slow
@pytest.mark.processes
def test_spawned_workers_never_get_the_step_and_know_a_crop_beside_a_mask(data, tmp_path):
    def go(**loader):
        cfg = flower_config(data, tmp_path, [MINE, HAMMING, RESIZE], samples=(4, 2), gpuaug=dict(workers=False), **TWO_EPOCHS)  # fmt: skip
        own, crop = (
            cfg.train_dataloader.dataset,
            bright_crop(model=dict(type='BrightNet', level=111)),
        )
        steps = [crop, dict(crop, type='MaskBySeg', on_empty='center'), RESIZE], [crop, RESIZE]
        others = [{**own, 'pipeline': [LOAD, *one, PACK]} for one in steps]
        cfg.train_dataloader.update(loader)
        cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[own, *others])
        return trained(cfg)[1]

    with mock.patch.object(Segmenter, '__reduce_ex__', side_effect=AssertionError):
        ours = go(num_workers=1, multiprocessing_context='spawn', persistent_workers=True)
    assert {sample.get('process') for sample in ours.samples(True)} == {os.getpid(), None}
    assert_same(ours, go(), atol=0)


@pytest.mark.parametrize(
    'step, message',
    [
        (hosted(lambda results: None), r'returned None for sample 0.*cannot drop a sample'),
        (hosted(dict(type='MyCorp')), "'MyCorp' is not a registered transform"),
        (hosted(), 'must list configs or callables'),
        (hosted(MINE, cache='16GB'), 'must be True or False'),
    ],
)
def test_mistakes_are_named(step, message):
    with pytest.raises(UsageError, match=message):
        run([step], [scene()], pack=dict(keep_results=True))


@pytest.mark.parametrize('ours_first', [True, False])
def test_a_users_class_keeps_a_name_that_is_also_ours(ours_first):
    names, theirs = Registry('steps', scope='a_test'), type('CropBySeg', (), {})
    steps = [lambda: names.register_module(module=theirs), lambda: registry.offered(names)(CropBySeg)]  # fmt: skip
    for register in steps[:: -1 if ours_first else 1]:
        register()
    assert names.get('CropBySeg') is theirs
    with pytest.raises(KeyError, match='already registered'):
        names.register_module(module=theirs)


@pytest.mark.parametrize('where', [mmcv.TRANSFORMS, TRANSFORMS], ids=['mmcv', 'mmpretrain'])
def test_a_users_own_cropbyseg_is_the_one_that_runs(data, tmp_path, where):
    with mock.patch.dict(where.module_dict):
        where.register_module(module=type('CropBySeg', (MyCrop,), {}))
        _, watch = assert_as_stock(data, tmp_path, [dict(type='CropBySeg', jitter=0), RESIZE])
    assert 'corner' in watch.samples(True)[0]
