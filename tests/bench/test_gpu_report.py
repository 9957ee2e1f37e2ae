"""The plumbing of `make gpu-report`, with small programs in the place of its parts."""

import json
import re
import sys
import time

import psutil
import pytest
from PIL import Image, JpegImagePlugin

from benchmarks.gpu_report import __main__ as command
from benchmarks.gpu_report import images, page
from benchmarks.gpu_report.processes import MISSING_STATUS, Outcome, Part, Verdict, run_together
from mmgpuaug.bench.routes import STOCK
from mmgpuaug.bench.training import MODEL_ALONE


def part(code, title='a part'):
    return Part(title, [sys.executable, '-S', '-c', code])


def test_each_kind_of_end_is_reported_and_a_late_part_leaves_no_process():
    hangs = (
        'import os, signal, time\n'
        'if os.fork() == 0:\n'
        '    signal.signal(signal.SIGINT, signal.SIG_IGN); print(os.getpid())\n'
        'time.sleep(60)'
    )
    codes = ['print("fine")', '1 / 0', f'raise SystemExit({MISSING_STATUS})', 'import os; os.kill(os.getpid(), 9)', hangs]  # fmt: skip
    outcomes = run_together(list(map(part, codes)), 2)
    verdicts = [one.verdict.name for one in outcomes]
    assert verdicts == ['PASSED', 'FAILED', 'MISSING', 'FAILED', 'TIMED_OUT']
    assert 'ZeroDivisionError' in outcomes[1].output and 'SIGKILL' in outcomes[3].output
    worker = int(outcomes[4].output.split()[0])
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(100):
            if psutil.Process(worker).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker)
            time.sleep(0.05)


def test_what_a_part_prints_stays_text():
    printed = '````\n# a title\n<img src=x>\x1b[31m red \x07\n' + 'line\n' * 1000 + 'the last'
    text = page.page('', [Outcome('a part', Verdict.FAILED, printed)], {}, False)
    (block,) = re.findall(r'(?s)\n`````text\n(.*)\n`````\n$', text)
    assert block.startswith('````\n# a title\n<img src=x> red \\x07\n')
    assert block.endswith('the last') and '[804 lines are left out]' in block


@pytest.mark.parametrize('cuda', [False, True])
def test_the_rest_goes_on_after_a_part_has_failed(tmp_path, monkeypatch, cuda):
    speed = dict(process_cpu=1, workers_cpu=2, workers=8)
    rates = {MODEL_ALONE: dict(speed, rate=400), STOCK: dict(speed, rate=100)}
    stored = dict(
        machine=dict(cuda=cuda, cores=8 if cuda else 2),
        speeds={'Training, light recipe, all cores': rates},
    )
    commands, limits = {}, []

    def run(parts, limit):
        limits.append(limit)
        commands.update({one.title: ' '.join(one.command) for one in parts})
        if parts[0].title == 'Versions':
            for name, value in stored.items():
                with open(f'{parts[0].command[3]}/{name}.json', 'w') as file:
                    json.dump(value, file)
        clock[0] += limit + command.GRACE  # every part takes all the time that it may
        return [Outcome(p.title, Verdict['FAILED' if 'fundus' in p.title else 'PASSED'], '') for p in parts]  # fmt: skip

    clock = [0]
    monkeypatch.setattr(command, 'run_together', run)
    monkeypatch.setattr(command, 'time', type('Clock', (), dict(monotonic=lambda: clock[0])))
    assert command.main(['--out', str(tmp_path)]) == 1
    text = (tmp_path / 'report.md').read_text()
    assert clock[0] < 600 and min(limits) > 10
    assert '| verify, fundus recipe | FAILED |' in text and '| stock | 100 | 25% | 1.00x |' in text
    assert ('every part ran on the CPU' in text) != cuda
    assert ('| Training, heavy recipe, 4 cores | left out |' in text) != cuda
    assert commands['The plain PyTorch example, at most 4 cores'].endswith('--cores 4')
    if cuda:
        assert commands['Training, heavy recipe, 4 cores'].endswith('--cores 4')
        assert '-m gpu' in commands['The GPU tests']


def test_its_own_images_have_both_kinds_of_colour(tmp_path, monkeypatch):
    for name, value in dict(_OF_EACH_CLASS=dict(train=8, val=1), _SCENES=1, _EYES=1).items():
        monkeypatch.setattr(images, name, value)
    assert images.write_images(tmp_path, None).startswith('40 generated')
    kinds = []
    for path in tmp_path.glob('photos/val/*/*'):
        with Image.open(path) as image:
            kinds.append(JpegImagePlugin.get_sampling(image))
    assert (kinds.count(2), kinds.count(0)) == (35, 5)  # 4:2:0 and 4:4:4
