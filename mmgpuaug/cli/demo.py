"""Run the main job on generated fundus-like images: train a UNet, then classify its crops."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..demo.run import run_demo


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser('python -m mmgpuaug demo', description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'))
    run_demo(parser.parse_args(arguments).work_dir.resolve())
