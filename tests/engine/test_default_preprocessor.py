"""A model whose constructor chooses its preprocessor."""

import torch
from mmengine.registry import MODELS
from mmpretrain.models import ImageClassifier

from mmgpuaug import GpuDataPreprocessor
from tests.support import Watch, build, flower_config


@MODELS.register_module()
class ClassifierWithAnArgument(ImageClassifier):
    finished = 0

    def __init__(self, temperature, **options):
        super().__init__(**options)
        ClassifierWithAnArgument.finished += 1


def test_a_subclass_with_its_own_constructor_gets_ours_and_is_built_once(data, tmp_path):
    model = dict(type='ClassifierWithAnArgument', temperature=2)
    cfg = flower_config(data, tmp_path, test=[dict(type='CenterCrop', crop_size=32)], model=model)
    ours, theirs, ClassifierWithAnArgument.finished = Watch(), Watch(), 0
    runner = build(cfg, ours)
    assert type(runner.model.data_preprocessor) is GpuDataPreprocessor
    assert ClassifierWithAnArgument.finished == 1
    runner.test()
    build(cfg, theirs, stock_runner=True).test()
    torch.testing.assert_close(ours.inputs(False), theirs.inputs(False))
