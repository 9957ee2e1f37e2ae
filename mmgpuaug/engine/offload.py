"""Rewrites a config so that its pipelines run on the device."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine import Config

from .. import log
from ..errors import type_name
from ..lazy.record import Place, Row, format_rows
from . import config_tree
from .deferred_form import DeferredForm
from .named_form import NamedForm
from .pipeline_configs import PipelineConfigs
from .rewrite import Rewrite


def offload(cfg: Config | Mapping) -> Config:
    """Write a config in the explicit form, whose pixels wait under the stock Runner too.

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
    cfg, form = rewrite.cfg, NamedForm if rewrite.library == 'mmpretrain' else DeferredForm
    rows = [row for feed in config_tree.feeds(cfg) for row in form(rewrite, feed).write()]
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
