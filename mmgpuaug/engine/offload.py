"""Rewrites a config so that its pipelines run on the device."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine import Config

from .. import log
from ..feed.split import Row, format_report
from . import config_tree
from .rewrite import Rewrite
from .zoo_rewrite import ZooRewrite


def offload(cfg: Config | Mapping) -> Config:
    """Move the longest supported tail of each pipeline into a ``GpuDataPreprocessor``.

    ``cfg`` is not changed. The result is an ordinary config with the same meaning, and offloading
    it again changes nothing. One table is logged: what moved, what stayed, and why.

    Example:
        >>> typed = Config.fromstring("_base_ = 'mmpretrain::resnet/resnet50_8xb32_in1k.py'", '.py')
        >>> cfg = offload(typed)
        >>> list(cfg.data_preprocessor.pipelines)
        ['train', 'test']
    """
    result, rows = offload_with_report(cfg)
    log.info(f'where each step runs:\n{format_report(rows)}')
    return result


def offload_with_report(
    cfg: Config | Mapping, for_runner: bool = False
) -> tuple[Config, list[Row]]:
    """:func:`offload`, with the rows of its table in place of the log."""
    rewrite = rewrite_of(cfg, for_runner)
    rewrite.run()
    if rewrite.faults:
        raise next(iter(rewrite.faults.values()))
    return rewrite.cfg, rewrite.rows


def rewrite_of(cfg: Config | Mapping, for_runner: bool) -> Rewrite:
    """What rewrites a copy of ``cfg``. It has not run yet."""
    cfg = config_tree.detached(cfg)
    return (Rewrite if config_tree.library_of(cfg) == 'mmpretrain' else ZooRewrite)(cfg, for_runner)
