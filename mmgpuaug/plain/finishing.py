"""Turns what the loader has received into the user's batch, on their device."""

from __future__ import annotations

from typing import Any

import torch

from ..loader import LoaderOptions
from .structure import mapped


def finished(batch: Any, options: LoaderOptions) -> Any:
    def moved(leaf: Any) -> Any:
        return leaf.to(options.device) if isinstance(leaf, torch.Tensor) else leaf

    return mapped(moved, batch)
