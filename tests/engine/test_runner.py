"""Whole runs, through the real Runner, on real photographs."""

import json
import pickle
import re

import mmcv
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader
from mmpretrain import ImageClassificationInferencer

from mmgpuaug import GpuAugRunner, UsageError, offload
from mmgpuaug.cli import main
from mmgpuaug.compat import openmmlab
from mmgpuaug.engine.hooks import viewers_of

from ..conftest import ROOT
from ..support import (
    LOAD,
    MIXING,
    PACK,
    BrightNet,
    Watch,
    are_equal,
    bright_crop,
    build,
    flower_config,
    log_of,
    photo_paths,
)

RESIZE, INVERT = dict(type='Resize', scale=32), dict(type='Invert', prob=1.0)


def assert_same_inputs(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert (a.cpu() - b.cpu()).abs().mean(dim=(1, 2, 3)).max() * 58 <= 0.5


def both_routes(cfg, action='train'):
    """What the model received from our runner and from the stock one, and the two runners."""
    watches = Watch(), Watch()
    runners = build(cfg, watches[0]), build(cfg, watches[1], stock_runner=True)
    results = [getattr(runner, action)() for runner in runners]
    assert all(
        'homography_matrix' in str(one) for _, _, batch in watches[0].batches for one in batch
    )
    assert_same_inputs(*([inputs for _, inputs, _ in watch.batches] for watch in watches))
    return runners, results, watches


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.slow
def test_a_resumed_run_repeats_whatever_the_workers(data, tmp_path, by_epoch):
    cfg = flower_config(data, tmp_path, samples=(16, 4), **{'model.train_cfg': MIXING})
    cfg.randomness = dict(seed=None)
    cfg.train_cfg = (
        dict(by_epoch=True, max_epochs=4)
        if by_epoch
        else dict(by_epoch=False, max_iters=8, val_interval=3)
    )
    if not by_epoch:
        cfg.train_dataloader.sampler.type = 'InfiniteSampler'
        cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4))
    whole, rest = Watch(), Watch()
    first = build(cfg, whole).train()
    np.random.seed(None)
    cfg = Config.fromfile(next(tmp_path.glob('*.py')))  # the dumped config
    cfg.resume, cfg.load_from = True, str(tmp_path / ('epoch_2.pth' if by_epoch else 'iter_4.pth'))
    cfg.train_dataloader.num_workers = 2
    second = build(cfg, rest).train()
    assert len(rest.inputs(True)) == 4 and are_equal(whole.inputs(True)[4:], rest.inputs(True))
    assert len(torch.cat(whole.inputs(True)).unique(dim=0)) == 64
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_the_crop_network_is_frozen_and_in_no_checkpoint(data, tmp_path):
    network = BrightNet(level=90)
    before = {key: value.clone() for key, value in network.state_dict().items()}
    steps = [bright_crop(model=network, cache=False), RESIZE]
    cfg = flower_config(data, tmp_path, steps, steps, custom_hooks=[dict(type='EMAHook')])
    cfg.model.init_cfg = [dict(type='Constant', layer='BatchNorm2d', val=7.0)]
    runner = build(cfg)
    runner.train()
    torch.testing.assert_close(network.cpu().state_dict(), before, atol=0, rtol=0)
    assert {crop.network.module for crop in viewers_of(runner)} == {network}
    checkpoint = CheckpointLoader.load_checkpoint(str(tmp_path / 'epoch_1.pth'), 'cpu')
    assert not any(
        'norm' in key or 'preprocessor' in key
        for part in ('state_dict', 'ema_state_dict')
        for key in checkpoint[part]
    )
    assert (
        len(checkpoint['optimizer']['param_groups'][0]['params'])
        == len(list(runner.model.parameters()))
        == 14
    )


@pytest.mark.slow
def test_one_network_with_four_workers_on_large_images(data, tmp_path):
    (tmp_path / 'large' / 'a').mkdir(parents=True)
    for number, path in enumerate(photo_paths(data, 8)):
        mmcv.imwrite(
            mmcv.imresize(mmcv.imread(str(path)), (2048, 2048)),
            str(tmp_path / f'large/a/{number}.jpg'),
        )
    steps = [bright_crop(), RESIZE]
    cfg = flower_config(
        data, tmp_path, steps, steps, workers=4, gpuaug=dict(workers=dict(policy='warn'))
    )
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.batch_size = 2
        loader.dataset.update(data_root=str(tmp_path / 'large'), indices=None)
    runner = build(cfg)
    runner.train()
    assert runner.train_dataloader.num_workers == 4 and 'holds a network' not in log_of(runner)
    assert len({id(crop.network) for crop in viewers_of(runner)}) == 1
    assert 'in val: 8 images, 0 through the network' in log_of(runner)
    assert 'accuracy/top1' in log_of(runner)


def test_fallbacks_are_counted_in_the_log(data, tmp_path):
    cfg = flower_config(
        data, tmp_path, [bright_crop(model=dict(type='BrightNet', level=999)), RESIZE]
    )
    runner = build(cfg)
    runner.train()
    assert 'CropBySeg in train: 24 images, 24 through the network, 24 with nothing found' in log_of(
        runner
    )


def test_dataset_wrappers(data, tmp_path):
    cfg = flower_config(data, tmp_path, [RESIZE], [RESIZE])
    plain = cfg.train_dataloader.dataset
    other = {**plain, 'pipeline': [LOAD, INVERT, dict(type='CenterCrop', crop_size=32), PACK]}
    cfg.train_dataloader.dataset = dict(
        type='ConcatDataset', datasets=[plain, dict(type='RepeatDataset', times=2, dataset=other)]
    )
    cfg.val_dataloader.dataset = dict(
        type='KFoldDataset', dataset=cfg.val_dataloader.dataset, seed=0
    )
    both_routes(cfg)
    assert list(offload(cfg).data_preprocessor.pipelines) == ['train', 'train_2', 'test']


def test_the_hooks_that_reach_into_the_data(data, tmp_path):
    recipe = dict(action_epoch=2, train_pipeline=[LOAD, INVERT, RESIZE, PACK])
    cfg = flower_config(data, tmp_path, [RESIZE], workers=1, **{'train_cfg.max_epochs': 2})
    cfg.train_dataloader.persistent_workers = True
    cfg.custom_hooks = [
        dict(type='SwitchRecipeHook', schedule=[recipe]),
        dict(type='PreciseBNHook', num_samples=16),
        dict(type='EMAHook'),
    ]
    _, _, watches = both_routes(cfg)
    assert len(watches[0].inputs(True)) == 2 * (3 + 2)


@pytest.mark.parametrize(
    'options', [{}, dict(decode='device'), dict(decode='device', prefetch=False)]
)
def test_the_visualization_hook_draws_what_the_model_saw(data, tmp_path, options):
    hook = dict(type='VisualizationHook', enable=True, interval=4, out_dir=str(tmp_path / 'vis'))
    cfg = flower_config(data, tmp_path, samples=(8, 8), gpuaug=options)
    cfg.visualizer, cfg.default_hooks = dict(type='UniversalVisualizer'), dict(visualization=hook)
    build(cfg).test()
    cfg.default_hooks.visualization.out_dir = str(tmp_path / 'stock')
    build(cfg, stock_runner=True).test()
    drawn = sorted((tmp_path / 'vis').iterdir())
    assert len(drawn) == 2
    for path in drawn:
        assert np.array_equal(
            *(mmcv.imread(str(one)) for one in (path, tmp_path / 'stock' / path.name))
        )


def test_a_switch_of_batch_augments_takes_effect(data, tmp_path):
    schedule = [dict(action_epoch=2, batch_augments=None)]
    cfg = flower_config(data, tmp_path, **{'train_cfg.max_epochs': 2, 'model.train_cfg': MIXING})
    cfg.custom_hooks, watch = [dict(type='SwitchRecipeHook', schedule=schedule)], Watch()
    build(cfg, watch).train()
    top = torch.stack([sample.gt_score.max() for sample in watch.samples(True)])
    assert (top[:24] < 1).any() and (top[24:] == 1).all()


def test_a_multi_task_model(data, tmp_path):
    samples = [
        dict(img_path=str(p), gt_label=dict(a=k % 2, b=k % 3))
        for k, p in enumerate(photo_paths(data, 8))
    ]
    (tmp_path / 'tasks.json').write_text(
        json.dumps(dict(metainfo=dict(tasks=['a', 'b']), data_list=samples))
    )
    pipeline = [LOAD, RESIZE, dict(type='PackMultiTaskInputs', multi_task_fields=('gt_label',))]
    cfg = flower_config(data, tmp_path)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset = dict(
            type='MultiTaskDataset', ann_file=str(tmp_path / 'tasks.json'), pipeline=pipeline
        )
    heads = {task: dict(type='LinearClsHead', num_classes=3, in_channels=32) for task in 'ab'}
    cfg.model.head = dict(type='MultiTaskHead', task_heads=heads)
    cfg.val_evaluator = dict(
        type='MultiTasksMetric', task_metrics={task: [dict(type='Accuracy')] for task in 'ab'}
    )
    _, _, watches = both_routes(cfg)
    for ours, theirs in zip(*(watch.samples(True) for watch in watches), strict=True):
        assert ours.b.gt_label == theirs.b.gt_label and ours.b.img_shape == theirs.b.img_shape


def test_a_retrieval_model(data, tmp_path):
    cfg = flower_config(data, tmp_path)
    encoder = [dict(type='DemoBackbone'), dict(type='GlobalAveragePooling')]
    cfg.model = dict(
        type='ImageToImageRetriever', image_encoder=encoder, prototype=cfg.val_dataloader
    )
    cfg.test_evaluator = dict(type='RetrievalRecall', topk=1)
    runners, results, _ = both_routes(cfg, 'test')
    assert runners[0].model.prototype.dataset.pipeline[-1].type == 'PackRawInputs'
    assert results[0] == results[1]


@pytest.mark.parametrize('source', ['typed', 'dumped'])
def test_test_time_augmentation(data, tmp_path, source):
    cfg = flower_config(data, tmp_path)
    build(cfg).train()
    cfg.dump(tmp_path / 'typed.py')
    offload(cfg).dump(tmp_path / 'dumped.py')
    cfg.pop('runner_type')
    cfg.dump(tmp_path / 'stock.py')
    flags = [str(tmp_path / 'epoch_1.pth'), '--tta', '--out']
    assert main(['test', str(tmp_path / f'{source}.py'), *flags, str(tmp_path / 'ours.pkl')]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            'sys.argv', ['test.py', str(tmp_path / 'stock.py'), *flags, str(tmp_path / 'stock.pkl')]
        )
        openmmlab.stock_tool('test').main()
    logs = ''.join(path.read_text() for path in tmp_path.glob('*/*.log'))
    assert re.search(r'(?m)^(test|pipelines.\S+) +(TestTimeAug|RandomFlip) +device', logs.partition('of test runs')[2])  # fmt: skip
    ours, theirs = (
        pickle.loads((tmp_path / f'{name}.pkl').read_bytes()) for name in ('ours', 'stock')
    )
    assert len(ours) == 10
    for a, b in zip(ours, theirs, strict=True):
        assert torch.allclose(a['pred_score'], b['pred_score'], atol=2e-3)


@pytest.mark.slow
def test_compile(data, tmp_path):
    graphs, watches = [], (Watch(), Watch())
    cfg = flower_config(data, tmp_path, samples=(16, 4))
    build(cfg, watches[0]).train()
    runner = build(cfg, watches[1])
    runner.cfg.compile = dict(backend=f'{__name__}.record')
    torch._dynamo.register_backend(
        lambda graph, _: graphs.append(graph) or graph, name=f'{__name__}.record'
    )
    runner.train()
    assert are_equal(watches[0].inputs(True), watches[1].inputs(True))
    assert any('conv2d' in graph.code for graph in graphs) and not any(
        'uint8' in graph.code for graph in graphs
    )


def test_a_lazy_config(data, tmp_path):
    (tmp_path / 'lazy.py').write_text(f"""
from mmcv.transforms import LoadImageFromFile, Resize
from mmengine.dataset import DefaultSampler
from mmpretrain.datasets import CustomDataset, Invert, PackInputs, RandAugment
from mmpretrain.evaluation import Accuracy
from mmpretrain.models import GlobalAveragePooling, ImageClassifier, LinearClsHead
from mmgpuaug import GpuAugRunner
from mmgpuaug.demo.networks import DemoBackbone

runner_type = GpuAugRunner
default_scope = None
work_dir = {str(tmp_path / 'work')!r}
model = dict(type=ImageClassifier, backbone=dict(type=DemoBackbone), neck=dict(type=GlobalAveragePooling),
             head=dict(type=LinearClsHead, num_classes=5, in_channels=32))
steps = [dict(type=LoadImageFromFile), dict(type=Resize, scale=32), dict(type=Invert, prob=1.0), dict(type=PackInputs)]
test_dataloader = dict(batch_size=4, sampler=dict(type=DefaultSampler, shuffle=False), dataset=dict(
    type=CustomDataset, data_root={str(data / 'flowers/val')!r}, indices=8, pipeline=steps))
test_evaluator = dict(type=Accuracy)
test_cfg = dict()
""")
    cfg = Config.fromfile(tmp_path / 'lazy.py')
    runners, _results, _ = both_routes(cfg, 'test')
    assert type(runners[0].test_evaluator.metrics[0]).__name__ == 'StreamingAccuracy'
    offload(cfg).dump(tmp_path / 'dumped.py')
    runner = GpuAugRunner.from_cfg(Config.fromfile(tmp_path / 'dumped.py'))
    assert len(runner.model.data_preprocessor.pipelines['test']) == 2


def test_the_inferencer_takes_the_config_as_typed_or_dumped(data, tmp_path):
    steps = [bright_crop(), RESIZE]
    cfg, watch = flower_config(data, tmp_path, steps, steps), Watch()
    build(cfg, watch).train()
    samples = watch.samples(False)[:3]
    for config in (cfg, offload(cfg)):
        inferencer = ImageClassificationInferencer(config, pretrained=str(tmp_path / 'epoch_1.pth'))
        results = inferencer([sample.img_path for sample in samples], batch_size=2)
        for result, sample in zip(results, samples, strict=True):
            assert np.allclose(result['pred_scores'], sample.pred_score.cpu(), atol=2e-3)


def test_the_dataset_browser_takes_the_config_as_typed(data, tmp_path, monkeypatch):
    cfg = flower_config(
        data, tmp_path, [bright_crop(), RESIZE], visualizer=dict(type='UniversalVisualizer')
    )
    cfg.dump(tmp_path / 'typed.py')
    flags = ['--not-show', '-n', '1', '-m', 'original', '-o', str(tmp_path / 'shown')]
    monkeypatch.setattr('sys.argv', ['browse_dataset.py', str(tmp_path / 'typed.py'), *flags])
    seen = BrightNet.seen
    openmmlab.stock_tool('visualization/browse_dataset').main()
    assert len(list((tmp_path / 'shown').iterdir())) == 1 and BrightNet.seen > seen


class NeverTrains(Hook):
    def before_train_iter(self, *args, **kwargs):
        raise AssertionError('training started')


@pytest.mark.parametrize(
    'changes, message',
    [
        ({'train_dataloader.dataset.pipeline.1.type': 'RandomResizeCrop'}, "not a registered transform. Did you mean 'RandomResizedCrop'"),
        ({'test': [bright_crop(model='torch.nn:Flatten'), RESIZE]}, 'N x 1 x h x w'),
        ({'train': [bright_crop(), dict(type='ResizeEdge', scale=32)]}, 'no later step fixes it'),
        ({'load_from': 'nowhere.pth'}, 'nowhere.pth is no file'),
        ({'load_from': __file__}, 'cannot be read as a checkpoint'),
        ({'gpuaug.batch_alloc': [6, 2]}, 'is for 2 ranks, and this run has 1'),
    ],
)  # fmt: skip
def test_mistakes_show_before_training(data, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        build(flower_config(data, tmp_path, **changes), NeverTrains()).train()


def test_the_voc_recipe_trains(data, tmp_path):
    root = tmp_path / 'VOC2007'
    for folder in ('JPEGImages', 'Annotations', 'ImageSets/Main'):
        (root / folder).mkdir(parents=True)
    for number, path in enumerate(photo_paths(data, 4)):
        (root / f'JPEGImages/{number}.jpg').symlink_to(path)
        objects = ''.join(
            f'<object><name>{n}</name><difficult>0</difficult></object>'
            for n in ('cat', 'dog')[: number % 2 + 1]
        )
        (root / f'Annotations/{number}.xml').write_text(f'<annotation>{objects}</annotation>')
    for split in ('trainval', 'test'):
        (root / f'ImageSets/Main/{split}.txt').write_text('0\n1\n2\n3')
    cfg, watch = Config.fromfile(ROOT / 'configs/voc/resnet50_1xb16_multilabel.yaml'), Watch()
    cfg.work_dir, cfg.train_cfg.max_epochs = str(tmp_path), 1
    cfg.model.backbone, cfg.model.head.in_channels = dict(type='DemoBackbone'), 32
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(batch_size=2, num_workers=0, dataset=dict(data_root=str(root)))
    runner = build(cfg, watch)
    runner.train()
    assert sorted(sample.gt_score.sum().item() for sample in watch.samples(True)) == [1, 1, 2, 2]
    assert 'multi-label/mAP' in log_of(runner)
    assert runner.message_hub.get_scalar('train/lr').data[0].tolist() == pytest.approx([2e-6, 2e-3])


@pytest.mark.parametrize(
    'path', sorted((ROOT / 'configs').glob('*/*.*')), ids=lambda path: path.name
)
def test_our_configs_leave_only_loading_in_the_workers(path):
    result = offload(Config.fromfile(path))
    for loader in (result.train_dataloader, result.val_dataloader):
        assert {step.type for step in loader.dataset.pipeline} <= {
            'LoadImageFromFile',
            'PackRawInputs',
        }


@pytest.mark.parametrize('crops', [0, 1])
def test_images_are_hashed_only_for_a_box_cache(data, tmp_path, crops):
    cfg = offload(flower_config(data, tmp_path, [bright_crop()] * crops + [RESIZE]))
    stubs = next(iter(build(cfg).train_dataloader)).unmade()['inputs'].stubs
    assert [stub.origin.pixels is not None for stub in stubs] == [bool(crops)] * 8


@pytest.mark.parametrize('collate, workers, warnings', [('default_collate', 2, 1), ('pseudo_collate', 0, 0)])  # fmt: skip
def test_images_of_several_sizes_are_padded_with_one_warning(data, tmp_path, collate, workers, warnings):  # fmt: skip
    steps = [dict(type='ResizeEdge', scale=32)]
    cfg = flower_config(data, tmp_path, steps, workers=workers, **{'train_cfg.max_epochs': 2})
    cfg.train_dataloader.collate_fn.type = collate
    runner = build(cfg)
    runner.train()
    said = re.findall(r"differ in size, such as \d+ x \d+ and \d+ x \d+.*type='Resize'", log_of(runner))  # fmt: skip
    assert len(said) == warnings
