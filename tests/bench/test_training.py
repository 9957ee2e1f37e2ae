"""The yardstick counts what it says it counts. Steps of a known cost stand in for real work."""

import multiprocessing
import threading
import time

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS

from mmgpuaug.bench.routes import OURS, STOCK, config_routes
from mmgpuaug.bench.timing import threads
from mmgpuaug.bench.training import MODEL_ALONE, speeds, with_model_alone

from ..support import BrightNet, bright_crop, flower_config

RESIZE = dict(type='Resize', scale=16)


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@TRANSFORMS.register_module()
class CostlyStep:
    calls = 0

    def __init__(self, cpu=0, wait=0):
        self.cpu, self.wait = cpu, wait

    def __call__(self, results):
        CostlyStep.calls += 1
        burn(self.cpu)
        time.sleep(self.wait)
        return results


@HOOKS.register_module()
class CostlyHook(Hook):
    """Burns CPU on another thread in every step, and stalls in the first."""

    def __init__(self, cpu=0, stall=0):
        self.cpu, self.stall = cpu, stall

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        time.sleep(0 if runner.iter else self.stall)
        thread = threading.Thread(target=burn, args=[self.cpu])
        thread.start()
        thread.join()


def speed(data, tmp_path, route, step, phase='train', workers=1, batches=2, **rest):
    """Batches of 2, from a dataset of 3."""
    cfg = flower_config(data, tmp_path, [step, RESIZE], [step, RESIZE], workers, (3, 3), **rest)
    cfg[f'{phase}_dataloader'].batch_size = 2
    routes = with_model_alone(config_routes(cfg, phase))
    with threads(1):
        return speeds({route: routes[route]}, phase, batches, rounds=1)[route]


@pytest.mark.slow
@pytest.mark.parametrize(('route', 'phase'), [(STOCK, 'train'), (OURS, 'val')])
def test_a_workers_cpu_time_is_not_the_training_processs(data, tmp_path, route, phase):
    before = set(multiprocessing.active_children())
    found = speed(data, tmp_path, route, dict(type='CostlyStep', cpu=0.04), phase, batches=4)
    assert found.workers == 1
    assert 50 < found.workers_cpu < 160 and found.process_cpu < 50  # the step burns 80 a batch
    assert set(multiprocessing.active_children()) <= before


def test_the_model_alone_loads_one_batch_and_counts_hooks_on_any_thread(data, tmp_path):
    CostlyStep.calls, hooks = 0, [dict(type='CostlyHook', cpu=0.04)]
    found = speed(data, tmp_path, MODEL_ALONE, dict(type='CostlyStep'), custom_hooks=hooks)
    assert CostlyStep.calls == 2
    assert found.process_cpu >= 40 and found.workers_cpu < 20


def test_batches_made_during_a_slow_first_step_do_not_inflate_the_rate(data, tmp_path):
    step, hooks = dict(type='CostlyStep', wait=0.025), [dict(type='CostlyHook', stall=0.6)]
    queue = {'train_dataloader.prefetch_factor': 8}
    found = speed(data, tmp_path, STOCK, step, custom_hooks=hooks, **queue)
    assert found.rate < 2 * 40  # the worker cannot pass 40 images a second


def test_a_crop_network_sees_every_image_in_stock_and_each_once_in_ours(data, tmp_path):
    seen = {}
    for route in (STOCK, OURS):
        BrightNet.seen = 0
        speed(data, tmp_path, route, bright_crop(), workers=int(route == STOCK))
        seen[route] = BrightNet.seen
    assert seen[STOCK] == 2 * (3 + 4 + 2) and seen[OURS] < 8  # warm-up, skipped and timed batches
