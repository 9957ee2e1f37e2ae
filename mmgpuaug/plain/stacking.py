"""Gives a collate function its samples. Stacking images does not read them, so any can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from ..compat import pytorch
from ..lazy.waiting import WaitingImage, all_made, made, stack_of


@dataclass
class _Joined:
    """What a ``__getitems__`` has given in place of a list. It goes for one sample."""

    batch: Any


def listed(fetched: Any) -> list:
    """A new list of samples, whatever the dataset has given for a batch."""
    return fetched.copy() if type(fetched) is list else [_Joined(fetched)]


def is_joined(samples: list) -> bool:
    return len(samples) == 1 and type(samples[0]) is _Joined


def unlisted(samples: list) -> Any:
    """What torch would give the collate function."""
    return samples[0].batch if is_joined(samples) else samples


def _collate(values: Sequence[Any], **options: Any) -> Any:
    stack = stack_of(values)
    return pytorch.collate_tensors(list(map(made, values)), **options) if stack is None else stack


def collated(collate: Callable[[list], Any], samples: Any) -> Any:
    """``collate(samples)``, in which ``default_collate`` makes no pixels."""
    with pytorch.collating_tensors_by(_collate):
        return collate(samples)


# torch refuses a PIL image, and its error is to name that class.
pytorch.teach_default_collate(WaitingImage, lambda values, **_: default_collate(all_made(values)))
