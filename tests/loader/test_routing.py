"""With the model on the CPU, whoever has time to spare runs the plan."""

import itertools
import time

import pytest
import torch

from mmgpuaug import GpuDataPreprocessor
from mmgpuaug.loader.routing import Routing

from ..engine.test_repeats import AUGMENT
from ..support import LOAD, PACK, InMemory, build, flower_config, our_loader, photo_paths


def stages_left(batch):
    return len(batch.unmade()['inputs'].plan.stages)


def loader_of(data, steps, count=8, **options):
    dataset = InMemory(map(str, photo_paths(data, count)), [LOAD, *steps, PACK])
    return our_loader(dataset, size=2, workers=1, **options)


@pytest.mark.parametrize('noise', [{}, dict(erase_prob=1.0)])
def test_the_pixels_are_the_same_wherever_the_plan_runs(data, monkeypatch, noise):
    steps, preprocessor = [*AUGMENT[:2], {**AUGMENT[2], **noise}], GpuDataPreprocessor()
    here = list(loader_of(data, steps))
    monkeypatch.setattr(Routing, 'on', lambda _, ticket: ticket._replace(finishes=True))
    for ours, theirs in zip(loader_of(data, steps), here, strict=True):
        assert stages_left(ours) < stages_left(theirs)
        assert torch.equal(preprocessor(ours, True)['inputs'], preprocessor(theirs, True)['inputs'])


def test_workers_that_the_training_waits_for_leave_the_plan_to_it(data):
    def slowly(results):
        time.sleep(0.05)
        return results

    left = list(map(stages_left, loader_of(data, [slowly, *AUGMENT[:1]], 12, shares_plans=True)))
    assert left[0] < left[-1]


def test_workers_that_are_ahead_run_it(data):
    loader = loader_of(data, AUGMENT[:1], 16, shares_plans=True)
    batches, started = iter(loader), []
    for batch in itertools.islice(batches, 8):
        started.append(stages_left(batch))
        workers = batches._workers._batches
        while len(started) < 6 and workers._data_queue.empty():
            time.sleep(0.01)
    assert started[-1] == started[0] < stages_left(next(iter(loader_of(data, AUGMENT[:1]))))


@pytest.mark.parametrize(('kernels', 'shares'), [('auto', True), ('reference', False)])
def test_kernels_that_were_asked_for_by_name_make_every_pixel(data, tmp_path, kernels, shares):
    runner = build(flower_config(data, tmp_path, gpuaug=dict(kernels=kernels)))
    assert runner.train_dataloader.options.shares_plans == shares
