"""Builders that the tests share."""

import copy
import functools
import io
import logging
import os
import pickle
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import mmcv
import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import Compose, default_collate
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.registry import MODELS, RUNNERS, DefaultScope
from mmpretrain.registry import TRANSFORMS
from torch import nn
from torch.utils.data import DataLoader

import mmgpuaug.demo  # noqa: F401
from mmgpuaug import GpuDataPreprocessor, PackRawInputs
from mmgpuaug.lazy import ReadOptions
from mmgpuaug.loader import Loader, LoaderOptions
from mmgpuaug.loader.datasets import steps_of
from mmgpuaug.loader.recipe import own_generators, seeded
from mmgpuaug.plan import Key
from mmgpuaug.plan.randomness import seed_globals
from mmgpuaug.preprocessor.columns import for_sending

from .conftest import ROOT

LOAD, PACK = dict(type='LoadImageFromFile'), dict(type='PackInputs')
NORM = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
MIXING = dict(augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)])
NO_VALIDATION = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)
CPU = ('cpu', torch.device('cpu'))


def photo_paths(data, count, part='train'):
    paths = sorted((data / 'flowers' / part).glob('*/*.jpg'))
    return paths[:: len(paths) // count][:count]


def photos(data, count, shrink=1):
    images = [mmcv.imread(str(path)) for path in photo_paths(data, count)]
    return [mmcv.imrescale(image, 1 / shrink, interpolation='area') for image in images]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def deepened(image, dtype, channels):
    """A photograph from 0 to 65535 whose low bits are noise, so that a loss of precision shows."""
    bands = np.dstack([np.roll(image[..., k % 3], k // 3, axis=1) for k in range(channels)])
    values = (bands + np.random.default_rng(0).random(bands.shape)) * 256
    return (values if channels > 1 else values[..., 0]).astype(dtype)


def stock(config):
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        return TRANSFORMS.build(copy.deepcopy(config))


def set_moment(seed=0, iteration=0):
    """What a Runner would have put in the MessageHub."""
    MessageHub.get_instance(uuid.uuid4().hex).update_info_dict(dict(seed=seed, iter=iteration))


def batch_of(samples, pipeline='train', **pack):
    """A collated batch from images, or from results dicts."""
    results = [dict(one) if isinstance(one, dict) else dict(img=one) for one in samples]
    step = PackRawInputs(pipeline, **pack)
    return default_collate([step({'sample_idx': i, **one}) for i, one in enumerate(results)])


def preprocessor_for(steps, backend=CPU, **options):
    built = GpuDataPreprocessor(pipelines=dict(train=steps), kernels=backend[0], **options)
    return built.to(backend[1])


def run(steps, samples, backend=CPU, seed=0, pack=None, **options):
    """The preprocessor's output for a training batch in the explicit form."""
    set_moment(seed)
    return preprocessor_for(steps, backend, **options)(batch_of(samples, **(pack or {})), True)


class InMemory(torch.utils.data.Dataset):
    """Images, paths or results dicts, through stock's Compose."""

    def __init__(self, samples, steps):
        self.samples = list(samples)
        self.pipeline = Compose([stock(one) if isinstance(one, dict) else one for one in steps])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        one = self.samples[index]
        key = 'img' if isinstance(one, np.ndarray) else 'img_path'
        results = copy.deepcopy(one if isinstance(one, dict) else {key: one})
        return self.pipeline({'sample_idx': index, **results})


def our_loader(dataset, preprocessor=None, seed=0, size=None, workers=0, collate=None, **options):
    """Our loader as the runner builds it, with the dataset in order. By default it has one batch."""
    preprocessor = preprocessor or GpuDataPreprocessor(kernels='cpu')
    collate, name = collate or default_collate, options.setdefault('name', 'train')
    plain = DataLoader(dataset, size or len(dataset), collate_fn=collate, num_workers=workers)
    options.setdefault('read', ReadOptions(resamples=preprocessor.kernels in ('auto', 'cpu')))
    own = dict(new_kernels=preprocessor.new_kernels, resume=preprocessor.resume, send=for_sending)
    now = functools.partial(Key, seed, 0, name)
    return Loader(plain, LoaderOptions(device=preprocessor.device, now=now, **own, **options))


def stock_samples(dataset, indices, key):
    """What stock's pipeline gives from the seeds of the batch that has this key."""
    samples = []
    for row, index in enumerate(indices):
        seed_globals(key.sample_seed(row))
        if attach := seeded(own_generators(steps_of(dataset)), key.sample_seed(row)):
            attach()
        samples.append(dataset[index])
    return samples


def with_stock(steps, samples, backend=CPU, seed=0, pack=PACK, workers=0, **options):
    """The preprocessor's output through our loader, and stock's samples from the same seeds."""
    preprocessor = GpuDataPreprocessor(kernels=backend[0], **options).to(backend[1])
    ours, theirs = (InMemory(samples, [*steps, pack]) for _ in range(2))
    (batch,) = our_loader(ours, preprocessor, seed, workers=workers)
    return preprocessor(batch, True), stock_samples(theirs, range(len(theirs)), batch.key)


def plan_for(steps, samples, seed=0):
    """The Plan that `with_stock` runs with the same seed."""
    (batch,) = our_loader(InMemory(samples, [*steps, PACK]), seed=seed)
    return batch.unmade()['inputs'].plan


def images_of(result):
    """Unnormalised output as H x W x C integer arrays, without the batch's padding."""
    pixels = result['inputs'].permute(0, 2, 3, 1).cpu().numpy()
    assert (pixels == pixels.round()).all()
    shapes = [one.get('output_shape') or one.img_shape[:2] for one in result['data_samples']]
    return [one[:h, :w].astype(int) for one, (h, w) in zip(pixels, shapes, strict=True)]


def stock_images(samples):
    return [sample['inputs'].permute(1, 2, 0).numpy() for sample in samples]


def are_equal(ours, theirs):
    """Whether two lists hold the same tensors or arrays. An empty or a shorter one is an error."""
    equal = torch.equal if isinstance(ours[0], torch.Tensor) else np.array_equal
    return all(equal(*pair) for pair in zip(ours, theirs, strict=True))


def error(ours, theirs):
    """Mean absolute difference, in grey levels."""
    theirs = np.atleast_3d(theirs)
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).mean()


@MODELS.register_module()
class BrightNet(nn.Module):
    """Segments whatever is bright, through a BatchNorm. Counts the images that it is shown."""

    seen = 0

    def __init__(self, level=128):
        super().__init__()
        self.norm = nn.BatchNorm2d(1)
        self.norm.running_mean.fill_(level)

    def forward(self, images):
        BrightNet.seen += len(images)
        return self.norm(images.mean(dim=1, keepdim=True))


@MODELS.register_module()
class AnyBands(torch.nn.Module):
    def forward(self, images):
        return (images.mean(dim=1, keepdim=True).expand(-1, 32, -1, -1),)


def bright_crop(**options):
    return {
        **dict(type='CropBySeg', model=dict(type='BrightNet'), resize_shape=(64, 64)),
        **options,
    }


def flower_config(data, work_dir, train=None, test=None, workers=0, samples=(24, 10), **rest):
    """A tiny classifier on some of the flowers. `train` and `test` are the pixel steps."""
    if train is None:
        train = [dict(type='RandomResizedCrop', scale=32), dict(type='RandomFlip', prob=0.5)]
    if test is None:
        test = [dict(type='ResizeEdge', scale=36), dict(type='CenterCrop', crop_size=32)]

    def loader(part, steps, count, total):
        dataset = dict(
            type='CustomDataset',
            data_root=str(data / 'flowers' / part),
            indices=[i * total // count for i in range(count)],
            pipeline=[LOAD, *steps, PACK],
        )
        sampler = dict(type='DefaultSampler', shuffle=part == 'train')
        collate = dict(type='default_collate')
        return dict(
            batch_size=8, num_workers=workers, sampler=sampler, collate_fn=collate, dataset=dataset
        )

    config = dict(
        custom_imports=dict(imports=['mmgpuaug', 'tests.support']),
        runner_type='GpuAugRunner',
        default_scope='mmpretrain',
        work_dir=str(work_dir),
        randomness=dict(seed=1),
        model=dict(
            type='ImageClassifier',
            backbone=dict(type='DemoBackbone'),
            neck=dict(type='GlobalAveragePooling'),
            head=dict(type='LinearClsHead', num_classes=5, in_channels=32),
        ),
        data_preprocessor=dict(NORM),
        train_dataloader=loader('train', train, samples[0], 400),
        val_dataloader=loader('val', test, samples[1], 150),
        test_dataloader=loader('val', test, samples[1], 150),
        val_evaluator=dict(type='Accuracy', topk=(1, 2)),
        test_evaluator=dict(type='Accuracy', topk=(1, 2)),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9)),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        val_cfg={},
        test_cfg={},
    )
    cfg = Config(config, format_python_code=False)
    cfg.merge_from_dict(rest)
    return cfg


class StopWorkers(Hook):
    """Left to the cycle collector, each of stock's persistent workers takes five seconds to stop."""

    def after_train(self, runner):
        for loop in (runner._train_loop, runner._val_loop):
            if hasattr(loop, 'dataloader'):
                loop.dataloader._iterator = loop.dataloader_iterator = None


def build(cfg, *hooks, stock_runner=False):
    cfg = cfg.copy()
    cfg.experiment_name = uuid.uuid4().hex  # loggers and hubs are global, by name
    cfg.runner_type = 'Runner' if stock_runner else 'GpuAugRunner'
    runner = RUNNERS.build(cfg)
    for hook in (*hooks, *[StopWorkers()] * stock_runner):
        runner.register_hook(hook)
    # Runners that start within one second share a log file.
    runner.log = io.StringIO()
    runner.log.write(Path(runner.logger.log_file).read_text().rpartition('System environment')[2])
    runner.logger.addHandler(logging.StreamHandler(runner.log))
    return runner


def log_of(runner):
    return runner.log.getvalue()


def hook(**methods):
    """A hook whose methods are functions of the runner and, in an iteration, of the batch."""

    def method(function):
        return lambda self, runner, batch_idx=None, data_batch=None, outputs=None: (
            function(runner) if data_batch is None else function(runner, data_batch)
        )

    return type('OwnHook', (Hook,), {name: method(one) for name, one in methods.items()})()


class Watch(Hook):
    """Keeps what the model receives: (training, inputs, data samples) for each batch."""

    def before_run(self, runner):
        self.batches = []
        model = getattr(runner.model, 'module', runner.model)
        model.data_preprocessor.register_forward_hook(self._record)

    def _record(self, module, arguments, result):
        self.batches.append((module.training, result['inputs'], result['data_samples']))

    def inputs(self, training):
        return [inputs for mode, inputs, _ in self.batches if mode == training]

    def samples(self, training):
        return [one for mode, _, batch in self.batches if mode == training for one in batch]


def bases_read_once():
    """While it holds, mmengine parses each config file once, and not for each that inherits it."""
    read = Config._file2dict

    @functools.cache
    def kept(path):
        return pickle.dumps(read(path))

    def quickly(filename, *_, **__):
        return pickle.loads(kept(os.path.abspath(filename)))

    return mock.patch.object(Config, '_file2dict', staticmethod(quickly))


def python(*arguments, cwd=ROOT, check=True, command=(sys.executable,), **variables):
    """Run Python in a new process that can import the tests."""
    path = os.pathsep.join([str(ROOT), os.environ.get('PYTHONPATH', '')])
    env = {**os.environ, 'PYTHONPATH': path, 'OMP_NUM_THREADS': '1', **variables}
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])
