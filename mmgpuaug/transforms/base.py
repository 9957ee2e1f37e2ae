"""What our own steps share, and the checks of their arguments."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..errors import UsageError
from ..lazy import Adapter, LazyImage, register, run_alone
from ..lazy.results import SHOWN_KEYS
from ..plan import Interp
from ..plan.pixel import MOST_CHANNELS
from ..plan.plan import numbers_under

T = TypeVar('T', bound=type)
OUR_SCALING = '_our_scaling'  # in results: the scale_factor that a step of ours has last written
OP_STEPS: list[type] = []


class Step:
    """A step of ours. Called on a results dict, it is an ordinary transform of one image."""

    def __call__(self, results: Any) -> Any:
        return self.transform(results)

    def transform(self, results: dict) -> dict | None:
        return run_alone(self, results)

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments as they stand now, for ``repr``."""
        inits = (vars(cls).get('__init__') for cls in type(self).__mro__[:-1])
        names = [name for init in inits if init for name in inspect.signature(init).parameters]
        values = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}

    def __repr__(self) -> str:
        shown = ', '.join(f'{name}={value!r}' for name, value in self.arguments().items())
        return f'{type(self).__name__}({shown})'


class OpStep(Step):
    """A step that only adds ops.

    Attributes:
        random: Whether they depend on more than the image.
    """

    random = False

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        raise NotImplementedError


class _OpAdapter(Adapter):
    carries_targets = True

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self.random

    def transform(self, results: dict) -> dict:
        size, image = results['img'].size, self.add_ops(results['img'], results)
        results['img'] = image
        if image.size != size:
            results['img_shape'] = image.size
        return results


def op_step(cls: T) -> T:
    """Give an OpStep its adapter, and a name in configs."""
    register(cls, type(cls.__name__, (_OpAdapter, cls), {}))
    OP_STEPS.append(cls)
    return cls


def scaled(image: LazyImage, size: Sequence[int], interp: Interp, results: dict) -> LazyImage:
    """Resize, and say so in the results."""
    resized = image.resized(size, interp)
    note_scaling(results, image.size, resized.size)
    return resized


def note_scaling(results: dict, before: Sequence[int], after: Sequence[int]) -> None:
    """Multiply ``scale_factor``, which mmdet undoes in its predictions."""
    across, down = whole_scaling(results)
    factors = across * after[1] / before[1], down * after[0] / before[0]
    results['scale_factor'] = results[OUR_SCALING] = factors


def whole_scaling(results: dict) -> tuple[float, ...]:
    """``scale_factor``, times that of our steps if a stock ``Resize`` has written over it."""
    last, ours = results.get('scale_factor', 1), results.get(OUR_SCALING)
    return tuple((np.resize(last, 2) * (1 if ours is None or ours is last else ours)).tolist())


def from_sample(results: dict, key: str, count: int) -> np.ndarray:
    """The numbers that a step's ``from_key`` names. That key then goes on the data sample."""
    results[SHOWN_KEYS] = (*results.get(SHOWN_KEYS, ()), key)
    return numbers_under(results, key, count)


def unsupported_filter(interpolation: Any, backend: Any = 'cv2', resizing: bool = False) -> str:
    """Why no kernel scales or warps with these two arguments of mmcv's, if none does."""
    rare = ('lanczos', 'area') if backend == 'cv2' else ('lanczos',)
    if interpolation not in ('nearest', 'bilinear', 'bicubic', *rare * resizing):
        return f'interpolation={interpolation!r} has no kernel'
    return '' if backend in ('cv2', 'pillow') else f'backend={backend!r} has no kernel'


class Scaling:
    """For a step of ours that takes mmcv's ``interpolation`` and ``backend``."""

    interpolation: str
    backend: str

    @property
    def interp(self) -> Interp:
        return Interp.named(self.interpolation, self.backend)

    def _set_filter(self, interpolation: str, backend: str) -> None:
        self.interpolation, self.backend = interpolation, backend
        if problem := unsupported_filter(interpolation, backend, resizing=True):
            raise UsageError(
                f'{type(self).__name__}: {problem}. Use nearest, bilinear, bicubic or lanczos, '
                'with cv2 or pillow; or area, with cv2.'
            )


def width_height(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    """A checked ``(width, height)`` argument; one number stands for both."""
    pair = np.ravel([size, size] if np.ndim(size) == 0 else size)
    if len(pair) != 2 or pair.dtype.kind != 'i' or (pair < 1).any():
        raise UsageError(f'{name} must be one or two positive whole numbers, not {size!r}.')
    return int(pair[0]), int(pair[1])


def require_positive(step: Any, size: Any, name: str = 'scale') -> None:
    """An op would make every image one pixel. Call it for each sample: a hook may edit the size."""
    if (size if isinstance(size, int | float) else min(size)) <= 0:
        message = f'{type(step).__name__}: the {name} {size} must be positive.'
        if name == 'scale':
            message += " To fix only the short edge, write dict(type='ResizeEdge', scale=256)."
        raise UsageError(message)


def checked_fill(value: Any) -> np.ndarray:
    """One number, or one for each channel."""
    values = np.ravel(value)
    if values.dtype.kind not in 'biuf' or not 1 <= len(values) <= MOST_CHANNELS:
        raise UsageError(
            f'A fill value must be one number, or one for each channel, not {value!r}.'
        )
    return values
