"""Files on a slow HTTP server: the first epoch beside stock, and later ones beside local files."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmgpuaug.engine import GpuAugRunner
from mmgpuaug.engine.inspection import quiet_runner

from . import parts
from .recipes import recipe, set_backbone

LATENCY, WORKERS, BATCH_SIZE = 0.02, 2, 64
STOCK, FIRST = 'stock', 'mmgpuaug, the first epoch'
LATER, LOCAL = 'mmgpuaug, a later epoch', 'mmgpuaug, a later epoch from local files'


class SlowServer(ThreadingHTTPServer):
    """Serves the files of one folder to this machine alone, each after ``latency`` seconds."""

    request_queue_size = 256

    def __init__(self, folder: Path, latency: float) -> None:
        super().__init__(('127.0.0.1', 0), _Handler)
        self.folder, self.latency = folder, latency
        self.url = f'http://127.0.0.1:{self.server_port}'

    def answer(self, name: str) -> tuple[int, bytes]:
        """The status and the body."""
        time.sleep(self.latency)
        path = self.folder / name
        return (200, path.read_bytes()) if path.is_file() else (404, b'')


class _Handler(BaseHTTPRequestHandler):
    server: SlowServer

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.rpartition('/')[2])
        self.send_response(status)
        self.send_header('Content-Length', str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def without_a_proxy() -> Any:
    """While it holds, requests go straight to their host."""
    return mock.patch.dict(os.environ, no_proxy='*')


class _EpochClock(Hook):
    """The seconds of each epoch. The first has the guards' measuring and the workers' start."""

    priority = 'HIGHEST'

    def before_train(self, runner: Any) -> None:
        self.seconds: list[float] = []
        self._start = time.perf_counter()

    def after_train_epoch(self, runner: Any) -> None:
        now = time.perf_counter()
        self.seconds.append(now - self._start)
        self._start = now


def remote_rates(flowers: Path, scratch: Path, rounds: int, images: int = 2560) -> dict[str, float]:
    """Images a second of the light recipe by the wall clock, with an idle backbone.

    On the CPU even a tiny one would take the cores that the workers and the server need.
    """
    folder = scratch / 'served'
    names = _write_distinct(flowers, folder, images)
    with _serving(folder) as url:
        urls, paths = ([f'{root}/{name}' for name in names] for root in (url, folder))
        (stock,) = _epochs(urls, scratch, Runner, 1)
        first, *later = _epochs(urls, scratch, GpuAugRunner, 1 + rounds)
        _, *local = _epochs(paths, scratch, GpuAugRunner, 1 + rounds)
    seconds = {STOCK: stock, FIRST: first, LATER: median(later), LOCAL: median(local)}
    return {name: images / one for name, one in seconds.items()}


def _write_distinct(flowers: Path, folder: Path, count: int) -> list[str]:
    """The cache knows an image by its bytes, so each copy gets a number after the JPEG's end."""
    sources, names = sorted(flowers.glob('train/*/*.jpg')), [f'{n}.jpg' for n in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        (folder / name).write_bytes(sources[number % len(sources)].read_bytes() + name.encode())
    return names


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[str]:
    """In a process of its own, so that it does not share the training process's interpreter."""
    with SlowServer(folder, LATENCY) as server, without_a_proxy():
        process = multiprocessing.get_context('fork').Process(target=server.serve_forever)
        process.start()
        try:
            yield server.url
        finally:
            process.kill()
            process.join()


def _epochs(paths: list[str], scratch: Path, kind: type[Runner], epochs: int) -> list[float]:
    listed = scratch / 'served.txt'
    listed.write_text(''.join(f'{path} {number % 5}\n' for number, path in enumerate(paths)))
    cfg = recipe('light', scratch, BATCH_SIZE)
    set_backbone(cfg, dict(type=parts.IdleBackbone.__name__), 3)
    loader = cfg.train_dataloader
    loader.dataset.update(data_root='', ann_file=str(listed))
    # Stock runs one epoch, and its persistent workers would take seconds to stop.
    loader.update(num_workers=WORKERS, persistent_workers=epochs > 1)
    loader.collate_fn = dict(type='default_collate')
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None, gpuaug=dict(cache='4GB'))
    cfg.train_cfg, cfg.default_hooks.checkpoint = dict(by_epoch=True, max_epochs=epochs), None
    clock = _EpochClock()
    with quiet_runner(cfg, kind, 'ERROR') as runner:
        runner.register_hook(clock)
        runner.train()
    return clock.seconds
