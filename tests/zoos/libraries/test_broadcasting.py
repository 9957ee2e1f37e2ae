"""Steps that take several images of one sample through the same steps, and their preprocessors."""

import functools
import json

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.registry import DATASETS, TRANSFORMS, DefaultScope

from benchmarks.zoo_recipes import CLASSES
from mmgpuaug import offload
from mmgpuaug.cli import main
from mmgpuaug.lazy.record import Place
from tests.support import NO_VALIDATION, our_loader

from .recipes import small
from .support import (
    BOXES,
    LOAD,
    PACKS,
    Records,
    assert_same,
    assert_same_batches,
    build,
    by_both_routes,
    clips_of,
    dataset_config,
    readers,
    with_stocks,
)

FLIP = dict(type='RandomFlip', prob=0.6, direction=['horizontal', 'vertical'])
RESIZE = dict(type='RandomResize', scale=(70, 70), ratio_range=(0.6, 1.5), keep_ratio=True)
CROP = dict(type='RandomCrop', crop_size=(30, 24), allow_negative_crop=True)
TRACKS = dict(type='LoadTrackAnnotations', with_mask=True)
SAMPLE, PACK = dict(type='UniformRefFrameSample', frame_range=2), dict(type='PackTrackInputs')
NORM = dict(mean=[9.0, 99, 199], std=[1.0, 1, 1])


def each(*steps, shared):
    return dict(type='TransformBroadcaster', transforms=list(steps), share_random_params=shared)


TRACKING = [SAMPLE, each(LOAD, TRACKS, RESIZE, shared=True), each(CROP, shared=False), each(FLIP, dict(type='Solarize'), shared=True), PACK]  # fmt: skip


@TRANSFORMS.register_module()
class DimFrames:
    def __call__(self, results):
        results['img'] = [frame // 2 for frame in results['img']]
        return results


@pytest.fixture(scope='module')
def records(collages):
    dataset = build(DATASETS, dataset_config('mmdet', collages, []), 'mmdet')
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def dataset_of(records, steps):
    with DefaultScope.overwrite_default_scope('mmdet'):
        return Records(records, steps)


def assert_same_frames(pairs, bound=0.5):
    for ours, theirs in pairs:
        assert (ours['inputs'].shape, ours['inputs'].ndim) == (theirs['inputs'].shape, 5)
        assert (ours['inputs'] - theirs['inputs']).abs().mean(dim=(2, 3, 4)).max() <= bound
        assert_same(list(ours['data_samples']), list(theirs['data_samples']))


@pytest.mark.parametrize(
    'steps, reading',
    [
        (TRACKING, []),
        ([dict(type='BaseFrameSample'), each(LOAD, TRACKS, RESIZE, shared=False), PACK], []),
        ([*TRACKING[:2], dict(type='DimFrames'), each(FLIP, shared=True), PACK], ['DimFrames']),
    ],
)
def test_a_trackers_batch_is_stocks(records, steps, reading):
    dataset = functools.partial(dataset_of, clips_of(records, as_videos=True), steps)
    options = dict(NORM, type='TrackDataPreprocessor', pad_size_divisor=32, bgr_to_rgb=True, pad_mask=True)  # fmt: skip
    assert_same_frames(by_both_routes('mmdet', dataset, workers=1, reading=reading, **options))


def test_a_step_that_declines_some_frames_still_repeats_its_draws(records):
    floats = dict(LOAD, to_float32=True)
    steps = [SAMPLE, each(floats, TRACKS, dict(type='Solarize'), FLIP, shared=True), PACK]
    dataset = functools.partial(dataset_of, clips_of(records, as_videos=True), steps)
    options = dict(type='TrackDataPreprocessor', reading=['TransformBroadcaster'])
    assert_same_frames(by_both_routes('mmdet', dataset, **options), 0)


@pytest.mark.parametrize('collate', [pseudo_collate, default_collate])
def test_whoever_reads_a_batch_of_frames_gets_stocks_tensors(records, collate):
    steps = [SAMPLE, each(LOAD, TRACKS, CROP, FLIP, shared=True), PACK]
    own, plain = (dataset_of(clips_of(records, as_videos=True), steps) for _ in range(2))
    own[0]  # stock's own way of sharing draws leaves its traces on the steps
    loader = our_loader(own, collate=collate)
    ((ours, theirs),) = with_stocks(loader, plain)
    packed, stacked = ours.unmade()['inputs'], torch.stack(theirs['inputs'])
    assert len(packed) == 6 and torch.equal(torch.stack(list(packed.part(1, 3))), stacked[1:3])
    assert_same(ours['inputs'], theirs['inputs'] if collate is pseudo_collate else stacked)
    assert not readers(loader) and Place.DEVICE in {row.runs for row in loader.rows()}


def test_re_identification(records):
    steps = [each(dict(LOAD, to_float32=True), dict(type='Resize', scale=(20, 40)), FLIP, shared=False), dict(type='PackReIDInputs')]  # fmt: skip
    dataset = functools.partial(dataset_of, clips_of(records, as_videos=False), steps)
    assert_same_frames(by_both_routes('mmdet', dataset, type='ReIDDataPreprocessor', **NORM))


def test_proposals_get_the_images_draws(records):
    proposed = [dict(one, proposals=dict(bboxes=np.array([[9, 9, 70, 50]]))) for one in records]
    both = dict(type='ProposalBroadcaster', transforms=[RESIZE, FLIP])
    steps = [LOAD, dict(type='LoadProposals'), BOXES, both, PACKS['mmdet']]
    pairs = by_both_routes('mmdet', functools.partial(dataset_of, proposed, steps))
    assert_same_batches(pairs, 0.5)


@pytest.mark.parametrize(
    'options',
    [
        dict(NORM, type='BoxInstDataPreprocessor', pad_size_divisor=32, bgr_to_rgb=True),
        dict(type='TrackDataPreprocessor', pad_size_divisor=32, use_det_processor=True),
    ],
)
def test_the_other_preprocessors_of_single_images(collages, options):
    dataset = dataset_config('mmdet', collages, [LOAD, BOXES, CROP, FLIP, PACKS['mmdet']])
    assert_same_batches(by_both_routes('mmdet', dataset, **options), 0)


def test_verify_takes_a_tracker_and_the_explicit_form_leaves_it(collages, tmp_path, capsys):
    videos = json.loads((collages / 'instances.json').read_text())
    videos['videos'] = [dict(id=0, name='first'), dict(id=1, name='second')]
    for image in videos['images']:
        image.update(video_id=image['id'] // 4, frame_id=image['id'] % 4)
    for annotation in videos['annotations']:
        annotation['instance_id'] = annotation['id'] % 4
    (tmp_path / 'videos.json').write_text(json.dumps(videos))
    cfg = small('Mask R-CNN', collages, tmp_path, **NO_VALIDATION, test_cfg=None, test_dataloader=None, test_evaluator=None)  # fmt: skip
    cfg.model.data_preprocessor.type = 'TrackDataPreprocessor'
    files = dict(ann_file=str(tmp_path / 'videos.json'), data_prefix=dict(img_path=str(collages / 'images')))  # fmt: skip
    dataset = dict(type='BaseVideoDataset', metainfo=dict(classes=CLASSES), pipeline=[*TRACKING[:3], each(FLIP, shared=True), PACK], **files)  # fmt: skip
    cfg.train_dataloader = dict(batch_size=2, num_workers=0, sampler=dict(type='DefaultSampler'), dataset=dataset)  # fmt: skip
    cfg.dump(tmp_path / 'config.py')
    status = main(['verify', str(tmp_path / 'config.py'), '-o', str(tmp_path / 'verify.png')])
    said = capsys.readouterr().out
    assert status == 0 and ' 4 of 4 ' in said and 'no pixels wait' not in said, said
    assert offload(cfg).train_dataloader.dataset.pipeline[-1] == PACK
