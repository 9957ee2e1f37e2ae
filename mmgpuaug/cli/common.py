"""What the commands share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mmengine import Config, DictAction

from .. import compat
from ..engine import GpuAugRunner, offload
from ..engine.config_tree import add_our_import, detached
from ..errors import UsageError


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
    if Path(path).suffix not in ('.py', '.yaml', '.yml', '.json'):
        raise UsageError(f'{path} is no config: its name must end in .py, .yaml, .yml or .json.')
    return Config.fromfile(path)


def load_config(args: argparse.Namespace) -> Config:
    cfg = detached(read_config(args.config))
    cfg.merge_from_dict(args.cfg_options or {})
    return cfg


def run_stock_tool(name: str, arguments: Sequence[str]) -> None:
    """Run mmpretrain's own script, with our runner in the config that it has put together."""
    tool: Any = compat.stock_tool(name)
    merge_args = tool.merge_args

    def with_our_runner(cfg: Config, args: argparse.Namespace) -> Config:
        cfg = merge_args(cfg, args)
        given = cfg.get('runner_type', 'Runner')
        if getattr(given, '__name__', given) in ('Runner', GpuAugRunner.__name__):
            cfg.runner_type = GpuAugRunner.__name__
            add_our_import(cfg)  # so that the stock tools can run the dumped config too
            return cfg
        return offload(cfg)  # the config has a runner of its own

    tool.merge_args, tool.Config = with_our_runner, SimpleNamespace(fromfile=read_config)
    with compat.replaced(sys, 'argv', [f'mmgpuaug {name}', *arguments]):
        tool.main()
