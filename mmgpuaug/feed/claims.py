"""Ties masks, boxes and keypoints to their data samples while hooks have the batch.

In stock these targets are fields of a sample, so they go wherever a hook takes it. Ours are made by
the preprocessor. Until then a placeholder is in each field, and says whose target belongs there.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from mmengine.structures import BaseDataElement
from mmpretrain.structures import MultiTaskDataSample

from ..errors import UsageError
from ..targets import TARGET_KEYS
from .columns import set_columns

_MEND = "For stock's batches, set gpuaug = dict(offload=False)."


class Claim(NamedTuple):
    """Names one target of one image of a batch."""

    row: int
    key: str


class _NotMadeError(UsageError, AttributeError):
    """An AttributeError too, since a sample's ``to`` and ``cpu`` try ``hasattr`` on each field."""


class Placeholder:
    """Stands in a sample's field. It may be moved and copied, and any other use is an error."""

    def __init__(self, batch: str, claim: Claim) -> None:
        self._batch, self._claim = batch, claim

    def __repr__(self) -> str:
        return f'<{self._claim.key}, to be made by the data_preprocessor>'

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith('_'):
            raise AttributeError(name)
        raise _NotMadeError(*_not_made().args)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _not_made()


def _not_made() -> UsageError:
    return UsageError(
        'Masks, boxes and keypoints are made by the data_preprocessor, so a hook cannot use them '
        f'before it has run. Move pixels in a step of the pipeline, which they follow. {_MEND}'
    )


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _not_made()


_USES = 'getitem setitem len iter array eq ne lt le gt ge add sub mul truediv radd rsub rmul'
for _name in _USES.split():
    setattr(Placeholder, f'__{_name}__', _refuse)


@dataclass
class Claims:
    """The record of one batch's placeholders.

    Attributes:
        token: Sets them apart from those of other batches.
        first: If this is a part of the batch, the row at which it starts.
        given: By ``id``, each tensor that has taken a placeholder's place, and that placeholder. So
            a batch can go through the preprocessor again.
    """

    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    first: int = 0
    given: dict[int, tuple[Any, Placeholder]] = field(default_factory=dict)

    @classmethod
    def placed(cls, samples: Sequence[Any], extras: Sequence[dict | None]) -> Claims | None:
        """Put a placeholder on ``samples`` for each target in ``extras``, if there are any."""
        if not any(extras) or isinstance(samples[0], MultiTaskDataSample):  # its fields are tasks
            return None
        claims = cls()
        for row, (sample, own) in enumerate(zip(samples, extras, strict=True)):
            keys = [key for key in own or () if key in TARGET_KEYS]
            set_columns([sample], {k: [Placeholder(claims.token, Claim(row, k))] for k in keys}, {})
        return claims

    def part(self, start: int) -> Claims:
        """For the samples from ``start`` on."""
        return replace(self, first=self.first + start)

    def of(self, samples: Sequence[Any], count: int) -> list[dict[str, Claim]]:
        """For each sample, the fields that wait for a target of one of these ``count`` images."""
        claimed: list[dict[str, Claim]] = [{} for _ in samples]
        for sample, found in zip(samples, claimed, strict=True):
            for name, value in vars(sample).items():
                held = self.given[id(value)][1] if id(value) in self.given else value
                if isinstance(held, Placeholder):
                    row = held._claim.row - self.first
                    if held._batch != self.token or not 0 <= row < count:
                        raise UsageError(
                            f'A hook has brought in a data sample from another batch, and its '
                            f'{name} cannot follow it. {_MEND}'
                        )
                    found[name] = Claim(row, held._claim.key)
        return claimed

    def note_given(self, claimed: Sequence[Mapping[str, Claim]], targets: Sequence[dict]) -> None:
        """These ``targets`` now stand where the placeholders stood."""
        for claims, found in zip(claimed, targets, strict=True):
            for name, (row, key) in claims.items():
                placeholder = Placeholder(self.token, Claim(row + self.first, key))
                self.given[id(found[name])] = found[name], placeholder


def require_unchanged(
    claimed: Sequence[Mapping[str, Claim]], targets: Sequence[dict], any_order: bool
) -> None:
    """Steps that are still to come can only move the targets that the batch came with."""
    own = [{key: Claim(row, key) for key in found} for row, found in enumerate(targets)]
    now, before = ([sorted(one.items()) for one in group] for group in (claimed, own))
    if (sorted(now) != sorted(before)) if any_order else (now != before):
        raise UsageError(
            "A hook has changed the batch's data samples, but their masks, boxes or keypoints must "
            f'still follow a step or a batch augment in the data_preprocessor. {_MEND}'
        )


def require_no_placeholders(samples: Iterable[Any]) -> None:
    """For samples whose inputs are plain tensors, from which no target can be made."""
    for sample in samples:
        for name, value in vars(sample).items() if isinstance(sample, BaseDataElement) else ():
            if isinstance(value, Placeholder):
                raise UsageError(
                    f"A hook has replaced data_batch['inputs'], or changed their number, size or "
                    f"dtype, and the samples' {name} cannot be made without them. Edit them in "
                    f'place: inputs[:] = new. {_MEND}'
                )
