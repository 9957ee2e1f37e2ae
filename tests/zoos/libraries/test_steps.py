"""Each step against stock. They draw as stock does, so one seed gives both the same parameters."""

import copy
import json
import pickle
import shutil

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, TRANSFORMS
from PIL import Image
from pycocotools import mask as coco

from mmgpuaug.lazy import ADAPTERS
from mmgpuaug.loader import PackedBatch
from mmgpuaug.plan import global_seed
from mmgpuaug.preprocessor.building import nested_steps
from mmgpuaug.zoos.det.masks import SparseMasks
from mmgpuaug.zoos.det.runs import polygon_patches
from tests.support import our_loader

from .support import (
    BOXES,
    LOAD,
    MASKS,
    PACKS,
    assert_same,
    assert_same_batches,
    build,
    by_both_routes,
    dataset_config,
    with_stocks,
)

FLIP = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
KEEP = dict(keep_ratio=True)
FILTER = dict(type='FilterAnnotations', min_gt_bbox_wh=(9, 9), keep_empty=False)
POLYGONS = dict(MASKS, poly2mask=False)
MOSAIC = dict(type='Mosaic', img_scale=(48, 40), pad_val=114.0)
AFFINE = dict(type='RandomAffine', scaling_ratio_range=(0.5, 2), border=(-24, -20))
MIX_UP = dict(type='MixUp', img_scale=(48, 40), ratio_range=(0.8, 1.6), pad_val=114.0)
CACHED_MOSAIC = dict(type='CachedMosaic', img_scale=(48, 48), max_cached_images=6, prob=0.9)
CACHED_MIX_UP = dict(type='CachedMixUp', img_scale=(48, 48), ratio_range=(1.0, 1.0), max_cached_images=3, pad_val=(114, 114, 114))  # fmt: skip
RTMDET = [CACHED_MOSAIC, dict(type='RandomResize', scale=(96, 96), ratio_range=(0.3, 2.0), **KEEP), dict(type='RandomCrop', crop_size=(48, 48), recompute_bbox=True, allow_negative_crop=True), FLIP, dict(type='Pad', size=(48, 48), pad_val=dict(img=(114, 114, 114))), CACHED_MIX_UP, FILTER]  # fmt: skip
COLOURS = ['AutoContrast', 'Brightness', 'Color', 'Contrast', 'Equalize', 'Invert', 'Posterize', 'Sharpness', 'Solarize', 'SolarizeAdd']  # fmt: skip
WARPS = ['Rotate', 'ShearX', 'ShearY', 'TranslateX', 'TranslateY']
FLOATS = dict(type='PhotoMetricDistortion')
CENTRED = dict(type='RandomCenterCropPad', mean=[123.675, 116.28, 103.53], std=[1, 1, 1], to_rgb=True)  # fmt: skip
JITTER = [dict(type='RandomResize', scale=(90, 90), ratio_range=(0.3, 2.0), **KEEP), dict(type='RandomCrop', crop_size=(75, 70), recompute_bbox=True, allow_negative_crop=True), FLIP, dict(type='Pad', size=(75, 70))]  # fmt: skip
COPY_PASTE = dict(type='CopyPaste', bbox_occluded_thr=2, mask_occluded_thr=90)
SEG_MOSAIC = dict(type='RandomMosaic', prob=0.7, img_scale=(40, 48), pad_val=9)

# The library, the most mean error, and the steps between the load step and the pack step.
CASES = [
    ('mmseg', 0.5, [BOXES, dict(type='RandomResize', scale=(160, 64), ratio_range=(0.5, 2.0), **KEEP)]),
    ('mmseg', 0.5, [BOXES, dict(type='RandomChoiceResize', scales=[40, 70], resize_type='ResizeShortestEdge', max_size=80)]),
    ('mmseg', 0.5, [BOXES, dict(type='Resize', scale=(50, 70), interpolation='bicubic', backend='pillow')]),
    ('mmseg', 0, [BOXES, dict(type='RandomCrop', crop_size=(20, 140), cat_max_ratio=0.45), dict(FLIP, swap_seg_labels=[[5, 6]])]),
    ('mmseg', 0, [BOXES, dict(type='RandomCrop', crop_size=30), dict(type='Pad', size=(40, 36), pad_val=7), dict(type='GenerateEdge')]),
    ('mmseg', 0.2, [BOXES, dict(type='PhotoMetricDistortion')]),
    ('mmseg', 0.5, [BOXES, dict(type='RandomRotate', prob=1.0, degree=20), dict(type='mmengine.Resize', scale=(40, 30))]),
    ('mmdet', 0.5, [MASKS, dict(type='Resize', scale=(200, 70), **KEEP), FLIP, dict(type='Pad', size_divisor=32)]),
    ('mmdet', 0.5, [POLYGONS, dict(type='Resize', scale_factor=(0.7, 1.3), clip_object_border=False), FLIP]),
    ('mmdet', 0.5, [dict(BOXES, box_type=None), dict(type='FixScaleResize', scale=(77, 201), **KEEP), dict(type='GTBoxSubOne_GLIP'), dict(type='RandomFlip_GLIP', prob=0.5)]),
    ('mmdet', 0, [MASKS, dict(type='RandomCrop', crop_size=(14, 12))]),  # it drops most samples
    ('mmdet', 0.5, [MASKS, dict(type='RandomResize', scale=(90, 90), ratio_range=(0.2, 2.0), **KEEP), dict(type='RandomCrop', crop_type='absolute_range', crop_size=(40, 60), recompute_bbox=True), dict(FILTER, by_mask=True, min_gt_mask_area=60, keep_empty=True)]),
    ('mmdet', 0.5, [MASKS, FLIP, dict(type='RandomChoice', transforms=[[dict(type='RandomChoiceResize', scales=[(40, 99), (60, 99)], **KEEP)], [dict(type='Resize', scale=(70, 200), **KEEP), dict(type='RandomCrop', crop_size=(0.5, 0.6), crop_type='relative_range', allow_negative_crop=True), dict(type='Resize', scale=(50, 99), **KEEP)]])]),
    ('mmdet', 0, [MASKS, dict(type='Expand', mean=[123.675, 116.28, 103.53], ratio_range=(1, 2), prob=0.8), dict(type='MinIoURandomCrop')]),
    ('mmdet', 0, [MASKS, dict(type='Pad', pad_to_square=True, pad_val=dict(img=(114.0, 114.0, 114.0), masks=1)), FLIP]),
    ('mmdet', 0.01, [BOXES, dict(type='PhotoMetricDistortion'), dict(type='Expand', mean=(1.5, 2, 3), ratio_range=(1, 1.5)), dict(type='Resize', scale=(50, 40))]),
    ('mmdet', 0.2, [BOXES, dict(type='YOLOXHSVRandomAug', hue_delta=40)]),
    ('mmdet', 0.2, [BOXES, AFFINE]),
    ('mmdet', 0.5, [MASKS, *RTMDET]),
    ('mmdet', 0.5, [POLYGONS, *RTMDET]),
    ('mmdet', 0.5, [MASKS, dict(CACHED_MIX_UP, ratio_range=(0.6, 3.5), pad_val=50.0, random_pop=False, prob=0.7)]),
    ('mmseg', 0.2, [BOXES, dict(type='RandomRotate', prob=0.7, degree=70, pad_val=90, auto_bound=True)]),
    ('mmseg', 0.2, [BOXES, dict(type='RandomRotFlip', rotate_prob=0.2, flip_prob=0.9)]),
    ('mmseg', 0, [BOXES, dict(type='RandomCutOut', prob=0.8, n_holes=(0, 3), cutout_ratio=[(0.5, 0.2), (0.1, 0.9)], fill_in=(1, 99.7, 200), seg_fill_in=7)]),
    ('mmseg', 0, [BOXES, dict(type='CLAHE', clip_limit=3.0, tile_grid_size=(5, 2)), dict(type='AdjustGamma', gamma=1.7)]),
    ('mmseg', 0.5, [BOXES, dict(type='ResizeToMultiple', size_divisor=50, interpolation='bicubic')]),
    *(('mmdet', 0.5 * (name in ('Color', 'Sharpness', 'Contrast', 'Brightness')), [BOXES, dict(type=name, prob=0.8)]) for name in COLOURS),
    ('mmdet', 0.2, [MASKS, dict(type='RandAugment', aug_space=[[dict(type=name, img_border_value=(9, 99, 200))] for name in WARPS], aug_num=1)]),
    ('mmdet', 0.4, [BOXES, dict(type='RandAugment', aug_space=[[dict(type=name)] for name in WARPS])]),
    ('mmdet', 0, [MASKS, dict(type='AutoAugment', policies=[[dict(type='Invert'), FLIP], [dict(type='Equalize')]]), dict(type='RandomOrder', transforms=[dict(type='Solarize'), dict(type='Posterize', min_mag=2.0), dict(type='TranslateX')])]),
    ('mmdet', 0, [MASKS, dict(type='RandomErasing', n_patches=(1, 4), ratio=(0.1, 0.7), squared=False, bbox_erased_thr=0.5), dict(type='CutOut', n_holes=2, cutout_shape=[(9, 40), (200, 5)], fill_in=(3, 4, 250))]),
    ('mmdet', 0.5, [MASKS, dict(type='FixShapeResize', width=70, height=81, pad_val=dict(img=(5, 6, 7)), **KEEP)]),
    ('mmdet', 0.5, [MASKS, dict(type='FixShapeResize', width=70, height=81)]),
    ('mmdet', 0.5, [MASKS, dict(type='ResizeShortestEdge', scale=60, max_size=77)]),
    ('mmdet', 0, [BOXES, dict(type='RandomShift', prob=0.9, max_shift_px=110, filter_thr_px=9)]),
    ('mmdet', 0.01, [BOXES, FLOATS, dict(CENTRED, crop_size=(101, 64), ratios=(0.5, 1, 1.7), border=30, test_pad_mode=None)]),
    ('mmdet', 0.01, [BOXES, FLOATS, dict(CENTRED, ratios=None, border=None, test_mode=True, test_pad_mode=('logical_or', 31))]),
    ('mmseg', 0, [BOXES, dict(type='DepthOfLabels'), dict(type='RandomDepthMix', prob=0.8), FLIP]),
    ('pasting', 0.5, [COPY_PASTE]),
    ('pasting', 0.5, [dict(COPY_PASTE, selected=False), dict(type='RandomCrop', crop_size=(50, 60), allow_negative_crop=True), FLIP]),
    ('mmseg mixing', 0.5, [SEG_MOSAIC, dict(type='RandomCrop', crop_size=(64, 64)), FLIP]),
    ('mixing', 0.5, [dict(MOSAIC, prob=0.7, bbox_clip_border=False)]),
    ('mixing', 0.5, [MOSAIC, AFFINE, MIX_UP, FLIP, dict(type='Resize', scale=(48, 48), **KEEP), dict(type='Pad', pad_to_square=True), FILTER]),
]  # fmt: skip
# For a mixing dataset: its library, and the steps of the dataset inside it.
MIXED = {'mixing': ('mmdet', [BOXES]), 'pasting': ('mmdet', [MASKS, *JITTER]), 'mmseg mixing': ('mmseg', [BOXES])}  # fmt: skip


@TRANSFORMS.register_module()
class DepthOfLabels:
    def __call__(self, results):
        results.update(
            gt_depth_map=results['gt_seg_map'] * np.float32(0.03), depth_rescale_factor=1e-3
        )
        return results


def dataset_of(library, folder, steps, load=LOAD):
    if library in MIXED:
        library, first = MIXED[library]
        inner, steps = dataset_config(library, folder, [load, *first]), [*steps, PACKS[library]]
        return library, dict(type='MultiImageMixDataset', dataset=inner, pipeline=steps)
    return library, dataset_config(library, folder, [load, *steps, PACKS[library]])


@pytest.mark.parametrize('library, bound, steps', CASES, ids=lambda v: v[-1]['type'] if isinstance(v, list) else '')  # fmt: skip
@pytest.mark.parametrize(
    'kernels', ['cpu', 'reference', pytest.param('triton', marks=pytest.mark.gpu)]
)
def test_a_step_gives_stocks_batch(collages, kernels, library, bound, steps):
    backend = kernels, 'cuda' if kernels == 'triton' else 'cpu'
    options = dict(passes=1 + (kernels != 'reference'), workers=int(kernels != 'reference'))
    pairs = by_both_routes(*dataset_of(library, collages, steps), backend, **options)
    assert_same_batches(pairs, bound)


@pytest.mark.parametrize('library, _, steps', CASES, ids=lambda v: v[-1]['type'] if isinstance(v, list) else '')  # fmt: skip
def test_outside_our_loader_its_dataset_gives_stocks_sample(collages, library, _, steps):
    library, config = dataset_of(library, collages, steps)
    plain, adopted = (build(DATASETS, config, library) for _ in range(2))
    assert our_loader(adopted).prepare()
    for index in range(6):
        pair = []
        for dataset in (adopted, plain):
            with global_seed(index, torch.device('cpu')):
                pair.append(dataset[index])
        assert_same(*pair)


@TRANSFORMS.register_module()
class BlurIntoOneBuffer:
    buffer = None

    def __call__(self, results):
        self.buffer = cv2.GaussianBlur(results['img'], (3, 3), 0, dst=self.buffer)
        return {**results, 'img': self.buffer}


@pytest.mark.parametrize('case', [0, 7])
def test_a_users_step_may_use_its_buffer_again(collages, case):
    library, bound, steps = CASES[case]
    dataset = dataset_of(library, collages, [dict(type='BlurIntoOneBuffer'), *steps])
    assert_same_batches(by_both_routes(*dataset, reading=['BlurIntoOneBuffer']), bound)


IN_OTHER_FILES = ['Albu', 'BaseFrameSample', 'LoadPanopticAnnotations', 'PackReIDInputs', 'PackTrackInputs', 'ProposalBroadcaster', 'UniformRefFrameSample']  # fmt: skip


def test_the_cases_hold_every_adapter():
    held = {
        step['type'].rpartition('.')[2] for _, _, steps in CASES for step in nested_steps(steps)
    }
    held |= {step.get('resize_type') for _, _, steps in CASES for step in steps}
    adapted = {one.__name__ for one in ADAPTERS if one.__module__.startswith(('mmseg', 'mmdet'))}
    assert adapted - held == {'PackSegInputs', 'PackDetInputs', *WARPS, *IN_OTHER_FILES}


EXACT = dict(
    mmseg=[dict(type='RandomRotFlip', rotate_prob=0), dict(type='RandomCutOut', prob=0.6, n_holes=(0, 2), cutout_shape=(30, 9)), dict(type='CLAHE'), dict(type='AdjustGamma', gamma=2), dict(type='RandomCrop', crop_size=(61, 50)), dict(type='Pad', size=(99, 131)), FLIP],
    mmdet=[dict(type='RandomShift'), dict(type='TranslateY', prob=0.5), dict(type='Equalize', prob=0.5), dict(type='CutOut', n_holes=(0, 2), cutout_ratio=(0.3, 0.2)), dict(type='Expand', ratio_range=(1, 1.4)), dict(type='RandomCrop', crop_size=(61, 50), allow_negative_crop=True), FLIP],
)  # fmt: skip


@pytest.mark.parametrize('library', EXACT)
@pytest.mark.parametrize('seed', range(6))
def test_exact_steps_in_any_order_and_any_branches_stay_exact(collages, library, seed):
    rng = np.random.default_rng(seed)
    first, second, last = (list(rng.choice(EXACT[library], 3)) for _ in range(3))
    steps = [BOXES, dict(type='RandomChoice', transforms=[first, second]), *last]
    assert_same_batches(by_both_routes(*dataset_of(library, collages, steps)), 0)


@pytest.mark.parametrize('load', [dict(LOAD, to_float32=True), dict(LOAD, color_type='grayscale')])
@pytest.mark.parametrize('case', [0, 4, 7, -1])
def test_float_and_grey_images(collages, load, case):
    library, bound, steps = CASES[case]
    if 'color_type' in load and library == 'mixing':
        steps = [step for step in steps if step is not MIX_UP]  # stock's needs three channels
    reading = [step['type'] for step in steps if step in (MOSAIC, MIX_UP)]
    pairs = by_both_routes(*dataset_of(library, collages, steps, load), reading=reading)
    assert_same_batches(pairs, bound)


@pytest.mark.parametrize(
    'first, step, reading',
    [
        ([MASKS, dict(type='Rotate', interpolation='nearest', prob=0.6)], COPY_PASTE, []),  # whole masks
        ([BOXES], dict(COPY_PASTE, paste_by_box=True), []),
        ([MASKS, FLOATS], COPY_PASTE, None),
    ],
)  # fmt: skip
def test_copy_paste_of_other_masks_and_images(collages, first, step, reading):
    _, dataset = dataset_of('pasting', collages, [step])
    dataset['dataset']['pipeline'] = [LOAD, *first]
    assert_same_batches(by_both_routes('mmdet', dataset, reading=reading), 0.01)


def test_large_scale_jitter_and_copy_paste_make_no_mask_at_full_size(collages, monkeypatch):
    _, config = dataset_of('pasting', collages, [COPY_PASTE, dict(FILTER, by_mask=True)])
    config['pipeline'][-1:] = [dict(type='AreSparse')]
    monkeypatch.setattr(SparseMasks, 'dense', None)
    (batch,) = our_loader(build(DATASETS, config, 'mmdet'), collate=pseudo_collate)
    assert all(batch['sparse']) and max(batch['count']) > 4  # no image has more of its own


@TRANSFORMS.register_module()
class AreSparse:
    def __call__(self, results):
        return dict(sparse=results['gt_masks'].is_sparse, count=len(results['gt_masks']))


@pytest.mark.parametrize('library', ['mmseg', 'mmdet'])
def test_test_time_views_wait_and_are_stocks(collages, library):
    scales = [dict(type='Resize', scale_factor=factor, **KEEP) for factor in (0.5, 1.25)]
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    views = dict(type='TestTimeAug', transforms=[scales, flips, [BOXES], [PACKS[library]]])
    config = dataset_config(library, collages, [LOAD, views])
    own, plain = (build(DATASETS, config, library) for _ in range(2))
    for ours, theirs in with_stocks(our_loader(own, size=4, collate=pseudo_collate), plain):
        views = ours.unmade()['inputs']
        assert [type(view) for view in views] == [PackedBatch] * 4
        assert len({id(view.sources) for view in views}) == 1 and len(views[0].sources.images) == 4
        for key in theirs:
            assert_same(*(list(map(list, batch[key])) for batch in (ours, theirs)))


def test_images_of_which_only_some_become_float(collages):
    some = dict(type='RandomApply', transforms=[dict(type='PhotoMetricDistortion')])
    dataset = dataset_of('mmdet', collages, [BOXES, FLIP, some])
    assert_same_batches(by_both_routes(*dataset, reading=None), 0.01)


@pytest.mark.parametrize(
    'library, training, options',
    [
        ('mmseg', True, dict(size=(80, 96), size_divisor=None, pad_val=3, seg_pad_val=77, bgr_to_rgb=True)),
        ('mmseg', False, dict(test_cfg=dict(size_divisor=32), mean=[9] * 3, std=[1] * 3)),
        ('mmseg', False, {}),
        ('mmdet', True, dict(pad_size_divisor=32, pad_value=5, pad_mask=True, bgr_to_rgb=True, mean=[1, 2, 3], std=[1] * 3)),
        ('mmdet', True, dict(boxtype2tensor=False, batch_augments=[dict(type='BatchFixedSizePad', size=(99, 99), pad_mask=True)])),
        ('mmdet', False, dict(pad_size_divisor=32, pad_mask=True)),
    ],
)  # fmt: skip
def test_the_preprocessors_give_what_stocks_give(collages, library, training, options):
    load, resize = MASKS if library == 'mmdet' else BOXES, dict(type='RandomResize', scale=(60, 60), ratio_range=(0.5, 1.5), **KEEP)  # fmt: skip
    steps = [load, resize] if training else [dict(type='Resize', scale=(70, 70), **KEEP), load]
    pairs = list(
        by_both_routes(*dataset_of(library, collages, steps), training=training, **options)
    )
    assert_same_batches(pairs, 0)
    sample = pairs[0][0]['data_samples'][0]
    if not training:  # what is loaded after the resize stays at the source's size
        shape = (
            sample.gt_sem_seg.shape
            if library == 'mmseg'
            else sample.gt_instances.masks.masks.shape[1:]
        )
        assert tuple(shape) == sample.ori_shape == (96, 128)


def test_crowds_broken_polygons_and_images_with_nothing_in_them(collages, tmp_path):
    shutil.copytree(collages, tmp_path, dirs_exist_ok=True)
    records = json.loads((tmp_path / 'instances.json').read_text())
    first, second, third, fourth, *rest = records['annotations']
    first.update(iscrowd=1, segmentation=dict(size=[96, 128], counts=[100, 500, 96 * 128 - 600]))
    encoded = coco.merge(coco.frPyObjects(second['segmentation'], 96, 128))
    second['segmentation'] = dict(size=[96, 128], counts=encoded['counts'].decode())
    third['segmentation'], fourth['segmentation'] = (
        [[1, 2, 3, 4]],
        [[-9, -9, 200, 0, 200, 200], [1, 60, 9, 95, 1, 95]],
    )
    records['annotations'] = [
        first,
        second,
        third,
        fourth,
        *(one for one in rest if one['image_id'] != 1),
    ]
    (tmp_path / 'instances.json').write_text(json.dumps(records))
    pairs = list(by_both_routes(*dataset_of('mmdet', tmp_path, CASES[7][2])))
    assert_same_batches(pairs, 0)
    assert [
        (len(s.gt_instances), len(s.ignored_instances)) for s in pairs[0][0]['data_samples'][:2]
    ] == [(2, 2), (0, 0)]


@pytest.mark.parametrize('seed', range(20))
def test_sparse_masks_are_bitmap_masks_under_any_chain_of_moves(seed):
    rng = np.random.default_rng(seed)
    patches = [(*rng.integers(12, size=2), rng.integers(2, size=rng.integers(9, size=2), dtype=np.uint8)) for _ in range(seed % 4)]  # fmt: skip
    ours = SparseMasks.of(patches, 21, 30)
    theirs = BitmapMasks(ours.dense().masks, 21, 30)
    for _ in range(5):
        size, (y, x) = tuple(rng.integers(2, 50, 2).tolist()), rng.integers(-9, 9, 2).tolist()
        larger = theirs.height + 9, theirs.width + 9
        moves = [
            ('resize', size), ('rescale', rng.uniform(0.6, 2)), ('pad', size), ('pad', larger),
            ('flip', rng.choice(['horizontal', 'vertical', 'diagonal'])), ('expand', *larger, abs(y), abs(x)),
            ('crop', np.array([x, y, *size]).clip(None, [theirs.width - 1, theirs.height - 1, 99, 99])),
            ('translate', size, x, rng.choice(['horizontal', 'vertical'])), ('__getitem__', rng.random(len(theirs)) < 0.8),
        ]  # fmt: skip
        name, *arguments = moves[rng.integers(len(moves))]
        if name == 'pad' and np.less(arguments[0], (theirs.height, theirs.width)).any():
            continue  # stock fails
        ours, theirs = (getattr(one, name)(*arguments) for one in (ours, theirs))
        sent = pickle.loads(pickle.dumps(ours))
        assert type(sent) is BitmapMasks and np.array_equal(sent.masks, theirs.masks), name
        assert np.array_equal(ours.areas, theirs.areas)
        assert_same(ours.get_bboxes('hbox'), theirs.get_bboxes('hbox'))
        assert ours.is_sparse
        top, left, covered = ours[:1].union()
        stencil = np.zeros((theirs.height, theirs.width), bool)
        stencil[top : top + len(covered), left : left + covered.shape[1]] = covered
        assert np.array_equal(stencil, theirs.masks[:1].any(axis=0))
        assert np.array_equal(ours.without(ours[:1].union()).masks, theirs.masks * ~stencil)


def test_an_edit_of_sparse_masks_is_kept_and_reaches_no_copy():
    ours = SparseMasks.of([(1, 2, np.ones((3, 3), np.uint8))], 8, 9)
    theirs, earlier = ours.dense(), copy.deepcopy(ours)
    for masks in (ours, theirs):
        masks.masks[0, 6] = 1
    later = copy.deepcopy(ours)
    for masks in (ours, theirs):
        masks.masks[0, 7] = 1
    assert [one.areas.tolist() for one in (earlier, later, ours)] == [[9], [18], [27]]
    assert_same(pickle.loads(pickle.dumps(ours)), theirs)
    assert_same(ours.flip().resize((16, 18))[[0]], theirs.flip().resize((16, 18))[[0]])
    assert len(SparseMasks.cat([earlier, type(ours)(ours.masks, 8, 9)])) == 2


@pytest.mark.parametrize('seed', range(5))
def test_a_polygons_patch_is_what_pycocotools_draws(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        height, width = rng.integers(1, 10 ** rng.integers(1, 4), 2).tolist()
        instances = []
        for reach in rng.choice([0.001, 0.01, 0.3, 2], rng.integers(5))[:, None] * (width, height):
            centres = rng.random((rng.integers(1, 4), 2)) * (width, height)
            instances.append([(at + reach * rng.normal(size=(7, 2))).round(1).ravel() for at in centres])  # fmt: skip
        ours = SparseMasks.of(polygon_patches(instances, height, width), height, width)
        for mask, polygons in zip(ours.masks, instances, strict=True):
            assert np.array_equal(mask, coco.decode(coco.merge(coco.frPyObjects(polygons, height, width))))  # fmt: skip


@pytest.mark.parametrize('reduce_zero_label', [False, True])
def test_classes_are_renumbered_as_in_stock(collages, tmp_path, reduce_zero_label):
    shutil.copytree(collages, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / 'maps').iterdir():
        labels = np.resize(np.arange(256, dtype=np.uint8), (96, 128))
        Image.fromarray(labels).convert('P').save(path)
    dataset = dataset_config('mmseg', tmp_path, [LOAD, BOXES, PACKS['mmseg']])
    chosen = dict(classes=('sky', 'wall'), palette=[[0, 0, 0], [9, 9, 9]])
    for metainfo in (None, chosen):
        dataset.update(reduce_zero_label=reduce_zero_label, metainfo=metainfo)
        assert_same_batches(by_both_routes('mmseg', dataset), 0)
