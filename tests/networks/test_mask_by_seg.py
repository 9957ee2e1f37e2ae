import mmcv
import numpy as np
import pytest
import torch
from mmpretrain import ImageClassificationInferencer
from scipy import ndimage

from mmgpuaug import UsageError
from mmgpuaug.registry import TRANSFORMS
from mmgpuaug.zoos.pretrain import GpuSelfSupDataPreprocessor

from ..support import (
    BrightNet,
    Watch,
    batch_of,
    bright_crop,
    error,
    flower_config,
    images_of,
    log_of,
    noise,
    preprocessor_for,
    run,
    set_moment,
)
from .test_model_crops import Fixed, scene, windows
from .test_ordinary import RESIZE, TWO_EPOCHS, assert_same, trained


def bright_mask(**options):
    return bright_crop(type='MaskBySeg', **options)


def photo(size=(64, 64), box=(20, 24, 44, 40)):
    """Dark noise, with a bright box and a bright speck."""
    return noise(*size, 3) // 4 + scene(box, (2, 2, 4, 4), size=size) // 4 * 3


@pytest.mark.parametrize('dilate, feather', [(0, 0), (3, 0), (2, 6)])
def test_the_background_is_filled(backend, dilate, feather):
    image, fill = photo(), np.array([9, 99, 199])
    distance = ndimage.distance_transform_edt(scene((20, 24, 44, 40), size=(64, 64))[..., 0] == 0)
    share = (1 - (distance - dilate) / feather).clip(0, 1) if feather else distance <= dilate
    step = bright_mask(fill=fill.tolist(), dilate=dilate, feather=feather)
    found = images_of(run([step], [image], backend))[0]
    assert np.abs(found - (fill + share[..., None] * (image - fill))).max() <= bool(feather)


def test_a_large_photograph_is_masked_at_its_own_size():
    image = photo((1536, 2048), (640, 480, 1280, 960))
    kept = images_of(run([bright_mask(fill=255)], [image]))[0]
    assert error(kept[490:950, 650:1270], image[490:950, 650:1270]) == 0
    kept[475:965, 635:1285] = 255
    assert (kept == 255).all()


def test_grey_images_and_empty_masks():
    dark = noise(40, 60) // 4 + 1
    assert error(images_of(run([bright_mask()], [dark]))[0], dark) == 0
    centre = images_of(run([bright_mask(on_empty='center')], [dark]))[0][..., 0]
    assert np.array_equal(centre, np.pad(dark[:, 10:50], ((0, 0), (10, 10))))
    with pytest.raises(UsageError, match='MaskBySeg found nothing in sample 0'):
        run([bright_mask(on_empty='error')], [dark])


@pytest.mark.parametrize('order', [1, -1])
@pytest.mark.parametrize('alone', [False, True], ids=['batch', 'one image'])
def test_beside_a_crop_the_network_sees_the_whole_image_once(order, alone):
    shown = []

    def centre_of_view(view):
        shown.extend(view)
        return torch.nn.functional.pad(torch.ones_like(view[:, :1, :16, :16]), (24,) * 4, value=-1)

    network, image = Fixed(centre_of_view), noise(64, 64, 3)
    steps = [bright_crop(model=network, margin=4), bright_mask(model=network)][::order]
    if alone:
        built = [TRANSFORMS.get(one.pop('type'))(**one) for one in steps]
        found = mmcv.Compose(built)(dict(img=image))['img']
    else:
        found = images_of(run([*steps, dict(type='CenterCrop', crop_size=24)], [image]))[0]
    assert error(found, np.pad(image[24:40, 24:40], ((4, 4), (4, 4), (0, 0)))) == 0
    assert len(shown) == 1 and error(shown[0].permute(1, 2, 0).numpy()[..., ::-1], image) == 0


@pytest.mark.parametrize('order', [1, -1])
def test_in_a_run_the_pair_needs_its_network_in_the_first_epoch_alone(data, tmp_path, order):
    def go(workers, **options):
        model = dict(type='BrightNet', level=120 + order)
        steps = [bright_crop(model=model, **options), bright_mask(model=model, feather=9, **options)]  # fmt: skip
        steps, seen = [*steps[::order], RESIZE], BrightNet.seen
        cfg = flower_config(data, tmp_path, steps, steps, workers, (8, 4), **TWO_EPOCHS)
        return trained(cfg, stock_runner=not workers)[1], BrightNet.seen - seen

    (ours, seen), (theirs, _) = go(1), go(0, cache=False)
    assert seen == 8 + 4 + 2  # each image, and a trial of each step
    assert_same(ours, theirs)


def test_a_container_between_them_parts_the_pair_though_it_runs_nothing():
    never = dict(type='RandomApply', transforms=[dict(type='Invert')], prob=0.0)
    steps, seen = (
        [bright_crop(cache=False), never, bright_mask(cache=False), RESIZE],
        BrightNet.seen,
    )
    run(steps, [photo()])
    assert BrightNet.seen == seen + 2


def test_a_crop_never_takes_one_networks_mask_for_anothers():
    crop, image = bright_crop(margin=0, keep='all', threshold=0.6), photo()
    keeps = [bright_mask(cache=False, keep=keep, resize_shape=128) for keep in ('all', 'largest')]
    preprocessors = [preprocessor_for([mask, crop, RESIZE]) for mask in keeps]
    assert [windows(one(batch_of([image]))) for one in preprocessors] == [
        [[2, 2, 44, 40]],
        [[20, 24, 44, 40]],
    ]


@pytest.mark.parametrize('options, message', [(dict(mode='alpha'), 'blank.*channel'), (dict(dilate=-1), '0 or more'), (dict(fill=(1, 2)), 'one for each channel')])  # fmt: skip
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        run([bright_mask(**options)], [photo()])


CHANNEL = bright_mask(mode='channel')


@pytest.mark.parametrize('dtype, channels', [('uint8', 3), ('uint16', 1), ('float32', 5)])
def test_the_mask_is_appended_and_follows_the_geometry_but_no_colour_step(backend, dtype, channels):
    image = np.dstack([photo()] * 2)[..., :channels].astype(dtype)
    colour = dict(type='Invert', prob=1.0) if dtype == 'uint8' else dict(type='ScaleIntensity', window=(0, 255), to=(255, 0))  # fmt: skip
    steps = [
        CHANNEL,
        dict(type='RandomFlip', prob=1.0),
        colour,
        dict(type='Pad', size=(70, 64), pad_val=9),
    ]
    found = images_of(run(steps, [image], backend, to_rgb=True))[0]
    expected = np.zeros((64, 70, channels + 1))
    expected[..., :-1] = 9
    expected[:, :64, :-1] = 255 - image[:, ::-1]
    expected[:, :64, -1] = 255 * (scene((20, 24, 44, 40), size=(64, 64))[:, ::-1, 0] > 0)
    assert np.array_equal(found, expected)


def test_a_crop_and_pillows_filter_do_not_take_the_mask_for_a_colour_or_for_opacity(backend):
    later = [bright_crop(margin=9, threshold=0.6), dict(type='Resize', scale=20, backend='pillow')]
    marked, plain = (
        images_of(run([*first, *later], [photo()], backend))[0] for first in ([CHANNEL], [])
    )
    assert error(marked[..., :3], plain) <= 0.3 and {0, 255} <= set(marked[..., 3].ravel())


def test_the_mask_stays_a_mask_past_an_ordinary_transform_and_in_a_view():
    copy_it = dict(type='RunInPreprocessor', transforms=[lambda results: {**results, 'img': results['img'] + 0}])  # fmt: skip
    invert = dict(type='Invert', prob=1.0)
    direct, hosted = (run([CHANNEL, *between, invert], [photo()], pack=dict(keep_results=True), to_rgb=True)['inputs'] for between in ([], [copy_it]))  # fmt: skip
    assert torch.equal(direct, hosted)
    views = dict(type='MultiView', num_views=[1, 1], transforms=[[CHANNEL, invert], [invert]])
    set_moment()
    built = GpuSelfSupDataPreprocessor(pipelines=dict(train=[views]))
    with_mask, without = built(batch_of([photo()]))['inputs']
    assert torch.equal(with_mask, direct) and torch.equal(without, direct[:, :3])


def test_every_route_gives_the_model_the_same_four_channels(data, tmp_path, monkeypatch):
    monkeypatch.setattr('mmgpuaug.log._said', set())
    steps = [
        CHANNEL,
        dict(type='Resize', scale=32, backend='pillow'),
        dict(type='Invert', prob=1.0),
    ]
    cfg = flower_config(data, tmp_path, steps, steps, samples=(8, 2))
    cfg.model.backbone = dict(type='AnyBands')
    cfg.data_preprocessor = dict(mean=[1, 2, 3, 4], std=[200] * 4, to_rgb=True)
    runner, ours = trained(cfg)
    assert 'B, G, R and the mask' in log_of(runner)
    inferencer, watch = ImageClassificationInferencer(cfg.copy(), pretrained=False), Watch()
    watch.before_run(inferencer)
    inferencer([sample.img_path for sample in ours.samples(False)], batch_size=2)
    torch.testing.assert_close(watch.inputs(False), ours.inputs(False), atol=0.006, rtol=0)
    cfg.gpuaug = dict(offload=False)
    assert_same(trained(cfg)[1], ours, atol=0.006)


def test_a_float_background_is_blanked_even_where_it_is_nan(backend):
    image = photo().astype(np.float32) + 0.25
    image[60, 60] = np.nan
    found = run([bright_mask(fill=-0.5, interpolation='nearest')], [image], backend)['inputs'][
        0
    ].cpu()
    assert (
        found[:, 60, 60].tolist() == [-0.5] * 3
        and found[:, 30, 30].tolist() == image[30, 30].tolist()
    )
