"""Masks, depth maps, boxes and keypoints follow the image."""

import copy
from functools import partial
from unittest import mock

import cv2
import mmcv
import numpy as np
import pytest
import torch

from mmgpuaug import UsageError, log, to_source
from mmgpuaug.targets import TARGET_KEYS

from ..support import bright_crop, images_of, noise, photos, stock, with_stock
from ..support import run as run_explicit
from ..transforms.support import assert_as_stock, through_loader, waited

PACK = dict(type='PackInputs', algorithm_keys=TARGET_KEYS)

GEOMETRY = [
    dict(type='RandomFlip', prob=0.9, direction=['horizontal', 'vertical', 'diagonal']),
    dict(type='RotateToPortrait'),
    dict(type='Letterbox', size=(70, 84), position=(0.2, 0.7)),
    dict(type='Resize', scale_factor=(0.9, 0.8), backend='pillow'),
    dict(type='ResizeEdge', scale=64, interpolation='bicubic'),
    dict(type='RandomResizedCrop', scale=60, crop_ratio_range=(0.8, 1.0)),
    dict(type='RandomCrop', crop_size=60, padding=3, pad_if_needed=True),
    dict(type='CenterCrop', crop_size=58),
    dict(type='Pad', size_divisor=16),
    dict(type='CropWindow', size=(70, 66), anchor=(-6, 3)),
    dict(type='RandomBatchResize', sizes=[56, (64, 52)]),
    dict(type='Rotate', magnitude_range=(0, 40), magnitude_std='inf', pad_val=0, prob=0.8, interpolation='bilinear'),
    dict(type='Shear', magnitude=0.2, pad_val=0, prob=0.8),
    dict(type='Translate', magnitude=0.08, pad_val=0, prob=0.8, direction='vertical'),
    bright_crop(margin=22, resize_shape=(48, 48)),
]  # fmt: skip


@pytest.fixture(params=['loader', 'explicit'])
def run(request):
    """The preprocessor's output, for steps in a dataset's pipeline and for those in its own."""
    return run_explicit if request.param == 'explicit' else partial(through_loader, pack=PACK)


def marked(height, width, y, x):
    """A sample with an 11 x 13 marker centred on pixel (y, x), in every form."""
    mask = np.zeros((height, width), np.uint8)
    mask[y - 5 : y + 6, x - 6 : x + 7] = 1
    return dict(
        img=np.dstack([mask * 255] * 3),
        gt_seg_map=mask,
        gt_masks=mask[None].astype(bool),
        gt_depth_map=mask * np.float32(2.5),
        gt_bboxes=np.float32([[x - 6, y - 5, x + 7, y + 6]]),
        gt_bboxes_labels=np.array([4]),
        gt_keypoints=np.float32([[[x + 0.5, y + 0.5, 2]]]),
    )


def centroid(weights):
    weights = np.asarray(weights, dtype=float)
    return (np.indices(weights.shape)[::-1] * weights).sum(axis=(1, 2)) / weights.sum() + 0.5


@pytest.mark.slow
@pytest.mark.parametrize('seed', range(12))
def test_a_marker_and_its_targets_agree_after_any_chain(backend, seed):
    rng = np.random.default_rng(seed)
    picks = [seed, (seed + 12) % len(GEOMETRY), *rng.integers(len(GEOMETRY) - 1, size=2)]
    steps = [GEOMETRY[k] for k in rng.permutation(picks)] + [dict(type='Letterbox', size=56)]
    steps.insert(rng.integers(len(steps)), dict(type='Brightness', magnitude=0.1, prob=1.0))
    sources = [marked(72, 90, 34, 47), marked(84, 70, 44, 33)]
    run = run_explicit if seed % 3 == 0 else partial(through_loader, pack=PACK)
    result = run(steps, sources, backend, seed)
    for image, sample, source in zip(
        images_of(result), result['data_samples'], sources, strict=True
    ):
        sample = sample.cpu()
        point, box, mask = (
            sample.gt_keypoints[0, 0].numpy(),
            sample.gt_bboxes[0].numpy(),
            sample.gt_masks[0],
        )
        assert point[2] == 2 and sample.gt_bboxes_labels.tolist() == [4]
        for found in (centroid(image[..., 0]), centroid(mask), (box[:2] + box[2:]) / 2):
            assert np.abs(found - point[:2]).max() <= 1
        assert torch.equal(sample.gt_seg_map == 1, mask) and torch.equal(
            sample.gt_depth_map, mask * 2.5
        )
        outline = cv2.perspectiveTransform(
            source['gt_bboxes'][:, [[0, 1], [2, 1], [2, 3], [0, 3]]], sample.homography_matrix
        )[0]
        assert np.allclose(box, [*outline.min(axis=0), *outline.max(axis=0)], atol=1e-3)

        back = to_source(sample, keypoints=sample.gt_keypoints)
        assert np.allclose(back, source['gt_keypoints'], atol=1e-3)
        restored = to_source(sample, masks=mask)
        assert restored.shape == source['gt_seg_map'].shape
        one_pixel = np.abs(np.linalg.inv(sample.homography_matrix)[:2, :2]).sum(axis=1)
        assert (np.abs(centroid(restored) - centroid(source['gt_seg_map'])) <= one_pixel).all()


def test_boxes_map_back(run):
    steps, source = (
        [GEOMETRY[1], GEOMETRY[2], dict(type='RandomFlip', prob=1.0)],
        marked(72, 90, 20, 60),
    )
    sample = run(steps, [source])['data_samples'][0]
    back = to_source(sample, boxes=sample.gt_bboxes)
    assert back.device == sample.gt_bboxes.device
    assert np.allclose(back.cpu(), source['gt_bboxes'], atol=1e-3)


def test_targets_match_stock_where_stock_moves_them(run):
    source = {**marked(40, 50, 20, 22), 'gt_seg_map': noise(40, 50) % 5}
    steps = [
        dict(type='Resize', scale=(37, 61)),
        dict(type='RandomFlip', prob=1.0, swap_seg_labels=[(1, 2)]),
        dict(type='CenterCrop', crop_size=30),
        dict(type='Pad', size=(32, 36), pad_val=dict(img=0, seg=9)),
    ]
    theirs = mmcv.transforms.Compose([stock(step) for step in steps])(
        {k: v.copy() for k, v in source.items()}
    )
    ours = run(steps, [source])['data_samples'][0].cpu()
    for key in ('gt_seg_map', 'gt_bboxes', 'gt_keypoints'):
        assert np.allclose(ours.get(key), theirs[key], atol=1e-3)


@pytest.mark.parametrize('dtype, ignore', [('uint8', 255), ('uint16', 1000), ('int64', -100)])
def test_padding_is_ignored_in_masks_and_invalid_in_depth(run, backend, dtype, ignore):
    depth = np.where(noise(10, 20) > 128, np.float32(3.25), np.float32('nan'))
    source = dict(
        img=noise(10, 20, 3), gt_seg_map=np.full((10, 20), 200, dtype), gt_depth_map=depth
    )
    steps = [
        dict(type='Letterbox', size=30),
        dict(type='Rotate', angle=10.0, prob=1.0, interpolation='bicubic'),
    ]
    sample = run(steps, [source], backend, seg_pad_val=ignore, pad_size_divisor=16)['data_samples'][
        0
    ].cpu()
    assert sample.gt_seg_map.shape == sample.gt_depth_map.shape == (32, 32)
    assert sample.gt_seg_map.unique().tolist() == sorted([200, ignore])
    assert torch.equal(sample.gt_depth_map == 0, sample.gt_seg_map == ignore)
    assert sample.gt_depth_map.nan_to_num(-1).unique().tolist() == [-1, 0, 3.25]


def test_an_emptied_box_is_dropped_with_its_label_mask_and_keypoints(run):
    boxes = np.float32([[0, 0, 4, 4], [8, 8, 30, 14], [20, 0, 25, 20]])
    masks = np.stack([np.full((20, 30), k, np.uint8) for k in (1, 2, 3)])
    points = np.float32([[[1, 1, 2], [2, 2, 2]], [[9, 9, 2], [28, 9, 1]], [[21, 1, 2], [22, 2, 2]]])
    source = dict(img=noise(20, 30, 3), gt_bboxes=boxes, gt_bboxes_labels=np.array([7, 8, 9]))
    source.update(gt_masks=masks, gt_keypoints=points)
    empty = dict(img=noise(20, 30, 3), gt_bboxes=np.zeros((0, 4)), gt_masks=[], gt_keypoints=[])
    steps = [dict(type='CropWindow', size=(15, 12), anchor=(5, 5)), dict(type='Pad', size=(40, 40))]
    sample, bare = (one.cpu() for one in run(steps, [source, empty])['data_samples'])
    assert sample.gt_bboxes.tolist() == [[3, 3, 15, 9]]  # padding does not bring back what was cut
    assert sample.gt_bboxes_labels.tolist() == [8]
    assert sample.gt_masks.shape == (1, 40, 40) and sample.gt_masks.unique().tolist() == [0, 2]
    assert sample.gt_keypoints.tolist() == [[[4, 4, 2], [23, 4, 0]]]
    assert bare.gt_bboxes.shape == (0, 4) and bare.gt_masks.shape == (0, 40, 40)


def test_a_rotated_box_is_cut_to_what_shows(run):
    source = dict(img=noise(40, 40, 3), gt_bboxes=np.float32([[0, 0, 40, 4], [0, 0, 3, 3]]))
    source['gt_masks'] = np.zeros((2, 40, 40), np.uint8)
    source['gt_masks'][0, :4] = 1
    sample = run([dict(type='Rotate', angle=45.0, prob=1.0, random_negative_prob=0.0)], [source])[
        'data_samples'
    ][0]
    x, y, width, height = cv2.boundingRect(sample.gt_masks[0].numpy())
    assert len(sample.gt_bboxes) == 1
    assert np.allclose(sample.gt_bboxes[0], [x, y, x + width, y + height], atol=1)


@pytest.mark.parametrize('pairs', [dict(flip_pairs=[[0, 2]]), dict(flip_indices=[2, 1, 0])])
def test_left_and_right_change_places_in_a_mirror(run, pairs):
    points = np.float32([[[1, 1, 1], [5, 2, 2], [8, 3, 2]]])
    source = dict(img=noise(10, 10, 3), gt_keypoints=points, **pairs)
    sample = run([dict(type='RandomFlip', prob=1.0)], [source])['data_samples'][0]
    assert sample.gt_keypoints.tolist() == [[[2, 3, 2], [5, 2, 2], [9, 1, 1]]]
    assert np.array_equal(to_source(sample, keypoints=sample.gt_keypoints), points)
    turned = run([dict(type='RandomFlip', prob=1.0, direction='diagonal')], [source])[
        'data_samples'
    ][0]
    assert turned.gt_keypoints[0, 0].tolist() == [9, 9, 1]


def test_the_matrix_spans_worker_and_device(run):
    source = marked(40, 60, 20, 22)
    head = stock(dict(type='Letterbox', size=30))(dict(source))
    sample = run([dict(type='Resize', scale=90)], [head])['data_samples'][0]
    assert sample.source_shape == (40, 60)
    assert np.allclose(to_source(sample, boxes=sample.gt_bboxes), source['gt_bboxes'], atol=1e-3)


@pytest.mark.parametrize(
    'augment, key',
    [('Mixup', 'gt_seg_map'), ('CutMix', 'gt_bboxes'), ('ResizeMix', 'gt_depth_map')],
)
def test_a_target_that_cannot_be_mixed_stays_its_samples_with_a_warning(
    run, augment, key, monkeypatch
):
    sources = [
        {'img': noise(30, 30, 3, seed=k), key: marked(30, 30, 9 + k, 9)[key]} for k in range(4)
    ]
    mixing = dict(num_classes=4, batch_augments=dict(augments=dict(type=augment, alpha=1.0)))
    monkeypatch.setattr(log, '_said', set())
    plain, unlabelled = run([], sources), run([], sources, **mixing)
    assert torch.equal(unlabelled['inputs'], plain['inputs']) and not log._said
    mixed = run([], [dict(one, gt_label=k) for k, one in enumerate(sources)], **mixing)
    assert not torch.equal(mixed['inputs'], plain['inputs'])
    assert f'{augment} mixes the images and not their {key}' in log._said.pop()
    for one, other in zip(mixed['data_samples'], plain['data_samples'], strict=True):
        assert torch.equal(one.get(key), other.get(key))


def test_cutmix_pastes_segmentation_maps(run, backend):
    sources = [
        dict(img=np.full((16, 16, 3), k, np.uint8), gt_seg_map=np.full((16, 16), k, np.uint8))
        for k in range(6)
    ]
    result = run(
        [],
        sources,
        backend,
        batch_augments=dict(augments=dict(type='CutMix', alpha=1.0)),
        mix_per_image=True,
    )
    maps = torch.stack([sample.gt_seg_map for sample in result['data_samples']])
    assert torch.equal(maps.float(), result['inputs'][:, 0])
    assert any(len(one.unique()) == 2 for one in maps)


@pytest.mark.parametrize('dtype', ['bool', 'int8'])
def test_a_map_too_narrow_for_the_ignore_value_is_widened(run, dtype):
    source = dict(img=noise(10, 20, 3), gt_seg_map=np.zeros((10, 20), dtype))
    sample = run([dict(type='Letterbox', size=20)], [source])['data_samples'][0]
    assert sample.gt_seg_map[:, 0].tolist() == [255] * 5 + [0] * 10 + [255] * 5


@pytest.mark.parametrize('dtype, ignore', [('uint8', -1), ('uint8', 256), ('int16', 65535)])
def test_an_ignore_value_that_would_wrap_is_refused(run, dtype, ignore):
    source = dict(img=noise(10, 20, 3), gt_seg_map=np.zeros((10, 20), dtype))
    with pytest.raises(UsageError, match=f'{dtype}, which cannot hold its padding, {ignore}'):
        run([dict(type='Letterbox', size=20)], [source], seg_pad_val=ignore)


def test_predictions_of_another_shape_are_not_mapped_back():
    sample = dict(homography_matrix=np.eye(3), source_shape=(9, 9))
    with pytest.raises(UsageError, match=r'pass boxes\[:, :4\]'):
        to_source(sample, boxes=np.ones((4, 5)))
    with pytest.raises(UsageError, match=r'keypoints have shape \(6,\)'):
        to_source(sample, keypoints=np.ones(6))
    assert to_source(sample, boxes=np.zeros((0, 4))).shape == (0, 4)


def test_targets_that_do_not_fit_are_refused():
    with pytest.raises(UsageError, match=r'gt_seg_map of sample 0 \(a.jpg\) has shape \(4, 4\)'):
        run_explicit([], [dict(img=noise(8, 8, 3), gt_seg_map=noise(4, 4), img_path='a.jpg')])
    with pytest.raises(UsageError, match='one row per instance'):
        run_explicit(
            [], [dict(img=noise(8, 8, 3), gt_bboxes=np.zeros((2, 4)), gt_bboxes_labels=[1])]
        )
    with pytest.raises(UsageError, match='keeps_geometry=True'):
        run_explicit([lambda batch: batch], [marked(30, 30, 9, 9)])


def test_load_annotations_feeds_the_targets(run, tmp_path):
    cv2.imwrite(str(tmp_path / 'mask.png'), noise(10, 10) % 3)
    instances = [dict(bbox=[1, 2, 5, 6], bbox_label=3, keypoints=[2, 3, 1])]
    load = mmcv.transforms.LoadAnnotations(with_seg=True, with_keypoints=True)
    source = load(
        dict(img=noise(10, 10, 3), instances=instances, seg_map_path=str(tmp_path / 'mask.png'))
    )
    sample = run([dict(type='Resize', scale=20)], [source])['data_samples'][0].cpu()
    assert sample.gt_bboxes.tolist() == [[2, 4, 10, 12]] and sample.gt_keypoints.tolist() == [
        [[4, 6, 1]]
    ]
    assert np.array_equal(sample.gt_seg_map[::2, ::2], noise(10, 10) % 3)


def nothing(results):
    return results


def copies_the_dict(results):
    return {**results}


def deep_copies(results):
    return copy.deepcopy(results)


def reads_the_image(results):
    assert results['img'].any()
    return results


def reads_the_mask(results):
    assert results['gt_seg_map'].any()
    return results


def mirrors_both(results):
    results.update({key: results[key][:, ::-1] for key in ('img', 'gt_seg_map')})
    return results


@pytest.mark.parametrize('place', range(4))
@pytest.mark.parametrize(
    'own', [nothing, copies_the_dict, deep_copies, reads_the_image, reads_the_mask, mirrors_both]
)
def test_a_mask_follows_each_step_whatever_stands_round_it(own, place):
    mask = np.zeros((120, 160), np.uint8)
    mask[30:90, 40:100] = 1
    steps = [
        dict(type='RandomResizedCrop', scale=96, crop_ratio_range=(0.5, 1)),
        dict(type='RandomFlip', prob=0.5),
        dict(type='Rotate', angle=40.0, prob=1.0, pad_val=0),
    ]
    steps.insert(place, own)
    samples = [dict(img=np.dstack([mask * 255] * 3), gt_seg_map=mask)] * 4
    ours, theirs = with_stock(steps, samples, pack=PACK)
    for image, sample, stocks in zip(images_of(ours), ours['data_samples'], theirs, strict=True):
        assert np.abs(image - stocks['inputs'].permute(1, 2, 0).numpy()).mean() <= 0.7
        bright, marked = image[..., 0] > 127, sample.gt_seg_map.numpy() == 1
        assert (bright & marked).sum() / (bright | marked).sum() >= 0.97


@pytest.mark.parametrize('packed', [['gt_seg_map', 'gt_bboxes'], []])
def test_mmcvs_steps_move_a_target_once(data, packed):
    """It follows the ops if it is packed. If not, stock's own code moves it."""
    seen = []

    def look(results):
        seen.append(results['gt_seg_map'])
        return results

    images = photos(data, 4, shrink=4)
    samples = [
        dict(img=one, gt_seg_map=one[..., 0] // 64, gt_bboxes=np.float32([[20, 20, 50, 40]]))
        for one in images
    ]
    steps = [
        dict(type='RandomResize', scale=(64, 48), ratio_range=(0.8, 1.2)),
        dict(type='RandomFlip', prob=0.7, swap_seg_labels=[(0, 3)]),
        dict(type='CenterCrop', crop_size=(44, 56), auto_pad=True),
        dict(type='Pad', size=(64, 64), padding_mode='reflect'),
    ]
    keys = ['img_shape', 'pad_shape', 'scale', 'scale_factor', 'flip', 'swap_seg_labels']
    pack = dict(type='PackInputs', algorithm_keys=packed, meta_keys=keys)
    ours, theirs = waited(steps, samples, pack=pack)
    for own, sample in zip(ours['data_samples'], theirs, strict=True):
        for key in set(packed) & {'gt_bboxes'}:
            assert np.allclose(own.pop(key), sample['data_samples'].pop(key), atol=1e-3)
    assert_as_stock(ours, theirs, 0.5)
    with_stock([*steps, look], samples, pack=pack)
    assert np.array_equal(seen[:4], seen[4:])


def test_under_our_name_a_step_moves_targets_anywhere():
    source = marked(40, 40, 10, 20)
    results = stock(dict(type='mmgpuaug.Rotate', from_key='tilt'))({**source, 'tilt': 90})
    assert np.array_equal(results['gt_seg_map'], np.rot90(source['gt_seg_map'], -1))
    assert np.array_equal(results['img'][..., 0], results['gt_seg_map'] * 255)
    assert np.allclose(results['gt_bboxes'], [[24, 14, 35, 27]])


def test_a_target_that_cannot_follow_is_left_as_in_stock_with_a_warning():
    source = dict(img=noise(8, 8, 3), gt_seg_map=noise(4, 4), img_path='a.jpg')
    with mock.patch.object(log, 'warn') as warn:
        ours, theirs = waited([dict(type='RandomFlip', prob=1.0)], [source], pack=PACK)
    assert_as_stock(ours, theirs, 0)
    assert 'gt_seg_map of sample 0 (a.jpg) has shape (4, 4)' in str(warn.call_args_list)
