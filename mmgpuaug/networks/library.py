"""What only OpenMMLab can do for a network. ``bindings`` supplies it, where that is installed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import UsageError

_OTHERWISE = "Give an nn.Module, a function that returns one, or 'package.module:factory'."


class Library:
    """Its methods are those of plain PyTorch."""

    def registered_model(self, config: Mapping[str, Any]) -> Any:
        raise UsageError(f'model={config!r} is for the registries of OpenMMLab. {_OTHERWISE}')

    def configured_model(self, path: str) -> nn.Module:
        """It has the attributes ``model``, which takes the weights, and ``settings``."""
        raise UsageError(f'model={path!r} would be a config of OpenMMLab. {_OTHERWISE}')

    def allow_checkpoints(self) -> None:
        """Before each load: let torch's safe loader read the library's own checkpoints."""

    def download_checkpoint(self, address: str) -> Any:
        return torch.hub.load_state_dict_from_url(address, map_location='cpu', weights_only=True)

    def hook_dense_models(self) -> bool:
        """For a step that is being built: whether its pipeline is mmseg's or mmdet's."""
        return False


current = Library()
