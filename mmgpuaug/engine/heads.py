"""What a model's config says of its labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine import Config
from mmpretrain import models
from mmpretrain.registry import MODELS

from .. import log
from ..preprocessor.building import lookup
from . import config_tree

_INDEXING_LOSSES = (
    models.CrossEntropyLoss,
    models.LabelSmoothLoss,
    models.FocalLoss,
    models.AsymmetricLoss,
    models.SeesawLoss,
)
# What mmpretrain's dataset configs leave in the preprocessor. Without one-hot targets stock never
# reads it, so configs for other data rarely change it.
_LEFT_BY_BASES = (1000, 3997, 21841, 21842)
_LEFT_BY_SMALL_BASES = (10, 20, 100, 200)  # CIFAR, VOC and CUB, but people also mean these


def label_options(cfg: Config, preprocessor: Mapping) -> dict[str, Any]:
    """The preprocessor's ``num_classes`` and ``check_labels``, where the model settles them."""
    model, typed = config_tree.inner_model(cfg), preprocessor.get('num_classes')
    head = model.get('head')
    classes = head.get('num_classes') if isinstance(head, Mapping) else None
    if not isinstance(classes, int) or (typed and preprocessor.get('check_labels') is False):
        return {}
    if _takes_class_indices(model, cfg.get('default_scope')):
        return dict(num_classes=classes, check_labels=preprocessor.get('check_labels', True))
    # A loss of the user's own may want a column more or less than the head has outputs.
    may_have_small_base = cfg.get('dataset_type') not in (None, 'ImageNet')
    left_over = typed in _LEFT_BY_BASES or (may_have_small_base and typed in _LEFT_BY_SMALL_BASES)
    if classes < 2 or not (typed is None or (left_over and abs(typed - classes) > 1)):
        return {}
    if typed:
        log.info(
            f"data_preprocessor.num_classes {typed} -> {classes}, the head's, since it looks left "
            'over from a base config. check_labels=False beside it keeps it.'
        )
    return dict(num_classes=classes)


def _takes_class_indices(model: Mapping, scope: str | None) -> bool:
    """Whether only stock's code lies between a label and a loss that uses it as an index."""
    head = model['head']
    loss = head.get('loss') or dict(type='CrossEntropyLoss')
    kinds = [lookup(part, MODELS, scope) for part in (model, head, loss)]
    stock = all(getattr(kind, '__module__', '').startswith('mmpretrain.') for kind in kinds)
    one_logit = head['num_classes'] == 1 and isinstance(loss, Mapping) and loss.get('use_sigmoid')
    return stock and kinds[2] in _INDEXING_LOSSES and not one_logit
