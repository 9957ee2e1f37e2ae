"""What turns an image's pixels into the tensor that torchvision's or timm's steps have by now.

``ToTensor`` and ``Normalize`` change no stored pixel. So an image stays bytes until its batch is
finished on the device, in one pass.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torchvision import tv_tensors

from ..kernels import Execution, upload
from ..plan import Finish

Numbers = float | tuple[float, ...]  # one for all channels, or one for each


class Patch(NamedTuple):
    """An erased box. Its float32 ``values`` are the library's own, and broadcast to C x H x W."""

    top: int
    left: int
    height: int
    width: int
    values: np.ndarray

    def scaled(self, gain: Numbers, bias: Numbers) -> Patch:
        by, plus = (np.array(one, np.float32).reshape(-1, 1, 1) for one in (gain, bias))
        return self._replace(values=self.values * by + plus)

    def write(self, image: torch.Tensor, values: torch.Tensor) -> None:
        box = np.s_[:, self.top : self.top + self.height, self.left : self.left + self.width]
        if image.is_cpu and image.dtype == torch.float32:
            # torch would wake its threads, which then spin for longer than the batch has taken.
            image.numpy()[box] = values.numpy()
        else:
            image[box] = values


class TensorForm(NamedTuple):
    """The library's C x H x W tensor is ``pixel * gain + bias``, with the patches written on it.

    Attributes:
        gain, bias: A number for each channel, in the library's order, which is the reverse of ours.
        is_tv_image: Whether it is a ``tv_tensors.Image``.
    """

    dtype: torch.dtype
    gain: tuple[float, ...]
    bias: tuple[float, ...]
    patches: tuple[Patch, ...] = ()
    is_tv_image: bool = False

    @classmethod
    def of(cls, channels: int, dtype: torch.dtype = torch.uint8) -> TensorForm:
        """The pixels as they are."""
        return cls(dtype, (1.0,) * channels, (0.0,) * channels)

    @property
    def common(self) -> tuple:
        """What the images of one call of :func:`stacked` must agree in."""
        return self[:3]

    def scaled(self, gain: Numbers, bias: Numbers, dtype: torch.dtype) -> TensorForm:
        """After ``tensor * gain + bias``."""
        patches = tuple(one.scaled(gain, bias) for one in self.patches)
        gains, biases = _composed(self.gain, self.bias, gain, bias)
        return TensorForm(dtype, gains, biases, patches, self.is_tv_image)

    def erased(self, patch: Patch) -> TensorForm:
        return self._replace(patches=(*self.patches, patch))

    def make(self, pixels: np.ndarray) -> torch.Tensor:
        """From H x W x C pixels on the host."""
        planes = cv2.split(pixels)[::-1]
        if self.dtype != torch.uint8:
            planes = list(map(_scaled_plane, planes, self.gain, self.bias))
        image = torch.from_numpy(np.stack(planes)).to(self.dtype)
        for patch in self.patches:
            patch.write(image, torch.from_numpy(patch.values))
        return tv_tensors.Image(image) if self.is_tv_image else image


@functools.lru_cache(maxsize=64)
def _composed(gain: Numbers, bias: Numbers, by: Numbers, plus: Numbers) -> tuple[tuple, tuple]:
    return tuple(np.multiply(gain, by).tolist()), tuple((np.multiply(bias, by) + plus).tolist())


def _scaled_plane(plane: np.ndarray, gain: float, bias: float) -> np.ndarray:
    """A table from float64 gives just what ``ToTensor`` does, so ``x * 255`` is whole again."""
    if plane.dtype == np.uint8:
        return cv2.LUT(plane, (np.arange(256) * gain + bias).astype(np.float32))
    return plane * np.float32(gain) + np.float32(bias)


def stacked(execution: Execution, forms: Sequence[TensorForm]) -> torch.Tensor:
    """The library's N x C x H x W batch, of images that have one size and one ``common``."""
    dtype, gain, bias = forms[0].common
    if dtype == torch.uint8:
        batch = torch.stack(execution.dense().unbind(3)[::-1], dim=1)
    else:
        height, width = execution.images.sizes[0].tolist()
        op = Finish((height, width), gain, bias, dtype=dtype)
        batch = execution.finish(op, reverse_channels=True)
    patches = [(row, patch) for row, form in enumerate(forms) for patch in form.patches]
    if patches:
        joined = torch.from_numpy(np.concatenate([patch.values.ravel() for _, patch in patches]))
        parts = upload(joined, batch.device).split([patch.values.size for _, patch in patches])
        for (row, patch), values in zip(patches, parts, strict=True):
            patch.write(batch[row], values.view(patch.values.shape))
    return batch
