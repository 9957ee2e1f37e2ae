"""How a wait for data is measured, on a simulated clock, and what follows from the figures."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mmgpuaug.loader.parcel import Effort
from mmgpuaug.tuning import pace
from mmgpuaug.tuning.pace import Feed, Meter, Outlook, Pace

from ..fake_cuda import CUDA


class Training:
    """A loop whose host launches a step in 5 ms and runs ahead of its card, fed by torch's workers.

    Args:
        model, feed: The seconds of the card for a step, and between the workers' batches.
    """

    def __init__(self, model, feed, workers=5, start_up=3.0, first_step=20.0):
        self.model, self.batch, self.start_up = model, feed * workers, start_up
        self.now, self.card_free, self.steps = 0.0, first_step, 0
        self.loader = SimpleNamespace(
            num_workers=workers,
            prefetch_factor=2,
            waited=0.0,
            options=SimpleNamespace(device=CUDA),
            routing=SimpleNamespace(decoder=SimpleNamespace(seconds=0.0)),
        )
        self.start_workers()

    def start_workers(self):
        workers, start = self.loader.num_workers, self.now + self.start_up
        self.ready = [start + self.batch * (1 + n // workers) for n in range(2 * workers)]

    def synchronize(self):
        self.now = max(self.now, self.card_free)

    def step(self):
        ready = self.ready.pop(0)
        self.loader.waited += max(ready - self.now, 0)
        self.now = max(ready, self.now)
        self.ready.append(max(self.now, self.ready[-self.loader.num_workers]) + self.batch)
        self.card_free = max(self.card_free, self.now) + self.model
        self.now, self.steps = self.now + 0.005, self.steps + 1
        if self.steps == 1:  # compiling holds the host too
            self.synchronize()

    def measured(self, epoch=10**6):
        clock = SimpleNamespace(monotonic=lambda: self.now, process_time=lambda: 0.0)
        meter = Meter(self.loader)
        steps = meter.while_waiting()
        with (
            mock.patch.object(pace, 'time', clock),
            mock.patch.object(torch.cuda, 'current_stream', return_value=self),
            pytest.raises(StopIteration) as end,
        ):
            while True:
                self.step()
                next(steps)
                if self.steps % epoch == 0:
                    meter.interrupt()
                    self.start_workers()
        return end.value.value


@pytest.mark.parametrize('workers', [1, 5, 16])
@pytest.mark.parametrize('feed', [0.075, 0.122, 0.5])
def test_the_wait_is_the_time_that_the_card_is_idle(feed, workers):
    training = Training(0.054, feed, workers)
    found = training.measured()
    assert found.step == pytest.approx(feed) and found.waited == pytest.approx(feed - 0.054)
    assert training.steps < 250


@pytest.mark.parametrize('epoch', [30, 10**6])
def test_neither_a_host_that_runs_ahead_nor_starting_workers_are_a_wait(epoch):
    training = Training(0.054, 0.050)
    assert training.measured(epoch) is None and training.steps < 200
    assert training.loader.waited > 3


def test_a_step_is_as_slow_as_the_slowest_of_training_workers_and_cores():
    decoded = Effort(0.61, 0.54)
    outlook = Outlook(Pace(0.122, 0.068, 0.05, 0), Feed(5, decoded), cores=16)
    assert outlook.step_with(outlook.feed) == pytest.approx(0.122)
    assert outlook.step_with(Feed(8, decoded)) == pytest.approx(0.61 / 8)
    assert outlook.gain(Feed(16, decoded)) == pytest.approx(0.122 / 0.054)
    assert Outlook(outlook.pace, outlook.feed, cores=5).gain(Feed(16, decoded)) < 1.05
    # With no workers, loading is a part of the step, and of the training process's CPU time.
    alone = Outlook(Pace(0.664, 0.61, 0.59, 0), Feed(0, decoded), cores=2)
    assert alone.step_with(alone.feed) == pytest.approx(0.664)
    assert alone.step_with(Feed(4, decoded)) == pytest.approx(0.59 / 2)


def test_a_wait_that_the_workers_do_not_cause_promises_nothing():
    outlook = Outlook(Pace(0.122, 0.068, 0.12, 0), Feed(5, Effort(0.1, 0.1)), cores=16)
    assert outlook.gain(Feed(16, outlook.feed.effort)) == 1
