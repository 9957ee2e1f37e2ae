"""A lazy image as a PIL image or a tensor, for code that is handed no dict.

Unlike an array, both classes let a subclass make its pixels when they are first touched. So these
stand-ins do for a dataset of plain PyTorch's what the LazyDict does for OpenMMLab's.
"""

from __future__ import annotations

import contextlib
import io
import math
import weakref
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ..compat import vision
from ..files import EncodedImage, is_packable
from .bases import Source
from .forms import TensorForm
from .image import LazyImage
from .run import Run, active_run
from .stacks import Joining, Stack
from .values import Lazy

LIFTABLE = 'an RGB or grey PIL image, or such a tensor of uint8 or float32 on the CPU'
_NO_MEMORY = (
    "C code has asked for the memory of a transform's result whose pixels are not made yet. Give "
    "it the tensor's clone()"
)
# What a tensor can tell with no pixels.
_ABOUT = frozenset(
    getattr(torch.Tensor, name) for name in ('__len__', 'size', 'dim', 'numel', 'is_floating_point')
)
_IDLE_ON_FLOATS = frozenset({torch.Tensor.float, torch.Tensor.contiguous, torch.Tensor.cpu})
# Pixels. To plan one such image alone takes longer than the library takes over all its steps.
SMALL = 96 * 96
_FIRST_AXIS: tuple = (None, {}, {'dim': 0})


class WaitingImage(Image.Image):
    """Once it is read it is a plain ``Image.Image``, as a file's image is once it is loaded."""

    def __init__(self, lazy: LazyImage) -> None:
        vision.start_pillow_image(self, 'L' if lazy.flat else 'RGB', lazy.size[::-1])
        del self.info
        self.lazy = lazy
        hand_out(self, active_run())

    def __getattr__(self, name: str) -> Any:
        """``info`` holds the file's EXIF, by which a step of the user's may turn the image."""
        if name != 'info':
            raise AttributeError(name)
        self.info = dict(_info_of(self.lazy))
        return self.info

    def made(self) -> Image.Image:
        _note_read(self.lazy)
        image = self.lazy.make()
        image.info = self.info
        del self.lazy
        # What its user has set stays. Pillow's own attributes are the made image's.
        vars(self).update(vars(image))
        self.__class__ = Image.Image  # type: ignore[assignment]
        return self

    def load(self) -> Any:
        return self.made().load()

    @property
    def im(self) -> Any:
        return self.made().im

    @im.setter
    def im(self, core: Any) -> None:
        if core is not None:
            self.made().im = core

    def copy(self) -> Image.Image:
        return WaitingImage(self.lazy.but(info=vars(self).get('info', self.lazy.info)))

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if mode in (None, self.mode) and not (args or kwargs):
            return self.copy()
        return self.made().convert(mode, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self.made() == made(other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.made().__reduce_ex__(protocol)


def _note_read(image: LazyImage) -> None:
    """A file has its decoding to gain by waiting, so only an image from memory counts."""
    run, base = active_run(), image.base
    is_lifted = type(base) is Source and not isinstance(base.loaded.image, EncodedImage)
    if run is not None and is_lifted and max(map(math.prod, image.sizes())) <= SMALL:
        run.reads_small_images = True


def _info_of(image: LazyImage) -> dict:
    file = image.base.loaded.image if type(image.base) is Source else None
    if image.info is None and isinstance(file, EncodedImage):
        return Image.open(io.BytesIO(file.data)).info
    return image.info or {}


class WaitingTensor(torch.Tensor):
    """Whatever is done with it is done with the library's tensor, which is made then, and kept.

    Attributes:
        lazy: A LazyImage, a stack of them, or the result of a sample that has paused, whose shape
            is not known yet.
        known: Its shape and dtype.
    """

    lazy: Lazy
    known: tuple[torch.Size, torch.dtype]

    def __new__(
        cls, lazy: Lazy, shape: tuple[int, ...] = (0,), dtype: torch.dtype = torch.float32
    ) -> WaitingTensor:
        if type(lazy) is LazyImage and lazy.tensor is not None:
            shape, dtype = (lazy.pixel.channels, *lazy.size), lazy.tensor.dtype
        tensor = vision.tensor_without_data(cls, shape, dtype, _NO_MEMORY)
        tensor.lazy, tensor.known = lazy, (torch.Size(shape), dtype)
        hand_out(tensor, active_run())
        return tensor

    def made(self) -> torch.Tensor:
        if (image := lazy_of(self)) is not None:
            _note_read(image)
        return self.lazy.value()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.known[0] if waiting_in(self) else self.made().shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.known[1] if waiting_in(self) else self.made().dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device('cpu') if waiting_in(self) else self.made().device

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ABOUT and waiting_in(args[0]):
            shape, dtype = args[0].known
            return func(torch.empty(shape, dtype=dtype, device='meta'), *args[1:], **kwargs or {})
        is_idle = func in _IDLE_ON_FLOATS and len(args) == 1 and not kwargs and cls is WaitingTensor
        if is_idle and waiting_in(args[0]) and args[0].dtype == torch.float32:
            return args[0]
        if func is torch.stack and args and args[1:] in ((), (0,)) and kwargs in _FIRST_AXIS:
            stack = stack_of(args[0])
            if stack is not None:
                return stack
        return func(*all_made(args), **all_made(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the callers that pass ``__torch_function__`` by, such as TorchScript."""
        return func(*all_made(args), **all_made(kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        return self.made().as_subclass(cls)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        image = lazy_of(self)
        return self.made().clone() if image is None else type(self)(image.but())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.made().__reduce_ex__(protocol)


class WaitingTVImage(WaitingTensor, tv_tensors.Image):  # type: ignore[misc]
    """Stands for a ``tv_tensors.Image``."""

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: Any, **_: Any) -> torch.Tensor:
        """``tv_tensors.wrap`` asks the class of ``like``."""
        return tensor.as_subclass(tv_tensors.Image)


STANDS_FOR: dict[type, type] = {
    WaitingImage: Image.Image,
    WaitingTensor: torch.Tensor,
    WaitingTVImage: tv_tensors.Image,
}


def waiting(image: LazyImage) -> Any:
    """The stand-in for an image whose ``pillow`` or ``tensor`` is set."""
    if image.tensor is None:
        return WaitingImage(image)
    return (WaitingTVImage if image.tensor.is_tv_image else WaitingTensor)(image)


def lazy_of(value: Any) -> LazyImage | None:
    """That of a stand-in which nobody has read."""
    image = value.lazy if type(value) in STANDS_FOR else None
    return image if type(image) is LazyImage and image.made is None else None


def waiting_in(value: Any) -> list[LazyImage]:
    """The images of a tensor or a stack that nobody has read. Any other value has none."""
    if not isinstance(value, WaitingTensor) or value.lazy.made is not None:
        return []
    if type(value.lazy) is Stack:
        return value.lazy.images
    return [value.lazy] if type(value.lazy) is LazyImage else []


def stack_of(values: Sequence[Any]) -> WaitingTensor | None:
    """None unless some are waiting, one launch can finish those, and the others are like them."""
    inside = [[] if _is_partly_made(one) else waiting_in(one) for one in values]
    members = [(one, own[0]) for one, own in zip(values, inside, strict=True) if own]
    if len({(one.known, first.pixel, first.tensor.common) for one, first in members}) != 1:  # type: ignore[union-attr]
        return None
    shape, dtype = kind = members[0][0].known
    others = {row: made(values[row]) for row, own in enumerate(inside) if not own}
    if not all(_is_ordinary(one) and (one.shape, one.dtype) == kind for one in others.values()):
        return None
    joining = Joining(shape, list(others), torch.stack(list(others.values())) if others else None)
    images = [image for own in inside for image in own]
    return WaitingTensor(Stack(images, joining), (len(values), *shape), dtype)


def _is_partly_made(value: Any) -> bool:
    stack = value.lazy if type(value) is WaitingTensor else None
    return type(stack) is Stack and stack.joining.finished is not None


def _is_ordinary(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, tv_tensors.Image)
    return is_tensor and value.is_cpu and not value.requires_grad


def made(value: Any) -> Any:
    """What a stand-in stands for. Any other value stays as it is."""
    return value.made() if type(value) in STANDS_FOR else value


def all_made(values: Any) -> Any:
    """The same structure, with no stand-in."""
    return vision.tree_map(made, values)


def hand_out(value: Any, run: Run | None) -> None:
    """Let the run know of a stand-in."""
    if run is not None:
        run.stand_ins.append(weakref.ref(value))


def make_kept(run: Run) -> None:
    """Turn each stand-in of the run that somebody still holds into what it stands for.

    In a dataset's own cache it would hold its whole source, and be made anew in each epoch. Inside
    an object of the user's class it would reach the training loop.
    """
    kept = [reference() for reference in run.stand_ins]
    run.stand_ins.clear()
    for one in kept:
        if type(one) is WaitingImage:
            one.made()
        elif isinstance(one, WaitingTensor):
            real = one.made()
            with contextlib.suppress(RuntimeError):  # C++ holds it too, so it stays a stand-in
                torch.utils.swap_tensors(one, real.as_subclass(type(real)))


def lifted(value: Any) -> LazyImage | None:
    """A new lazy image for a PIL image or a tensor, if it is ``LIFTABLE``.

    Pixels are copied, since their owner may write to them again.
    """
    if (image := lazy_of(value)) is not None:
        return image.but(info=vars(value).get('info', image.info))
    value = made(value)
    if isinstance(value, Image.Image) and value.mode in ('RGB', 'L') and min(value.size):
        is_rgb, (width, height) = value.mode == 'RGB', value.size
        array = np.frombuffer(value.tobytes('raw', 'BGR' if is_rgb else 'L'), np.uint8)
        array = array.reshape((height, width, 3) if is_rgb else (height, width))
        form: dict[str, Any] = dict(pillow=is_rgb, info=value.info)
    elif _is_plain_image(value):
        planes = list(value.as_subclass(torch.Tensor).contiguous().numpy())
        array, is_tv_image = cv2.merge(planes[::-1]), type(value) is tv_tensors.Image
        form = dict(
            tensor=TensorForm.of(len(planes), value.dtype)._replace(is_tv_image=is_tv_image)
        )
    else:
        return None
    return LazyImage.of(array).but(**form) if is_packable(array) else None


def _is_plain_image(value: Any) -> bool:
    """A subclass of the user's may have kernels of its own."""
    return (
        _is_ordinary(value)
        and value.ndim == 3
        and value.shape[0] in (1, 3)
        and value.dtype in (torch.uint8, torch.float32)
        and value.numel() > 0
    )
