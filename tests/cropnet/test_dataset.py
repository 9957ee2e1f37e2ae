"""Training a crop network from folders."""

import mmcv
import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from PIL import Image

from mmgpuaug import UsageError
from mmgpuaug.cropnet import ImageMaskDataset, MaskIoU

from ..support import noise

TRUTH = np.pad(np.ones((16, 24), np.uint8), ((8, 16), (16, 8)))


def palette(indices, colours):
    picture = Image.fromarray(indices)
    picture.putpalette(colours)
    return picture


MASKS = {
    '0 and 1.png': Image.fromarray(TRUTH),
    '0 and 255.png': Image.fromarray(TRUTH * 255),
    'one bit.bmp': Image.fromarray(TRUTH > 0),
    '16 bits.tif': Image.fromarray(TRUTH.astype(np.uint16) * 256),
    'palette.png': palette(TRUTH * 2, [0, 0, 0, 0, 9, 0, 128, 0, 0]),
    'palette with black last.gif': palette(1 - TRUTH, [255, 0, 0, 0, 0, 0]),
    'palette with no black.png': palette(TRUTH, [68, 1, 84, 253, 231, 36]),
    'red.PNG': Image.fromarray(TRUTH[..., None] * np.uint8([255, 0, 0])),
    'opaque.png': Image.fromarray(TRUTH * 255).convert('RGBA'),
    'alpha alone.png': Image.fromarray(TRUTH[..., None] * np.uint8([0, 0, 0, 255])),
    'lossy.jpg': Image.fromarray(TRUTH * 255),
}


def folder(root, names, suffix=''):
    (root / 'masks').mkdir()
    for name in names:
        stem, ending = name.split('.')
        mmcv.imwrite(noise(*TRUTH.shape, 3), str(root / 'images' / f'{stem}.jpg'))
        MASKS[name].save(root / 'masks' / f'{stem}{suffix}.{ending}')
    return str(root)


@pytest.mark.parametrize('size', [None, (24, 20)])
def test_every_way_of_saving_a_mask_gives_the_same(tmp_path, size):
    dataset = ImageMaskDataset(folder(tmp_path, MASKS, '_OD'), size=size, mask_suffix='_OD')
    expected = TRUTH[::2, ::2] if size else TRUTH
    wrong = [s['seg_map_path'] for s in dataset if not np.array_equal(s['gt_seg_map'], expected)]
    assert (
        len(dataset) == len(MASKS) and not wrong and dataset[0]['img'].shape[:2] == expected.shape
    )


def test_the_split_and_the_class(tmp_path):
    root = folder(tmp_path, MASKS)
    train, val = (
        {s['img_path'] for s in ImageMaskDataset(root, split=s)} for s in ('train', 'val')
    )
    assert (len(train), len(val), len(train | val)) == (9, 2, 11)
    (tmp_path / 'one').mkdir()
    root = folder(tmp_path / 'one', ['palette.png'])
    assert [ImageMaskDataset(root, class_id=n)[0]['gt_seg_map'].sum() for n in (1, 2)] == [0, TRUTH.sum()]  # fmt: skip


def test_an_empty_mask_is_empty_whatever_its_palette_and_lowers_no_score(tmp_path):
    root = folder(tmp_path, ['palette.png'])
    palette(np.ones_like(TRUTH), [255, 0, 0, 0, 0, 0]).save(tmp_path / 'masks/palette.png')
    empty, metric = torch.from_numpy(ImageMaskDataset(root)[0]['gt_seg_map']), MaskIoU()
    grey = torch.from_numpy(TRUTH * 128)
    pairs = (empty, empty > 0), (empty, grey > 0), (grey, grey > 0)
    metric.process(None, [dict(gt_seg_map=truth, pred_seg_map=guess) for truth, guess in pairs])
    assert not empty.any() and metric.evaluate(3) == {'mask/IoU': 50}


def test_a_subset_has_its_own_images(tmp_path):
    root = folder(tmp_path, ['0 and 1.png', 'palette.png'])
    dataset = ImageMaskDataset(root, size=(24, 20), class_id=2)
    assert [dataset.get_subset([n])[0]['gt_seg_map'].any() for n in (0, 1)] == [False, True]


def test_a_missing_damaged_or_unfitting_mask_is_named(tmp_path):
    root, mask = folder(tmp_path, ['palette.png']), tmp_path / 'masks/palette.png'
    with pytest.raises(UsageError, match=r'palette.jpg needs one mask, .*palette_m.\*, and has 0'):
        ImageMaskDataset(root, mask_suffix='_m')
    Image.fromarray(TRUTH.T).save(mask)
    with pytest.raises(UsageError, match=r'palette.png is 40 x 48, and its image is 48 x 40'):
        ImageMaskDataset(root)[0]
    mask.write_bytes(mask.read_bytes()[:50])
    with pytest.raises(UsageError, match=r'Cannot read the mask .*palette.png'):
        ImageMaskDataset(root, size=8)


def test_it_trains_a_users_network_whose_output_is_smaller():
    network = dict(type='torch.nn:Conv2d', in_channels=3, out_channels=1, kernel_size=4, stride=4)
    model = MODELS.build(dict(type='BinarySegmentor', network=network))
    assert model(torch.zeros(2, 3, 16, 24)).shape == (2, 16, 24)
    model = MODELS.build(dict(type='BinarySegmentor', network=dict(network, out_channels=2)))
    with pytest.raises(UsageError, match='2 output channels'):
        model(torch.zeros(2, 3, 16, 24))
