"""The kernel benchmark: its table, and its timing against a simulated card."""

import os
import subprocess
import sys

import pytest
import torch

from mmgpuaug.kernels import benchmark

from ..conftest import ROOT

CUDA, MS = torch.device('cuda', 0), 1e-3
PRIMITIVES = {'resample', 'warp', 'colour', 'statistics', 'filter', 'fill', 'finish'}


class Card:
    """One CUDA stream and the host that feeds it, on a clock that only these methods move."""

    def __init__(self):
        self.now = 0.0
        self.idle_at = 0.0
        self.blocking = False

    def launch(self, host, card):
        """Spend ``host`` seconds to queue work that takes the card ``card`` seconds."""
        self.now += host
        self.idle_at = max(self.idle_at, self.now) + card
        if self.blocking:
            self.synchronize()

    def copy(self):
        self.launch(0.01 * MS, 0.125 * MS)

    def synchronize(self, device=None):
        self.now = max(self.now, self.idle_at)


class Event:
    def __init__(self, card, enable_timing=False):
        self.card, self.timed = card, enable_timing

    def record(self):
        self.reached_at = max(self.card.now, self.card.idle_at)

    def query(self):
        return self.card.now >= self.reached_at

    def synchronize(self):
        self.card.now = max(self.card.now, self.reached_at)

    def elapsed_time(self, end):
        assert self.timed and end.timed and self.query() and end.query()
        return (end.reached_at - self.reached_at) / MS


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(torch.cuda, 'Event', lambda **options: Event(card, **options))
    monkeypatch.setattr(torch.cuda, 'synchronize', card.synchronize)
    monkeypatch.setattr(benchmark, 'perf_counter', lambda: card.now)
    return card


def table(text):
    """The printed rows, as {primitive: {heading: cell}}."""
    lines = [line for line in text.splitlines() if '  ' in line]
    headings, *rows = ([cell.strip() for cell in line.split('  ') if cell] for line in lines)
    return {name: dict(zip(headings[1:], cells, strict=True)) for name, *cells in rows}


def primitives(rows):
    return {name.split(',')[0].split()[0] for name in rows}


@pytest.mark.parametrize('host', [0.001 * MS, 0.9 * MS, 10 * MS])
def test_the_time_of_each_side_leaves_out_the_other(card, host):
    def work():
        card.launch(host, 0.1 * MS)
        card.launch(host, 0.2 * MS)

    assert benchmark.card_seconds(work, card.copy, 5) == pytest.approx(0.3 * MS)
    assert benchmark.host_seconds(work, CUDA, 5) == pytest.approx(2 * host)


def test_compiling_is_not_counted(card):
    costs = iter([3.0, MS])
    taken = benchmark.host_seconds(lambda: card.launch(next(costs), MS), CUDA, 1)
    assert taken == pytest.approx(MS)


def test_a_trial_in_which_the_host_stalls_is_dropped(card):
    costs = iter([0.01 * MS] + [1.0] * 20)
    taken = benchmark.card_seconds(lambda: card.launch(next(costs), 0.2 * MS), card.copy, 5)
    assert taken == pytest.approx(0.2 * MS)


def test_the_table_gives_no_card_time_that_it_could_not_separate(card, capsys):
    def waiting():
        card.launch(MS, 2 * MS)
        card.synchronize()

    copied = 2 * benchmark.COPY_BYTES
    cases = [('queued', 2 * copied, lambda: card.launch(1.5 * MS, MS)), ('waits', copied, waiting)]
    benchmark.report_cuda(cases, card.copy, CUDA)
    printed = capsys.readouterr().out
    assert table(printed) == {
        'queued': {
            'host ms': '1.500',
            'card ms': '1.000',
            'floor ms': '0.250',
            'card/floor': '4.0',
        },
        'waits': {'host ms': '3.000', 'card ms': '-', 'floor ms': '0.125', 'card/floor': '-'},
    }
    assert 'could not get ahead' in printed


def test_blocking_launches_are_refused(card):
    card.blocking = True
    with pytest.raises(SystemExit, match='CUDA_LAUNCH_BLOCKING'):
        benchmark.report_cuda([], card.copy, CUDA)


def test_an_empty_batch_is_refused(capsys):
    with pytest.raises(SystemExit):
        benchmark.main(['--batch', '0'])
    assert '--batch must be at least 1' in capsys.readouterr().err


@pytest.mark.slow
def test_with_torch_alone_and_no_card_every_primitive_is_timed_on_the_cpu():
    script = """
import runpy, sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmcv', 'mmpretrain', 'cv2', 'PIL', 'torchvision']))
runpy.run_module('mmgpuaug.kernels.benchmark', run_name='__main__')
"""
    command = [sys.executable, '-c', script, '--batch', '2']
    env = {**os.environ, 'CUDA_VISIBLE_DEVICES': ''}
    printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    rows = table(printed)
    assert printed.startswith('ReferenceKernels') and primitives(rows) == PRIMITIVES
    assert all(list(row) == ['cpu ms', 'floor ms', 'cpu/floor'] for row in rows.values())


@pytest.mark.gpu
def test_on_a_gpu_every_primitive_has_a_card_time(capsys):
    benchmark.main(['--batch', '16'])
    printed = capsys.readouterr().out
    rows = table(printed)
    assert printed.startswith('TritonKernels') and primitives(rows) == PRIMITIVES
    assert all(float(row['card ms']) > 0 for row in rows.values())
