"""Limiting the cores."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmgpuaug.bench.cores import limited_cores
from mmgpuaug.tuning.limits import Limits


@pytest.mark.skipif(Limits.read().cores < 2, reason='needs two cores')
def test_the_limit_binds_old_threads_and_new_children_and_is_lifted_after_a_failure():
    with ThreadPoolExecutor(1) as older:

        def counts():
            thread = older.submit(os.sched_getaffinity, 0).result()
            child = subprocess.check_output(['nproc'], env={'PATH': os.environ['PATH']})
            return len(os.sched_getaffinity(0)), len(thread), int(child), torch.get_num_threads()

        before = counts()
        with pytest.raises(KeyError), limited_cores(1):
            assert counts() == (1, 1, 1, 1)
            raise KeyError
        assert counts() == before
