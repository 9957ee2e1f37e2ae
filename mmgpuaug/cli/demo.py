"""Run the main job on generated fundus-like images: train a UNet, then classify its crops."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from ..demo.images import CLASSES
from ..demo.run import run_demo
from ..kernels.select import COMPILING, may_compile
from .browse import sheet_rows
from .pictures import contact_sheet


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser('python -m mmgpuaug demo', description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'))
    work_dir = parser.parse_args(arguments).work_dir.resolve()
    if torch.cuda.is_available() and may_compile(torch.device('cuda')):
        print(f'The first training begins by {COMPILING}')
    whole, cropped, cfg = run_demo(work_dir)
    cfg.dump(work_dir / 'crop_config.py')
    contact_sheet([row[:3] for row in sheet_rows(cfg, 'val', 3)], work_dir / 'crops.png')
    print(
        f'\nAccuracy without the crop: {whole:.1f}% (chance is {100 / len(CLASSES):.1f}%)\n'
        f'Accuracy with the crop:    {cropped:.1f}%\n'
        f'Source, mask and crop:     {work_dir / "crops.png"}\n'
        f'A config to start from:    {work_dir / "crop_config.py"}'
    )
