import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform, RandomFlip
from mmengine import Config
from mmengine.dataset import Compose, default_collate
from mmengine.registry import TRANSFORMS, DefaultScope, Registry
from mmpretrain.models import BaseSelfSupervisor, ImageClassifier
from mmpretrain.registry import MODELS

from mmgpuaug import DeviceTransform, UsageError, offload
from mmgpuaug.engine import config_tree
from mmgpuaug.engine.offload import offload_with_report

from ..conftest import DATA
from ..support import (
    LOAD,
    PACK,
    BrightNet,
    bright_crop,
    flower_config,
    noise,
    photo_paths,
    photos,
)
from ..zoos.support import shipped_configs

RESIZE, FLIP = dict(type='Resize', scale=32), dict(type='RandomFlip', prob=0.5)
HAMMING = dict(type='Resize', scale=40, interpolation='hamming', backend='pillow')


def config(train=None, **rest):
    return flower_config(DATA, 'unused', train, **rest)


def types(steps):
    return [step['type'] for step in steps]


def test_the_result_is_what_could_have_been_typed():
    cfg = config([bright_crop(), RESIZE, FLIP])
    before = copy.deepcopy(cfg.to_dict())
    result = offload(cfg)
    assert cfg.to_dict() == before
    assert result.train_dataloader.dataset.pipeline == [
        LOAD,
        dict(type='PackRawInputs', pipeline='train'),
    ]
    assert result.val_dataloader.dataset.pipeline == [
        LOAD,
        dict(type='PackRawInputs', pipeline='test'),
    ]
    assert result.data_preprocessor == {
        **cfg.data_preprocessor,
        'type': 'GpuDataPreprocessor',
        'num_classes': 5,
        'check_labels': True,
        'pipelines': dict(
            train=[bright_crop(), RESIZE, FLIP], test=cfg.val_dataloader.dataset.pipeline[1:-1]
        ),
    }
    assert result.val_evaluator.type == 'StreamingAccuracy' and types(result.custom_hooks) == [
        'ModelCropHook'
    ]
    assert offload(result).to_dict() == result.to_dict()


def test_the_last_steps_that_have_adapters_move_and_the_table_says_why():
    result, rows = offload_with_report(config([FLIP, HAMMING, RESIZE, FLIP]))
    assert result.train_dataloader.dataset.pipeline[:-1] == [LOAD, FLIP, HAMMING]
    assert result.data_preprocessor.pipelines.train == [RESIZE, FLIP]
    assert [tuple(row)[1:] for row in rows[1:4]] == [
        ('RandomFlip', 'workers', 'it comes before Resize'),
        ('Resize', 'workers', "interpolation='hamming' has no kernel"),
        ('Resize', 'device', ''),
    ]


@pytest.mark.parametrize(
    'changes, reason',
    [
        ({'train_dataloader.dataset.pipeline': [LOAD, dict(type='ToPIL'), FLIP, PACK]}, 'PIL'),
        ({'train_dataloader.dataset.pipeline.3.type': 'Collect'}, 'ends with Collect'),
        ({'train_dataloader.dataset.pipeline.3.meta_keys': ['pad_shape']}, 'pad_shape'),
        ({'train_dataloader.dataset.pipeline.3.meta_keys': ['gt_bboxes']}, 'could not follow'),
        (
            {
                'train_dataloader.dataset.pipeline': [
                    LOAD,
                    dict(type='MultiView', transforms=[[HAMMING]], num_views=2),
                    PACK,
                ]
            },
            'MultiView cannot move',
        ),
        (
            {
                'train_dataloader.dataset.pipeline': [
                    dict(LOAD, to_float32=True),
                    dict(type='Invert'),
                    PACK,
                ]
            },
            '16-bit or float',
        ),
        ({'train_dataloader.collate_fn.type': 'torch.stack'}, 'collate_fn'),
        ({'data_preprocessor.type': 'VideoDataPreprocessor'}, 'VideoDataPreprocessor'),
        ({'gpuaug.offload': False}, 'gpuaug.offload'),
    ],
)
def test_what_is_not_understood_stays_stock(changes, reason):
    cfg = config_tree.detached(config())
    cfg.merge_from_dict(changes)
    result, rows = offload_with_report(cfg)
    assert result.train_dataloader == cfg.train_dataloader and reason in rows[0].why


@TRANSFORMS.register_module()
class OwnFlip(RandomFlip):
    pass


@TRANSFORMS.register_module()
class ToDouble(BaseTransform):
    def transform(self, results):
        return {**results, 'img': results['img'] / 4}


def test_a_classifier_that_may_choose_its_own_preprocessor_stays_stock():
    class Plain(ImageClassifier):
        pass

    class Choosy(ImageClassifier):
        def __init__(self, **kwargs):
            super().__init__(**{**kwargs, 'data_preprocessor': dict(type='BaseDataPreprocessor')})

    results = [offload(config(**{'model.type': cls})) for cls in (Plain, Choosy)]
    assert ['pipelines' in result.data_preprocessor for result in results] == [True, False]


def test_targets_that_stock_would_drop_are_dropped():
    result = offload(config(**{'train_dataloader.dataset.type': 'MyBoxesDataset'}))
    pack = TRANSFORMS.build(result.train_dataloader.dataset.pipeline[-1])
    sample = pack(dict(img=noise(8, 8, 3), gt_bboxes=np.ones((1, 4))))['data_samples']
    assert 'gt_bboxes' not in sample


def test_pil_to_another_type_stays_in_the_workers():
    steps = [dict(type='NumpyToPIL'), dict(type='PILToNumpy', dtype='float64')]
    *head, pack = offload(config([*steps, RESIZE])).train_dataloader.dataset.pipeline
    assert head == [LOAD, *steps] and pack['fallback'] == [RESIZE, PACK]


def test_a_run_of_pil_steps_moves_whole_or_not_at_all():
    start, end = (
        dict(type='ToPIL'),
        [dict(type='torchvision/Resize', size=40), dict(type='ToNumpy')],
    )
    result = offload(config([start, *end, RESIZE], test=[start, dict(type='torchvision/Grayscale'), *end, RESIZE]))  # fmt: skip
    assert result.data_preprocessor.pipelines == dict(train=[start, *end, RESIZE], test=[RESIZE])


@pytest.mark.parametrize(
    'later, refused',
    [
        ([dict(type='Resize', scale=32, keep_ratio=True)], True),
        ([dict(type='Pad', size_divisor=32)], True),
        ([dict(type='RandomChoice', transforms=[[RESIZE], [FLIP]])], True),
        ([bright_crop(type='MaskBySeg')], True),
        ([dict(type='Resize', scale=32, keep_ratio=True), dict(type='Pad', size=(32, 32))], False),
        ([dict(type='Pad', size=(512, 512))], False),
        ([dict(type='CenterCrop', crop_size=512)], False),
        ([dict(type='RandomBatchResize', sizes=[32, 48])], False),
        ([dict(type='ToDouble')], False),  # a user's step may do anything
    ],
)
def test_a_crop_is_refused_only_if_its_sizes_surely_reach_the_model(later, refused):
    state = np.random.get_state()[1].copy()
    with pytest.raises(UsageError, match='no later step fixes it') if refused else nullcontext():
        offload(config([RESIZE, bright_crop(), *later]))
    assert np.array_equal(np.random.get_state()[1], state)


def test_test_time_views_leave_the_steps_before_a_pack_raw_inputs_alone():
    cfg = offload(config(test=[HAMMING, RESIZE]))
    *staying, pack = cfg.test_dataloader.dataset.pipeline
    views = dict(
        type='TestTimeAug', transforms=[[dict(FLIP, prob=1.0), dict(FLIP, prob=0.0)], [pack]]
    )
    cfg.test_dataloader.dataset.pipeline = [*staying, FLIP, views]
    result = offload(cfg)
    assert result.test_dataloader.dataset.pipeline[:-1] == [LOAD, HAMMING, FLIP]
    assert result.data_preprocessor.pipelines.test_2 == [RESIZE, dict(FLIP, prob=1.0)]


def test_a_step_from_the_configs_own_scope_is_found_by_the_preprocessor():
    class Darken(DeviceTransform):
        pass

    own = Registry('transform', parent=TRANSFORMS, scope='own_scope')
    own.register_module(module=Darken)
    cfg = config([dict(type='Darken'), RESIZE], default_scope='own_scope')
    cfg.data_preprocessor.type = 'GpuDataPreprocessor'
    built = MODELS.build(offload(cfg).data_preprocessor)
    assert type(built.pipelines['train'][0]) is Darken


def test_a_subclass_of_a_stock_step_is_not_taken_for_it():
    result = offload(config([RESIZE, dict(type='OwnFlip', prob=0.5)]))
    assert types(result.train_dataloader.dataset.pipeline)[1:] == [
        'Resize',
        'OwnFlip',
        'PackRawInputs',
    ]


def run_pipeline(cfg, steps, samples, training=False):
    preprocessor = {
        'type': 'ClsDataPreprocessor',
        **config_tree.preprocessor_holders(cfg)[0].get('data_preprocessor', {}),
    }
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        pipeline = Compose(copy.deepcopy(steps))
        built = MODELS.build({'batch_augments': cfg.model.get('train_cfg'), **preprocessor})
        return built(default_collate([pipeline(dict(one)) for one in samples]), training)


def test_a_users_step_that_makes_float64_gets_the_stock_steps(data):
    cfg, samples = (
        config([dict(type='ToDouble'), RESIZE]),
        [dict(img_path=str(photo_paths(data, 1)[0]))],
    )
    ours, theirs = (
        run_pipeline(c, c.train_dataloader.dataset.pipeline, samples) for c in (offload(cfg), cfg)
    )
    assert torch.equal(ours['inputs'], theirs['inputs'])


@pytest.mark.parametrize(
    'pipeline, message',
    [
        ([LOAD, bright_crop(), FLIP, PACK], "no later step fixes it. Add dict.type='Resize'"),
        ([LOAD, RESIZE, PACK, bright_crop()], 'comes after PackInputs.*Insert it after the load step'),
        ([LOAD, bright_crop(), RESIZE, dict(type='Collect', keys=['img'])], 'in the dataloader workers.*Collect'),
        ([LOAD, dict(type='PackRawInputs', pipeline='trian')], "names the pipeline 'trian'"),
        ([LOAD, dict(type='RandomFlip', porb=0.5), PACK], "Did you mean 'prob'"),
    ],
)  # fmt: skip
def test_mistakes_are_refused_with_their_place_and_mend(pipeline, message):
    cfg = config()
    cfg.train_dataloader.dataset.pipeline, cfg.train_dataloader.num_workers = pipeline, 1
    with pytest.raises(UsageError, match=rf'train_dataloader\.dataset\.pipeline.*{message}'):
        offload(cfg)


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(prefech=False), "no option 'prefech'. Did you mean 'prefetch'"),
        (dict(workers=dict(polcy='warn')), "gpuaug.workers has no option 'polcy'"),
        (dict(workers='auto'), 'True, False or a dict'),
        (dict(decode='gpu'), "Use one of .'auto', 'worker', 'device'"),
        (dict(batch_alloc=[4, 0]), 'a batch size for each rank'),
        (dict(reserve=dict(fraction=90)), 'at most 1'),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        offload(config(gpuaug=options))


def test_the_preprocessor_that_takes_effect_is_the_one_rewritten():
    cfg = config(gpuaug=dict(channels_last=True))
    cfg.model.data_preprocessor = dict(mean=[1.0] * 3, std=[2.0] * 3, num_classes=1000)
    result = offload(cfg)
    assert result.data_preprocessor == cfg.data_preprocessor
    own = result.model.data_preprocessor
    assert (own.mean, own.num_classes, own.channels_last, 'to_rgb' in own) == (
        [1.0] * 3,
        5,
        True,
        False,
    )


@pytest.mark.parametrize('sigmoid, classes', [(False, 1), (True, None)])
def test_one_output_is_one_class_under_a_softmax(sigmoid, classes):
    cfg = config()
    cfg.model.head.update(num_classes=1, loss=dict(type='CrossEntropyLoss', use_sigmoid=sigmoid))
    assert offload(cfg).data_preprocessor.get('num_classes') == classes


def test_a_module_in_a_config_is_neither_copied_nor_unprintable():
    network = BrightNet()
    cfg = config([bright_crop(model=network), RESIZE])
    result = Config.fromstring(offload(cfg).pretty_text, '.py')
    assert MODELS.build(result.data_preprocessor).crops[0].network.module is network


@pytest.mark.parametrize('suffix', ['.py', '.yaml', '.json'])
def test_the_result_can_be_written_and_read(tmp_path, suffix):
    offload(config()).dump(tmp_path / f'a{suffix}')
    again = Config.fromfile(tmp_path / f'a{suffix}')
    assert types(again.data_preprocessor.pipelines.train) == ['RandomResizedCrop', 'RandomFlip']
    assert offload(again).to_dict() == again.to_dict()


def is_self_supervised(cfg):
    kind = MODELS.get(cfg.model.type) if cfg.get('model') else None
    return isinstance(kind, type) and issubclass(kind, BaseSelfSupervisor)


def pipelines_of(cfg):
    return [site.steps for feed in config_tree.feeds(cfg) for site in feed.sites]


def restored(result):
    """Each pipeline with its device steps put back, and the config without what offload owns."""
    result = config_tree.detached(result)
    holder = config_tree.preprocessor_holders(result)[0] if result.get('model') else {}
    preprocessor = holder.get('data_preprocessor') or {}
    for feed in config_tree.feeds(result):
        for site in feed.sites:
            *head, last = site.steps
            if last['type'] == 'PackRawInputs':
                pack = {
                    k: v for k, v in last.items() if k not in ('pipeline', 'fallback') and v != ()
                }
                steps = [*head, *preprocessor['pipelines'][last['pipeline']]]
                steps.sort(
                    key=lambda step: step['type'].endswith('MaskGenerator')
                )  # they were last
                site.holder[site.key] = [*steps, {**pack, **PACK}]
    kind = preprocessor.get('type', '').replace('GpuData', 'ClsData').removeprefix('Gpu')
    preprocessor['type'] = kind
    default = kind in ('', 'ClsDataPreprocessor', 'SelfSupDataPreprocessor')
    for key in ('pipelines', 'num_classes', 'check_labels', *['type'] * default):
        preprocessor.pop(key, None)
    ours = ('custom_imports', 'train_pipeline', 'val_pipeline', 'test_pipeline')
    plain = {
        key: value for key, value in result.to_dict().items() if key not in ours and value != {}
    }
    text = repr(plain).replace("'Streaming", "'")
    return eval(text)


@pytest.mark.slow
@pytest.mark.xdist_group('wheel')
def test_the_wheels_configs_keep_their_meaning_and_98_percent_move_whole():
    whole, self_supervised = [], []
    for name, cfg in shipped_configs().items():
        result, rows = offload_with_report(cfg)
        assert restored(result) == restored(cfg), name
        assert offload_with_report(result)[0].to_dict() == result.to_dict(), name
        if cfg.get('model', {}).get('type') == 'ImageClassifier' and cfg.get('train_dataloader'):
            whole.append(
                all(row.runs == 'device' or row.step == 'LoadImageFromFile' for row in rows)
            )
        elif is_self_supervised(cfg):
            staying = {row.step for row in rows if row.runs != 'device'}
            self_supervised.append(staying <= {'LoadImageFromFile', 'BEiTMaskGenerator', 'SimMIMMaskGenerator'})  # fmt: skip
        elif cfg.get('model', {}).get('type') not in ('ImageClassifier', 'ImageToImageRetriever'):
            assert result.to_dict() == cfg.to_dict(), name
    print(f'{sum(whole)} of {len(whole)} classifier configs move whole')
    print(f'{sum(self_supervised)} of {len(self_supervised)} self-supervised configs move whole')
    assert len(self_supervised) >= 58 and all(self_supervised)
    assert sum(whole) >= 412 and np.mean(whole) >= 0.98


@pytest.mark.slow
@pytest.mark.xdist_group('wheel')
def test_every_distinct_pipeline_of_the_wheel_runs_in_the_explicit_form(data):
    files = [dict(img_path=str(path), gt_label=1) for path in photo_paths(data, 3)]
    arrays = [dict(img=image[:32, :32], gt_label=1) for image in photos(data, 3)]
    seen = set()
    for name, cfg in shipped_configs().items():
        if seen.issuperset(map(repr, pipelines_of(cfg))) or is_self_supervised(cfg):
            continue
        result = offload_with_report(cfg)[0]
        for theirs, ours in zip(pipelines_of(cfg), pipelines_of(result), strict=True):
            if ours[-1]['type'] != 'PackRawInputs' or repr(theirs) in seen:
                continue
            seen.add(repr(theirs))
            samples = files if ours[0] == LOAD else arrays
            random = any('Random' in step['type'] for step in theirs)
            got, wanted = (
                run_pipeline(c, s, samples, random)['inputs']
                for c, s in ((result, ours), (cfg, theirs))
            )
            assert got.shape == wanted.shape and got.isfinite().all(), name
            if not random:
                std = max(config_tree.preprocessor_holders(cfg)[0].data_preprocessor.std)
                assert (got - wanted).abs().mean(dim=(1, 2, 3)).max() * std <= 0.5, name
    print(f'{len(seen)} distinct pipelines')
    assert len(seen) > 50
