"""Small versions of the stock recipes, through the real Runner."""

import json
import re
from unittest import mock

import cv2
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine import Config
from mmengine.hooks import Hook
from mmseg.apis import MMSegInferencer

from mmgpuaug import offload
from mmgpuaug.files import EncodedImage
from mmgpuaug.loader import Batch, PackedBatch
from mmgpuaug.loader.routing import Routing
from tests.support import NO_VALIDATION, Watch, bright_crop, build, log_of

from .recipes import fundus_unet, small
from .support import assert_same, assert_same_batches

RECIPES = ['ADE20K', 'Mask R-CNN', 'YOLOX', 'RTMDet']


class Arrivals(Hook):
    """For each training batch, how many sources it has for each image; None if it is not packed."""

    def __init__(self):
        self.sources = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        batch = (data_batch.unmade() if isinstance(data_batch, Batch) else data_batch)['inputs']
        packed = isinstance(batch, PackedBatch)
        self.sources.append(len(batch.sources) / len(batch) if packed else None)


def trained(cfg, **options):
    watch, arrivals = Watch(), Arrivals()
    runner = build(cfg, watch, arrivals, **options)
    runner.train()
    assert all(value.isfinite().all() for value in runner.model.state_dict().values())
    return runner, watch, arrivals.sources


def scores(cfg, checkpoint, stock_runner):
    """The metrics, and what the model was given."""
    cfg, watch = cfg.copy(), Watch()
    cfg.load_from = str(checkpoint)
    return build(cfg, watch, stock_runner=stock_runner).test(), watch


def assert_resumes(cfg, halfway, whole):
    """From the checkpoint halfway, the rest of the run has the batches of the `whole` run."""
    cfg = cfg.copy()
    cfg.update(resume=True, load_from=f'{cfg.work_dir}/{halfway}.pth')
    rest = trained(cfg)[1].inputs(True)
    assert 2 * len(rest) == len(whole.inputs(True))
    for ours, theirs in zip(rest, whole.inputs(True)[len(rest) :], strict=True):
        assert torch.equal(ours, theirs)


def test_a_unet_trains_resumes_and_scores_as_in_stock(data, tmp_path, either_device):
    for path in (data / 'fundus/masks').iterdir():
        cv2.imwrite(str(tmp_path / path.name), cv2.imread(str(path), 0) // 255)
    cfg = fundus_unet(data / 'fundus/images', tmp_path, tmp_path / 'run')
    runner, watch, sources = trained(cfg)
    assert len(sources) == 8 and None not in sources and 'mIoU' in log_of(runner)
    assert_resumes(cfg, 'iter_4', watch)
    ours, theirs = (scores(cfg, tmp_path / 'run/iter_8.pth', stock) for stock in (False, True))
    assert 0 < theirs[0]['mIoU'] < 100
    assert ours[0]['mIoU'] == pytest.approx(theirs[0]['mIoU'], abs=0.1)
    assert_same(ours[1].inputs(False), theirs[1].inputs(False))
    assert_same(ours[1].samples(False)[0].gt_sem_seg, theirs[1].samples(False)[0].gt_sem_seg)


@pytest.mark.parametrize('name', RECIPES[1:])
def test_a_detector_trains_resumes_and_scores_as_in_stock(collages, tmp_path, name, either_device):
    cfg, checkpoint = small(name, collages, tmp_path), tmp_path / 'epoch_2.pth'
    runner, watch, sources = trained(cfg)
    assert len(sources) == 4 and None not in sources and 'bbox_mAP' in log_of(runner)
    if name != 'YOLOX':  # its batch augment draws a size from Python's generator
        assert_resumes(cfg, 'epoch_1', watch)
    else:
        assert len(trained(Config({**cfg, 'resume': True, 'load_from': str(tmp_path / 'epoch_1.pth')}))[2]) == 2  # fmt: skip

    # So short a run finds no flower. What it does find under stock's runner becomes the truth.
    kinds = ['bbox', 'segm'] if name == 'Mask R-CNN' else ['bbox']
    cfg.test_evaluator.outfile_prefix = str(tmp_path / 'found')
    scores(cfg, checkpoint, stock_runner=True)
    found = json.loads((tmp_path / f'found.{kinds[-1]}.json').read_text())
    truth = json.loads((collages / 'instances.json').read_text())
    truth['annotations'] = [
        dict(one, id=k + 1, iscrowd=0, area=one['bbox'][2] * one['bbox'][3])
        for k, one in enumerate(found)
    ]
    (tmp_path / 'truth.json').write_text(json.dumps(truth))
    cfg.test_evaluator.ann_file = str(tmp_path / 'truth.json')
    ours, theirs = (scores(cfg, checkpoint, stock)[0] for stock in (False, True))
    for key in (f'coco/{kind}_mAP' for kind in kinds):
        assert theirs[key] > 0.1 and 100 * ours[key] == pytest.approx(100 * theirs[key], abs=0.1)


@pytest.mark.parametrize('name', RECIPES)
@pytest.mark.parametrize('explicit', [False, True], ids=['two lines', 'explicit'])
def test_persistent_workers_and_the_hooks_that_switch_pipelines(collages, tmp_path, name, explicit):
    cfg = small(name, collages, tmp_path, workers=1)
    if explicit:
        offload(cfg).dump(tmp_path / 'explicit.py')
        cfg = Config.fromfile(tmp_path / 'explicit.py')
        assert offload(cfg).to_dict() == cfg.to_dict()
    # A worker with time to spare would run the plan, and send no pieces to count.
    with mock.patch.object(Routing, 'shares', mock.PropertyMock(return_value=False)):
        runner, _, sources = trained(cfg, stock_runner=explicit)
    assert None not in sources and 'every step' not in log_of(runner)
    assert (max(sources[:2]) > 1) == (name in ('YOLOX', 'RTMDet')) and max(sources[2:]) <= 1


@pytest.mark.parametrize('name', RECIPES[:3])
def test_neither_workers_nor_the_image_cache_change_a_batch(collages, tmp_path, name):
    runs = [
        trained(small(name, collages, tmp_path, workers, gpuaug=dict(cache=cache), **NO_VALIDATION))
        for workers, cache in ((0, False), (2, '64MiB'))
    ]  # fmt: skip
    for ours, theirs in zip(*(watch.inputs(True) for _, watch, _ in runs), strict=True):
        assert torch.equal(ours, theirs)
    assert_same(*(watch.samples(True) for _, watch, _ in runs))


def test_a_cached_mosaic_reads_through_the_image_cache_and_gives_the_same(collages, tmp_path):
    changes, runs, decodes = dict(NO_VALIDATION, custom_hooks=[]), [], []
    for cache in (False, '64MiB'):
        cfg = small('RTMDet', collages, tmp_path, gpuaug=dict(cache=cache), **changes)
        whole = dict(autospec=True, side_effect=EncodedImage._decode_whole)
        with mock.patch.object(EncodedImage, '_decode_whole', **whole) as decode:
            runs.append(torch.cat(trained(cfg)[1].inputs(True)))
        decodes.append(decode.call_count)
    assert torch.equal(*runs) and decodes[0] >= 16 and decodes[1] == 8


def test_a_step_with_no_adapter_runs_as_in_stock_and_the_log_says_why(collages, tmp_path):
    cfg = small('Mask R-CNN', collages, tmp_path)
    cfg.train_dataloader.dataset.pipeline.insert(
        3, dict(type='Normalize', mean=[0] * 3, std=[1] * 3)
    )
    runner, _, sources = trained(cfg)
    assert None not in sources
    assert re.search('Normalize +workers +it reads the pixels', log_of(runner))
    assert re.search('train +RandomFlip +device', log_of(runner))


def test_a_step_that_has_no_kernel_for_its_image_runs_as_in_stock(collages, tmp_path):
    cfg = small('ADE20K', collages, tmp_path)
    cfg.train_dataloader.dataset.pipeline[0].update(color_type='color', to_float32=True)
    runner, watch, _ = trained(cfg)
    assert len(watch.inputs(True)) == 4 and 'no kernel for float32' in log_of(runner)
    assert next(iter(runner.train_dataloader))['data_samples']  # its endless sampler goes on


@pytest.mark.parametrize('name', ['ADE20K', 'RTMDet'])
def test_the_libraries_inference_takes_the_explicit_form(collages, tmp_path, name):
    cfg, image = small(name, collages, tmp_path), str(collages / 'images/0.jpg')
    torch.save(dict(state_dict=build(cfg).model.state_dict(), meta={}), tmp_path / 'model.pth')
    explicit, results = offload(cfg), []
    if name == 'RTMDet':  # as a user may type it
        explicit.test_dataloader = explicit.val_dataloader
    for one in (explicit, cfg):
        files = str(tmp_path / 'config.py'), str(tmp_path / 'model.pth')
        one.dump(files[0])
        if name == 'ADE20K':
            results.append(MMSegInferencer(*files, device='cpu')(image)['predictions'])
        else:
            model = init_detector(*files, palette='random', device='cpu')
            results.append(inference_detector(model, image).pred_instances)
    assert_same(*results)


def test_the_validation_guard_splits_a_batch_that_does_not_fit(collages, tmp_path):
    cfg, results = small('Mask R-CNN', collages, tmp_path, **{'val_dataloader.batch_size': 4}), []
    for most in (4, 1):

        def refuse(_, arguments, most=most):
            if len(arguments[0]) > most:
                raise torch.OutOfMemoryError('CUDA out of memory.')

        watch = Watch()
        runner = build(cfg, watch)
        runner.model.backbone.register_forward_pre_hook(refuse)
        runner.val()
        results.append(torch.cat([one for one in watch.inputs(False) if len(one) <= most]))
    assert len(results[0]) == 8 and torch.equal(*results)


def test_a_later_epoch_comes_from_the_image_cache(collages, tmp_path):
    cfg = small('Mask R-CNN', collages, tmp_path, gpuaug=dict(cache='64MiB'))
    decoded = mock.patch.object(
        EncodedImage, 'decode', autospec=True, side_effect=EncodedImage.decode
    )
    counts, hook = [], Hook()
    with decoded as decode:
        hook.after_train_epoch = lambda _: counts.append(decode.call_count)
        hook.before_train_epoch = lambda _: decode.reset_mock()
        build(cfg, hook).train()
    assert counts[0] > 0 == counts[1]


@pytest.mark.parametrize('name', RECIPES)
def test_tritons_kernels_make_the_same_batches_from_a_workers_launches(collages, tmp_path, name):
    batches = []
    for kernels in ('triton', 'cpu'):
        cfg = small(name, collages, tmp_path, workers=1, **NO_VALIDATION)
        ours = 'GpuSegDataPreProcessor' if name == 'ADE20K' else 'GpuDetDataPreprocessor'
        cfg.model.data_preprocessor.update(type=ours, kernels=kernels, batch_augments=None)
        cfg.model.data_preprocessor.update(mean=[0] * 3, std=[1] * 3)
        runner = build(cfg)
        preprocessor = runner.model.data_preprocessor
        assert type(preprocessor.new_kernels(deep=True)).__name__.lower().startswith(kernels)
        batch = next(iter(runner.train_dataloader))
        assert (batch.unmade()['inputs'].recording is not None) == (kernels == 'triton')
        batches.append(preprocessor(batch, True))
        runner.train_dataloader.close()
    assert_same_batches([batches], 0.5)


def test_a_crop_network_in_a_segmentation_pipeline(collages, tmp_path):
    cfg = small('ADE20K', collages, tmp_path, workers=2, **NO_VALIDATION)
    cfg.train_dataloader.dataset.pipeline.insert(2, bright_crop(margin=0))
    runner, watch, sources = trained(cfg)
    assert runner.train_dataloader.num_workers == 2 and None not in sources
    assert 'loads batches itself' not in log_of(runner)
    assert all(one.gt_sem_seg.shape == (64, 64) for one in watch.samples(True))
