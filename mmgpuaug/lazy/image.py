"""An image whose pixels are not made yet: a base, and the ops that are to follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..files import EncodedImage, Loaded
from ..plan import Border, Interp, Pixel, Plan
from . import making, ops
from .bases import Base, Canvas, Op, Origin, Resident, Root, Shared, Source
from .following import Followers
from .forms import TensorForm
from .reading import ReadOptions
from .values import Lazy

# The top two rows of a 3 x 3 matrix on (x, y, 1), where pixel i spans [i, i + 1).
Affine = tuple[float, float, float, float, float, float]
IDENTITY: Affine = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_new_op = tuple.__new__


class Stub(NamedTuple):
    """All that is known of a lazy image but its pixels. It travels while those are in a batch."""

    size: tuple[int, int]
    flat: bool
    random: bool
    matrix: Affine
    source_size: tuple[int, int]
    pillow: bool | None
    origin: Origin
    tensor: TensorForm | None = None


class LazyImage(Lazy):
    """It has an array's ``shape``, and can be sliced. Each op gives a new LazyImage.

    Attributes:
        flat: Whether stock's array would have no channel axis.
        pillow: None while stock has an array. While it has a PIL image, whether the channels of
            that are in the reverse order of ours.
        tensor: While torchvision's steps have a tensor, what makes that of our pixels.
        info: That of such a PIL image, if it is not its file's.
        matrix, source_size: Where the pixels of the source, of that size, have gone.
        followers: The targets that move with it, if any do.
        at, random: The place in the recipe of the step that has it now, and whether that step or an
            earlier one draws. They are set for each step, and go into the positions of its ops.
        wide: Whether stock's array would hold these bytes as int64.
        note: What the step that made it has left for the very next one.
    """

    ops: tuple[Op, ...] = ()
    pillow: bool | None = None
    tensor: TensorForm | None = None
    info: dict | None = None
    matrix: Affine = IDENTITY
    followers: Followers | None = None
    at: tuple[int, ...] = ()
    random = wide = False
    note: Any = None

    def __init__(self, base: Base, size: Any, pixel: Pixel, flat: bool = False) -> None:
        self.base, self.pixel, self.flat = base, pixel, flat
        self.size: tuple[int, int] = size
        self.source_size: tuple[int, int] = size

    @classmethod
    def of(
        cls, image: np.ndarray | EncodedImage, masks: int = 0, read: ReadOptions | None = None
    ) -> LazyImage:
        """From a file, or from a packable array that nobody will write to."""
        if isinstance(image, EncodedImage):
            source, flat = Source(Loaded(image), read or ReadOptions()), image.shape[2] == 1
        else:
            source, flat = Source(Loaded(np.atleast_3d(image), masks)), image.ndim == 2
        return cls(source, source.size, source.pixel, flat)

    @classmethod
    def pasted(
        cls,
        pieces: Sequence[tuple[LazyImage, int, int]],
        size: Any,
        fill: Any = 0,
        stencil: np.ndarray | None = None,
    ) -> LazyImage:
        """8-bit colour images, each with its top and left, on a ground; see ``Canvas``."""
        size = int(size[0]), int(size[1])
        image = cls(Canvas(pieces, fill, size, stencil), size, Pixel())
        image.random = True
        return image

    @classmethod
    def from_stub(cls, stub: Stub, base: Resident) -> LazyImage:
        image = cls(base, stub.size, base.pixel, stub.flat)
        image.random, image.matrix, image.source_size, image.pillow = stub[2:6]
        image.tensor = stub.tensor
        return image

    def stub(self, hash_pixels: bool = False) -> Stub:
        """No target may be following it."""
        known = self.random, self.matrix, self.source_size, self.pillow
        return Stub(self.size, self.flat, *known, self.origin(hash_pixels), self.tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size if self.flat else (*self.size, self.pixel.depth)

    @property
    def ndim(self) -> int:
        return 2 if self.flat else 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.pixel.dtype)

    @property
    def is_bgr(self) -> bool:
        return self.pixel == Pixel()

    def __repr__(self) -> str:
        return f'<{self.dtype} image of shape {self.shape}, made when it is read>'

    def astype(self, dtype: Any) -> Any:
        return self if dtype == self.dtype else self.array().astype(dtype)

    def array(self) -> np.ndarray:
        """Its pixels in a new array, made now."""
        return making.rendered(self).reshape(self.shape)

    def make(self) -> Any:
        """What stock would have by now."""
        if self.tensor is not None:
            return self.tensor.make(making.rendered(self))
        if self.wide and self.pixel.dtype == 'uint8':
            return self.array().astype(np.int64)
        if self.pillow is None:
            return self.array()
        mode = 'L' if self.pixel.channels == 1 else 'RGB'
        order = 'BGR' if self.pillow and mode == 'RGB' else mode
        return Image.frombytes(mode, self.size[::-1], self.array().data, 'raw', order)

    def origin(self, hash_pixels: bool = False) -> Origin:
        if self.random:
            return Origin()
        origin = self.base.origin(hash_pixels)
        if origin.history is None or not self.ops:
            return origin
        return origin._replace(history=(*origin.history, *map(Op.signature, self.ops)))

    def roots(self) -> list[Root]:
        """The images that it is made of."""
        base = self.base
        if isinstance(base, Shared):
            return base.image.roots()
        if isinstance(base, Canvas):
            return [root for image, _, _ in base.pieces for root in image.roots()]
        return [base]

    def but(self, **changes: Any) -> LazyImage:
        """A copy with other attributes."""
        image = object.__new__(LazyImage)
        image.__dict__ = {**self.__dict__, 'made': None, **changes}
        return image

    __copy__ = but

    def on(self, base: Base) -> LazyImage:
        """The same image, now that ``base`` is what its ops make."""
        return self.but(base=base, ops=())

    def after(self, count: int) -> LazyImage:
        """The image as its first ``count`` ops leave it."""
        return self.but(ops=self.ops[:count], size=self.sizes()[count])

    def sizes(self) -> list[Any]:
        """That of its base, and then that after each op."""
        return [self.base.size, *(op.size for op in self.ops)]

    def then(self, function: Callable, settings: tuple = (), *values: Any) -> LazyImage:
        """With one more op, which leaves each pixel in its place."""
        return self._then(function, settings, values, self.size)

    def moved(
        self, function: Callable, settings: tuple, values: tuple, size: Any, by: Affine = IDENTITY
    ) -> LazyImage:
        """With one more op, which moves the pixels ``by`` that map. Targets follow it."""
        image = self._then(function, settings, values, size)
        a, b, c, d, e, f = by
        g, h, i, j, k, m = self.matrix
        image.matrix = (
            a * g + b * j, a * h + b * k, a * i + b * m + c,
            d * g + e * j, d * h + e * k, d * i + e * m + f,
        )  # fmt: skip
        if self.followers is not None:
            image.followers = self.followers.after(image.ops[-1])
        return image

    def cropped(self, top: int, left: int, height: int, width: int) -> LazyImage:
        """The window must lie inside it."""
        size = height, width
        return self.moved(Plan.crop, (), ((top, left), size), size, (1, 0, -left, 0, 1, -top))

    def flipped(self, rows: bool, columns: bool) -> LazyImage:
        height, width = self.size
        by = (1 - 2 * columns, 0, width * columns, 0, 1 - 2 * rows, height * rows)
        return self.moved(Plan.flip, (), ((rows, columns),), self.size, by)

    def turned(self, clockwise: bool) -> LazyImage:
        height, width = self.size
        by = (0, -1, height, 1, 0, 0) if clockwise else (0, 1, 0, -1, 0, width)
        return self.moved(ops.turn, (clockwise,), (), (width, height), by)

    def resized(
        self,
        size: Sequence[int],
        interp: Interp = Interp.CV2_BILINEAR,
        mask_interp: Interp = Interp.PILLOW_NEAREST,
    ) -> LazyImage:
        height, width = size = max(int(size[0]), 1), max(int(size[1]), 1)
        by = (width / self.size[1], 0, 0, 0, height / self.size[0], 0)
        return self.moved(ops.scale, (interp, mask_interp), (size,), size, by)

    def padded(
        self,
        before: Sequence[int],
        after: Sequence[int],
        fill: tuple = (0,),
        border: Border = Border.CONSTANT,
        ignore: int | None = None,
    ) -> LazyImage:
        """``fill`` is from ``ops.fill_value``. ``ignore`` is a segmentation map's own padding."""
        top, left, bottom, right = map(int, (*before, *after))
        size = top + self.size[0] + bottom, left + self.size[1] + right
        margins, by = ((top, left), (bottom, right)), (1, 0, left, 0, 1, top)
        return self.moved(ops.pad, (fill, border, ignore), margins, size, by)

    def warped(self, matrix: Any, interp: Interp, fill: tuple, size: Any = None) -> LazyImage:
        """As ``cv2.warpAffine`` does with that 2 x 3 matrix. By default it keeps its size."""
        a, b, c, d, e, f = values = tuple(np.ravel(matrix).tolist())
        by = (a, b, c + (1 - a - b) / 2, d, e, f + (1 - d - e) / 2)  # OpenCV's centres are whole
        sized = () if size is None else (size,)
        return self.moved(ops.warp, (interp, fill), (values, *sized), size or self.size, by)

    def __getitem__(self, key: Any) -> Any:
        """A crop or a flip stays lazy. Anything else is taken from the pixels."""
        parts = key if isinstance(key, tuple) else (key,)
        axes, rest = parts[:2], parts[2:]
        if all(type(one) is slice for one in axes) and rest in ((), (...,), (slice(None),)):
            down, across = map(range.__getitem__, map(range, self.size), (*axes, slice(None)))
            if down and across and abs(down.step) == abs(across.step) == 1:
                top, left = min(down[0], down[-1]), min(across[0], across[-1])
                image = self.cropped(top, left, len(down), len(across))
                mirrored = down.step < 0, across.step < 0
                return image.flipped(*mirrored) if any(mirrored) else image
        return self.array()[key]

    def _then(self, function: Callable, settings: tuple, values: tuple, size: Any) -> LazyImage:
        position, earlier = (self.random, self.at, 0), self.ops
        if earlier and position <= (last := earlier[-1][0]):
            position = last[0], last[1], last[2] + 1
        image = object.__new__(LazyImage)
        state = image.__dict__ = self.__dict__.copy()
        state['ops'] = (*earlier, _new_op(Op, (position, function, settings, values, size)))
        state['size'], state['made'] = size, None
        return image


class LazyTensor(Lazy):
    """What a pack step puts under ``'inputs'``. Read, it is stock's C x H x W tensor."""

    def __init__(self, image: LazyImage) -> None:
        self.image = image

    def make(self) -> torch.Tensor:
        return torch.from_numpy(making.rendered(self.image)).permute(2, 0, 1).contiguous()
