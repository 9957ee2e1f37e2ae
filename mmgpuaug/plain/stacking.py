"""Stacking images does not read them, so any collate function can run while their pixels wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_collate

from ..compat import pytorch
from ..lazy.waiting import WaitingImage, all_made, made, stack_of


def _collate(values: Sequence[Any], **options: Any) -> Any:
    stack = stack_of(values)
    return pytorch.collate_tensors(list(map(made, values)), **options) if stack is None else stack


def collated(collate: Callable[[list], Any], samples: Any) -> Any:
    """``collate(samples)``, in which ``default_collate`` makes no pixels."""
    with pytorch.collating_tensors_by(_collate):
        return collate(samples)


# torch refuses a PIL image, and its error is to name that class.
pytorch.teach_default_collate(WaitingImage, lambda values, **_: default_collate(all_made(values)))
