"""Rewrites a config so that its pipelines run on the device."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine import Config

from .. import log
from ..errors import type_name
from ..lazy.record import Place, Row, format_rows
from . import config_tree
from .explicit_form import write_explicit
from .pipeline_configs import PipelineConfigs
from .rewrite import Rewrite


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
    log.info(f'where each step runs:\n{format_rows(rows)}')
    return result


def offload_with_report(typed: Config | Mapping) -> tuple[Config, list[Row]]:
    """:func:`offload`, with the rows of its table in place of the log."""
    rewrite = Rewrite(typed)
    cfg = rewrite.cfg
    rows = [row for feed in config_tree.feeds(cfg) for row in write_explicit(rewrite, feed)]
    if rewrite.hindrance:
        return cfg, rows
    rewrite.write_metrics()
    if any(row.runs != Place.WORKERS for row in rows):
        rewrite.write_preprocessor()
    hooks = list(cfg.get('custom_hooks') or ())
    networks = PipelineConfigs(rewrite.scope, {}).networks(list(rewrite.pipelines.values()))
    if networks and 'ModelCropHook' not in map(type_name, hooks):
        cfg.custom_hooks = [*hooks, dict(type='ModelCropHook')]
    config_tree.add_our_import(cfg)
    config_tree.add_our_import(cfg, rewrite.module)
    return cfg, rows
