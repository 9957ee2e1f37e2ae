"""torchvision's functions that change an image's type or range, and its erasing.

Most change only the image's TensorForm, so its pixels stay bytes. See ``functional``.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..lazy import Declined, LazyImage, Patch, TensorForm, ops

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def require(holds: Any, why: str = 'its arguments have no kernel') -> None:
    if not holds:
        raise Declined(why)


def unpatched(image: LazyImage) -> LazyImage:
    """Patches are written last, so no op can follow one."""
    require(image.tensor is None or not image.tensor.patches, 'it stands after RandomErasing')
    return image


def stored_fill(image: LazyImage, fill: Any) -> tuple:
    """The pixel of ours that comes out as the library's ``fill``."""
    values, form = np.ravel(0 if fill is None else fill).astype(float), image.tensor
    require(len(values) in (1, image.pixel.channels))
    if form is None or form.dtype == torch.uint8:
        values = np.trunc(values)
    else:
        values = (values - form.bias) / form.gain
    if image.pixel.is_plain:
        is_byte = np.abs(values - values.round().clip(0, 255)).max() < 1e-3
        require(is_byte, 'its fill is none of the 256 levels of the image')
    return ops.fill_value(image.pixel, values[::-1])


def _form(image: LazyImage) -> TensorForm:
    require(image.tensor is not None)
    return image.tensor  # type: ignore[return-value]


def as_tensor(image: LazyImage, like: LazyImage | None = None) -> LazyImage:
    """Its bytes as a tensor, of the class that ``like`` has."""
    is_tv_image = like is not None and _form(like).is_tv_image
    form = TensorForm.of(image.pixel.channels)._replace(is_tv_image=is_tv_image)
    return image.but(tensor=form, pillow=None)


def pil_to_tensor(image: LazyImage) -> LazyImage:
    require(image.tensor is None)
    return as_tensor(image)


def to_tensor(image: LazyImage) -> LazyImage:
    require(image.tensor is None)
    return image.but(
        tensor=_unit_form(image.pixel.channels, torch.get_default_dtype()), pillow=None
    )


@functools.cache
def _unit_form(channels: int, dtype: torch.dtype) -> TensorForm:
    """Bytes as floats from 0 to 1."""
    require(dtype in _FLOATS, f'it makes {dtype} images')
    return TensorForm.of(channels).scaled(1 / 255, 0, dtype)


def to_image(image: LazyImage) -> LazyImage:
    image = as_tensor(image) if image.tensor is None else image
    return image.but(tensor=_form(image)._replace(is_tv_image=True))


def to_pure_tensor(image: LazyImage) -> LazyImage:
    form = image.tensor
    return (
        image.but(tensor=form._replace(is_tv_image=False)) if form and form.is_tv_image else image
    )


def to_pil_image(image: LazyImage, mode: str | None = None) -> LazyImage:
    is_rgb = image.pixel.channels == 3
    require(mode in (None, 'RGB' if is_rgb else 'L'), f'it makes an image of mode {mode}')
    image = convert_image_dtype(unpatched(image), torch.uint8)
    return image.but(tensor=None, pillow=is_rgb, flat=not is_rgb, info={})


def convert_image_dtype(image: LazyImage, dtype: torch.dtype = torch.float32) -> LazyImage:
    return to_dtype(image, dtype, scale=True)


def to_dtype(
    image: LazyImage, dtype: torch.dtype = torch.float32, scale: bool = False
) -> LazyImage:
    form = _form(image)
    if dtype == form.dtype:
        return image
    require(form.dtype in (torch.uint8, torch.float32), 'its image has lost precision already')
    if dtype == torch.uint8:  # floats that are still the bytes can be those again
        bytes_of = TensorForm.of(image.pixel.channels).scaled(
            1 / 255 if scale else 1, 0, form.dtype
        )
        require(image.pixel.is_plain and form.common == bytes_of.common, 'it makes bytes of floats')
        return as_tensor(unpatched(image), like=image)
    if dtype not in _FLOATS:
        raise Declined(f'it makes {dtype} images')
    gain = 1 / 255 if scale and form.dtype == torch.uint8 else 1
    return image.but(tensor=form.scaled(gain, 0, dtype))


def normalize(image: LazyImage, mean: Any, std: Any, inplace: bool = False) -> LazyImage:
    form = _form(image)
    require(form.dtype != torch.uint8)
    gain, bias = _normalising(_numbers(mean), _numbers(std), image.pixel.channels)
    return image.but(tensor=form.scaled(gain, bias, form.dtype))


def _numbers(values: Any) -> tuple[float, ...]:
    values = values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values
    try:
        return tuple(map(float, values)) if isinstance(values, list | tuple) else (float(values),)
    except (TypeError, ValueError):
        raise Declined('it has a mean or a deviation for each pixel') from None


@functools.lru_cache(maxsize=64)
def _normalising(mean: tuple, std: tuple, channels: int) -> tuple[tuple, tuple]:
    require({len(mean), len(std)} <= {1, channels} and all(std))
    return tuple(np.divide(1, std).tolist()), tuple((-np.divide(mean, std)).tolist())


def erase(
    image: LazyImage, i: int, j: int, h: int, w: int, v: torch.Tensor, inplace: bool = False
) -> LazyImage:
    if getattr(v, 'lazy', None) is image or not (h and w):  # it has found no box that fits
        return image
    form = image.tensor
    if v.shape[1:] == (1, 1) and not (form and form.patches):
        try:  # after an op, more can follow
            return image.then(ops.paint, (stored_fill(image, v.numpy()),), (i, j), (h, w))
        except Declined:
            pass
    require(form is not None and form.dtype != torch.uint8, 'it paints floats on bytes')
    return image.but(tensor=_form(image).erased(Patch(i, j, h, w, v.float().numpy())))


FUNCTIONS = {
    function.__name__: function
    for function in (
        pil_to_tensor, to_tensor, to_image, to_pil_image, convert_image_dtype, to_dtype, normalize,
        erase,
    )
}  # fmt: skip
