"""Users' steps and users' calls of a model, behind a crop network. ``test_crops`` has the images."""

import copy
import inspect
import pickle

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import Compose, pseudo_collate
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


def boxes_of_the_left_part(results):
    results['gt_bboxes'] = np.float32([[0, 0, results['width'] * 0.6, results['height']]] * 3)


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


def boxes_in_place(results):
    results['gt_bboxes'].tensor[:] = torch.from_numpy(corners_of(results))


def map_in_place(results):
    labels = results['gt_seg_map']
    labels[:] = cv2.resize(cv2.imread(results['seg_map_path'], 0), labels.shape[::-1])


def whole_masks_in_place(results):
    masks = results['gt_masks']
    masks.masks = (cv2.imread(results['img_path']) > 136).transpose(2, 0, 1).astype(np.uint8)
    masks.height, masks.width = results['ori_shape']


def relabels_by_file(results):
    results['gt_seg_map'][results['gt_seg_map'] == 1] = 2 + ('1.png' in results['seg_map_path'])


def hides_an_instance(results, corner=(0, 0)):
    left, top, right, bottom = np.subtract(results['instances'][0]['bbox'], corner * 2).astype(int)
    results['img'][top + 9 : bottom - 9, left + 9 : right - 24] = 0


def hides_an_instance_of_the_crop(results):
    hides_an_instance(results, results.get('source_crop', (0, 0))[:2])


def boxes_of_the_crop(results):
    results['gt_bboxes'] = corners_of(results) - results.get('source_crop', (0, 0))[:2] * 2
    results['gt_bboxes'] = results['gt_bboxes'].astype(np.float32)


def tints_by_class(results):
    results['img'][..., results['instances'][0]['bbox_label']] |= 1


def hides_the_ground(results):
    labels = cv2.imread(results['seg_map_path'], 0)
    results['img'][cv2.resize(labels, results['img'].shape[1::-1]) == 0] = 0


def clips_the_instances(results):
    for one in results['instances']:
        one['bbox'] = np.clip(one['bbox'], 0, results['img_shape'][::-1] * 2).tolist()


def drops_small_instances(results):
    results['instances'] = [one for one in results['instances'] if one['bbox'][2] > one['bbox'][0] + 9][1:]  # fmt: skip


def bright_box(results):
    left, top, width, height = cv2.boundingRect((results['img'].max(axis=2) > 136).view('u1'))
    return [left, top, left + width, top + height]


def finds_a_box(results):
    results['gt_bboxes'] = np.float32([bright_box(results)])


def finds_an_instance(results):
    results['instances'] = [dict(bbox=bright_box(results), bbox_label=0, ignore_flag=0)]


def loads_and_resizes(results):
    return Compose([support.build(TRANSFORMS, one, 'mmdet') for one in (LABELS['mmdet'], RESIZE)])(results)  # fmt: skip


def labels_by_row(results):
    for row in range(len(results['gt_bboxes_labels'])):
        results['gt_bboxes_labels'][row] = results['instances'][row]['bbox_label']


def erases_in_place(results):
    results['img'][:20, :20] = results['gt_seg_map'][:20, :20] = results['sample_idx'] % 2 + 1


def crops_round_the_boxes(results, moves=False):
    corners = results['gt_bboxes'].tensor.int()
    left, top, right, bottom = *corners[:, :2].amin(0).tolist(), *corners[:, 2:].amax(0).tolist()
    results.update(
        img=results['img'][top:bottom, left:right], source_crop=(left, top, right, bottom)
    )
    if moves:
        results['gt_bboxes'].translate_([-left, -top])


def crops_and_moves_the_boxes(results):
    crops_round_the_boxes(results, moves=True)


@TRANSFORMS.register_module()
class UsersEdit:
    def __init__(self, name):
        self.edit = globals()[name]

    def __call__(self, results):
        return self.edit(results) or results


def own(function):
    return dict(type='UsersEdit', name=function.__name__)


def batch_of(library, folder, *steps):
    dataset = config(library, folder, folder, steps).train_dataloader.dataset
    (batch,) = our_loader(support.build(DATASETS, dataset, library), collate=pseudo_collate)
    return dict(inputs=list(batch['inputs']), data_samples=list(batch['data_samples']))


@pytest.mark.parametrize(
    'library, crop, edit',
    [
        ('mmdet', ONE_SHAPE, other_boxes),
        ('mmdet', CROP, copies_and_adds_a_map),
        ('mmdet', CROP, boxes_from_masks),
        ('mmdet', CROP, keeps_the_last),
        ('mmdet', CROP, converts_and_back),
        ('mmdet', ONE_SHAPE, whole_masks_in_place),
        ('mmdet', CROP, hides_an_instance_of_the_crop),
        ('mmdet', CROP, boxes_of_the_crop),
        ('mmdet', CROP, tints_by_class),
        ('mmdet', CROP, boxes_of_the_left_part),
        ('mmseg', CROP, relabels_by_file),
        ('mmseg', CROP, other_map),
        ('mmseg', CROP, other_map_like_the_first),
        ('mmseg', CROP, relabels),
    ],
)
def test_a_step_that_reloads_or_edits_gives_the_same_on_either_side(shapes, library, crop, edit):
    labels, step = LABELS[library], own(edit)
    behind, before = (batch_of(library, shapes, labels, *two) for two in ([crop, step], [step, crop]))  # fmt: skip
    assert_same(behind, before)


@pytest.mark.parametrize('edit, later', [(finds_a_box, []), (boxes_of_the_crop, []), (drops_small_instances, [LABELS['mmdet']])])  # fmt: skip
def test_a_step_that_sees_one_frame_gives_the_same_on_either_side(shapes, edit, later):
    assert_same(*(batch_of('mmdet', shapes, *two, *later) for two in ([CROP, own(edit)], [own(edit), CROP])))  # fmt: skip


def test_an_augmentation_may_edit_the_image_and_its_map_in_place(shapes):
    batch = batch_of('mmseg', shapes, LABELS['mmseg'], CROP, own(erases_in_place))
    for image, sample in zip(*batch.values(), strict=True):
        assert (sample.gt_sem_seg.data[:, :20, :20] == image[:, :20, :20]).all()


@pytest.mark.parametrize('edit', [crops_round_the_boxes, crops_and_moves_the_boxes])
def test_a_users_crop_has_what_it_leaves_cut_for_it(shapes, edit):
    crop = dict(type='RunInPreprocessor', transforms=[own(edit)])
    for image, sample in zip(
        *batch_of('mmdet', shapes, LABELS['mmdet'], crop).values(), strict=True
    ):
        masks = sample.gt_instances.masks
        assert (masks.masks == (image > 136).numpy()).mean() > 0.99
        assert_same(sample.gt_instances.bboxes, masks.get_bboxes('hbox'))


def test_annotations_that_load_again_after_the_resize_are_scored(shapes, tmp_path):
    labels = LABELS['mmdet']
    for sample in scored(for_testing('mmdet', shapes, tmp_path, [labels, CROP, RESIZE, labels]))[1]:
        assert (sample.gt_instances.bboxes - sample.pred_instances.bboxes).abs().max() < 1


@pytest.mark.parametrize(
    'library, steps, message',
    [
        ('mmdet', [LABELS['mmdet'], CROP, own(boxes_like_the_first)], 'reads both gt_bboxes and instances'),
        ('mmseg', [LABELS['mmseg'], CROP, RESIZE, own(map_at_the_size_of_the_first)], 'reads both gt_seg_map and seg_map_path'),
        ('mmdet', [LABELS['mmdet'], ONE_SHAPE, own(boxes_in_another_order)], 'has dropped the rows of gt_masks'),
        ('mmdet', [LABELS['mmdet'], CROP, own(boxes_in_place)], 'reads both gt_bboxes and instances'),
        ('mmseg', [LABELS['mmseg'], CROP, own(map_in_place)], 'reads both gt_seg_map and seg_map_path'),
        ('mmdet', [CROP, own(hides_an_instance)], "UsersEdit uses img .* with the bbox of instances.*Put it before the crop"),
        ('mmdet', [CROP, own(loads_and_resizes)], 'reads both img and instances'),
        ('mmdet', [CROP, own(clips_the_instances)], 'uses img_shape .* with the bbox of instances'),
        ('mmdet', [CROP, own(finds_an_instance)], 'uses img .* with new instances'),
        ('mmseg', [CROP, own(hides_the_ground)], 'uses img .* with seg_map_path'),
        ('mmdet', [LABELS['mmdet'], ONE_SHAPE, own(labels_by_row)], 'uses gt_bboxes_labels .* with the rows of instances'),
        ('mmdet', [CROP, own(new_ori_shape), LABELS['mmdet']], 'replaces the ori_shape'),
    ],
)  # fmt: skip
def test_a_step_whose_frame_is_not_clear_is_refused(shapes, library, steps, message):
    with pytest.raises(UsageError, match=message):
        batch_of(library, shapes, *steps)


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
