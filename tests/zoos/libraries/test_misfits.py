"""Annotations that do not fit their image are named with their cause, and nothing is refused."""

import json
import re
import shutil

import numpy as np
import pytest
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from PIL import Image
from pycocotools import mask as coco

from mmgpuaug import log
from mmgpuaug.cli import main
from tests.support import NO_VALIDATION, our_loader

from .support import (
    BOXES,
    LOAD,
    MASKS,
    PACKS,
    assert_same_batches,
    build,
    by_both_routes,
    dataset_config,
)
from .test_commands import written

RESIZE = dict(type='Resize', scale=(64, 48))


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(log, '_write', lambda level, line: lines.append(line))
    return lines


@pytest.fixture
def folder(collages, tmp_path):
    return shutil.copytree(collages, tmp_path / 'data')


def edit_map(folder, number, change):
    path = folder / f'maps/{number}.png'
    change(Image.open(path)).save(path)


def turn_by_exif(folder, number):
    path, exif = folder / f'images/{number}.jpg', Image.Exif()
    exif[0x0112] = 6
    Image.open(path).save(path, exif=exif)


def edit_instance(folder, number, **changes):
    records = json.loads((folder / 'instances.json').read_text())
    next(one for one in records['annotations'] if one['image_id'] == number).update(changes)
    (folder / 'instances.json').write_text(json.dumps(records))


def small_run_length_mask():
    mask = coco.encode(np.ones((48, 64), np.uint8, order='F'))
    return dict(size=mask['size'], counts=mask['counts'].decode())


def load(library, folder, steps, passes=1, workers=0):
    config = dataset_config(library, folder, [LOAD, *steps, PACKS[library]])
    dataset = build(DATASETS, config, library)
    loader = our_loader(dataset, size=4, workers=workers, collate=pseudo_collate)
    for _ in range(passes):
        assert sum(len(batch['data_samples']) for batch in loader) == 8
    return config


def naming(said):
    return [line for line in said if '--scan' in line]


@pytest.mark.parametrize('library, step', [('mmseg', BOXES), ('mmdet', MASKS)])
def test_nothing_is_said_of_annotations_that_fit(collages, said, library, step):
    load(library, collages, [step, RESIZE])
    load(library, collages, [RESIZE, step])  # as in validation, where they keep the source's size
    assert not naming(said)


def test_a_map_of_another_size_is_named_once_and_trains_as_in_stock(folder, said):
    for number in (1, 6):
        edit_map(folder, number, lambda image: image.resize((60, 50)))
    config = load('mmseg', folder, [BOXES, RESIZE], passes=2, workers=2)
    (line,) = naming(said)
    assert re.search(r'images/1\.jpg.*maps/1\.png is 60 x 50, and the image is 128 x 96', line)
    assert_same_batches(by_both_routes('mmseg', config), 0.5)


def test_a_colour_map_and_a_turned_photograph(folder, said):
    edit_map(folder, 2, lambda image: image.convert('RGB'))
    turn_by_exif(folder, 5)
    with pytest.warns(UserWarning, match='ground truth'):  # stock's pack step, which names no file
        load('mmseg', folder, [BOXES, RESIZE])
    colours, turned = naming(said)
    assert re.search(r'maps/2\.png has 3 channels', colours)
    assert re.search(r'maps/5\.png is 128 x 96, and the image loads as 96 x 128.*EXIF', turned)


def test_a_turned_photograph_and_a_box_outside_its_image(folder, said):
    turn_by_exif(folder, 1)
    edit_instance(folder, 6, bbox=[100, 50, 120, 80])
    config = load('mmdet', folder, [MASKS, RESIZE], passes=2)
    turned, outside = naming(said)
    assert re.search(r'1\.jpg.*says 128 x 96, and the image loads as 96 x 128.*EXIF', turned)
    assert re.search(r'6\.jpg.* 128 x 96 .*\[100.0, 50.0, 220.0, 130.0\]', outside)
    assert_same_batches(by_both_routes('mmdet', config), 0.5)

    said.clear()  # the mend that it gives
    steps = [dict(LOAD, color_type='color_ignore_orientation'), MASKS, PACKS['mmdet']]
    dataset = build(DATASETS, dataset_config('mmdet', folder, steps), 'mmdet')
    list(our_loader(dataset, collate=pseudo_collate))
    assert naming(said) == [outside]


def test_the_cause_is_given_before_stocks_shape_error(folder, said):
    edit_instance(folder, 3, segmentation=small_run_length_mask())
    with pytest.raises(ValueError, match='same shape'):
        load('mmdet', folder, [MASKS])
    (line,) = naming(said)
    assert re.search(r'3\.jpg.*mask is 64 x 48, and the image is 128 x 96', line)


def scanned(name, folder, tmp_path, capsys):
    alone = dict(NO_VALIDATION, test_cfg=None, test_dataloader=None, test_evaluator=None)
    status = main(['doctor', written(name, folder, tmp_path, **alone), '--scan'])
    table, _, advice = capsys.readouterr().out.partition('== What to change')
    return status, table.partition('== Files and labels of train')[2], advice


def test_doctor_lists_every_label_map(folder, tmp_path, capsys):
    for number in (1, 6):
        edit_map(folder, number, lambda image: image.resize((60, 50)))
    edit_map(folder, 2, lambda image: image.convert('RGB'))
    edit_map(folder, 3, lambda image: image.point(lambda value: 200))
    (folder / 'maps/4.png').unlink()
    status, table, advice = scanned('ADE20K', folder, tmp_path, capsys)
    problems = dict(re.findall(r'images/(\d)\.jpg\) +(.*)', table))
    causes = {'1': '60 x 50', '2': '3 channels', '3': 'with 199', '4': 'No such file', '6': '60 x 50'}  # fmt: skip
    assert problems.keys() == causes.keys() and all(causes[n] in problems[n] for n in causes)
    assert status == 1 and 'FAIL: The annotations of 1 sample(s) of train cannot be' in advice
    assert 'note: In 2 sample(s) of train, a label map has another size' in advice


def test_doctor_lists_the_boxes_inside_a_mixing_dataset_and_lets_them_pass(
    folder, tmp_path, capsys
):
    turn_by_exif(folder, 1)
    for number in (2, 7):
        edit_instance(folder, number, bbox=[-30, 5, 60, 60])
    status, table, advice = scanned('YOLOX', folder, tmp_path, capsys)
    assert re.findall(r'images/(\d)\.jpg\) +.*?(EXIF|box)', table) == [('1', 'EXIF'), ('2', 'box'), ('7', 'box')]  # fmt: skip
    assert status == 0 and 'In 2 sample(s) of train, a box reaches outside' in advice
