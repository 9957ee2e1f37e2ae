"""Truncated and mutated inputs give stock's result or an error of ours, and nothing else."""

import io
import os

import mmcv
import numpy as np
import pytest
from mmpretrain.datasets import CustomDataset
from PIL import Image

from mmgpuaug import UsageError
from mmgpuaug.files import BadFileError, EncodedImage, LoadOptions
from mmgpuaug.zoos.mmcv.loading import opener_of
from mmgpuaug.zoos.pretrain.image_list import ImageListDataset

from ..loader.support import jpeg
from ..support import noise
from .test_image_list import CLEAN, rows


def mutated(content, rng, pieces, reach):
    """Cut short, or with up to three edits in its first `reach` bytes."""
    content = bytearray(content)
    if rng.random() < 0.15:
        return bytes(content[: rng.integers(len(content))])
    for _ in range(rng.integers(1, 4)):
        start, piece = rng.integers(reach), pieces[rng.integers(len(pieces))]
        content[start : start + rng.choice([0, len(piece), 3])] = piece
    return bytes(content)


def cmyk():
    Image.fromarray(noise(20, 28, 3)).convert('CMYK').save(file := io.BytesIO(), 'JPEG')
    return file.getvalue()


@pytest.mark.parametrize(
    'content',
    [
        jpeg(noise(20, 28, 3), turn=6),
        jpeg(noise(20, 28, 3), '4:4:4', progressive=True, optimize=True),
        jpeg(noise(20, 28, 3), 'grey', turn=3, optimize=True, restart_marker_blocks=2),
        cmyk(),
    ],
    ids=['turned', 'progressive', 'grey', 'cmyk'],
)
def test_jpeg_headers(tmp_path, content):
    rng, path = np.random.default_rng(len(content)), str(tmp_path / 'a')
    opener = opener_of(mmcv.LoadImageFromFile(), path, LoadOptions(max_pixels=1 << 18))
    markers = [bytes([255, marker]) for marker in b'\xc0\xc2\xc4\xd8\xd9\xda\xdb\xe1\xee\xff\x00']
    pieces = [b'', b'\0\0', *markers, *(bytes([value]) for value in (0, 1, 2, 3, 4, 8, 17, 34, 82, 200))]  # fmt: skip
    outcomes = {'read': 0, 'refused': 0}
    for number in range(int(os.environ.get('MMGPUAUG_MUTATIONS', 600))):
        variant = mutated(content, rng, pieces, content.index(b'\xff\xda') + 20)
        (tmp_path / 'a').write_bytes(variant)
        try:
            ours = opener.put_off(path) if number % 2 else opener.decoded(path)
            ours = ours.decode() if isinstance(ours, EncodedImage) else ours
        except BadFileError as error:
            assert path in str(error)
            if 'max_pixels' in error.problem:
                continue
            ours = None
        theirs = mmcv.imfrombytes(variant) if variant else None
        assert np.array_equal(ours, theirs), variant.hex()
        outcomes['refused' if ours is None else 'read'] += 1
    assert min(outcomes.values()) > 50


@pytest.mark.parametrize(
    'content',
    [CLEAN, 'path,label,notes\n' + rows('"{}",{},"one\ntwo"'), '# a title\nlabel;image\n' + rows('{1};{0}')],
    ids=['as stock has it', 'with notes', 'reversed'],
)  # fmt: skip
def test_lists(tmp_path, content):
    rng, outcomes = np.random.default_rng(len(content)), {'read': 0, 'refused': 0}
    pieces = [b'', b'9' * 5000, b'x' * 140_000, b'\xff\xfe', *(bytes([c]) for c in b'\0\t\n\r "\',;|#-.1\\\xe9')]  # fmt: skip

    def read(cls):
        dataset = cls(data_root=str(tmp_path), ann_file='list.txt', lazy_init=True)
        return [(one['img_path'], one['gt_label']) for one in dataset.load_data_list()]

    for _ in range(int(os.environ.get('MMGPUAUG_MUTATIONS', 600))):
        variant = mutated(content.encode(), rng, pieces, len(content))
        (tmp_path / 'list.txt').write_bytes(variant)
        try:
            ours = read(ImageListDataset)
        except UsageError as error:
            assert 'list.txt' in str(error) and len(str(error)) < 3000
            outcomes['refused'] += 1
            continue
        outcomes['read'] += 1
        try:
            theirs = read(CustomDataset)
        except ValueError:
            continue
        # Stock keeps quotes, comments and stray separators in a name, and then finds no such file.
        if all(os.path.relpath(name, tmp_path) in CLEAN for name, _ in theirs):
            assert [label for _, label in ours] == [label for _, label in theirs], variant
    assert min(outcomes.values()) > 50
