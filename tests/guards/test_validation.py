import copy
import json
import pickle
import re
import weakref
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.registry import METRICS
from mmengine.structures import BaseDataElement

from mmgpuaug import offload
from mmgpuaug.guards import validation
from mmgpuaug.guards.forecast import forecast, holdings
from mmgpuaug.loader import PackedBatch
from mmgpuaug.tuning.sizes import parts

from ..conftest import DATA
from ..loader.support import sources_of
from ..support import PACK, bright_crop, build, flower_config, log_of, python

OUT = torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')


def limited(runner, most, error=OUT, part='backbone'):
    """Make a part of the model raise on more than `most` samples. Returns the sizes that it sees."""
    sizes = []

    def check(_, arguments):
        batch = arguments[0]['data_samples'] if isinstance(arguments[0], dict) else arguments[0]
        sizes.append(len(batch))
        if len(batch) > most:
            raise error

    getattr(getattr(runner.model, 'module', runner.model), part).register_forward_pre_hook(check)
    return sizes


class Outputs(Hook):
    def before_run(self, runner):
        self.samples = []

    def _after_iter(self, runner, batch_idx, data_batch=None, outputs=None, mode='train'):
        self.samples += outputs if mode != 'train' else []


def assert_same_outputs(ours, theirs):
    assert [one.sample_idx for one in ours.samples] == [one.sample_idx for one in theirs.samples]
    scores = [
        torch.stack([one.pred_score.cpu() for one in hook.samples]) for hook in (ours, theirs)
    ]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


def opencv_error():
    try:
        cv2.resize(np.zeros((1, 1, 3), np.uint8), (2_000_000_000, 2_000_000_000))
    except cv2.error as error:
        return error


@pytest.mark.parametrize(
    'error, part, phase, route',
    [
        (OUT, 'backbone', 'val', 'ours'),
        (MemoryError(), 'data_preprocessor', 'test', 'ours'),
        (opencv_error(), 'data_preprocessor', 'val', 'hook'),
        (OUT, 'backbone', 'test', 'offloaded hook'),
    ],
)
def test_the_batch_is_split_and_the_size_remembered(data, tmp_path, error, part, phase, route):
    cfg, outputs = flower_config(data, tmp_path, samples=(8, 21)), (Outputs(), Outputs())
    plain = build(cfg, outputs[0], stock_runner=True)
    expected = getattr(plain, phase)()
    limited(plain, 3, error, part)
    with pytest.raises(type(error)):
        getattr(plain, phase)()
    getattr(build(cfg, outputs[0], stock_runner=True), phase)()

    cfg.custom_hooks = [] if route == 'ours' else [dict(type='ValidationGuardHook')]
    runner = build(
        offload(cfg) if 'offloaded' in route else cfg, outputs[1], stock_runner=route != 'ours'
    )
    sizes = limited(runner, 3, error, part)
    for _ in range(2):
        assert getattr(runner, phase)() == expected
    assert_same_outputs(*outputs)
    assert sizes == [8, 4] + 2 * ([2] * 10 + [1])
    assert f'{phase} ran out of memory on 4 samples at a time, and now takes 2' in log_of(runner)
    assert f'{phase}_step' not in vars(runner.model)


def test_test_time_views_are_split_together(data, tmp_path):
    cfg, outputs = flower_config(data, tmp_path), (Outputs(), Outputs())
    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    cfg.test_dataloader.dataset.pipeline[-1] = dict(type='TestTimeAug', transforms=[flips, [PACK]])
    cfg.model = dict(type='AverageClsScoreTTA', module=cfg.model)
    runners = build(cfg, outputs[0]), build(cfg, outputs[1])
    sizes = limited(runners[1], 3)
    assert runners[0].test() == runners[1].test() and sizes[:3] == [8, 4, 2]
    assert_same_outputs(*outputs)


def test_a_split_finishes_no_pixels_on_the_host(data, tmp_path):
    runner = build(flower_config(data, tmp_path))
    sizes = limited(runner, 4)
    with mock.patch.object(PackedBatch, 'make', side_effect=AssertionError):
        runner.val()
    assert sizes == [8, 4, 4, 2]


def paused_images(monkeypatch, most):
    """The device has room for `most` of the images that wait for a network, as long as they live."""
    sizes, alive, real = [], weakref.WeakSet(), PackedBatch.lazy_images

    def lazy_images(self, new_kernels):
        sizes.append(len(self))
        if len(self) + len(alive) > most:
            raise OUT
        images = real(self, new_kernels)
        alive.update(image.base for image in images)
        return images

    monkeypatch.setattr(PackedBatch, 'lazy_images', lazy_images)
    return sizes


@pytest.mark.parametrize('workers, full', [(0, 'images'), (1, 'images'), (1, 'model')])
def test_paused_samples_go_on_a_part_at_a_time(data, tmp_path, monkeypatch, workers, full):
    steps = [bright_crop(cache=False), dict(type='Resize', scale=32)]
    cfg, outputs = (
        flower_config(data, tmp_path, test=steps, workers=workers),
        (Outputs(), Outputs()),
    )
    expected, runner = build(cfg, outputs[0]).val(), build(cfg, outputs[1])
    limited(runner, 4 if full == 'model' else 8)
    sizes = paused_images(monkeypatch, 4 if full == 'images' else 8)
    assert runner.val() == expected and sizes == [8, 4, 4, 2]
    assert_same_outputs(*outputs)


def test_a_paused_batch_that_fits_goes_on_once(data, tmp_path, monkeypatch):
    class Reads(Hook):
        def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            assert data_batch['data_samples'] == outputs

    cfg = flower_config(data, tmp_path, test=[bright_crop(), dict(type='Resize', scale=32)])
    sizes = paused_images(monkeypatch, 10)
    build(cfg, Reads()).val()
    assert sizes == [8, 2]


def test_a_paused_sample_that_cannot_fit_is_named(data, tmp_path, monkeypatch):
    cfg = flower_config(data, tmp_path, test=[bright_crop(), dict(type='Resize', scale=32)])
    paused_images(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError, match=r'sample 0 \(.*daisy.*jpg\) does not fit'):
        build(cfg).val()


def test_a_sample_that_cannot_fit_is_named_with_the_memory_report(data, tmp_path):
    runner = build(flower_config(data, tmp_path))
    limited(runner, 0)
    with pytest.raises(
        torch.OutOfMemoryError,
        match=r'(?s)sample 0 \(.*daisy.*jpg\) does not fit.*2.00 GiB.*host: free',
    ):
        runner.val()


def test_other_errors_pass_through(data, tmp_path):
    runner = build(flower_config(data, tmp_path))
    sizes = limited(runner, 0, RuntimeError('shapes do not match'))
    with pytest.raises(RuntimeError, match='shapes do not match'):
        runner.val()
    assert sizes == [8]


def test_losses_of_the_parts_are_averaged():
    results = [
        (n, [*'x' * n, BaseDataElement(loss=dict(loss=torch.tensor(value)))])
        for n, value in ((3, 1.0), (1, 5.0))
    ]
    *samples, last = validation._joined(results)
    assert len(samples) == 4 and last.loss['loss'] == 2
    for outputs in (dict(scores=0), ('scores', 'labels')):
        with pytest.raises(torch.OutOfMemoryError, match='Set batch_size to 3'):
            validation._joined([(3, outputs), (1, outputs)])


def test_hooks_and_loops_may_use_the_model_and_a_kept_batch_as_in_stock(data, tmp_path):
    class Uses(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.batch = data_batch

        def after_val_epoch(self, runner, metrics=None):
            models = runner.model, copy.deepcopy(runner.model), pickle.loads(pickle.dumps(runner.model))  # fmt: skip
            for number, model in enumerate(models):
                model.head.fc.bias.data[number] = 100
            self.labels = [int(one.val_step(data=self.batch)[0].pred_label) for one in models]

    cfg, uses = flower_config(data, tmp_path, samples=(8, 2)), Uses()
    cfg.train_cfg = dict(by_epoch=False, max_iters=1)
    build(cfg, uses).train()
    assert uses.labels == [0, 1, 2]


@pytest.mark.parametrize('clean', [True, False])
def test_the_last_training_batch_is_freed_before_validation(data, tmp_path, clean):
    class Check(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.last = weakref.ref(sources_of(data_batch).data)

        def before_val_iter(self, runner, batch_idx, data_batch=None):
            self.freed = self.last() is None

    cfg, check = flower_config(data, tmp_path, gpuaug=dict(validation=dict(clean=clean))), Check()
    cfg.train_cfg = dict(by_epoch=False, max_iters=2)
    build(cfg, check).train()
    assert check.freed == clean


def test_the_forecast_warns_early_and_is_near_the_truth(data, tmp_path):
    cfg = flower_config(data, tmp_path, samples=(8, 100), **{'model.head.num_classes': 20_000})
    for streaming in (True, False):
        cfg.gpuaug = dict(streaming_metrics=streaming)
        runner = build(cfg)
        with mock.patch.object(validation, 'available_memory', return_value=20 << 20):
            runner.val()
        assert ('the evaluator will need about 15.' in log_of(runner)) != streaming
    assert log_of(runner).index('Accuracy keeps the most') < log_of(runner).index('Epoch(val)')
    before = holdings(runner.val_evaluator)
    runner.val_evaluator.process([dict(pred_score=torch.zeros(20_000), gt_label=torch.zeros(1))])
    assert forecast(runner.val_evaluator, before, 1, 1000).host == pytest.approx(
        2 * 1000 * 80_000, rel=0.05
    )


def test_the_forecast_looks_at_few_of_the_annotations_that_a_metric_holds():
    annotations = [dict(polygon=[n + 0.5, n + 1.5]) for n in range(20_000)]
    metric = SimpleNamespace(results=[], annotations=annotations)
    evaluator = SimpleNamespace(metrics=dict(own=metric))
    before = holdings(evaluator)
    metric.results += [np.zeros(10_000, np.uint8) for _ in range(1000)]
    assert forecast(evaluator, before, 1000, 1000).host == pytest.approx(2 * 10_500_000, rel=0.01)
    assert len(list(parts(metric))) < 300
    for other in (None, [SimpleNamespace(), SimpleNamespace()]):
        assert forecast(SimpleNamespace(metrics=other), before, 1, 1000).host == 0


@METRICS.register_module()
class OwnMetric(BaseMetric):
    default_prefix = 'own'

    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.state = keeps, SimpleNamespace(scores=[], table=None)

    def process(self, data_batch, data_samples):
        self.results.append(0)
        self.state.table = np.zeros(5 << 20, np.uint8)
        self.state.scores += [one['pred_score'] for one in data_samples] * self.keeps

    def compute_metrics(self, results):
        return {}


@pytest.mark.parametrize('keeps', [True, False])
def test_the_forecast_sees_what_grows_in_any_attribute_and_nothing_else(data, tmp_path, keeps):
    cfg = flower_config(data, tmp_path, samples=(8, 100), **{'model.head.num_classes': 20_000})
    cfg.val_evaluator = [cfg.val_evaluator, dict(type='OwnMetric', keeps=keeps)]
    runner = build(cfg)
    with mock.patch.object(validation, 'available_memory', return_value=20 << 20):
        runner.val()
    assert bool(re.search(r'need about 15\..*OwnMetric keeps the most', log_of(runner))) == keeps
    assert ('evaluator will need' in log_of(runner)) == keeps


@pytest.mark.slow
@pytest.mark.processes
def test_a_real_memory_limit_kills_stock_and_not_ours(data, tmp_path):
    """The batch, with one 8000 x 6000 image in it, needs 1.2 GiB in the model; 0.7 GiB is allowed."""
    folder = tmp_path / 'images'
    for name in ('a', 'b'):
        (folder / name).mkdir(parents=True)
    for number, path in enumerate(sorted((data / 'flowers/val').glob('*/*.jpg'))[::10]):
        (folder / 'ab'[number % 2] / path.name).symlink_to(path)
    cv2.imwrite(str(folder / 'a/large.jpg'), cv2.resize(cv2.imread(str(path)), (8000, 6000)))
    script = f"""
import json, resource, psutil, torch
from pathlib import Path
from tests.support import build, flower_config, log_of
cfg = flower_config(Path({str(DATA)!r}), {str(tmp_path)!r}, test=[dict(type='Resize', scale=1280)])
cfg.val_dataloader.update(batch_size=16, dataset=dict(data_root={str(folder)!r}, indices=None))
expected = build(cfg, stock_runner=True).val()
stock, ours = build(cfg, stock_runner=True), build(cfg)
limit = psutil.Process().memory_info().data + (700 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    died = not stock.val()
except (RuntimeError, MemoryError) as error:
    died = 'alloc' in str(error)
print(json.dumps([died, ours.val() == expected, 'ran out of memory' in log_of(ours)]))
"""
    assert json.loads(python('-c', script).stdout.splitlines()[-1]) == [True] * 3


@pytest.mark.gpu
def test_on_a_gpu_a_real_out_of_memory_is_survived(data, tmp_path):
    """In a new process: the limit does not bind blocks that earlier tests left in torch's cache."""
    script = f"""
import json, torch
from pathlib import Path
from tests.support import build, flower_config, log_of
cfg = flower_config(Path({str(DATA)!r}), {str(tmp_path)!r}, test=[dict(type='Resize', scale=2048)], samples=(8, 32))
cfg.val_dataloader.batch_size = 32  # the model's input alone is 1.5 GiB
torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.mem_get_info()[1])
try:
    died = not build(cfg, stock_runner=True).val()
except torch.OutOfMemoryError:
    died = True
ours = build(cfg)
result, log = ours.val(), log_of(ours)
torch.cuda.set_per_process_memory_fraction(1.0)
print(json.dumps([died, 'ran out of memory' in log, result == build(cfg).val()]))
"""
    assert json.loads(python('-c', script).stdout.splitlines()[-1]) == [True] * 3
