"""The seed alone decides the batches."""

import gc
import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from mmgpuaug import offload

from ..support import (
    MIXING,
    NO_VALIDATION,
    PACK,
    BrightNet,
    Watch,
    bright_crop,
    build,
    flower_config,
    hook,
    log_of,
    photo_paths,
    stock_samples,
)
from .test_runner import RESIZE, assert_same_inputs

AUGMENT = [
    dict(type='RandomResizedCrop', scale=32, backend='pillow'),
    dict(type='RandAugment', policies='timm_increasing', num_policies=2, magnitude_level=9),
    dict(type='RandomErasing', mode='rand'),
]


@TRANSFORMS.register_module()
class OwnNoise(BaseTransform):
    def transform(self, results):
        shift = np.random.randint(50) + int(torch.randint(50, ()))
        return {**results, 'img': results['img'] // 2 + np.uint8(shift)}


def batches(cfg, *hooks, **options):
    watch = Watch()
    build(cfg, watch, *hooks, **options).train()
    return [
        (inputs.cpu(), [one.gt_score.tolist() for one in samples])
        for _, inputs, samples in watch.batches
    ]


def assert_equal(ours, theirs):
    assert len(ours) == len(theirs) > 0
    assert all(torch.equal(a[0], b[0]) and a[1] == b[1] for a, b in zip(ours, theirs, strict=True))


def config(data, tmp_path, steps, **options):
    changes = {'train_cfg.max_epochs': 2, 'model.train_cfg': MIXING, **options}
    return flower_config(data, tmp_path, steps, samples=(16, 4), **changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    'steps',
    [AUGMENT, [dict(type='OwnNoise'), *AUGMENT], [dict(type='RandomFlip', prob=0.5), bright_crop(), *AUGMENT]],
    ids=['stock steps', 'a step of the users', 'a network'],
)  # fmt: skip
def test_whatever_the_workers(data, tmp_path, steps, either_device):
    runs = [batches(config(data, tmp_path, steps, workers=count)) for count in (0, 1, 2)]
    assert_equal(runs[0], runs[1])
    assert_equal(runs[0], runs[2])
    assert len(torch.cat([inputs for inputs, _ in runs[0]]).unique(dim=0)) == 32 + 4


@pytest.mark.slow
@pytest.mark.parametrize('before', [[], [dict(type='Resize', scale=600, interpolation='bicubic')]])
def test_with_the_box_cache_cold_warm_or_off(data, tmp_path, before):
    def run(cache, workers):
        gc.collect()  # so that the boxes come from the file, and not from an earlier run's memory
        seen, steps = BrightNet.seen, [*before, bright_crop(cache=cache, margin=1), *AUGMENT]
        return batches(config(data, tmp_path, steps, workers=workers)), BrightNet.seen - seen

    file = str(tmp_path / 'boxes.npz')
    (cold, first), (warm, second), (off, third) = run(file, 0), run(file, 2), run(False, 1)
    assert (first, second, third) == (1 + 16, 1 + 8, 1 + 32)  # a trial; 8 check a stored file
    assert_equal(cold, warm)
    assert_equal(cold, off)


@pytest.mark.parametrize('stock_runner', [False, True])
def test_in_the_explicit_form(data, tmp_path, stock_runner):
    cfg = config(data, tmp_path, [bright_crop(), *AUGMENT], workers=1)
    assert_equal(batches(cfg), batches(offload(cfg), stock_runner=stock_runner))


@pytest.mark.slow
def test_when_the_workers_prepare_tritons_launches(data, tmp_path):
    """The kernels run in the interpreter. With no workers, nothing is prepared ahead."""
    prepared = []
    census = hook(
        before_train_iter=lambda _, batch: prepared.append(
            batch.unmade()['inputs'].recording is not None
        )
    )
    changes = {
        'gpuaug.kernels': 'triton',
        'train_cfg.max_epochs': 1,
        'train_dataloader.batch_size': 3,
    }
    cfg = config(data, tmp_path, AUGMENT, **NO_VALIDATION, **changes)
    cfg.train_dataloader.dataset.indices = [3, 100, 200]
    alone = batches(cfg, census)
    cfg.train_dataloader.num_workers = 1
    assert_equal(alone, batches(cfg, census))
    assert prepared == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize('by_epoch', [True, False])
def test_another_pass_draws_afresh_and_leaves_the_training_alone(data, tmp_path, by_epoch):
    cfg, peeks = config(data, tmp_path, AUGMENT, workers=1), []
    cfg.train_dataloader.update(persistent_workers=True, sampler=dict(shuffle=False))
    if not by_epoch:
        cfg.train_cfg = dict(by_epoch=False, max_iters=2)

    def peek(runner, _=None):
        peeks.append(next(iter(runner.train_dataloader))['inputs'][0])

    nosy = hook(
        before_train=peek, before_train_epoch=peek, after_train_iter=peek, after_train_epoch=peek
    )
    assert_equal(batches(cfg), batches(cfg, nosy))
    assert len(torch.stack(peeks).unique(dim=0)) == len(peeks) > 4


@pytest.mark.filterwarnings('ignore')
def test_an_iteration_based_loop_that_restarts_its_loader_and_is_resumed(
    data, tmp_path, monkeypatch
):
    monkeypatch.setattr('mmengine.runner.loops.time', type('Quick', (), dict(sleep=lambda _: None)))
    cfg = config(data, tmp_path, AUGMENT, **NO_VALIDATION)
    cfg.train_cfg, cfg.train_dataloader.sampler.shuffle = dict(by_epoch=False, max_iters=7), False
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3))
    whole = batches(cfg)
    assert len(torch.cat([inputs for inputs, _ in whole]).unique(dim=0)) == 7 * 8
    cfg.resume, cfg.load_from, cfg.train_dataloader.num_workers = (
        True,
        str(tmp_path / 'iter_3.pth'),
        2,
    )
    assert_equal(whole[3:], batches(cfg))


def test_datasets_and_test_time_views_with_the_same_steps_draw_apart(data, tmp_path):
    cfg, watch = flower_config(data, tmp_path, test=[], samples=(8, 1)), Watch()
    one = cfg.test_dataloader.dataset
    one.pipeline[-1] = dict(type='TestTimeAug', transforms=[AUGMENT[:1] * 2, [PACK]])
    cfg.test_dataloader.dataset = dict(type='ConcatDataset', datasets=[one, one])
    cfg.model = dict(type='AverageClsScoreTTA', module=cfg.model)
    runner = build(cfg, watch)
    views = next(iter(runner.test_dataloader)).unmade()['inputs']
    assert views[0].sources is views[1].sources, 'the views of an image are decoded and sent once'
    runner.test()
    assert len(torch.cat(watch.inputs(False)).unique(dim=0)) == 4


def test_validation_and_test_draw_the_same_in_every_pass(data, tmp_path):
    steps, watch = [dict(type='RandomCrop', crop_size=32)], Watch()
    cfg = flower_config(data, tmp_path, steps, steps, 1, (8, 8), **{'train_cfg.max_epochs': 2})
    cfg.val_dataloader.dataset.indices = cfg.test_dataloader.dataset.indices = [0] * 8
    cfg.val_dataloader.persistent_workers, cfg.test_dataloader.num_workers = True, 0
    runner = build(cfg, watch)
    runner.train()
    first, second = watch.inputs(False)
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 8
    passes = [next(iter(runner.test_dataloader))['inputs'] for _ in range(2)]
    assert torch.equal(*passes) and len(passes[0].unique(dim=0)) == 8


def test_the_runners_batches_are_stocks_samples_from_the_same_seeds(data, tmp_path):
    cfg, pairs = config(data, tmp_path, None, workers=1), []

    def note(runner, batch):
        indices = [sample.sample_idx for sample in batch['data_samples']]
        theirs = stock_samples(runner.train_dataloader.dataset, indices, batch.key)
        pairs.append((batch['inputs'], torch.stack([one['inputs'] for one in theirs])))

    build(cfg, hook(before_train_iter=note)).train()
    assert_same_inputs(*([inputs / 58 for inputs in one] for one in zip(*pairs, strict=True)))


def test_files_that_fail_only_in_the_decoder_are_replaced_alike(data, tmp_path):
    """They have a sound header and an end marker, so they already have their place in a batch."""
    folder = tmp_path / 'files'
    for number, path in enumerate(photo_paths(data, 16)):
        (folder / f'{number % 5}').mkdir(parents=True, exist_ok=True)
        copy = shutil.copyfile(path, folder / f'{number % 5}/{number}.jpg')
        if number in (2, 3, 9):
            content = copy.read_bytes()
            scan = content.rindex(b'\xff\xda')
            copy.write_bytes(
                content[: scan + 5] + b'\x63' + content[scan + 6 :]
            )  # no such component
    runs = []
    for workers in (0, 2):
        cfg, watch = (
            config(data, tmp_path, [RESIZE], workers=workers, gpuaug=dict(on_bad_file='skip')),
            Watch(),
        )
        cfg.train_dataloader.dataset.update(data_root=str(folder), indices=None)
        cfg.model.train_cfg = None
        runner = build(cfg, watch)
        runner.train()
        runs.append([(one.img_path, one.gt_label.item()) for one in watch.samples(True)])
        assert len(runs[-1]) == 32 and 'a bad file was skipped' in log_of(runner)
        images = {}
        for (path, label), image in zip(
            runs[-1], itertools.chain(*watch.inputs(True)), strict=True
        ):
            assert torch.equal(images.setdefault(path, image), image) and f'/{label}/' in path
        assert len(images) == len(torch.stack(list(images.values())).unique(dim=0)) == 13
    assert runs[0] == runs[1]


@TRANSFORMS.register_module()
class DrawsFromEach(BaseTransform):
    def transform(self, results):
        results['draws'] = np.random.randint(4), int(torch.randint(4, ())), random.getrandbits(2)
        return results


def test_each_library_gets_a_seed_of_its_own(data, tmp_path):
    cfg, watch = flower_config(data, tmp_path, samples=(64, 4)), Watch()
    pack = dict(PACK, meta_keys=['draws'])
    cfg.train_dataloader.dataset.pipeline[1:] = [dict(type='DrawsFromEach'), RESIZE, pack]
    build(cfg, watch).train()
    draws = np.array([sample.draws for sample in watch.samples(True)]).T
    assert all((a == b).mean() < 0.5 for a, b in itertools.combinations(draws, 2))
