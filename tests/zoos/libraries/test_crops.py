"""Crop networks in mmseg's and mmdet's pipelines.

The images show their annotations: each class has a colour. So a model can return the truth from its
input alone, and stock's own code takes that to the size of ``ori_shape``.
"""

import copy
import json
import random

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.models import BaseDetector
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, MODELS, TRANSFORMS
from mmengine.structures import InstanceData, PixelData
from mmseg.apis import MMSegInferencer, inference_model, init_model
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import nn

from mmgpuaug import UsageError, offload
from mmgpuaug.cache import Folder
from mmgpuaug.cli import main
from mmgpuaug.targets.window import Window, cut
from tests.support import BrightNet, Watch, bright_crop, build, log_of, our_loader, photos

from . import support
from .recipes import TWO_LINES, small
from .support import LOAD, assert_same, assert_same_batches, by_both_routes

HEIGHT, WIDTH, COUNT = 192, 256, 4
CLASSES = ('blue', 'green', 'red')
CROP = bright_crop(model=dict(type='BrightNet', level=60), keep='all', margin=9)
RESIZE = dict(type='Resize', scale=(256, 256), keep_ratio=True)
LABELS = dict(
    mmseg=dict(type='LoadAnnotations'), mmdet=dict(type='LoadAnnotations', with_mask=True)
)
PACKS = dict(mmseg=dict(type='PackSegInputs'), mmdet=dict(type='PackDetInputs'))
ORDERS = dict(
    before=lambda labels: [labels, CROP, RESIZE],
    after=lambda labels: [CROP, labels, RESIZE],
    last=lambda labels: [CROP, RESIZE, labels],
)


@pytest.fixture(scope='module')
def shapes(data, tmp_path_factory):
    """Darkened photographs, with a shape of each class somewhere off their centre."""
    folder, rng = tmp_path_factory.mktemp('shapes'), np.random.default_rng(0)
    records = dict(images=[], annotations=[], categories=[dict(id=k + 1, name=name) for k, name in enumerate(CLASSES)])  # fmt: skip
    for part in ('images', 'maps'):
        (folder / part).mkdir()
    for number, photo in enumerate(photos(data, COUNT)):
        image, labels = cv2.resize(photo, (WIDTH, HEIGHT)) // 8, np.zeros((HEIGHT, WIDTH), np.uint8)
        corner = rng.integers(0, (WIDTH - 130, HEIGHT - 90))
        for k in range(len(CLASSES)):
            x, y = (corner + np.array([42 * k, rng.integers(30)])).tolist()
            outline = [x, y, x + 38, y, x + 38, y + 30, x + 20, y + 30, x + 20, y + 56, x, y + 56]
            for part in (np.s_[y : y + 30, x : x + 38], np.s_[y : y + 56, x : x + 20]):
                image[part], labels[part] = 255 * np.eye(3)[k], k + 1
            annotation = dict(image_id=number, category_id=k + 1, bbox=[x, y, 38, 56], area=1660, iscrowd=0)  # fmt: skip
            records['annotations'].append(dict(annotation, id=3 * number + k + 1, segmentation=[outline]))  # fmt: skip
        cv2.imwrite(str(folder / f'images/{number}.png'), image)
        cv2.imwrite(str(folder / f'maps/{number}.png'), labels)
        records['images'].append(dict(id=number, file_name=f'{number}.png', width=WIDTH, height=HEIGHT))  # fmt: skip
    (folder / 'instances.json').write_text(json.dumps(records))
    return folder


@MODELS.register_module()
class ColourHead(BaseDecodeHead):
    def __init__(self, **options):
        super().__init__(3, 3, in_index=0, **options)

    def forward(self, inputs):
        colours = inputs[0] + 0 * self.conv_seg.bias.sum()
        if self.out_channels == 1:
            return colours.amax(dim=1, keepdim=True) - 136
        return torch.cat([torch.full_like(colours[:, :1], 136), colours], dim=1)


@MODELS.register_module()
class AsFeatures(nn.Module):
    def forward(self, images):
        return (images,)


@MODELS.register_module()
class ColourDetector(BaseDetector):
    """As mmdet's own, it scales boxes by ``scale_factor`` and masks to ``ori_shape``."""

    num_classes = len(CLASSES)

    def __init__(self, data_preprocessor, masks=True, **_):
        super().__init__(data_preprocessor)
        self.weight, self.masks = nn.Parameter(torch.zeros(())), masks

    def loss(self, inputs, samples):
        return dict(loss=self.weight * inputs.mean())

    def predict(self, inputs, samples):
        for image, sample in zip(inputs, samples, strict=True):
            image = image[None, :, : sample.img_shape[0], : sample.img_shape[1]]
            points = [(plane > 136).nonzero().flip(1) for plane in image[0]]
            boxes = torch.stack([torch.cat([one.amin(0), one.amax(0) + 1]) for one in points])
            boxes = boxes / torch.tensor(sample.scale_factor * 2)
            found = InstanceData(bboxes=boxes, labels=torch.arange(3), scores=torch.ones(3))
            if self.masks:
                found.masks = nn.functional.interpolate(image, sample.ori_shape, mode='bilinear')[0] > 136  # fmt: skip
                things = torch.where(found.masks.any(0), found.masks.byte().argmax(0) + 1000, 3)
                sample.pred_panoptic_seg = PixelData(sem_seg=things[None])
            sample.pred_instances = found
        return samples

    extract_feat = _forward = None


@MODELS.register_module()
class BrightBoxes(nn.Module):
    def forward(self, images):
        points = [(image.amax(dim=0) > 0.5).nonzero().flip(1).float() for image in images]
        boxes = [torch.cat([one.amin(0), one.amax(0) + 1]) if len(one) else torch.zeros(4) for one in points]  # fmt: skip
        return [dict(boxes=box[None], scores=torch.ones(1)) for box in boxes]


@TRANSFORMS.register_module()
class UsersAnnotations:
    """A load step of the user's, which stock's classes know nothing of."""

    def __init__(self, size_from='ori_shape'):
        self.size_from = size_from

    def __call__(self, results):
        size = results[self.size_from]
        if 'instances' in results:
            boxes = np.array([one['bbox'] for one in results['instances']], np.float32)
            relative = boxes / np.float32([results['width'], results['height']] * 2)
            results['gt_bboxes'] = relative * np.float32(getattr(size, 'shape', size)[1::-1] * 2)
            results['gt_bboxes_labels'] = np.array([one['bbox_label'] for one in results['instances']])  # fmt: skip
        else:
            labels = cv2.imread(results['seg_map_path'], 0)
            results['gt_seg_map'] = cv2.resize(labels, getattr(size, 'shape', size)[1::-1], interpolation=0)  # fmt: skip
            results['seg_fields'].append('gt_seg_map')
        return results


@TRANSFORMS.register_module()
class UsersCrop:
    def __call__(self, results):
        left, top, width, height = cv2.boundingRect((results['img'].max(axis=2) > 136).view('u1'))
        results['img'] = results['img'][top : top + height, left : left + width]
        results['source_crop'] = left, top, left + width, top + height
        return results


class Outputs(Hook):
    def before_run(self, runner):
        self.samples = []

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.samples += outputs


def config(library, folder, work_dir, steps, workers=0, **changes):
    """All three loaders have these steps."""
    pipeline = [LOAD, *steps, *[PACKS[library]] * (steps[-1]['type'] != 'TestTimeAug')]
    dataset = support.dataset_config(library, folder, pipeline)
    if library == 'mmseg':
        dataset.update(type='BaseSegDataset', img_suffix='.png')
        dataset['metainfo'] = dict(classes=('ground', *CLASSES), palette=[[0, 0, 0]] * 4)
        model = dict(
            type='EncoderDecoder',
            data_preprocessor=dict(type='SegDataPreProcessor', size_divisor=32),
            backbone=dict(type='AsFeatures'),
            decode_head=dict(type='ColourHead', num_classes=4),
            test_cfg=dict(mode='whole'),
        )
        metric, visualizer = dict(type='IoUMetric'), 'SegLocalVisualizer'
    else:
        dataset['metainfo'] = dict(classes=CLASSES)
        model = dict(type='ColourDetector', backbone={}, data_preprocessor=dict(type='DetDataPreprocessor', pad_size_divisor=32))  # fmt: skip
        metric = dict(type='CocoMetric', ann_file=str(folder / 'instances.json'), metric=['bbox', 'segm'])  # fmt: skip
        visualizer = 'DetLocalVisualizer'
    loader = dict(batch_size=1, num_workers=workers, dataset=dataset, sampler=dict(type='DefaultSampler', shuffle=False))  # fmt: skip
    cfg = dict(
        TWO_LINES, default_scope=library, work_dir=str(work_dir), model=model, test_pipeline=pipeline,
        visualizer=dict(type=visualizer, name=library), default_hooks=dict(checkpoint=None),
        train_dataloader=dict(loader, batch_size=2), train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.0)),
        test_dataloader=loader, test_evaluator=metric, test_cfg={},
    )  # fmt: skip
    cfg = Config(json.loads(json.dumps(cfg), object_hook=_tuples), format_python_code=False)
    cfg.merge_from_dict(changes)
    return cfg


def _tuples(mapping):
    return {k: tuple(v) if k in ('scale', 'classes') else v for k, v in mapping.items()}


def for_testing(*args, **kwargs):
    return config(*args, train_dataloader=None, train_cfg=None, optim_wrapper=None, **kwargs)


def scored(cfg, **options):
    """The scores in points, and the data samples that the metric got."""
    outputs = Outputs()
    scores = build(cfg, outputs, **options).test()
    keys = dict.fromkeys(['coco/bbox_mAP', 'coco/segm_mAP'], 100) | dict(mIoU=1)
    return {key: scores[key] * keys[key] for key in keys.keys() & scores}, outputs.samples


@pytest.fixture(scope='module')
def uncropped(shapes, tmp_path_factory):
    """For each library, what stock gives with no crop."""
    folder, bigger = tmp_path_factory.mktemp('stock'), dict(RESIZE, scale=(512, 512))
    return {
        library: scored(for_testing(library, shapes, folder, [bigger, labels]), stock_runner=True)
        for library, labels in LABELS.items()
    }


def assert_as_uncropped(found, expected):
    (scores, samples), (best, whole) = found, expected
    assert scores and all(best[key] > 95 and abs(scores[key] - best[key]) <= 2 for key in scores)
    for sample, other in zip(samples, whole, strict=True):
        left, top, right, bottom = sample.source_crop
        assert (right - left) * (bottom - top) < HEIGHT * WIDTH / 2
        assert_same(sample.ori_shape, other.ori_shape)
        for key in {'gt_sem_seg', 'gt_instances', 'ignored_instances'} & {*other.keys()}:
            assert_same(sample.get(key), other.get(key))


@pytest.mark.parametrize('order', ORDERS)
@pytest.mark.parametrize('library', LABELS)
def test_the_truth_scores_as_with_no_crop(shapes, tmp_path, uncropped, library, order):
    cfg = for_testing(library, shapes, tmp_path, ORDERS[order](LABELS[library]), workers=order == 'before')  # fmt: skip
    scores, samples = scored(cfg)
    assert_as_uncropped((scores, samples), uncropped[library])
    for sample, other in zip(samples, uncropped[library][1], strict=True):
        if library == 'mmseg':
            assert torch.equal(sample.seg_logits.data.argmax(0)[None], sample.pred_sem_seg.data)
        else:
            same = sample.pred_panoptic_seg.sem_seg == other.pred_panoptic_seg.sem_seg
            assert same.float().mean() > 0.995


@pytest.mark.parametrize('library', LABELS)
def test_two_crops_a_mask_and_a_users_own_crop(shapes, tmp_path, uncropped, library):
    wide = dict(type='CropByDet', model=dict(type='BrightBoxes'), resize_shape=64, margin=20)
    mask = dict(CROP, type='MaskBySeg', dilate=8)
    del mask['margin']
    own = dict(type='RunInPreprocessor', transforms=[dict(type='UsersCrop')])
    for steps in ([wide, LABELS[library], mask, CROP], [LABELS[library], own], [wide, own, LABELS[library]]):  # fmt: skip
        cfg = for_testing(library, shapes, tmp_path, [*steps, RESIZE])
        assert_as_uncropped(scored(cfg), uncropped[library])


def twice_the_size(images):
    return nn.functional.interpolate(images, scale_factor=2.0)


def test_boxes_come_back_from_our_other_steps_that_scale(shapes, tmp_path):
    halve = dict(type='Resize', scale_factor=0.5)
    box = dict(type='Letterbox', size=128, position='top-left')
    larger = dict(type='ApplyToBatch', function=f'{__name__}:twice_the_size', keeps_geometry=True)
    cfg = for_testing('mmdet', shapes, tmp_path, [halve, box, larger, halve, LABELS['mmdet']], **{'test_evaluator.metric': 'bbox'})  # fmt: skip
    assert scored(cfg)[0]['coco/bbox_mAP'] > 85


def test_validation_does_not_get_the_crops_that_training_has_kept(shapes, tmp_path):
    own = dict(type='RunInPreprocessor', transforms=[dict(type='UsersCrop')], cache=True)
    cfg = config(
        'mmseg', shapes, tmp_path, [own, LABELS['mmseg'], RESIZE], gpuaug=dict(cache='50MB')
    )
    cfg.update(val_dataloader=copy.deepcopy(cfg.test_dataloader), val_evaluator=cfg.test_evaluator, val_cfg={})  # fmt: skip
    runner = build(cfg)
    runner.train()
    assert runner.message_hub.get_scalar('val/mIoU').min() > 98


def test_sliding_windows(shapes, tmp_path, uncropped):
    sliding = {'model.test_cfg': dict(mode='slide', crop_size=(64, 64), stride=(48, 48))}
    cfg = for_testing('mmseg', shapes, tmp_path, ORDERS['last'](LABELS['mmseg']), **sliding)
    assert_as_uncropped(scored(cfg), uncropped['mmseg'])


def with_views(library, shapes, folder, crop=CROP, **changes):
    meta = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction', 'reduce_zero_label')  # fmt: skip
    flips = [dict(type='RandomFlip', prob=prob, direction=way) for prob, way in ((0.0, 'vertical'), (1.0, 'horizontal'), (1.0, 'vertical'))]  # fmt: skip
    groups = [[RESIZE], flips, [LABELS[library]], [dict(PACKS[library], meta_keys=meta)]]
    cfg = for_testing(library, shapes, folder, [crop, dict(type='TestTimeAug', transforms=groups)], **changes)  # fmt: skip
    merging = dict(type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=9))  # fmt: skip
    cfg.model = dict(merging if library == 'mmdet' else dict(type='SegTTAModel'), module=cfg.model)
    return cfg


@pytest.mark.parametrize('library', LABELS)
def test_views_at_test_time(shapes, tmp_path, uncropped, library):
    boxes = {'model.masks': False, 'test_evaluator.metric': 'bbox'} if library == 'mmdet' else {}
    scores, samples = scored(with_views(library, shapes, tmp_path, **boxes))
    assert_as_uncropped((scores, samples), uncropped[library])
    assert library == 'mmseg' or all(len(one.pred_instances) == 3 for one in samples)


@pytest.mark.parametrize(
    'background, changes, expected',
    [
        (2, {}, 2),
        (None, {'test_dataloader.dataset.reduce_zero_label': True}, 255),
        (None, {'model.decode_head': dict(num_classes=2, out_channels=1, threshold=0.6)}, 0),
    ],
)
def test_what_a_segmentor_predicts_outside(shapes, tmp_path, background, changes, expected):
    crop = dict(CROP, background=background)
    plain = for_testing('mmseg', shapes, tmp_path, [crop, CROP, RESIZE, LABELS['mmseg']], **changes)
    for cfg in (plain, with_views('mmseg', shapes, tmp_path, crop, **changes)):
        cfg.test_dataloader.dataset.indices = 1
        (sample,) = scored(cfg)[1]
        labels, (left, top, right, bottom) = sample.pred_sem_seg.data[0].clone(), sample.source_crop
        assert labels.shape == (HEIGHT, WIDTH) and labels[top:bottom, left:right].max() in (1, 3)
        labels[top:bottom, left:right] = expected
        assert (labels == expected).all()


@pytest.mark.parametrize('library', LABELS)
def test_stocks_runner_and_inferencers(shapes, tmp_path, uncropped, library):
    cfg = for_testing(library, shapes, tmp_path, ORDERS['last'](LABELS[library]))
    assert_as_uncropped(scored(cfg, stock_runner=True), uncropped[library])
    if library == 'mmdet':  # its inferencers leave the step in, with nothing to load
        cfg = for_testing(library, shapes, tmp_path, ORDERS['before'](LABELS[library]))
    files, path = (str(tmp_path / 'config.py'), str(tmp_path / 'model.pth')), str(shapes / 'images/0.png')  # fmt: skip
    cfg.dump(files[0])
    meta = dict(dataset_meta=dict(classes=('ground', *CLASSES), palette=[(0, 0, 0)] * 4))
    torch.save(dict(state_dict=support.build(MODELS, cfg.model, library).state_dict(), meta=meta), files[1])  # fmt: skip
    truth = cv2.imread(str(shapes / 'maps/0.png'), 0)
    if library == 'mmseg':
        found = MMSegInferencer(*files, device='cpu')(path, return_vis=True)
        direct = inference_model(init_model(*files, device='cpu'), cv2.imread(path))
        maps = [found['predictions'], direct.pred_sem_seg.data[0].numpy()]
    else:
        inferencer = DetInferencer(*files, device='cpu', show_progress=False)
        found = inferencer(path, return_datasamples=True, no_save_pred=True)
        direct = inference_detector(init_detector(*files, device='cpu'), cv2.imread(path))
        masks = (one.pred_instances.masks.numpy() for one in (found['predictions'][0], direct))
        maps = [np.tensordot([1, 2, 3], one, 1) for one in masks]
    assert all((one == truth).mean() > 0.995 for one in maps)


@pytest.mark.parametrize('order', ['before', 'after'])
@pytest.mark.parametrize('library', LABELS)
def test_training_keeps_its_workers_and_its_annotations_fit(shapes, tmp_path, library, order):
    """The crop keeps one shape, with a slice of its neighbour."""
    crop, watch, BrightNet.seen = dict(CROP, keep='largest', cache=str(tmp_path / 'boxes.npz')), Watch(), 0  # fmt: skip
    steps = [crop if step is CROP else step for step in ORDERS[order](LABELS[library])]
    runner = build(config(library, shapes, tmp_path, [*steps, dict(type='RandomFlip', prob=0.5)], workers=2), watch)  # fmt: skip
    runner.train()
    assert runner.train_dataloader.num_workers == 2 and 'itself' not in log_of(runner)
    assert f'{COUNT} images, 0 through the network' in log_of(runner)
    assert BrightNet.seen == COUNT + 1  # with the blank image that tries it
    images = [image for batch in watch.inputs(True) for image in batch]
    assert len(images) == 2 * COUNT
    for image, sample in zip(images, watch.samples(True), strict=True):
        shown = image[:, : sample.img_shape[0], : sample.img_shape[1]] > 136
        if library == 'mmseg':
            masks = torch.stack([sample.gt_sem_seg.data[0] == k for k in (1, 2, 3)])
            masks = masks[:, : shown.shape[1], : shown.shape[2]]
        else:
            masks, shown = sample.gt_instances.masks.to_tensor(torch.bool, 'cpu'), shown[sample.gt_instances.labels]  # fmt: skip
        assert (masks & shown).sum() > 0.9 * (masks | shown).sum()


def test_mask_r_cnn_finds_what_it_finds_in_a_file_of_the_crop(collages, tmp_path):
    crop = bright_crop(margin=12, model=dict(type='BrightNet', level=170))
    cfg, outputs = small('Mask R-CNN', collages, tmp_path, **{'test_dataloader.dataset.indices': 2}), Outputs()  # fmt: skip
    plain = cfg.copy()
    plain.test_dataloader = copy.deepcopy(cfg.test_dataloader)
    cfg.test_dataloader.dataset.pipeline.insert(1, crop)
    cfg.gpuaug = dict(offload=False)  # so that both have stock's pixels
    runner = build(cfg, outputs)
    runner.test()
    runner.model.cfg = plain
    for sample in outputs.samples:
        (left, top, right, bottom), found = sample.source_crop, sample.pred_instances
        image = cv2.imread(sample.img_path)[top:bottom, left:right]
        expected = inference_detector(runner.model, image).pred_instances
        assert left + top > 0 and len(found) == 5 and expected.masks.any()
        assert_same(found.bboxes, expected.bboxes + torch.tensor([left, top] * 2))
        assert torch.equal(found.masks[:, top:bottom, left:right], expected.masks)
        assert found.masks.shape[1:] == (96, 128) and found.masks.sum() == expected.masks.sum()


def test_a_mixing_dataset_has_its_workers_once_the_boxes_are_known(shapes, tmp_path):
    cfg, watch = config('mmdet', shapes, tmp_path, [CROP, LABELS['mmdet']], workers=1), Watch()
    inner = cfg.train_dataloader.dataset
    inner.pipeline = [LOAD, CROP, dict(type='LoadAnnotations')]
    mixing = [dict(type='Mosaic', img_scale=(128, 128), center_ratio_range=(1, 1), pad_val=0), PACKS['mmdet']]  # fmt: skip
    cfg.train_dataloader.dataset = dict(type='MultiImageMixDataset', dataset=inner, pipeline=mixing)
    hook, BrightNet.seen = Hook(), 0
    hook.before_train_epoch = lambda runner: runner.train_dataloader.findings.warnings.first.clear()
    runner = build(cfg, watch, hook)
    runner.train()
    assert not runner.train_dataloader.findings.warnings.first
    for image, sample in zip(torch.cat(watch.inputs(True)), watch.samples(True), strict=True):
        instances = sample.gt_instances
        assert len(instances) == 12
        for box, label in zip(
            instances.bboxes.round().int().tolist(), instances.labels, strict=True
        ):
            assert (image[label, box[1] : box[3], box[0] : box[2]] > 136).float().mean() > 0.65


@pytest.mark.parametrize('library', LABELS)
def test_our_commands(shapes, tmp_path, capsys, library):
    crop, path = dict(CROP, cache=str(tmp_path / 'boxes.npz')), str(tmp_path / 'config.py')
    folder = dict(cache_dir=str(tmp_path / 'cache'))
    config(library, shapes, tmp_path, [crop, LABELS[library], RESIZE], gpuaug=folder).dump(path)
    assert not main(['cache', path]), capsys.readouterr()
    assert Folder(tmp_path / 'cache').held > 0
    picture = '-n', '2', '-o', str(tmp_path / 'picture.png')
    for command in (['verify', path, *picture], ['browse', path, *picture], ['crop', path]):
        assert not main(command), capsys.readouterr()
    assert len(np.load(crop['cache'])['boxes']) == COUNT


@pytest.mark.parametrize('library', LABELS)
def test_a_users_own_load_step_is_cropped_or_refused(shapes, tmp_path, library):
    def samples(*steps):
        dataset = config(library, shapes, tmp_path, [*steps, RESIZE]).train_dataloader.dataset
        (batch,) = our_loader(support.build(DATASETS, dataset, library), collate=pseudo_collate)
        return batch['data_samples']

    own = dict(type='UsersAnnotations')
    assert_same(samples(CROP, own), samples(own, CROP))
    labels = LABELS[library]
    assert_same(samples(labels, CROP, labels), samples(labels, CROP))
    for key in ('img_shape', 'img'):
        with pytest.raises(
            UsageError, match=r'UsersAnnotations reads both img.*adds gt_.*Put it before the crop'
        ):
            samples(CROP, dict(own, size_from=key))
    padded = [CROP, dict(type='Pad', size_divisor=64), own]
    with pytest.raises(UsageError, match='has not been cropped with the image'):
        build(config(library, shapes, tmp_path, padded)).train()


def test_what_cannot_be_made_right_stops_the_run(shapes, tmp_path):
    labels = LABELS['mmseg']
    with pytest.raises(UsageError, match='BinarizeLabels edits the annotations'):
        scored(for_testing('mmseg', shapes, tmp_path, [labels, CROP, dict(type='BinarizeLabels')]))
    with pytest.raises(UsageError, match='Load it before the crop'):
        build(config('mmseg', shapes, tmp_path, ORDERS['after'](labels)), stock_runner=True).train()
    with pytest.raises(UsageError, match='load it after the resize'):
        scored(for_testing('mmseg', shapes, tmp_path, ORDERS['before'](labels)), stock_runner=True)
    with pytest.raises(UsageError, match='Put the crop first'):
        scored(for_testing('mmseg', shapes, tmp_path, [RESIZE | dict(scale=(99, 99)), CROP, labels]), stock_runner=True)  # fmt: skip


@pytest.mark.parametrize(
    'make, steps, message',
    [
        (config, ORDERS['last'](LABELS['mmdet']), 'train_dataloader.*after both CropBySeg and Resize'),
        (for_testing, [dict(type='RandomResize', scale=(9, 9)), CROP], 'Put it before RandomResize'),
        (for_testing, [CROP, RESIZE, dict(type='LoadProposals')], 'LoadProposals comes after both'),
        (for_testing, [PACKS['mmdet'], CROP], 'already packed'),
        (config, [CROP, dict(type='InstaBoost')], 'InstaBoost comes after CropBySeg'),
        (for_testing, [dict(type='Letterbox', size=64)], 'cannot undo Letterbox'),
        (for_testing, [dict(type='RotateToPortrait'), RESIZE], 'cannot undo RotateToPortrait'),
        (for_testing, [CROP, dict(type='PackTrackInputs')], "a tracker's predictions"),
        (for_testing, [CROP, dict(PACKS['mmdet'], meta_keys=['img_id'])], "leaves out 'ori_shape'"),
    ],
)  # fmt: skip
def test_a_wrong_order_is_an_error_when_the_config_is_built(shapes, tmp_path, make, steps, message):
    for take in (build, offload):
        with pytest.raises(UsageError, match=message):
            take(make('mmdet', shapes, tmp_path, steps))


@TRANSFORMS.register_module()
class CropAsStock:
    """Asks a crop network for its window alone, and has mmdet's RandomCrop cut that out."""

    def __init__(self, network):
        self.network = TRANSFORMS.build(network)
        self.crop = TRANSFORMS.build(dict(type='mmdet.RandomCrop', crop_size=(1, 1), allow_negative_crop=True))  # fmt: skip

    def __call__(self, results):
        left, top, right, bottom = self.network(dict(img=results['img']))['source_crop']
        self.crop.crop_size, self.crop._rand_offset = (right - left, bottom - top), lambda _: (top, left)  # fmt: skip
        proposals = dict(img=results['img'], gt_bboxes=results['proposals'], gt_bboxes_labels=results['proposals_scores'])  # fmt: skip
        proposals, results = self.crop(proposals), self.crop(results)
        return results | dict(proposals=proposals['gt_bboxes'], proposals_scores=proposals['gt_bboxes_labels'])  # fmt: skip


@TRANSFORMS.register_module()
class MoreRecords:
    """What other datasets give: proposals, a label map and crowds."""

    def __call__(self, results):
        boxes = np.array([one['bbox'] for one in results['instances']])
        results['proposals'] = dict(bboxes=boxes + 1, scores=np.arange(len(boxes)))
        results['seg_map_path'] = results['img_path'].replace('images', 'maps')[:-3] + 'png'
        results['instances'][1]['ignore_flag'] = 1
        return results


@pytest.mark.parametrize('seed', range(10))
def test_annotations_in_any_order_are_what_mmdets_own_crop_gives(collages, seed):
    rng = random.Random(seed)
    crop = bright_crop(margin=rng.randrange(9), model=dict(type='BrightNet', level=170))
    boxes = dict(type='LoadAnnotations', box_type=rng.choice(['hbox', None]))
    rest = dict(type='LoadAnnotations', with_bbox=False, with_label=False)
    loaders = [boxes, dict(rest, with_mask=True, poly2mask=seed % 2), dict(rest, with_seg=True, imdecode_backend='pillow'), dict(type='LoadProposals')]  # fmt: skip
    loaders[1:] = rng.sample(loaders[1:], 3)
    ours, more = copy.deepcopy(loaders), dict(type='MoreRecords')
    pack = dict(PACKS['mmdet'], meta_keys=('img_shape', 'flip', 'homography_matrix'))
    ours.insert(seed % 5, crop)
    ours, theirs = (
        support.dataset_config('mmdet', collages, [LOAD, more, *steps, dict(type='RandomFlip', prob=0.5), pack])
        for steps in (ours, [*loaders, dict(type='CropAsStock', network=crop)])
    )  # fmt: skip
    pairs = list(by_both_routes('mmdet', ours, workers=int(seed in (1, 8)), oracle=theirs, reading=None, boxtype2tensor=False))  # fmt: skip
    assert_same_batches(pairs, 0)
    instances = [one.gt_instances for _, batch in pairs for one in batch['data_samples']]
    assert 0 < sum(map(len, instances)) < 3 * len(instances)  # some have fallen outside
    assert isinstance(instances[0].bboxes, HorizontalBoxes) == bool(boxes['box_type'])


def test_keypoints_and_masks_in_plain_arrays_are_cut():
    points = np.array([[[12, 22, 2], [40, 22, 2]], [[1, 1, 2], [2, 2, 2]]])
    masks, boxes = np.arange(5000).reshape(2, 50, 50), np.array([[5, 21, 45, 25], [0, 0, 10, 9]])
    results = dict(gt_keypoints=points, gt_masks=masks, gt_bboxes=boxes, gt_bboxes_labels=[7, 8])
    assert cut(results, list(results), Window(10, 20, 30, 35), (50, 50)).tolist() == [True, False]
    assert results['gt_keypoints'].tolist() == [[[2, 2, 2], [30, 2, 0]]]
    assert results['gt_bboxes'].tolist() == [[0, 1, 20, 5]] and results['gt_bboxes_labels'] == [7]
    assert np.array_equal(results['gt_masks'], masks[:1, 20:35, 10:30])
    with pytest.raises(UsageError, match=r'gt_seg_map of .*a\.png.* has the size \(9, 9\)'):
        cut(dict(img_path='a.png', gt_seg_map=np.ones((9, 9))), ['gt_seg_map'], Window(0, 0, 5, 5), (50, 50))  # fmt: skip
    with pytest.raises(UsageError, match=r'has the shape \(4, 5\)'):  # turned boxes
        cut(dict(gt_bboxes=np.ones((4, 5))), ['gt_bboxes'], Window(0, 0, 5, 5), (50, 50))


def test_a_model_that_has_a_default_preprocessor_gets_ours_with_its_defaults(shapes, tmp_path):
    class OwnDefaults(EncoderDecoder):
        def __init__(self, data_preprocessor=None, **options):
            defaults = dict(type='SegDataPreProcessor', mean=[1] * 3, std=[2] * 3)
            typed = data_preprocessor or {}
            super().__init__(data_preprocessor=typed if 'type' in typed else defaults | typed, **options)  # fmt: skip

    cfg = for_testing('mmseg', shapes, tmp_path, [RESIZE, LABELS['mmseg']])
    MODELS.register_module(module=OwnDefaults, force=True)
    cfg.model.type, cfg.model.data_preprocessor = 'OwnDefaults', dict(bgr_to_rgb=True)
    watches = [Watch(), Watch()]
    ours, theirs = (build(cfg, watch, stock_runner=watch is watches[1]) for watch in watches)
    assert type(ours.model.data_preprocessor).__name__ == 'GpuSegDataPreProcessor'
    assert ours.test() == theirs.test()
    assert_same(*(watch.inputs(False) for watch in watches))
