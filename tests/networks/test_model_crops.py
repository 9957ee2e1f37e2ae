"""CropBySeg, and what CropByDet shares with it."""

import copy
from unittest import mock

import mmcv
import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from mmgpuaug import GpuDataPreprocessor, UsageError, log, to_source
from mmgpuaug.kernels import Execution
from mmgpuaug.networks import CropByDet, CropBySeg

from ..support import (
    LOAD,
    PACK,
    BrightNet,
    InMemory,
    batch_of,
    bright_crop,
    images_of,
    noise,
    our_loader,
    photo_paths,
    photos,
    preprocessor_for,
    run,
)

RESIZE = dict(type='Resize', scale=16)


class Fixed(nn.Module):
    """Returns whatever `make` gives for a batch."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, images):
        return self.make(images)


def scene(*boxes, size=(128, 192)):
    image = np.zeros((*size, 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        image[y0:y1, x0:x1] = 255
    return image


def windows(result):
    """The window of its source that each output shows."""
    shown = [[0, 0, *sample.img_shape[::-1]] for sample in result['data_samples']]
    pairs = zip(result['data_samples'], shown, strict=True)
    return [
        to_source(sample, boxes=np.array(box)).round().astype(int).tolist() for sample, box in pairs
    ]


def window(image, kernels=('cpu', 'cpu'), **options):
    return windows(run([bright_crop(**options), RESIZE], [image], kernels))[0]


@pytest.mark.parametrize(
    'options, expected',
    [
        (dict(margin=0), [60, 40, 120, 60]),
        (dict(), [40, 20, 140, 80]),
        (dict(margin=0.5), [30, 30, 150, 70]),
        (dict(margin=0, square=True), [60, 20, 120, 80]),
        (dict(margin=50, square=True), [10, 0, 170, 128]),
        (dict(margin=0, resize_shape=(32, 96), backend='cv2'), [60, 40, 120, 60]),
    ],
)
def test_the_window(backend, options, expected):
    assert window(scene((60, 40, 120, 60)), backend, **options) == expected


def test_the_crop_is_cut_from_the_full_resolution_source(backend):
    image = scene((60, 40, 78, 58))
    image[40:58, 60:78] -= noise(18, 18, 3) // 16
    steps = [bright_crop(margin=0), dict(type='CenterCrop', crop_size=18)]
    assert np.array_equal(images_of(run(steps, [image], backend))[0], image[40:58, 60:78])


@pytest.mark.parametrize(
    'on_empty, fallback', [('full', [0, 0, 192, 128]), ('center', [32, 0, 160, 128])]
)
def test_degenerate_masks(backend, on_empty, fallback, capsys):
    logits = torch.full((5, 1, 64, 64), -9.0)
    logits[1, 0, 10, 20], logits[2], logits[3, 0, 60:, :5], logits[4] = 9, 9, 9, float('nan')
    step = bright_crop(
        model=Fixed(lambda x: logits.to(x.device)), margin=2, on_empty=on_empty, chunk_size=5
    )
    preprocessor = preprocessor_for([step, RESIZE], backend)
    result = preprocessor(batch_of([noise(128, 192, 3, seed=k) for k in range(5)]))
    assert windows(result) == [
        fallback,
        [58, 18, 65, 24],
        [0, 0, 192, 128],
        [0, 118, 17, 128],
        fallback,
    ]
    assert preprocessor.crops[0].counts == dict(seen=5, predicted=5, empty=2)


def test_an_empty_mask_can_be_an_error():
    with pytest.raises(UsageError, match=r'found nothing in sample 0 \(eye.jpg\)'):
        run([bright_crop(on_empty='error'), RESIZE], [dict(img=scene(), img_path='eye.jpg')])


def test_a_speck_or_text_in_a_corner_is_ignored(backend):
    text = [(x, 118, x + 6, 126) for x in range(6, 80, 12)]
    image = scene((90, 40, 120, 60), (186, 0, 192, 4), *text)
    assert window(image, backend, margin=0) == [90, 40, 120, 60]
    assert window(image, backend, margin=0, keep='all') == [6, 0, 192, 126]


def test_classes_threshold_and_input_convention():
    image = np.zeros((64, 64, 3), np.uint8)
    image[8:16, 8:16, 2], image[30:50, 30:50, 1] = 200, 100  # a red square and a larger green one
    channels = Fixed(lambda x: torch.cat([torch.ones_like(x[:, :1]), x], dim=1))
    assert window(image, model=channels, margin=0) == [30, 30, 50, 50]
    assert window(image, model=channels, margin=0, class_id=1) == [8, 8, 16, 16]
    assert window(image, model=channels, margin=0, class_id=3, to_rgb=False) == [8, 8, 16, 16]
    options = dict(model=Fixed(lambda x: x.amax(dim=1)), margin=0, mean=50, std=[50, 50, 50])
    assert window(image, **options) == [30, 30, 50, 50]
    assert window(image, **options, threshold=0.9) == [8, 8, 16, 16]
    assert window(
        image, model=Fixed(lambda x: x * float('nan')), class_id=0, on_empty='center'
    ) == [0, 0, 64, 64]


@pytest.mark.parametrize(
    'last, threshold, warned',
    [
        (torch.sigmoid, 0.5, True),
        (torch.sigmoid, 0.6225, False),
        (torch.clone, 0.5, False),
        (lambda logits: (logits > 0).float(), 0.5, False),
    ],
)
def test_probabilities_in_place_of_logits_are_pointed_out(backend, last, threshold, warned):
    network = Fixed(lambda x: last((x.mean(dim=1) - 128) / 16))
    with mock.patch.object(log, 'warn_once') as warn:
        found = window(
            scene((60, 40, 120, 60)), backend, model=network, margin=0, threshold=threshold
        )
    assert ('threshold=0.6225' in str(warn.call_args_list)) == warned
    assert found == ([0, 0, 192, 128] if warned else [60, 40, 120, 60])


def test_a_threshold_that_would_be_ignored_is_refused():
    with pytest.raises(UsageError, match='Remove threshold'):
        window(scene(), model=Fixed(torch.clone), threshold=0.9)


def test_a_torchvision_segmentation_model(tmp_path, data):
    arguments = dict(num_classes=2, weights_backbone=None)
    network = torchvision.models.segmentation.lraspp_mobilenet_v3_large(**arguments)
    image = photos(data, 1)[0][:96, :96]
    view = torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        for _ in range(30):  # gives its BatchNorms statistics, without which the output is flat
            network(view.expand(2, -1, -1, -1))
        top = network.eval()(view)['out'].diff(dim=1).flatten().topk(300).values[50:]
        gap = top.diff().argmin()  # so that no pixel is within rounding of the decision
        network.classifier.low_classifier.bias[0] += top[gap : gap + 2].mean()
        y, x = network(view)['out'][0].argmax(dim=0).nonzero().T
    torch.save(network.state_dict(), tmp_path / 'w.pth')
    model = dict(type='torchvision.models.segmentation.lraspp_mobilenet_v3_large', **arguments)
    found = window(
        image,
        model=model,
        checkpoint=tmp_path / 'w.pth',
        resize_shape=96,
        std=255,
        margin=0,
        keep='all',
    )
    assert found == [x.min(), y.min(), x.max() + 1, y.max() + 1] != [0, 0, 96, 96]


def test_one_copy_of_the_network_outside_the_module_tree():
    pipelines = dict(train=[bright_crop(), RESIZE], test=[bright_crop(margin=3), RESIZE])
    preprocessor = GpuDataPreprocessor(pipelines=pipelines).half()
    crops = preprocessor.crops + copy.deepcopy(preprocessor).crops
    assert len({id(crop.network.module) for crop in crops}) == 1
    assert list(preprocessor.modules()) == [preprocessor] and not preprocessor.state_dict()
    assert crops[0].network.module.norm.weight.dtype == torch.float32


def test_the_cache_is_keyed_by_content_and_by_the_steps_before():
    first, second = scene((60, 40, 120, 60)), scene((30, 10, 60, 60))
    pipelines = dict(
        plain=[bright_crop(), RESIZE],
        other_margin=[bright_crop(margin=0), RESIZE],
        cut=[
            dict(type='CropWindow', size=(96, 128), anchor=(30, 0)),
            bright_crop(margin=0),
            RESIZE,
        ],
        random=[dict(type='RandomFlip', prob=1.0), bright_crop(), RESIZE],
        chosen=[dict(type='RandomApply', transforms=[bright_crop()], prob=1.0), RESIZE],
        uncached=[bright_crop(cache=False), RESIZE],
    )
    preprocessor = GpuDataPreprocessor(pipelines=pipelines)

    def step(name, images):
        before = BrightNet.seen
        return windows(preprocessor(batch_of(images, name))), BrightNet.seen - before

    assert step('plain', [first]) == ([[40, 20, 140, 80]], 1)
    assert step('plain', [second, first]) == ([[10, 0, 80, 80], [40, 20, 140, 80]], 1)
    assert step('plain', [first.reshape(192, 128, 3)])[1] == 1
    assert step('other_margin', [first, second]) == ([[60, 40, 120, 60], [30, 10, 60, 60]], 0)
    assert [step('cut', [first]) for _ in range(2)] == [([[60, 40, 120, 60]], n) for n in (1, 0)]
    assert step('chosen', [second]) == ([[10, 0, 80, 80]], 0)
    assert [step(name, [first])[1] for name in ('random', 'random', 'uncached')] == [1, 1, 1]


def test_an_edited_setting_gives_new_boxes():
    image, crop = scene((60, 40, 120, 60)), CropBySeg(dict(type='BrightNet'), resize_shape=(128, 192), margin=0)  # fmt: skip
    image[40:60, 90:120] = 130
    assert crop(dict(img=image))['source_crop'] == (60, 40, 120, 60)
    crop.threshold = 0.99
    assert crop(dict(img=image))['source_crop'] == (60, 40, 90, 60)


@pytest.mark.parametrize('workers', [0, 1])
def test_samples_with_and_without_a_known_box_share_a_batch(data, workers):
    paths = photo_paths(data, 6)
    masks = [noise(*mmcv.imread(str(path)).shape[:2]) // 64 for path in paths]
    samples = [dict(img_path=str(path), gt_seg_map=mask) for path, mask in zip(paths, masks, strict=True)]  # fmt: skip
    pack, augment = dict(PACK, algorithm_keys=['gt_seg_map']), dict(type='RandomResizedCrop', scale=16)  # fmt: skip

    def go(crop, some):
        loader = our_loader(InMemory(some, [LOAD, crop, augment, pack]), workers=workers)
        return GpuDataPreprocessor()(next(iter(loader)), True), loader.findings.tally['seen']

    crop = CropBySeg(BrightNet(), resize_shape=64)
    go(crop, samples[::2])
    ours, in_workers = go(crop, samples)
    theirs, _ = go(CropBySeg(BrightNet(), resize_shape=64, cache=False), samples)
    assert (in_workers, crop.counts['predicted']) == (3, 6)
    assert torch.equal(ours['inputs'], theirs['inputs'])
    for one, other in zip(ours['data_samples'], theirs['data_samples'], strict=True):
        assert torch.equal(one.gt_seg_map, other.gt_seg_map)
        np.testing.assert_equal(one.metainfo, other.metainfo)


def test_the_network_sees_the_steps_before_it(backend):
    steps = [
        dict(type='Invert', prob=1.0),
        dict(type='RandomFlip', prob=1.0),
        bright_crop(margin=0),
        RESIZE,
    ]
    assert windows(run(steps, [255 - scene((60, 40, 90, 60))], backend)) == [[60, 40, 90, 60]]


def test_as_an_ordinary_transform():
    results = CropBySeg(BrightNet(), resize_shape=64, margin=0)(dict(img=scene((60, 40, 120, 60))))
    assert results['img'].shape == (20, 60, 3) and results['img'].min() == 255
    with pytest.raises(UsageError, match='before any step that converts or packs'):
        CropBySeg(BrightNet())(dict(inputs=torch.zeros(3, 4, 4)))


@pytest.mark.parametrize('failure', [torch.OutOfMemoryError('CUDA out of memory'), MemoryError()])
def test_the_chunk_halves_when_memory_runs_out(failure):
    chunks = []

    def greedy(images):
        chunks.append(len(images))
        if len(images) > 2:
            raise failure
        return images[:, :1] - 128

    preprocessor = preprocessor_for(
        [bright_crop(model=Fixed(greedy), chunk_size=8, margin=0, cache=False), RESIZE]
    )
    for _ in range(2):
        result = preprocessor(batch_of([scene((3 * k, 40, 120, 60)) for k in range(8)]), True)
        assert windows(result) == [[3 * k, 40, 120, 60] for k in range(8)]
    assert chunks == [8, 4] + [2] * 8


def test_the_chunk_halves_when_the_view_itself_does_not_fit(backend, monkeypatch):
    finish = Execution.finish

    def greedy(self, op, *args, **kwargs):
        if op.size == (64, 64) and len(self.images) > 1:
            raise MemoryError
        return finish(self, op, *args, **kwargs)

    monkeypatch.setattr(Execution, 'finish', greedy)
    images = [scene((3 * k, 40, 120, 60)) for k in range(3)]
    result = run([bright_crop(margin=0, chunk_size=3), RESIZE], images, backend)
    assert windows(result) == [[3 * k, 40, 120, 60] for k in range(3)]


@pytest.mark.parametrize(
    'steps, message',
    [
        ([bright_crop()], 'no later step fixes it'),
        ([RESIZE, bright_crop(), dict(type='ResizeEdge', scale=8)], 'no later step fixes it'),
        ([bright_crop(), dict(type='RandomApply', transforms=[RESIZE])], 'no later step fixes it'),
        ([bright_crop(margn=2), RESIZE], "Did you mean 'margin'"),
        ([bright_crop(keep='biggest'), RESIZE], 'largest'),
        ([bright_crop(model=dict(type='Nope')), RESIZE], 'not a registered model'),
        ([bright_crop(model='no_such_module:Net'), RESIZE], 'Cannot find'),
        ([bright_crop(model=f'{__name__}:Fixd'), RESIZE], "Did you mean 'Fixed'"),
        ([bright_crop(margin=20.0), RESIZE], 'For pixels, write a whole number'),
        ([bright_crop(margin=float('nan')), RESIZE], 'For pixels, write a whole number'),
        ([bright_crop(model='unet.pth'), RESIZE], 'is no file'),
        ([bright_crop(checkpoint='unet.pth'), RESIZE], 'is no file'),
        ([bright_crop(checkpoint=__file__), RESIZE], 'cannot be read as weights'),
    ],
)
def test_mistakes_are_refused_when_the_pipeline_is_built(steps, message):
    with pytest.raises(UsageError, match=message):
        preprocessor_for(steps)


@pytest.mark.parametrize(
    'make',
    [
        lambda x: x.mean(dim=(2, 3)),
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: {'a': x},
        lambda x: x > 0,
    ],
)
def test_an_output_of_the_wrong_shape_is_refused(make):
    with pytest.raises(UsageError, match='N x 1 x h x w'):
        CropBySeg(Fixed(make), resize_shape=16).probe(torch.device('cpu'))
    with pytest.raises(UsageError, match='a dict per image'):
        CropByDet(Fixed(make), resize_shape=16).probe(torch.device('cpu'))


@pytest.mark.parametrize('green_only', [True, False])
def test_the_trial_run_accepts_colour_and_grey_networks(green_only):
    network, shapes = nn.Conv2d(1, 1, 1), []
    network.register_forward_pre_hook(lambda _, x: x[0][:, 1:2] if green_only else x)
    network.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
    CropBySeg(network, resize_shape=16).probe(torch.device('cpu'))
    assert shapes == [(1, 1, 16, 16)]
