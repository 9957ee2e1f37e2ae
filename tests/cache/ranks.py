"""Trains on two ranks as under torchrun, and on four as under Slurm. Each saves what it saw.

The ranks are forked from this process, so that the libraries are imported only once.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from mmengine.dist import barrier
from mmengine.hooks import Hook

from ..conftest import DATA
from ..support import build, flower_config, free_port

IMAGES = 24


class Figures(Hook):
    priority = 'LOWEST'

    def before_run(self, runner):
        self.seen = []

    def before_val(self, runner):
        barrier()
        memory = runner.train_dataloader.cache.in_memory.memory
        status = os.fstat(memory.records.descriptor)
        self.seen.append(dict(file=status.st_ino, pages=status.st_blocks * 512))

    def after_val(self, runner):
        self.seen[-1].update({m: runner.message_hub.get_info(f'cache/{m}') for m in ('train', 'val')})  # fmt: skip


def rank(folder, launcher, number, size, port, caches):
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=port)
    if launcher == 'slurm':
        own = dict(PROCID=number, LOCALID=number, NTASKS=size, NODELIST='here', JOB_ID=1)
        os.environ.update({f'SLURM_{key}': str(value) for key, value in own.items()})
    else:
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(size))
    seen = {}
    for cache in caches:
        cfg = flower_config(DATA, folder / launcher, samples=(IMAGES, 4), launcher=launcher)
        cfg.update(gpuaug=dict(cache=cache), default_hooks=dict(checkpoint=None), log_level='ERROR')
        cfg.default_hooks.sampler_seed = dict(type='DistSamplerSeedHook')
        cfg.train_cfg.max_epochs, cfg.train_dataloader.num_workers = 2, number % 2
        build(cfg, figures := Figures()).train()
        seen[cache] = figures.seen
    (folder / f'{size}-{number}.json').write_text(json.dumps(seen))


if __name__ == '__main__':
    fork, failed = multiprocessing.get_context('fork'), False
    for launcher, size, caches in (('pytorch', 2, ['auto', '4MB']), ('slurm', 4, ['40MB'])):
        port = free_port()
        ranks = [
            fork.Process(target=rank, args=(Path(sys.argv[1]), launcher, n, size, port, caches))
            for n in range(size)
        ]
        [one.start() for one in ranks]
        [one.join() for one in ranks]
        failed |= any(one.exitcode for one in ranks)
    sys.exit(failed)
