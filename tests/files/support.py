"""Files that are far away: on an HTTP server of the test's own, or on a pretended NFS."""

import contextlib
import os
import shutil
import threading
from collections import Counter

import torch
from mmengine.dataset import default_collate

from benchmarks.remote import SlowServer, without_a_proxy
from mmgpuaug.cache import CacheRoom, NodeCache
from mmgpuaug.files import backends

from ..support import NO_VALIDATION, Watch, build, flower_config, photo_paths


class CountingServer(SlowServer):
    """`faults` has, by file name, the answers that it gives before the right one."""

    def __init__(self, folder, latency):
        super().__init__(folder, latency)
        self.requests, self.faults, self.lock = Counter(), {}, threading.Lock()
        self.at_once = self.most_at_once = 0

    def answer(self, name):
        with self.lock:
            self.requests[name] += 1
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        answer = super().answer(name)
        with self.lock:
            self.at_once -= 1
            return self.faults[name].pop(0) if self.faults.get(name) else answer

    def urls(self, paths):
        return [f'{self.url}/{path.name}' for path in paths]


@contextlib.contextmanager
def serving(folder, latency=0.02):
    with CountingServer(folder, latency) as server, without_a_proxy():
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def as_nfs(folder, monkeypatch):
    """The system's table says that the folder's device is NFS, and its files count as settled."""
    device, table = folder.stat().st_dev, folder / 'mountinfo'
    number = f'{os.major(device)}:{os.minor(device)}'
    table.write_text(f'36 25 {number} / /mnt/photos rw shared:1 - nfs4 filer:/photos rw,vers=4.2\n')
    monkeypatch.setattr(backends, '_MOUNTS', table)
    monkeypatch.setattr(backends, '_SETTLED_NS', 0)
    remembering = backends._network_mount, backends._is_on_a_network
    [one.cache_clear() for one in remembering]
    yield
    [one.cache_clear() for one in remembering]


def copies(data, folder, count):
    folder.mkdir(exist_ok=True)
    sources = enumerate(photo_paths(data, count))
    return [shutil.copyfile(source, folder / f'{number}.jpg') for number, source in sources]


def cached(loader, size=1 << 26):
    """One of `our_loader`'s, with an image cache that the user has asked for."""
    loader.cache = CacheRoom(size, node=NodeCache(size, asked_for=True))
    loader.findings.cache_use = loader.cache.use
    return loader


def listed_config(data, work_dir, paths, steps=None, workers=0, epochs=2, **gpuaug):
    """Training alone, on these paths or URLs in their order."""
    listed = work_dir / 'list.txt'
    listed.write_text(''.join(f'{path} {number % 5}\n' for number, path in enumerate(paths)))
    cfg = flower_config(data, work_dir, steps, workers=workers, gpuaug=gpuaug)
    cfg.train_dataloader.dataset.update(data_root='', ann_file=str(listed), indices=None)
    cfg.train_dataloader.sampler.shuffle, cfg.train_cfg.max_epochs = False, epochs
    cfg.update(NO_VALIDATION)
    cfg.data_preprocessor.update(mean=[0] * 3, std=[256] * 3)  # which rounds nothing
    cfg.default_hooks = dict(checkpoint=None)
    return cfg


class Epochs(Watch):
    """Also keeps, for each epoch, the counts of the image cache."""

    priority = 'HIGHEST'

    def before_run(self, runner):
        super().before_run(runner)
        self.counts = []

    def after_train_epoch(self, runner):
        self.counts.append(runner.train_dataloader.cache.use.copy())

    def count(self, name):
        return [counts[name] for counts in self.counts]

    @property
    def images(self):
        return torch.cat(self.inputs(True)).cpu()

    def as_they_are_now(self):
        """What stock's steps make of the files now. They must draw nothing."""
        dataset, preprocessor = self.runner.train_dataloader.dataset, self.runner.model.data_preprocessor  # fmt: skip
        batch = default_collate([dataset[index] for index in range(len(dataset))])
        return preprocessor.forward(batch, False)['inputs'].cpu()


def trained(cfg, *hooks):
    """The Epochs of a run, with its `runner`."""
    epochs = Epochs()
    epochs.runner = build(cfg, epochs, *hooks)
    epochs.runner.train()
    return epochs
