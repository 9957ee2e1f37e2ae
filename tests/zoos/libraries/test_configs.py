"""The configs that mmseg and mmdet ship."""

import re
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest
from mmdet.datasets import MultiImageMixDataset
from mmdet.datasets.transforms import text_transformers
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, TRANSFORMS, DefaultScope

from benchmarks.zoo_recipes import CLASSES
from mmgpuaug import offload
from mmgpuaug.compat import openmmlab
from mmgpuaug.engine.rewrite import Rewrite
from mmgpuaug.lazy import adapter_for
from mmgpuaug.lazy.record import Place
from mmgpuaug.preprocessor.building import nested_steps
from tests.conftest import ROOT
from tests.support import bases_read_once, our_loader, python

from . import support

# They need a package that the tests lack, or other files than an image and its labels.
UNBUILT = {'InstaBoost', 'LoadMultipleRSImageFromFile'}
UNBUILT |= {'JpegCompression'}  # albumentations 2 has no transform of that name
# All that has no adapter in the pipelines that count. None could read pixels on another draw.
PIXEL_FREE = {
    'FilterAnnotations', 'GenerateEdge', 'GTBoxSubOne_GLIP', 'LoadDepthAnnotation',
    'LoadProposals', 'LoadTextAnnotations', 'LoadTrackAnnotations',
    'RandomSamplingNegPos',
}  # fmt: skip


def records_of(library, folder):
    """The collages, with whatever the libraries' other datasets give their steps."""
    dataset = support.build(DATASETS, support.dataset_config(library, folder, []), library)
    for index in range(len(dataset)):
        record, labels = dataset.get_data_info(index), str(folder / f'maps/{index}.png')
        things = len(record.get('instances', ()))
        segments = [dict(id=0x010101 * k, category=k, is_thing=k <= things) for k in range(1, 11)]  # fmt: skip
        yield record | dict(
            seg_map_path=labels,
            depth_map_path=labels,
            segments_info=segments,
            text={str(number): name for number, name in enumerate(CLASSES)},
            gt_label=index,
        )


@pytest.fixture
def stand_ins(panopticapi):
    """Also for a tokenizer that would be downloaded."""
    words = SimpleNamespace(from_pretrained=lambda _: SimpleNamespace(tokenize=str.split))
    with mock.patch.object(text_transformers, 'AutoTokenizer', words):
        yield


def shipped(library):
    """The configs that train a model."""
    with bases_read_once():
        for path in sorted(openmmlab.stock_folder('configs', library).rglob('*.py')):
            try:
                cfg = Config.fromfile(path, import_custom_modules=False, format_python_code=False)
            except (OSError, ImportError, KeyError, AttributeError):  # nor can stock read these
                continue
            if cfg.get('train_dataloader') and cfg.get('model'):
                yield cfg


def pipelines_in(dataset):
    """Each as its steps, and those of a mixing dataset round it."""
    inner = dataset.get('datasets') or [dataset.get('dataset')]
    if inner == [None]:
        return [(dataset['pipeline'], None)]
    found = [one for part in inner for one in pipelines_in(part)]
    return [(steps, dataset['pipeline']) for steps, _ in found] if 'pipeline' in dataset else found


def compare(scope, records, steps, mixing):
    """Hold a pipeline to stock's samples. Returns whether it left no pixel step in the workers."""
    configs = list(nested_steps([*steps, *(mixing or ())]))
    names = {one['type'] for one in configs}
    if any(name in repr(configs) for name in UNBUILT):
        return False
    for config in configs:  # the records are local, and have their own text
        for key in ('backend_args', 'label_map_file'):
            config.pop(key, None)
    if 'LoadProposals' in names:
        records = [dict(one, proposals=dict(bboxes=np.array([[9, 9, 70, 50]]))) for one in records]
    count = 8 if 'CachedMosaic' in names else 4 if any('Random' in one for one in names) else 1
    if 'TransformBroadcaster' in names:
        records, count = support.clips_of(records, 'UniformRefFrameSample' in names), min(count, 2)
    with DefaultScope.overwrite_default_scope(scope):
        datasets = [support.Records(records[:count], steps) for _ in range(2)]
        own, plain = (MultiImageMixDataset(one, mixing) if mixing else one for one in datasets)
        loader = our_loader(own, collate=pseudo_collate)
        ((ours, theirs),) = support.with_stocks(loader, plain)
    for mine, stocks in zip(ours['inputs'], theirs['inputs'], strict=True):
        stocks = stocks.byte() if 'CopyPaste' in names else stocks  # it widens the same values
        assert (mine.shape, mine.dtype) == (stocks.shape, stocks.dtype), configs
        assert cv2.norm(mine.numpy().ravel(), stocks.numpy().ravel(), cv2.NORM_L1) <= 0.5 * mine.numel(), configs  # fmt: skip
    for sample in ours['data_samples'] if scope == 'mmpretrain' else ():
        for key in ('homography_matrix', 'source_shape', 'output_shape'):
            sample.pop(key, None)
    support.assert_same(list(ours['data_samples']), list(theirs['data_samples']), str(configs))
    stays = {row.why for row in loader.rows() if row.runs != Place.DEVICE}
    unknown = {type(step).__name__ for step in loader.steps() if adapter_for(step) is None}
    unknown -= {'dict', 'ConfigDict'}  # Albu keeps the configs of its transforms
    moved = stays <= {'it reads the files', 'it reads no pixels'}
    return moved and unknown <= PIXEL_FREE


@pytest.mark.parametrize('library, least', [('mmseg', 680), ('mmdet', 780)])
def test_each_shipped_pipeline_gives_stocks_samples_and_most_leave_no_pixel_step_in_the_workers(
    collages, stand_ins, library, least
):
    records, known, moved = list(records_of(library, collages)), {}, []
    for cfg in shipped(library):
        phases = [] if Rewrite(cfg).hindrance else ['test', 'val', 'train']
        verdicts = [False]
        for loader in filter(None, (cfg.get(f'{phase}_dataloader') for phase in phases)):
            pipelines = {repr(one): one for one in pipelines_in(loader.dataset.to_dict())}
            for key in pipelines.keys() - known.keys():
                known[key] = compare(cfg.get('default_scope'), records, *pipelines[key])
            verdicts = [known[key] for key in pipelines]
        moved.append(all(verdicts))
    print(f'{library}: {sum(moved)} of {len(moved)}, with {len(known)} distinct pipelines')
    assert sum(moved) >= least


def test_a_library_is_imported_only_for_its_own_configs():
    """mmpretrain itself imports mmdet where it finds it, so there we look for our adapters."""
    script = """
import sys, mmgpuaug, mmgpuaug.cli.doctor
from mmengine import Config
from mmgpuaug.compat.openmmlab import stock_folder
for library, path in (('mmpretrain', 'resnet/resnet18_8xb32_in1k.py'), ('mmseg', 'fcn/fcn_r50-d8_4xb4-80k_ade20k-512x512.py')):
    mmgpuaug.offload(Config.fromfile(stock_folder('configs', library) / path))
    print('imported', [name for name in ('mmseg', 'mmgpuaug.zoos.det') if name in sys.modules])
"""
    said = [
        line for line in python('-c', script).stdout.splitlines() if line.startswith('imported')
    ]
    assert said == ['imported []', "imported ['mmseg']"]


def test_the_examples_in_the_docs():
    examples = re.findall(r'(?s)```python\n(.*?)```', (ROOT / 'docs/mmseg-mmdet.md').read_text())
    assert len(examples) == 2
    for code in examples:
        cfg = offload(Config.fromstring(code, '.py'))
        assert cfg.model.data_preprocessor.type == 'GpuDetDataPreprocessor'
        last = support.build(TRANSFORMS, cfg.train_dataloader.dataset.pipeline[-1], 'mmdet')
        assert type(last).__name__ == 'DeferPixels'
