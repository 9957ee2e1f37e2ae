"""Runs the Python examples of the README and the docs, and follows their links."""

import csv
import os
import re
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine import Config
from mmpretrain.registry import TRANSFORMS as STOCK_TRANSFORMS
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mmgpuaug
from mmgpuaug import offload
from mmgpuaug.cli import COMMANDS, main
from mmgpuaug.demo.networks import DemoUNet
from mmgpuaug.engine.options import Options
from mmgpuaug.plain.finishing import Rows
from mmgpuaug.registry import TRANSFORMS

from .conftest import ROOT
from .support import build, flower_config, photo_paths

PAGES = [ROOT / 'README.md', ROOT / 'CHANGELOG.md', *sorted((ROOT / 'docs').glob('*.md'))]
EXAMPLES = {
    f'{page.stem}-{number}': code
    for page in PAGES
    if page.stem != 'mmseg-mmdet'  # `make test-zoos` runs those
    for number, code in enumerate(re.findall(r'(?s)```python\n(.*?)```', page.read_text()))
}
PLAIN = [name for name, code in EXAMPLES.items() if 'mmgpuaug.DataLoader' in code]

BOX = ('x0', 'y0', 'x1', 'y1')
MY_NETS = """
import torch
from mmgpuaug.demo.networks import DemoUNet as UNet
def Denoiser():
    return torch.nn.Conv2d(3, 3, 1)
"""


@pytest.fixture
def users_folder(data, tmp_path, monkeypatch):
    """What the docs tell a user to have."""
    for part in ('train', 'val'):
        for number, path in enumerate(photo_paths(data, 4, part)):
            (tmp_path / 'data' / part / 'ab'[number % 2]).mkdir(parents=True, exist_ok=True)
            (tmp_path / 'data' / part / 'ab'[number % 2] / path.name).symlink_to(path)
    first = next((tmp_path / 'data/train/a').iterdir())
    (tmp_path / 'data/labels.csv').write_text('image,label\n' + f'train/a/{first.name},dog\n' * 8)
    (tmp_path / 'photo.jpg').symlink_to(first)
    (tmp_path / 'my_nets.py').write_text(MY_NETS)
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), tmp_path / 'denoiser.pth')
    torch.save(DemoUNet().state_dict(), tmp_path / 'unet.pth')
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize('name', PLAIN)
def test_an_example_for_plain_pytorch(name, users_folder):
    """The README's one line is given a dataset, and the CPU for its card."""
    steps = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage()])
    names = dict(mmgpuaug=mmgpuaug, dataset=ImageFolder('data/train', steps))
    with mock.patch.object(Rows, 'tensor', autospec=True, side_effect=Rows.tensor) as finishing:
        exec(EXAMPLES[name].replace("device='cuda'", "device='cpu'"), names)
        list(names.get('loader', ()))
    assert finishing.called


@pytest.mark.parametrize('name', [name for name in EXAMPLES if name not in PLAIN])
def test_an_example(name, data, users_folder, monkeypatch):
    """One that names a file needs data or ranks that are not here, so it is only offloaded."""
    code, cfg = EXAMPLES[name], flower_config(data, users_folder, samples=(8, 4))
    if 'epoch_20.pth' in code:
        cfg.dump('my_config.py')
        trained = build(cfg)
        trained.train()
        trained.save_checkpoint('.', 'epoch_20.pth')
    if '_base_' in code or code.startswith('# unet.py'):
        cfg = Config.fromstring(code, '.py')
    else:
        names = {}
        monkeypatch.delitem(STOCK_TRANSFORMS.module_dict, 'MyCrop', raising=False)  # a test's own
        exec(code, names)
        for key in names.keys() & {
            'gpuaug',
            'custom_hooks',
            'data_preprocessor',
            'runner_type',
            'custom_imports',
        }:
            cfg[key] = names[key]
        if 'train_pipeline' in names:
            cfg.train_dataloader.dataset.pipeline = names['train_pipeline']
        if 'dataset' in names:
            steps = cfg.train_dataloader.dataset.pipeline
            cfg.train_dataloader.dataset = dict(names['dataset'], pipeline=steps)
    assert offload(cfg).train_dataloader.dataset.pipeline[-1].type == 'PackRawInputs'
    if not code.startswith('# '):
        runner = build(cfg, stock_runner='WorkerGuardHook' in code)
        runner.train()
        assert runner.iter == 1


@pytest.mark.slow
@pytest.mark.trained
def test_the_readmes_way_from_folders_to_predictions(data, tmp_path, monkeypatch):
    """The first six photographs train no network. The classes are the sides that discs are on."""
    with open(data / 'fundus/boxes.csv') as file:
        discs = {row['image'][7:]: [int(row[k]) for k in BOX] for row in csv.DictReader(file)}
    for number, (name, disc) in enumerate(discs.items()):
        side, mask = 'left' if disc[0] < 2000 else 'right', name.replace('.jpg', '.png')
        links = {f'data/{"val" if number < 6 else "train"}/{side}/{name}': f'images/{name}'}
        if number >= 6:
            links.update({f'seg/{path}': path for path in (f'images/{name}', f'masks/{mask}')})
        for link, path in links.items():
            (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / link).symlink_to(data / 'fundus' / path)
    monkeypatch.chdir(tmp_path)
    for code in (code for name, code in EXAMPLES.items() if name.startswith('README') and code[0] == '#'):  # fmt: skip
        (tmp_path / code.split()[1]).write_text(code.replace('max_epochs=20', 'max_epochs=1'))
    commands = re.findall(r'(?m)^python -m mmgpuaug ([^#\n]+)', PAGES[0].read_text())
    assert [main(line.replace('epoch_20', 'epoch_1').split()) for line in commands] == [0] * 6
    with open('out.csv') as file:
        crops = {os.path.basename(row['file']): [int(row[k]) for k in BOX] for row in csv.DictReader(file)}  # fmt: skip
    good = [n for n, c in crops.items() if c[2] - c[0] < 1400 and (np.subtract(discs[n], c) * (1, 1, -1, -1) >= 0).all()]  # fmt: skip
    print(f'{len(good)} of {len(crops)} crops are close round the whole disc')
    assert len(crops) == 6 and len(good) >= 3 and os.path.isfile('browse.png')


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r'(?m)^#+ (.+)', target.read_text())
                assert anchor in [
                    re.sub(r'[^\w -]', '', one.lower()).replace(' ', '-') for one in headings
                ], (
                    page.name,
                    anchor,
                )


def test_every_option_step_and_command_is_documented():
    for page, names in (
        ('options', [field.name for field in fields(Options)]),
        ('transforms', [name for name in TRANSFORMS.module_dict]),
        ('moving-a-config', COMMANDS),
    ):
        text = (ROOT / 'docs' / f'{page}.md').read_text()
        assert [name for name in names if f'`{name}`' not in text] == []
