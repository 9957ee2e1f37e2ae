"""Files with unusual endings, formats and names."""

import logging
import os
import shutil
import warnings
from unittest import mock

import mmcv
import numpy as np
import pytest
from PIL import Image

from mmgpuaug import UsageError, log
from mmgpuaug.cli import main, pictures
from mmgpuaug.files import formats
from mmgpuaug.zoos.mmcv import loading
from mmgpuaug.zoos.pretrain.image_list import ImageListDataset

from ..conftest import missing
from ..support import (
    LOAD,
    NO_VALIDATION,
    PACK,
    build,
    error,
    flower_config,
    log_of,
    our_loader,
    photo_paths,
    stock,
)


@pytest.fixture
def phone(data, tmp_path):
    """A class folder with one photograph in several formats, and other files."""
    if not formats.has_heif_reader():
        missing('pillow-heif is not installed')
    (tmp_path / 'data/a').mkdir(parents=True)
    photo = Image.open(photo_paths(data, 1)[0]).resize((64, 48))
    kinds = {'1.jfif': 'JPEG', '2.MPO': 'MPO', '3.avif': 'AVIF', '4.HEIC': 'HEIF', '5.jpg': 'HEIF'}
    for name, kind in kinds.items():
        photo.save(tmp_path / 'data/a' / name, kind, quality=95, save_all=kind == 'MPO', append_images=[photo] * (kind == 'MPO'))  # fmt: skip
    for name in ('6.CR2', '7.cr2', 'notes', '.DS_Store'):
        (tmp_path / 'data/a' / name).touch()
    return tmp_path / 'data', np.array(photo)[..., ::-1]


def test_class_folders_give_what_can_be_read_and_count_the_rest(phone):
    with mock.patch.object(log, 'warn') as warn:
        dataset = ImageListDataset(data_root=str(phone[0]), pipeline=[stock(LOAD), stock(PACK)])
    (batch,) = our_loader(dataset)
    assert len(dataset) == 5
    assert all(error(image.permute(1, 2, 0).numpy(), phone[1]) < 8 for image in batch['inputs'])
    assert '3 file(s) are left out for their endings: 2 .cr2, 1 with none.' in warn.call_args[0][0]


def test_without_pillow_heif_it_is_named(phone, monkeypatch):
    for module in (formats, loading):
        monkeypatch.setattr(module, 'has_heif_reader', lambda: False)
    with mock.patch.object(log, 'warn') as warn:
        dataset = ImageListDataset(data_root=str(phone[0]), pipeline=[stock(LOAD), stock(PACK)])
    assert len(dataset) == 4 and '1 .heic, 1 with none. HEIC files need `pip install pillow-heif`' in warn.call_args[0][0]  # fmt: skip
    with pytest.raises(UsageError, match=r'5\.jpg: it is a HEIC image, which needs .*pillow-heif'):
        list(our_loader(dataset))


def test_doctor_counts_what_stocks_dataset_leaves_out(phone, data, tmp_path, capsys):
    cfg = flower_config(data, tmp_path)
    cfg.train_dataloader.dataset.update(data_root=str(phone[0]), indices=None)
    cfg.dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py'), '--scan']) == 0
    assert "In train's class folders, 7 file(s) are left out" in capsys.readouterr().out


NAMES = [os.fsdecode(b'caf\xe9.jpg'), '\x1b[2J.jpg', 'two\nlines.jpg', '$\\nope$.jpg']


@pytest.fixture
def odd_names(data, tmp_path):
    for folder, name, path in zip('菊菊のの', NAMES, photo_paths(data, 4), strict=True):
        (tmp_path / 'data' / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / 'data' / folder / name)
    cfg = flower_config(data, tmp_path / 'work', **NO_VALIDATION)
    cfg.train_dataloader.dataset.update(data_root=str(tmp_path / 'data'), indices=None)
    return cfg


@pytest.mark.parametrize('ending', ['png', 'svg'])
def test_browse_shows_any_name_as_text(odd_names, tmp_path, ending):
    odd_names.dump(tmp_path / 'config.py')
    shown, real = [], pictures._as_text
    with warnings.catch_warnings(), mock.patch.object(pictures, '_as_text', lambda text: shown.append(real(text)) or shown[-1]):  # fmt: skip
        warnings.filterwarnings('error', 'Glyph')
        assert (
            main(['browse', str(tmp_path / 'config.py'), '-o', str(tmp_path / f'a.{ending}')]) == 0
        )
    lines = {one['text'].partition('\n')[0] for one in shown}
    assert {'caf\\xe9.jpg', '\\x1b[2J.jpg', 'two\\nlines.jpg', '$\\nope$.jpg', 'の'} <= lines
    assert (
        '菊' if pictures._font_with('菊') else '\\u83ca'
    ) in lines  # matplotlib ships no CJK font


def test_the_log_shows_any_name_as_text(odd_names, tmp_path):
    for path in (tmp_path / 'data').glob('*/*'):
        path.write_bytes(b'no image') if path.name != NAMES[3] else None
    odd_names.gpuaug = dict(on_bad_file='skip')
    runner = build(odd_names)
    with mock.patch.object(logging.Handler, 'handleError', side_effect=AssertionError):
        runner.train()
    assert all(f'/{name}: it is' in log_of(runner) for name in ('caf\\xe9.jpg', '\\x1b[2J.jpg', 'two\\nlines.jpg'))  # fmt: skip


def test_a_table_lines_up_wide_characters_and_obeys_nothing():
    assert log.table(('a', 'b'), [('菊菊', '[red]x'), ('\x1b', ':smile:')]).splitlines() == [
        'a     b',
        '----- -------',
        '菊菊  [red]x',
        '\\x1b  :smile:',
    ]


@pytest.mark.parametrize('damage', ['missing', 'found in the batch'])
@pytest.mark.parametrize(
    'workers, collate', [(0, 'default_collate'), (1, 'default_collate'), (0, 'own')]
)
def test_when_every_file_is_bad_the_count_and_the_first_are_given(tmp_path, data, damage, workers, collate):  # fmt: skip
    whole = mmcv.image.io.cv2.imencode('.jpg', np.zeros((9, 9, 3), np.uint8))[1].tobytes()
    for name in 'abc' * (damage != 'missing'):
        (tmp_path / f'{name}.jpg').write_bytes(whole.replace(b'\xff\xdb', b'\xff\xe5'))  # no tables
    (tmp_path / 'list.txt').write_text('a.jpg 0\nb.jpg 1\nc.jpg 2\n')
    cfg = flower_config(data, tmp_path, workers=workers, gpuaug=dict(on_bad_file='skip'))
    cfg.train_dataloader.dataset.update(data_root=str(tmp_path), ann_file='list.txt', indices=None, max_refetch=50)  # fmt: skip
    if collate == 'own':
        cfg.train_dataloader.dataset.pipeline = [LOAD]
    with pytest.raises(UsageError, match=r'No usable file was found in \d+ tries, of 3 different .*first was .*/[abc]\.jpg: (No such|it is trunc)'):  # fmt: skip
        build(cfg).train()
