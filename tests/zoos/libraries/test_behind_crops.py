"""Users' steps and users' calls of a model, behind a crop network. ``test_crops`` has the images."""

import copy
import inspect
import pickle

import cv2
import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, TRANSFORMS
from mmseg.models import EncoderDecoder

from mmgpuaug import UsageError
from mmgpuaug.cli import main
from tests.support import build, log_of, our_loader

from . import support
from .support import LOAD, assert_same, assert_same_batches, by_both_routes
from .test_crops import CROP, LABELS, ORDERS, PACKS, RESIZE, Outputs, config, for_testing, scored
from .test_crops import shapes as shapes

ONE_SHAPE = dict(CROP, keep='largest', margin=0)  # two of the three instances fall outside


def corners_of(results):
    return np.array([one['bbox'] for one in results['instances']], np.float32)


def other_boxes(results):
    results['gt_bboxes'] = corners_of(results) + np.float32([1, 1, -1, -1])


def other_map(results):
    results['gt_seg_map'] = 3 - cv2.imread(results['seg_map_path'], 0)


def other_map_like_the_first(results):
    labels = 3 - cv2.imread(results['seg_map_path'], 0)
    results['gt_seg_map'] = labels.astype(results['gt_seg_map'].dtype)


def copies_and_adds_a_map(results):
    return copy.deepcopy(results) | dict(gt_seg_map=np.zeros(results['ori_shape'], np.uint8), name=results['img_path'])  # fmt: skip


def boxes_from_masks(results):
    results['gt_bboxes'] = results['gt_masks'].get_bboxes('hbox')


def keeps_the_last(results):
    if results['img_path']:
        for key in ('gt_bboxes', 'gt_bboxes_labels', 'gt_masks', 'gt_ignore_flags'):
            results[key] = results.pop(key)[np.array([-1])]


def converts_and_back(results):
    everything = dict(results)
    masks = everything['gt_masks']
    results['gt_masks'] = BitmapMasks(masks.masks, masks.height, masks.width)
    results['gt_bboxes'] = HorizontalBoxes(everything['gt_bboxes'].tensor + 1e-3)


def relabels(results):
    results['gt_seg_map'] = 3 - results.pop('gt_seg_map')


def boxes_like_the_first(results):
    results['gt_bboxes'] = type(results['gt_bboxes'])(corners_of(results))


def map_at_the_size_of_the_first(results):
    labels, size = cv2.imread(results['seg_map_path'], 0), results['gt_seg_map'].shape
    results['gt_seg_map'] = cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST)


def boxes_in_another_order(results):
    results['gt_bboxes'] = np.roll(corners_of(results), 1, axis=0)


def new_ori_shape(results):
    results['ori_shape'] = results['img_shape']


@TRANSFORMS.register_module()
class UsersEdit:
    def __init__(self, name):
        self.edit = globals()[name]

    def __call__(self, results):
        return self.edit(results) or results


def own(function):
    return dict(type='UsersEdit', name=function.__name__)


def samples(library, folder, *steps):
    dataset = config(library, folder, folder, steps).train_dataloader.dataset
    (batch,) = our_loader(support.build(DATASETS, dataset, library), collate=pseudo_collate)
    return batch['data_samples']


@pytest.mark.parametrize(
    'library, crop, edit',
    [
        ('mmdet', ONE_SHAPE, other_boxes),
        ('mmdet', CROP, copies_and_adds_a_map),
        ('mmdet', CROP, boxes_from_masks),
        ('mmdet', CROP, keeps_the_last),
        ('mmdet', CROP, converts_and_back),
        ('mmseg', CROP, other_map),
        ('mmseg', CROP, other_map_like_the_first),
        ('mmseg', CROP, relabels),
    ],
)
def test_a_step_that_reloads_or_edits_gives_the_same_on_either_side(shapes, library, crop, edit):
    labels, step = LABELS[library], own(edit)
    behind, before = (samples(library, shapes, labels, *two) for two in ([crop, step], [step, crop]))  # fmt: skip
    assert_same(behind, before)


@pytest.mark.parametrize(
    'library, steps, message',
    [
        ('mmdet', [LABELS['mmdet'], CROP, own(boxes_like_the_first)], 'reads both gt_bboxes and instances'),
        ('mmseg', [LABELS['mmseg'], CROP, RESIZE, own(map_at_the_size_of_the_first)], 'reads both gt_seg_map and seg_map_path'),
        ('mmdet', [LABELS['mmdet'], ONE_SHAPE, own(boxes_in_another_order)], 'has dropped the rows of gt_masks'),
        ('mmdet', [CROP, own(new_ori_shape), LABELS['mmdet']], 'replaces the ori_shape'),
    ],
)  # fmt: skip
def test_a_step_whose_frame_is_not_clear_is_refused(shapes, library, steps, message):
    with pytest.raises(UsageError, match=message):
        samples(library, shapes, *steps)


def test_what_is_loaded_last_is_scored(shapes, tmp_path):
    for later in ([own(other_map), RESIZE], [RESIZE, own(other_map)]):
        for sample in scored(for_testing('mmseg', shapes, tmp_path, [LABELS['mmseg'], CROP, *later]))[1]:  # fmt: skip
            assert np.array_equal(sample.gt_sem_seg.data[0], 3 - cv2.imread(sample.seg_map_path, 0))


@pytest.mark.parametrize('library', LABELS)
def test_workers_that_know_the_boxes_give_the_same_results(shapes, tmp_path, library):
    outputs, steps = Outputs(), ORDERS['before'](LABELS[library])
    runner = build(for_testing(library, shapes, tmp_path, steps, workers=1), outputs)
    runner.test()
    first = outputs.samples
    runner.test()
    assert ' 0 through the network' in log_of(runner)
    assert_same(outputs.samples, first)


@pytest.mark.parametrize('library', LABELS)
def test_every_way_to_ask_a_model_gives_the_sources_frame(shapes, tmp_path, library):
    runner = build(for_testing(library, shapes, tmp_path, ORDERS['before'](LABELS[library])))
    model, batch = runner.model.eval(), next(iter(runner.test_dataloader))
    data = model.data_preprocessor(batch)
    inputs, given = data['inputs'], list(data['data_samples'])
    expected = model(inputs, given, 'predict')
    assert 'crop_background' in expected[0]

    class Later(EncoderDecoder):
        """A class that is defined after the crop has been built."""

        num_classes = model.num_classes

        def predict(self, inputs, data_samples):
            return inspect.unwrap(type(model).predict)(model, inputs, data_samples)

    later = Later.__new__(Later)
    ways = [model.predict, model.forward, later.predict, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]  # fmt: skip
    for ask in ways:
        mode = {} if getattr(ask, '__name__', '') == 'predict' else dict(mode='predict')
        assert_same(ask(inputs, given, **mode), expected)


def test_polygons_stay_polygons_behind_a_function_of_the_batch(collages):
    labels, resize = dict(LABELS['mmdet'], poly2mask=False), dict(RESIZE, scale=(70, 50), keep_ratio=False)  # fmt: skip
    same = dict(type='ApplyToBatch', function='torch:clone', keeps_geometry=True)
    ours, theirs = (
        support.dataset_config('mmdet', collages, [LOAD, labels, resize, *steps, PACKS['mmdet']])
        for steps in ([same], [])
    )
    assert_same_batches(by_both_routes('mmdet', ours, oracle=theirs, reading=None), 0.5)


def brightens(results):
    results['img'] = (results['img'] + 100).clip(0, 255).astype(np.uint8)


def test_a_step_after_copy_paste_gets_stocks_integers(collages):
    inner = support.dataset_config('mmdet', collages, [LOAD, LABELS['mmdet']])
    steps = [dict(type='CopyPaste'), dict(type='RandomFlip', prob=0.5), own(brightens), PACKS['mmdet']]  # fmt: skip
    dataset = dict(type='MultiImageMixDataset', dataset=inner, pipeline=steps)
    assert_same_batches(by_both_routes('mmdet', dataset, reading=['UsersEdit']), 0)


def test_mmsegs_mosaic_may_replace_ori_shape_in_training(shapes, tmp_path, capsys):
    cfg, path = config('mmseg', shapes, tmp_path, [CROP, LABELS['mmseg']]), tmp_path / 'config.py'
    inner = cfg.train_dataloader.dataset
    inner.pipeline = inner.pipeline[:-1]
    mixing = [dict(type='RandomMosaic', prob=1, img_scale=(32, 32)), PACKS['mmseg']]
    cfg.train_dataloader.dataset = dict(type='MultiImageMixDataset', dataset=inner, pipeline=mixing)
    cfg.dump(path)
    command = ['verify', str(path), '-n', '2', '-o', str(tmp_path / 'picture.png')]
    assert not main(command), capsys.readouterr()
