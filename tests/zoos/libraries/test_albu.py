"""mmdet's and mmseg's Albu. tests/zoos/test_albu.py has what all libraries share."""

import pytest
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS

from mmgpuaug.lazy.record import Outcome
from tests.support import our_loader, stock_samples

from .support import BOXES, LOAD, MASKS, PACKS, assert_same, build, dataset_config

TABLES = [dict(type='RandomBrightnessContrast'), dict(type='RandomToneCurve', per_channel=True)]
OTHERS = [dict(type='Affine', translate_percent=(-0.4, 0.4), p=0.2), dict(type='ChannelShuffle', p=0.2)]  # fmt: skip
FOR_BOXES = dict(
    bbox_params=dict(type='BboxParams', format='pascal_voc', label_fields=['gt_bboxes_labels', 'gt_ignore_flags'], min_area=300, filter_lost_elements=True),
    keymap=dict(img='image', gt_masks='masks', gt_bboxes='bboxes'),
)  # fmt: skip


@pytest.mark.parametrize(
    'library, transforms, bound',
    [('mmdet', TABLES + OTHERS, 0), ('mmseg', TABLES + OTHERS, 0), ('mmseg', [dict(type='HueSaturationValue')], 0.2)],
)  # fmt: skip
def test_it_gives_stocks_sample_and_makes_only_the_pixels_that_a_transform_needs(
    collages, library, transforms, bound
):
    albu = dict(type='Albu', transforms=transforms, **(FOR_BOXES if library == 'mmdet' else {}))
    steps = [LOAD, MASKS if library == 'mmdet' else BOXES, albu, dict(type='RandomFlip', prob=0.5), PACKS[library]]  # fmt: skip
    own, plain = (build(DATASETS, dataset_config(library, collages, steps), library) for _ in range(2))  # fmt: skip
    loader = our_loader(own, collate=pseudo_collate)
    (batch,) = loader
    for row, theirs in enumerate(stock_samples(plain, range(8), batch.key)):
        assert_same(batch['data_samples'][row], theirs['data_samples'])
        assert (batch['inputs'][row].float() - theirs['inputs']).abs().mean() <= bound
    (line,) = (one for one in loader.findings.record.lines.values() if one.name == 'Albu')
    assert 0 < line.outcomes[Outcome.MADE] < 8 if OTHERS[0] in transforms else not line.outcomes[Outcome.MADE]  # fmt: skip
