"""What the report's child processes do. Each job prints its result, and returns an exit status."""

from __future__ import annotations

import argparse
import gc
import json
import platform
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import torch
from mmengine import Config
from mmpretrain.registry import MODELS
from torch import nn

from mmgpuaug import __version__, cli, log
from mmgpuaug.bench import report
from mmgpuaug.bench.cores import limited_cores
from mmgpuaug.bench.routes import CACHED, ON_DEVICE, crop_steps
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.training import speeds
from mmgpuaug.files import nvcodec
from mmgpuaug.tuning.limits import Limits

from .. import peers
from ..recipes import RECIPES, recipe
from ..training import NETWORKS, training_routes
from ..zoo_recipes import write_collages, zoo_recipe
from .example import example_routes
from .images import write_images
from .processes import MISSING_STATUS, ROOT

_PACKAGES = (
    'torch', 'triton', 'numpy', 'opencv', 'pillow', 'mmengine', 'mmcv', 'mmpretrain', 'mmdet',
    'nvimgcodec', 'nvjpeg', 'dali',
)  # fmt: skip
_MOST_WORKERS = 16  # each one adds four batches to a timing


@MODELS.register_module()
class BrightestSpot(nn.Module):
    """Stands in for the fundus recipe's UNet, which the report has no time to train."""

    def __init__(self) -> None:
        super().__init__()
        self.blur = nn.Conv2d(3, 1, 7, padding=3, bias=False)
        nn.init.constant_(self.blur.weight, 1 / self.blur.weight.numel())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        light = self.blur(images)
        return 100 * (light - 0.85 * light.amax(dim=(2, 3), keepdim=True))


def versions(args: argparse.Namespace) -> int:
    cuda, limits = torch.cuda.is_available(), Limits.read()
    _store(args, 'machine', dict(cuda=cuda, cores=limits.cores))
    commit = _said('git', '-C', str(ROOT), 'describe', '--always', '--dirty')
    rows = [
        ('mmgpuaug', f'{__version__} {commit}'),
        ('machine', report.machine()),
        ('free RAM', log.amount(limits.memory)),
        ('system', platform.platform()),
        ('Python', platform.python_version()),
    ]
    if cuda:
        card = torch.cuda.get_device_properties(0)
        rows += [
            ('GPU', f'{card.name}, sm_{card.major}{card.minor}, {log.amount(card.total_memory)}'),
            ('driver', _said('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')),
            ('CUDA, cuDNN', f'{torch.version.cuda}, {torch.backends.cudnn.version()}'),
        ]
    installed = {one.name.lower(): one.version for one in metadata.distributions() if one.name}
    for word in _PACKAGES:
        found = sorted(one for one in installed.items() if word in one[0])
        rows += found or [(word, 'not installed')]
    print(log.table(('', 'version'), rows))
    return 0


def images(args: argparse.Namespace) -> int:
    print(write_images(args.scratch, args.data))
    return 0


def verify(args: argparse.Namespace) -> int:
    name, photos = args.recipe, args.scratch / 'photos'
    if name == 'mmdet' and not find_spec('mmdet'):
        print('mmdet is not installed.')
        return MISSING_STATUS
    if name == 'decoder' and nvcodec.library() is None:
        print('nvImageCodec is not installed: pip install -r requirements/optional.txt')
        return MISSING_STATUS
    count = 16 if torch.cuda.is_available() else 8
    if name in RECIPES:
        cfg = recipe(name, photos)
    elif name == 'decoder':  # 'auto' turns to the device's decoder only during a training
        cfg = recipe('light', photos)
        cfg.gpuaug = dict(decode='device')
    else:  # these have large images
        cfg, count = (
            dict(fundus=_fundus_recipe, mmdet=_mmdet_recipe)[name](args.scratch),
            count // 4,
        )
    cfg.dump(file := args.scratch / f'{name}.py')
    return cli.main(['verify', str(file), '-n', str(count), '-o', str(args.out)])


def _fundus_recipe(scratch: Path) -> Config:
    cfg, names = Config.fromfile(ROOT / 'configs/fundus/resnet18_crop.py'), scratch / 'eyes.txt'
    names.write_text(''.join(f'{one.name} 0\n' for one in sorted((scratch / 'eyes').iterdir())))
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.dataset.update(data_root=str(scratch), data_prefix='eyes', ann_file=names.name)
        for crop in crop_steps(loader):
            crop.update(model=dict(type=BrightestSpot.__name__), checkpoint=None)
    return cfg


def _mmdet_recipe(scratch: Path) -> Config:
    write_collages(scratch / 'data/flowers', scratch / 'collages', 8, (640, 480))
    return zoo_recipe('Mask R-CNN', scratch / 'collages')


def train(args: argparse.Namespace) -> int:
    gpu = torch.cuda.is_available()
    size = _batch_size() if gpu else 32
    with limited_cores(args.cores):
        workers = min(Limits.read().cores, _MOST_WORKERS)
        print(f'{NETWORKS[args.recipe] if gpu else "A tiny model"}, batch {size}.')
        if not peers.has_dali():
            print('DALI is not installed: pip install -r requirements/peers.txt')
        routes = training_routes(args.recipe, args.scratch / 'photos', size, workers, tiny=not gpu)
        routes.pop(CACHED, None)  # a few hundred images fit a cache, as a real dataset may not
        if ON_DEVICE in routes:
            routes[ON_DEVICE] = routes.pop(ON_DEVICE).with_options(cache=False)

        def speed(name: str) -> Speed:
            return speeds({name: routes[name]}, 'train', 16 if gpu else 8, rounds=1)[name]

        return _time(args, {name: partial(speed, name) for name in routes})


def example(args: argparse.Namespace) -> int:
    gpu = torch.cuda.is_available()
    size = _batch_size() if gpu else 32
    with limited_cores(min(args.cores, Limits.read().cores)):
        workers = Limits.read().cores
        print(f'{"ResNet-50" if gpu else "A tiny model"}, batch {size}, {workers} core(s).')
        return _time(args, example_routes(args.scratch / 'photos', size, workers, 16 if gpu else 8))


def _time(args: argparse.Namespace, routes: Mapping[str, Callable[[], Speed]]) -> int:
    """Each route's speed is stored as soon as it is known. One that fails does not end the rest."""
    failed, found = False, _stored(args, 'speeds')
    for name, route in routes.items():
        try:
            speed = route()
            found.setdefault(args.title, {})[name] = speed._asdict()
            _store(args, 'speeds', found)
        except Exception:
            print(f'The route "{name}" has failed:\n{traceback.format_exc()}')
            failed = True
        gc.collect()
        torch.cuda.empty_cache()  # DALI and the decoder allocate outside torch
    return int(failed)


def _batch_size() -> int:
    """Swin-T under AMP needs roughly 20 GiB for a batch of 256."""
    gibibytes = torch.cuda.get_device_properties(0).total_memory / 2**30
    return 256 if gibibytes > 35 else 128 if gibibytes > 15 else 32


def plot(args: argparse.Namespace) -> int:
    rates = {
        title: {route: Speed(**fields) for route, fields in table.items()}
        for title, table in _stored(args, 'speeds').items()
    }
    if not rates:
        print('No benchmark has given a figure.')
        return MISSING_STATUS
    report.plot(rates, {}, args.out, columns=2)
    return 0


def _stored(args: argparse.Namespace, name: str) -> dict:
    path = args.scratch / f'{name}.json'
    return json.loads(path.read_text()) if path.exists() else {}


def _store(args: argparse.Namespace, name: str, value: Any) -> None:
    """The process may be killed at any moment, so the file is replaced whole."""
    draft = args.scratch / f'{name}.draft'
    draft.write_text(json.dumps(value))
    draft.replace(draft.with_suffix('.json'))


def _said(*command: str) -> str:
    """The first line that a program prints, if it is installed and has anything to say."""
    if not which(command[0]):
        return ''
    return subprocess.run(command, capture_output=True, text=True).stdout.partition('\n')[0]


def main() -> int:
    jobs = {job.__name__: job for job in (versions, images, verify, train, example, plot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('scratch', type=Path)
    parser.add_argument('job', choices=jobs)
    for name, kind in dict(data=Path, out=Path, recipe=str, title=str, cores=int).items():
        parser.add_argument(f'--{name}', type=kind)
    args = parser.parse_args()
    return jobs[args.job](args)


if __name__ == '__main__':
    sys.exit(main())
