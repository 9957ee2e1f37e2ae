"""What every device transform is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from mmcv.transforms import BaseTransform

from ..errors import UsageError
from ..kernels import select_kernels
from ..loading import RawImage, pack_images
from ..loading.extras import collect_extras
from ..loading.pack import is_packable, unpackable
from ..registry import TRANSFORMS
from .batch_plan import BatchPlan
from .targets import move_targets

T = TypeVar('T', bound=type)

# Stock class -> its twin. Only these exact classes move: a subclass may mean something else.
TWINS: dict[type, type[DeviceTransform]] = {}


class DeviceTransform(BaseTransform):
    """A transform that draws parameters for a whole batch and leaves the pixels to the kernels.

    Subclasses write :meth:`plan`. That also makes them ordinary transforms of one image.

    Attributes:
        random: False if the result depends on the image alone. Only then may a later
            model-driven crop cache its boxes.

    Example:
        >>> class Darken(DeviceTransform):
        ...     def plan(self, plan, index):
        ...         gain = plan.rng.uniform(0.5, 1, (len(index), 1, 1))
        ...         plan.table(index, np.arange(256) * gain)
    """

    random = True
    _needs_digest = False

    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        """Draw parameters from ``plan.rng`` for the images ``index``, which may be none."""
        raise NotImplementedError

    def uniform_size(self, before: bool) -> bool:
        """Whether all images leave with one size, given whether they arrive with one."""
        return before

    def obstacle(self) -> str | None:
        """Why these arguments cannot run on the device, or None."""
        return None

    def children(self) -> Sequence[Any]:
        """The transforms that this one holds."""
        return ()

    def walk(self) -> Iterator[DeviceTransform]:
        """This transform and all that it holds."""
        yield self
        for child in self.children():
            if isinstance(child, DeviceTransform):
                yield from child.walk()

    def signature(self) -> str:
        """Text that differs whenever the result can; part of a box cache's key."""
        settings = {k: v for k, v in vars(self).items() if k != 'transforms'}
        inner = [child.signature() for child in self.children()]
        return f'{type(self).__name__}{sorted(settings.items())}{inner}'

    def transform(self, results: dict) -> dict | None:
        """Run on one image, on the host."""
        stock = next((cls for cls, twin in TWINS.items() if twin is type(self)), None)
        image: Any = results.get('img')
        if stock is not None and (self.obstacle() or not is_packable(image)):
            return stock.transform(self, results)  # type: ignore[attr-defined]
        if not is_packable(image):
            raise unpackable(results, type(self).__name__)
        digest = any(step._needs_digest for step in self.walk())
        extras = collect_extras(results, image.shape[:2])
        batch = pack_images([RawImage(np.atleast_3d(image), '', digest, extras)])
        rng = np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))
        plan = BatchPlan(batch, [results], select_kernels('cpu', torch.device('cpu')), rng)
        with torch.no_grad():
            plan.apply([self], np.arange(1))
        pixels = plan.run().result().tensor(0).numpy().copy()
        results['img'] = pixels[..., 0] if image.ndim == 2 else pixels
        results.update({key: values[0] for key, values in plan.metainfo().items()})
        if plan.target_keys:
            results.update({key: value.numpy() for key, value in move_targets(plan)[0].items()})
        return results


def twin(cls: T) -> T:
    """Register a class as the device twin of its last base, under that stock transform's name."""
    TWINS[cls.__bases__[-1]] = cls
    TRANSFORMS.register_module(module=cls)
    return cls


def chosen(plan: BatchPlan, index: np.ndarray, probability: float) -> np.ndarray:
    """Those of ``index`` that a coin with this ``probability`` picks."""
    return index[plan.rng.random(len(index)) < probability] if probability < 1 else index


def between(rng: np.random.Generator, span: Any, shape: Any) -> np.ndarray:
    """Uniform draws from ``span``, a ``(least, most)`` pair."""
    return span[0] + (span[1] - span[0]) * rng.random(shape)


def colour(value: Any, first_only: bool = False) -> np.ndarray:
    """Three bytes from a number or a sequence.

    ``first_only`` is for the stock transforms that hand a number to OpenCV, which then fills the
    first channel with it and the others with 0.
    """
    values = np.ravel(value)
    if len(values) not in (1, 3):
        raise UsageError(f'A fill value must be one number or three, not {value!r}.')
    if len(values) == 1:
        values = values * ((1, 0, 0) if first_only else (1, 1, 1))
    return np.rint(values).clip(0, 255).astype(np.uint8)


def unsupported_filter(interpolation: str, backend: str | None = 'cv2') -> str | None:
    if interpolation not in ('nearest', 'bilinear', 'bicubic'):
        return f'interpolation={interpolation!r} has no device kernel'
    return None if backend in ('cv2', 'pillow') else f'backend={backend!r} has no device kernel'
