"""`python -m mmgpuaug bench`."""

import os
import re

import mmcv
import pytest

from mmgpuaug.cli import main

from ..support import bright_crop, flower_config


def bench(cfg, tmp_path, *flags):
    cfg.dump(tmp_path / 'config.json')
    out = ['-o', str(tmp_path / 'plots/b.png')]
    return main(['bench', str(tmp_path / 'config.json'), '--batches=1', '--rounds=1', *out, *flags])


@pytest.mark.slow
def test_it_leads_with_training_by_every_route_and_writes_the_plot(data, tmp_path, capsys):
    steps = [bright_crop(), dict(type='Resize', scale=32)]
    cfg = flower_config(data, tmp_path, steps, workers='auto')
    cfg.train_dataloader.batch_size = 2
    assert bench(cfg, tmp_path, '--cores=1') == 0
    out = capsys.readouterr().out
    lead, stages = out[out.index('images/s') :].split('ms an image')
    rows = {cells[0]: cells[1:] for line in lead.splitlines() if (cells := re.split('  +', line))}
    ours = ['mmgpuaug, cache=False', 'mmgpuaug, a later epoch', "mmgpuaug, decode='device'"]
    assert all(float(rows[name][0]) > 0 for name in ['model alone', 'stock', *ours])
    assert [len(rows[name]) for name in ('model alone', 'stock')] == [3, 3]  # no workers
    assert [rows[name][-1] for name in ours] == ['1', '1', '1'] and ', 1 core(s)' in out
    assert re.search(r'(?s)worker +preprocessor.*\nstock .*\nmmgpuaug, .*Cached crop boxes', stages)
    assert mmcv.imread(str(tmp_path / 'plots/b.png')).std() > 10


def test_too_many_cores_and_a_missing_phase_are_plain_errors(data, tmp_path, capsys):
    cfg = flower_config(data, tmp_path, test_dataloader=None)
    assert bench(cfg, tmp_path, f'--cores={os.cpu_count() + 1}') == 1
    assert 'this process can use' in capsys.readouterr().err
    assert bench(cfg, tmp_path, '--phase=test') == 1
    assert 'no test_dataloader' in capsys.readouterr().err
