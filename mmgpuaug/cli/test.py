"""The test.py of mmpretrain, mmseg or mmdet, on GpuAugRunner."""

from __future__ import annotations

from collections.abc import Sequence

from .common import run_stock_tool


def main(arguments: Sequence[str]) -> None:
    run_stock_tool('test', arguments)
