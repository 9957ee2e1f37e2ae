"""The private names that we need of torchvision and Pillow, and of torch for their images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torchvision.transforms._presets import ImageClassification
from torchvision.transforms.autoaugment import _apply_op
from torchvision.transforms.functional import (
    _compute_resized_output_size,
    _get_inverse_affine_matrix,
    _interpolation_modes_from_int,
)

__all__ = ['ImageClassification', 'tree_flatten', 'tree_map', 'tree_unflatten']

resized_size = _compute_resized_output_size
inverse_affine_matrix = _get_inverse_affine_matrix
interpolation_from_int = _interpolation_modes_from_int
apply_augmentation = _apply_op


def tensor_without_data(cls: type, shape: Sequence[int], dtype: torch.dtype, error: str) -> Any:
    """A tensor of a subclass whose ``__torch_dispatch__`` serves every op on it.

    C code that goes straight to its memory raises ``error``, where it would read a null pointer.
    """
    host = torch.device('cpu')
    tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=host)
    torch._C._set_storage_access_error_msg(tensor, error)  # type: ignore[attr-defined]
    return tensor


def start_pillow_image(image: Image.Image, mode: str, size: tuple[int, ...]) -> None:
    """Give a subclass its mode and size before its pixels, as Pillow's file plugins do."""
    Image.Image.__init__(image)
    image._mode, image._size = mode, size  # type: ignore[assignment]


def members_of_sequential(attributes: dict) -> list:
    return list(attributes['_modules'].values())


def has_hooks(step: Any) -> bool:
    """Whether it is a module on which somebody has registered a forward hook."""
    members = step.__dict__
    return bool(members.get('_forward_hooks') or members.get('_forward_pre_hooks'))
