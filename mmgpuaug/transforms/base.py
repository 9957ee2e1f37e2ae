"""What every device transform is."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper

from ..errors import UsageError
from ..files import Layout, Loaded, is_packable, pixel_of, unpackable
from ..files.packing import note_masks
from ..kernels import Execution, host_buffer, select_kernels, upload
from ..registry import TRANSFORMS
from ..structures import Key, Note, Pixel, Plan
from ..structures.pixel import MOST_CHANNELS
from ..targets import collect_extras, metainfo, move_targets, moving_keys
from .planner import Track, make_plan

T = TypeVar('T', bound=type)
_HOST = torch.device('cpu')

# Stock class -> its twin. Only these exact classes move: a subclass may mean something else.
TWINS: dict[Any, type[DeviceTransform]] = {}


class Form(Enum):
    """What stock has under ``results['img']`` between two steps."""

    ARRAY = auto()
    PILLOW = auto()
    VIEWS = auto()


class Hosting(NamedTuple):
    """How an ordinary transform runs among device steps.

    Attributes:
        portable: Whether a worker may run it, once no network stands in the way.
        shows_keys: Whether all the new keys that it sets go on the sample.
        cache_token: If the image cache is to keep its results, what sets them apart.
    """

    portable: bool = False
    shows_keys: bool = True
    cache_token: bytes | None = None


class DeviceTransform(BaseTransform):
    """A transform that draws parameters for a whole batch and leaves the pixels to the kernels.

    Subclasses write :meth:`plan`. That also makes them ordinary transforms of one image. A subclass
    of your own is planned in the training process, so it may read the iteration.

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
    _was_stock = False  # see as_twin
    _is_deep = False  # see Plan.is_deep
    _is_network = False  # whether workers must not run it
    _hosting: Hosting | None = None  # set if it is run on each image, and not planned
    _device, _training = _HOST, True  # when it is called on one image

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        """Draw parameters from ``plan.rng`` for the images ``index``, which may be none."""
        raise NotImplementedError

    def uniform_size(self, before: bool) -> bool:
        """Whether all images leave with one size, given whether they arrive with one."""
        return before

    def obstacle(self) -> str | None:
        """Why these arguments cannot run on the device, or None."""
        return None

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        """What it makes of such images, or None if it cannot be planned for them.

        Args:
            alone: Whether it gets every image of the batch.
        """
        return pixel

    def _form_after(self, form: Form) -> Form | None:
        """What its stock version makes of that, or None if it does not take it."""
        return form if form is Form.ARRAY else None

    def children(self) -> Sequence[Any]:
        """The transforms that this one holds."""
        return ()

    def walk(self) -> Iterator[DeviceTransform]:
        """This transform and all that it holds."""
        yield self
        for child in self.children():
            if isinstance(child, DeviceTransform):
                yield from child.walk()

    def sample_keys(self) -> list[str]:
        """The keys of a sample from which it takes parameters."""
        key = getattr(self, 'from_key', None)
        return [key] if isinstance(key, str) else []

    def is_barrier(self) -> bool:
        """Whether it is planned in the training process, as a user's step or a network is."""
        return any(not type(step).__module__.startswith(__package__) for step in self.walk())

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments as they stand now, for ``repr``."""
        inits = (vars(cls).get('__init__') for cls in type(self).__mro__[:-1])
        names = [name for init in inits if init for name in inspect.signature(init).parameters]
        values = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}

    def __repr__(self) -> str:
        shown = ', '.join(f'{name}={value!r}' for name, value in self.arguments().items())
        return f'{type(self).__name__}({shown})'

    def signature(self) -> str:
        """Text that differs whenever the result can; part of a box cache's key."""
        settings = {k: v for k, v in vars(self).items() if k not in ('transforms', '_was_stock')}
        inner = [child.signature() for child in self.children()]
        return f'{type(self).__name__}{sorted(settings.items())}{inner}'

    def transform(self, results: dict) -> dict | None:
        """Run on one image."""
        return self._run_alone(results, Note())

    def _run_stock(self, results: dict) -> dict | None:
        return type(self).__bases__[-1].transform(self, results)  # type: ignore[attr-defined]

    def _run_alone(self, results: dict, note: Note, as_planned: bool = False) -> dict | None:
        """With ``as_planned``, a step that was built as stock's also acts as in a batch."""
        image: Any = results.get('img')
        if type(self) in TWINS.values() and (
            self.obstacle()
            or not is_packable(image)
            or (self._was_stock and not as_planned and not pixel_of(results).masks)
            or self._form_after(Form.ARRAY) is not Form.ARRAY
            or self._pixel_after(pixel_of(results), True) is None
        ):
            return self._run_stock(results)
        if not is_packable(image):
            raise unpackable(results, type(self).__name__)
        digest, pixel = any(step._needs_digest for step in self.walk()), pixel_of(results)
        extras = collect_extras(results, image.shape[:2])
        layout = Layout([Loaded(np.atleast_3d(image), extras, digest, pixel.masks)])
        sources = layout.write(host_buffer(layout.nbytes))
        sources = sources.with_data(upload(sources.data, self._device))
        kernels = select_kernels('auto', self._device, needs_deep([self], pixel))
        targets, execution = moving_keys([extras]), Execution(kernels, sources.images)
        facts = sources.facts([results], targets)._replace(training=self._training)
        key = Key(seed=int(np.random.randint(1 << 63, dtype=np.int64)))
        with torch.no_grad():
            plan = make_plan([Track('', [self], np.arange(1))], facts, key, None, execution, note)
            pixels = execution.follow(plan).result().tensor(0).cpu().numpy().copy()
        results['img'] = pixels[..., 0] if image.ndim == 2 and plan.pixel.depth == 1 else pixels
        note_masks(results, plan.pixel)
        results.update({name: values[0] for name, values in metainfo(plan, sources).items()})
        if targets:
            moved = move_targets(plan, sources, kernels)[0]
            results.update({name: value.cpu().numpy() for name, value in moved.items()})
        return results


class EightBit(DeviceTransform):
    """A step whose stock version takes values from 0 to 255, in grey or BGR."""

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        return pixel if pixel.is_plain else None


def needs_deep(steps: Sequence[DeviceTransform], pixel: Pixel) -> bool:
    """Whether the Plan of these steps on such images may be deep."""
    inside = (inner for step in steps for inner in step.walk())
    return not pixel.is_plain or bool(pixel.masks) or any(step._is_deep for step in inside)


def twin(cls: T) -> T:
    """Register a class as the device twin of its last base, under that stock transform's name."""
    TWINS[cls.__bases__[-1]] = cls
    TRANSFORMS.register_module(module=cls)
    return cls


def follow_masks(steps: Sequence[Any]) -> None:
    """Make twins of the steps after one that appends a mask. Stock's would take it for a colour."""
    appended = False
    for step in steps:
        step = as_twin(step) if appended else step
        inside = step.walk() if isinstance(step, DeviceTransform) else ()
        appended |= any(getattr(one, 'mode', None) == 'channel' for one in inside)


def stock_kind(step: Any) -> Any:
    """Its key in TWINS. One class wraps all of torchvision's steps, so those go by their own."""
    return type(step.t) if type(step) is TorchVisonTransformWrapper else type(step)


def as_twin(step: Any) -> Any:
    """Make a built stock transform, and those inside it, its twin. Anything else is left alone.

    It stays the same object, so whoever holds it can still edit it. Called on one image, it still
    runs stock's code.
    """
    kind = stock_kind(step)
    if kind in TWINS:
        step.__class__, step._was_stock = TWINS[kind], True
    for child in step.children() if isinstance(step, DeviceTransform) else ():
        as_twin(child)
    return step


def chosen(plan: Plan, index: np.ndarray, probability: float) -> np.ndarray:
    """Those of ``index`` that a coin with this ``probability`` picks."""
    return index[plan.rng.random(len(index)) < probability] if probability < 1 else index


def between(rng: np.random.Generator, span: Any, shape: Any) -> np.ndarray:
    """Uniform draws from ``span``, a ``(least, most)`` pair."""
    return span[0] + (span[1] - span[0]) * rng.random(shape)


def colour(pixel: Pixel, value: Any, first_only: bool = False) -> np.ndarray:
    """Such a pixel, from a number or a sequence. Grey takes the first of three.

    ``first_only`` is for the stock transforms that hand a number to OpenCV, which then fills the
    first channel with it and the others with 0. It takes up to four numbers in the same way, and
    repeats those four over any further channels.
    """
    values, channels = np.ravel(value), pixel.channels
    if first_only and 1 <= len(values) <= 4:
        values = np.append(values, (0, 0, 0))[:4]
    elif len(values) not in (1, channels) and not (
        len(values) == 3 and (channels == 1 or (values == values[0]).all())
    ):
        raise UsageError(
            f'A fill value for {pixel} must be one number, or one for each channel, and not '
            f'{value!r}.'
        )
    return pixel.saturated(np.resize(values, channels))


def checked_fill(value: Any) -> np.ndarray:
    """A new step's fill value. If three bytes hold it, it is those, as box caches' keys have it."""
    values = np.ravel(value)
    if values.dtype.kind not in 'biuf' or not 1 <= len(values) <= MOST_CHANNELS:
        raise UsageError(
            f'A fill value must be one number, or one for each channel, not {value!r}.'
        )
    fits = len(values) in (1, 3) and (np.rint(values).clip(0, 255) == values).all()
    return np.resize(values, 3).astype(np.uint8) if fits else values.astype(np.float64)


def unsupported_filter(
    interpolation: str, backend: str | None = 'cv2', resizing: bool = False
) -> str | None:
    rare = ('lanczos', 'area') if backend == 'cv2' else ('lanczos',)
    if interpolation not in ('nearest', 'bilinear', 'bicubic', *rare * resizing):
        return f'interpolation={interpolation!r} has no device kernel'
    return None if backend in ('cv2', 'pillow') else f'backend={backend!r} has no device kernel'
