"""Runs the Python examples of the README and the docs, and follows their links."""

import os
import re
from dataclasses import fields

import pytest
import torch
from mmengine import Config

from mmgpuaug import offload
from mmgpuaug.cli import COMMANDS, main
from mmgpuaug.demo.networks import DemoUNet
from mmgpuaug.engine.options import Options
from mmgpuaug.registry import TRANSFORMS

from .conftest import ROOT
from .support import build, flower_config, photo_paths

PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]
EXAMPLES = {
    f'{page.stem}-{number}': code
    for page in PAGES
    for number, code in enumerate(re.findall(r'(?s)```python\n(.*?)```', page.read_text()))
}


@pytest.fixture
def users_folder(data, tmp_path, monkeypatch):
    """What the docs tell a user to have."""
    for part in ('train', 'val'):
        for number, path in enumerate(photo_paths(data, 4, part)):
            (tmp_path / 'data' / part / 'ab'[number % 2]).mkdir(parents=True, exist_ok=True)
            (tmp_path / 'data' / part / 'ab'[number % 2] / path.name).symlink_to(path)
    (tmp_path / 'my_nets.py').write_text('from mmgpuaug.demo.networks import DemoUNet as UNet')
    torch.save(DemoUNet().state_dict(), tmp_path / 'unet.pth')
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize('name', EXAMPLES)
def test_an_example(name, data, users_folder):
    """One that names a file needs data or ranks that are not here, so it is only offloaded."""
    code, cfg = EXAMPLES[name], flower_config(data, users_folder, samples=(8, 4))
    if '_base_' in code:
        cfg = Config.fromstring(code, '.py')
    else:
        names = {}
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
    assert offload(cfg).train_dataloader.dataset.pipeline[-1].type == 'PackRawInputs'
    if not code.startswith('# '):
        runner = build(cfg, stock_runner='WorkerGuardHook' in code)
        runner.train()
        assert runner.iter == 1


@pytest.mark.slow
def test_the_readmes_commands_on_a_users_folder(users_folder):
    code = next(code for code in EXAMPLES.values() if code.startswith('# my_config.py'))
    (users_folder / 'my_config.py').write_text(code.replace('max_epochs=20', 'max_epochs=1'))
    commands = re.findall(r'(?m)^python -m mmgpuaug ([^#\n]+)', PAGES[0].read_text())
    assert [main(line.replace('epoch_20', 'epoch_1').split()) for line in commands] == [0] * 4
    assert os.path.isfile('browse.png')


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


def test_every_option_twin_and_command_is_documented():
    for page, names in (
        ('options', [field.name for field in fields(Options)]),
        ('transforms', [name for name in TRANSFORMS.module_dict]),
        ('moving-a-config', COMMANDS),
    ):
        text = (ROOT / 'docs' / f'{page}.md').read_text()
        assert [name for name in names if f'`{name}`' not in text] == []
