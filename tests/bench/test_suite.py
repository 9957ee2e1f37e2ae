"""The suite in benchmarks/."""

import os
from unittest import mock

import pytest

from benchmarks import host, suite
from mmgpuaug.bench.routes import OURS, STOCK
from mmgpuaug.kernels.triton.launch import LaunchQueue


@pytest.mark.slow
def test_host_work_prepares_the_launches_of_every_batch_and_issues_none(data):
    flushes = mock.patch.object(LaunchQueue, 'flush', autospec=True, side_effect=LaunchQueue.flush)
    with flushes as flush, mock.patch.object(LaunchQueue, 'issue') as issue:
        results = host.host_work('heavy', data / 'flowers', rounds=1, size=4)
    assert flush.call_count >= 4 and not issue.called
    for route in (STOCK, OURS):
        assert list(results[route].stages) == ['receiving', 'pinning', 'preprocessor', 'freeing']


def test_only_the_chosen_sections_run_and_a_miss_is_named(data, capsys):
    with (
        mock.patch.object(suite, 'guard_share', return_value=(1, 10)),
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_='7'),
    ):
        os.environ.pop('MALLOC_TRIM_THRESHOLD_', None)
        suite.main([str(data), '--only', 'guards'])
    out = capsys.readouterr().out
    assert 'MALLOC_MMAP_THRESHOLD_=7, MALLOC_TRIM_THRESHOLD_=(not set)' in out
    assert out.split()[-4:] == ['10.00', '<=', '2', 'MISSED'] and 'images/s' not in out
    with pytest.raises(SystemExit):
        suite.main([str(data), '--only', 'guards,hots'])
    assert 'must list some of training,host' in capsys.readouterr().err
