"""`verify` and the explicit form, on recipes that paste, repeat their draws or call albumentations."""

import pytest

from mmgpuaug import offload
from mmgpuaug.cli import main
from mmgpuaug.kernels.cpu import geometry

from .recipes import small
from .support import BOXES, LOAD, MASKS, PACKS
from .test_steps import COPY_PASTE, FLIP, JITTER, SEG_MOSAIC

ALBU = dict(type='Albu', transforms=[dict(type='RandomGamma'), dict(type='Blur'), dict(type='HueSaturationValue')])  # fmt: skip
RECIPES = {
    'CopyPaste': ('Mask R-CNN', [MASKS, dict(type='RandAugment'), *JITTER], [COPY_PASTE, FLIP, PACKS['mmdet']]),
    'RandomMosaic': ('ADE20K', [BOXES], [SEG_MOSAIC, dict(type='RandomRotFlip'), ALBU, dict(type='RandomCrop', crop_size=64), PACKS['mmseg']]),
}  # fmt: skip


def config_of(name, collages, folder):
    recipe, inner, outer = RECIPES[name]
    unused = {f'{phase}_{part}': None for phase in ('val', 'test') for part in ('cfg', 'dataloader', 'evaluator')}  # fmt: skip
    cfg = small(recipe, collages, folder, **unused)
    dataset = {**cfg.train_dataloader.dataset, 'pipeline': [LOAD, *inner]}
    cfg.train_dataloader.dataset = dict(
        type='MultiImageMixDataset', dataset=dataset, pipeline=outer
    )
    cfg.train_dataloader.batch_sampler = None
    return cfg


@pytest.mark.parametrize('name', RECIPES)
def test_verify_passes_and_names_a_paste_that_is_made_wrong(
    collages, tmp_path, capsys, monkeypatch, name
):
    config_of(name, collages, tmp_path).dump(tmp_path / 'config.py')
    command = ['verify', str(tmp_path / 'config.py'), '-n', '4', '-o', str(tmp_path / 'verify.png')]
    status, said = main(command), capsys.readouterr().out
    assert status == 0 and ' 8 of 8 ' in said and 'no pixels wait' not in said, said
    monkeypatch.setattr(geometry, 'paste', lambda images, op, i, out: out.fill(7))
    status, said = main(command), capsys.readouterr().out
    assert status == 1 and name in said, said


@pytest.mark.parametrize('name, written', [('CopyPaste', 'DeferringMixDataset'), ('RandomMosaic', 'MultiImageMixDataset')])  # fmt: skip
def test_only_mmdets_mixing_dataset_has_an_explicit_form(collages, tmp_path, name, written):
    assert offload(config_of(name, collages, tmp_path)).train_dataloader.dataset.type == written
