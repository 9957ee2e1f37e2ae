"""An mmseg or mmdet config as the network of a crop. The library's own inference is the oracle."""

import mmcv
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector
from mmengine import Config
from mmengine.registry import MODELS, DefaultScope
from mmseg.apis import inference_model

from mmgpuaug import UsageError
from tests.support import build, flower_config, images_of, photos, run

from . import support
from .recipes import small

SIZE, RESIZE = 64, dict(type='Resize', scale=32)


def network(name, collages, folder, **changes):
    """The model with random weights, and the arguments that name it."""
    cfg = small(name, collages, folder, **changes)
    cfg.dump(folder / 'network.py')
    model = support.build(MODELS, cfg.model, cfg.default_scope)
    for layer in model.modules():  # so that its output depends on the image
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(dict(state_dict=model.state_dict(), meta={}), folder / 'network.pth')
    steps = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(SIZE, SIZE))]
    cfg.test_pipeline = [*steps, cfg.test_pipeline[-1]]
    cfg.test_dataloader.dataset.pipeline, model.cfg = cfg.test_pipeline, cfg
    files = dict(model=str(folder / 'network.py'), checkpoint=str(folder / 'network.pth'))
    return model.eval(), dict(files, resize_shape=(SIZE, SIZE))


@pytest.fixture
def images(data):
    return [mmcv.imresize(image, (SIZE, SIZE)) for image in photos(data, 3)]


@pytest.mark.parametrize('channels', [1, 3])
def test_a_segmentor_masks_and_crops(collages, tmp_path, images, channels):
    head = dict(num_classes=max(channels, 2), out_channels=channels, threshold=0.5)
    model, named = network('ADE20K', collages, tmp_path, **{'model.decode_head': head})
    with DefaultScope.overwrite_default_scope('mmseg'):
        maps = [inference_model(model, image).pred_sem_seg.data[0].numpy() > 0 for image in images]
    assert any(0 < one.mean() < 1 for one in maps)
    masked = images_of(run([dict(type='MaskBySeg', keep='all', **named)], images))
    crops = run([dict(type='CropBySeg', keep='all', margin=0, **named), RESIZE], images)[
        'data_samples'
    ]
    for image, found, ours, crop in zip(images, maps, masked, crops, strict=True):
        if found.any():
            assert np.array_equal(ours, image * found[..., None])
            points = np.argwhere(found)[:, ::-1]
            assert crop.source_crop == (*points.min(axis=0), *(points.max(axis=0) + 1))


@pytest.mark.parametrize('name', ['Mask R-CNN', 'RTMDet'])
def test_a_detector_crops(collages, tmp_path, images, name):
    model, named = network(name, collages, tmp_path)
    with DefaultScope.overwrite_default_scope('mmdet'):
        found = [inference_detector(model, image).pred_instances for image in images]
    crops = run([dict(type='CropByDet', score_thr=0, margin=0, **named), RESIZE], images)[
        'data_samples'
    ]
    for instances, crop in zip(found, crops, strict=True):
        best = instances.bboxes[instances.scores.argmax()].clip(0, SIZE)
        assert np.abs(np.array(crop.source_crop) - best.numpy()).max() <= 1


def test_a_classifier_trains_behind_it_in_its_own_scope(data, collages, tmp_path):
    _, named = network('ADE20K', collages, tmp_path)
    steps = [dict(type='CropBySeg', **named), RESIZE]
    runner = build(flower_config(data, tmp_path, steps, steps, workers=1, samples=(8, 4)))
    runner.train()
    assert runner.iter == 1 and DefaultScope.get_current_instance().scope_name == 'mmpretrain'


def test_a_second_normalisation_or_the_wrong_kind_is_refused(collages, tmp_path, images):
    _, named = network('ADE20K', collages, tmp_path)
    with pytest.raises(UsageError, match='mean'):
        run([dict(type='CropBySeg', mean=[1, 2, 3], std=[1, 1, 1], **named), RESIZE], images)
    with pytest.raises(UsageError, match='boxes'):
        run([dict(type='CropByDet', **named), RESIZE], images)
    Config(dict(nothing=1)).dump(tmp_path / 'empty.py')
    with pytest.raises(UsageError, match='no config with a model'):
        run([dict(type='CropBySeg', model=str(tmp_path / 'empty.py')), RESIZE], images)
