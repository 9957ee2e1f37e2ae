"""What a model's config says of its labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmpretrain import models
from mmpretrain.registry import MODELS

from ..feed.steps import lookup

_INDEXING_LOSSES = (
    models.CrossEntropyLoss,
    models.LabelSmoothLoss,
    models.FocalLoss,
    models.AsymmetricLoss,
    models.SeesawLoss,
)
# What mmpretrain's dataset configs leave in the preprocessor. Without one-hot targets stock never
# reads it, so configs for other data rarely change it.
_LEFT_BY_BASES = (10, 20, 100, 200, 1000, 3997, 21841, 21842)


def label_options(model: Mapping, typed: int | None, scope: str | None) -> dict[str, Any]:
    """The preprocessor's ``num_classes`` and ``check_labels``, where the model settles them."""
    head = model.get('head')
    classes = head.get('num_classes') if isinstance(head, Mapping) else None
    if not isinstance(classes, int):
        return {}
    if _takes_class_indices(model, scope):
        return dict(num_classes=classes, check_labels=True)
    # A loss of the user's own may want a column more or less than the head has outputs.
    left_over = typed is None or (typed in _LEFT_BY_BASES and abs(typed - classes) > 1)
    return dict(num_classes=classes) if left_over and classes > 1 else {}


def _takes_class_indices(model: Mapping, scope: str | None) -> bool:
    """Whether only stock's code lies between a label and a loss that uses it as an index."""
    head = model['head']
    loss = head.get('loss') or dict(type='CrossEntropyLoss')
    kinds = [lookup(part, MODELS, scope) for part in (model, head, loss)]
    stock = all(getattr(kind, '__module__', '').startswith('mmpretrain.') for kind in kinds)
    one_logit = head['num_classes'] == 1 and isinstance(loss, Mapping) and loss.get('use_sigmoid')
    return stock and kinds[2] in _INDEXING_LOSSES and not one_logit
