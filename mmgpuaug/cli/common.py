"""What the commands share."""

from __future__ import annotations

import argparse
import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mmengine import Config, DictAction
from mmengine.runner import Runner
from mmpretrain.registry import RUNNERS

from ..compat import openmmlab, pytorch
from ..compat.config_files import read_config_file
from ..engine import GpuAugRunner, offload
from ..engine.config_tree import add_our_import, detached, library_of
from ..errors import UsageError
from ..guards.parts import device_of, preprocessor_of
from ..kernels import select_kernels
from ..kernels.select import COMPILING, may_compile

CONFIG_ENDINGS = ('.py', '.yaml', '.yml', '.json')


def config_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f'python -m mmgpuaug {command}', description=description)
    parser.add_argument('config', help='a config file: Python, YAML or JSON')
    parser.add_argument(
        '--cfg-options', nargs='+', action=DictAction, help='override settings, as key=value'
    )
    return parser


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a positive whole number')
    return int(text)


def read_config(path: str) -> Config:
    if not Path(path).is_file():
        raise UsageError(f'The config {path} is no file.')
    # So that custom_imports finds the user's modules in the working folder, or beside the config.
    sys.path += [one for one in ('', str(Path(path).resolve().parent)) if one not in sys.path]
    if Path(path).suffix not in CONFIG_ENDINGS:
        raise UsageError(f'{path} is no config: its name must end in .py, .yaml, .yml or .json.')
    cfg = read_config_file(path)
    if 'model' not in cfg:
        problem = f'has no model, only {list(cfg)[:8]}' if cfg else 'is empty'
        raise UsageError(f'The config {path} {problem}. Give it a model, or a _base_ with one.')
    return cfg


def load_config(args: argparse.Namespace) -> Config:
    cfg = detached(read_config(args.config))
    cfg.merge_from_dict(args.cfg_options or {})
    return cfg


def kernels_line(runner: Any) -> str:
    """Says where the runner's pixels are made, and by which kernel set."""
    asked = getattr(preprocessor_of(runner), 'kernels', 'auto')
    device = device_of(runner)
    if asked != 'reference' and may_compile(device):  # the commands do not show the log
        print(f'Now {COMPILING}', file=sys.stderr)
    return f'On {device}, with {type(select_kernels(asked, device)).__name__}.'


def run_stock_tool(name: str, arguments: Sequence[str]) -> None:
    """Run the config's library's own script, with our runner in the config that it makes."""
    given = _config_among(arguments)
    read = functools.cache(read_config)
    tool: Any = openmmlab.stock_tool(name, library_of(read(given)) if given else 'mmpretrain')
    tool.Config = SimpleNamespace(fromfile=read)
    tool.Runner = tool.RUNNERS = SimpleNamespace(from_cfg=_our_runner, build=_our_runner)
    with pytorch.replaced(sys, 'argv', [f'mmgpuaug {name}', *arguments]):
        tool.main()


def _config_among(arguments: Sequence[str]) -> str | None:
    """Only the script can parse its flags. An earlier run may have left a file that one names."""
    files = [
        (before.startswith('-'), not one.endswith('.py'), one)
        for before, one in itertools.pairwise(['', *arguments])
        if one.endswith(CONFIG_ENDINGS) and Path(one).is_file()
    ]
    return min(files)[-1] if files else None


def _our_runner(cfg: Config) -> Any:
    given = cfg.get('runner_type', Runner)
    kind = RUNNERS.get(given) if isinstance(given, str) else given
    if kind is Runner:
        cfg.runner_type = GpuAugRunner.__name__
    elif not (isinstance(kind, type) and issubclass(kind, GpuAugRunner)):
        return RUNNERS.build(offload(cfg))  # the config has a runner of its own
    add_our_import(cfg)  # so that the stock tools can run the dumped config too
    return RUNNERS.build(cfg)
