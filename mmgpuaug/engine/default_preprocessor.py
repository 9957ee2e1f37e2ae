"""Finds the preprocessor that a model chooses when its config names none."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from mmengine.model import BaseModel
from mmengine.registry import MODELS, DefaultScope

from ..compat.pytorch import replaced
from ..preprocessor.building import lookup
from . import config_tree


class Choice(NamedTuple):
    kind: type
    arguments: dict[str, Any]


class _Stop(BaseException):
    """Ends a model's constructor. It is no Exception, which that might catch."""


def chosen_preprocessor(
    model: Mapping, given: Mapping | None, scope: str | None, kinds: Collection[type]
) -> Choice | None:
    """Which of ``kinds`` the model builds when it is ``given`` that config, if any.

    Only the model's constructor knows. It is run as far as the preprocessor, or as far as
    ``BaseModel``'s own, which is before it can have a layer or a weight.
    """
    kind = lookup(model, MODELS, scope)
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):  # nothing would stop it
        return None
    found: list[Choice] = []
    start = BaseModel.__init__

    def note(preprocessor: Any, *args: Any, **kwargs: Any) -> None:
        if type(preprocessor) in kinds and not args:
            found.append(Choice(type(preprocessor), kwargs))
        raise _Stop

    def start_only(*args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        raise _Stop

    config = config_tree.detached(dict(model=model, given=given))
    if given is not None:
        config.model['data_preprocessor'] = config.given
    # A fault in the config shows when the runner builds the model.
    with contextlib.suppress(_Stop, Exception), contextlib.ExitStack() as stack:
        stack.enter_context(DefaultScope.overwrite_default_scope(scope))
        stack.enter_context(replaced(BaseModel, '__init__', start_only))
        for kind in kinds:
            stack.enter_context(replaced(kind, '__init__', note))
        MODELS.build(config.model)
    return found[0] if found else None
