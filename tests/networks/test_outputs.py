"""The forms that networks' outputs take, with real models of transformers."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mmgpuaug import UsageError, log
from mmgpuaug.networks import CropBySeg

from ..conftest import missing
from ..support import bright_crop, photos, run
from .test_model_crops import RESIZE, Fixed, scene, window, windows

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])


def detector(box):
    return Fixed(lambda x: [dict(boxes=torch.tensor([box]), scores=torch.ones(1))] * len(x))


def view_of(image):
    mean, std = (torch.tensor(values) for values in IMAGENET.values())
    return ((torch.from_numpy(image[..., ::-1].copy()) - mean) / std).permute(2, 0, 1)[None]


@pytest.mark.parametrize(
    'box_format, box',
    [
        ('xyxy', [16, 4, 32, 16]),
        ('xywh', [16, 4, 16, 12]),
        ('cxcywh', [24, 10, 16, 12]),
        ('normalized_xyxy', [0.25, 0.125, 0.5, 0.5]),
        ('normalized_cxcywh', [0.375, 0.3125, 0.25, 0.375]),
    ],
)
def test_box_formats(box_format, box):
    options = dict(type='CropByDet', resize_shape=(32, 64), margin=0, box_format=box_format)
    assert window(scene(), model=detector(box), **options) == [48, 16, 96, 64]


def inverted(output):
    return -output['odd']


def test_an_adapter_and_half_precision():
    layer = torch.nn.Conv2d(3, 1, 1)
    layer.load_state_dict(dict(weight=torch.full((1, 3, 1, 1), -1.0), bias=torch.tensor([384.0])))
    layer.register_forward_hook(lambda _, __, out: dict(odd=out) if out.dtype == torch.bfloat16 else None)  # fmt: skip
    for adapter in (inverted, f'{__name__}:inverted'):
        found = window(scene((60, 40, 120, 60)), model=layer, margin=0, adapter=adapter, amp=True)
        assert found == [60, 40, 120, 60]


def test_an_output_whose_size_changes_between_chunks():
    network = Fixed(lambda x: F.avg_pool2d(x[:, :1], len(x)) - 128)
    step = bright_crop(model=network, chunk_size=2, margin=0)
    images = [scene((6 * k, 40, 120, 60)) for k in range(3)]
    assert windows(run([step, RESIZE], images)) == [[6 * k, 40, 120, 60] for k in range(3)]


@pytest.mark.parametrize(
    'options, mend',
    [
        (dict(model=Fixed(lambda x: x[:, :1] - 0.5)), 'add std=255'),
        (dict(model=Fixed(lambda x: x[:, :1] - 0.5), std=255), None),
        (dict(type='CropByDet', model=detector([0.2, 0.3, 0.9, 0.8])), "box_format='normalized_xyxy'"),
        (dict(type='CropByDet', model=detector([2, 3, 9, 8])), None),
    ],
)  # fmt: skip
def test_crops_that_are_all_whole_or_all_specks_are_named_with_their_mend(options, mend):
    with mock.patch.object(log, 'warn_once') as warn:
        run([bright_crop(**options), RESIZE], [scene((60, 40, 120, 60 + k)) | 9 for k in range(8)])
    assert [mend in call.args[0] for call in warn.call_args_list] == [True] * bool(mend)


@pytest.fixture(scope='module')
def transformers():
    import transformers

    return transformers


def small_resnet(transformers):
    stages = dict(hidden_sizes=[32] * 4, depths=[1] * 4, embedding_size=8)
    return transformers.ResNetConfig(
        **stages, out_features=['stage1', 'stage2', 'stage3', 'stage4']
    )


@pytest.mark.slow
def test_a_pretrained_detr_gives_the_box_of_its_own_post_processing(data, transformers):
    name, image = 'facebook/detr-resnet-50', photos(data, 9)[5][:240, :240]
    try:
        network = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    except OSError as error:
        missing(f'{name} cannot be downloaded: {error}')
    with torch.no_grad():
        process = transformers.DetrImageProcessor().post_process_object_detection
        theirs = process(network(view_of(image)), 0.0, [image.shape[:2]])[0]
    model = dict(type='transformers:AutoModelForObjectDetection.from_pretrained', pretrained_model_name_or_path=name)  # fmt: skip
    found = window(image, type='CropByDet', model=model, resize_shape=image.shape[:2], score_thr=0.0, margin=0, **IMAGENET)  # fmt: skip
    best = theirs['boxes'][theirs['scores'].argmax()].clamp(0, 240)
    assert np.abs(best.numpy() - found).max() <= 1 and found != [0, 0, 240, 240]
    with pytest.raises(UsageError, match=r'a detector\. Use CropByDet'):
        window(image, model=network)


@pytest.mark.slow
def test_a_detr_with_sigmoid_scores(data, transformers):
    sizes = dict(d_model=32, encoder_layers=1, decoder_layers=1, num_queries=9, num_labels=3)
    config = transformers.ConditionalDetrConfig(backbone_config=small_resnet(transformers), init_std=0.3, **sizes)  # fmt: skip
    network, image = transformers.ConditionalDetrForObjectDetection(config).eval(), photos(data, 1)[0][:96, :128]  # fmt: skip
    with torch.no_grad():
        process = transformers.ConditionalDetrImageProcessor().post_process_object_detection
        theirs = process(network(view_of(image)), 0.0, [(96, 128)], top_k=27)[0]
    for label in range(3):
        best = theirs['boxes'][(theirs['scores'] * (theirs['labels'] == label)).argmax()]
        found = window(image, type='CropByDet', model=network, resize_shape=(96, 128), class_id=label, score_thr=0.0, margin=0, **IMAGENET)  # fmt: skip
        assert np.abs(best.numpy().clip(0, [128, 96] * 2) - found).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize('name', ['Segformer', 'MaskFormer'])
def test_segmentation_models_give_the_mask_of_their_own_post_processing(data, transformers, name):
    torch.manual_seed(7)  # weights with which both networks find every class
    if name == 'Segformer':
        config = transformers.SegformerConfig(num_labels=3, depths=[1] * 4, initializer_range=0.3)
        network = transformers.SegformerForSemanticSegmentation(config)
    else:
        decoder = transformers.DetrConfig(d_model=32, decoder_layers=1, num_queries=9, init_std=0.5, backbone_config=small_resnet(transformers))  # fmt: skip
        config = transformers.MaskFormerConfig(backbone_config=small_resnet(transformers), decoder_config=decoder, num_labels=3, init_std=0.5)  # fmt: skip
        network = transformers.MaskFormerForInstanceSegmentation(config)
    image = photos(data, 1)[0][:96, :128]
    with torch.no_grad():
        process = getattr(
            transformers, f'{name}ImageProcessor'
        )().post_process_semantic_segmentation
        theirs = process(network.eval()(view_of(image)))[0].numpy()
    for label in range(3):
        step = CropBySeg(network, resize_shape=(96, 128), class_id=label, **IMAGENET)
        assert np.array_equal(step._reduced(view_of(image)).rows[0], theirs == label)
    assert np.unique(theirs).tolist() == [0, 1, 2]
