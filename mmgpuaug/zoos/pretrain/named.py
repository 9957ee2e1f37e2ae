"""The stock steps that have adapters, under ``'mmgpuaug.NAME'``.

Each is a subclass of stock's. Wherever it runs, it runs through its adapter, so masks, boxes and
keypoints follow it. Three of them also take ``from_key``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mmcv
from mmpretrain.datasets import transforms as stock
from mmpretrain.datasets.transforms.processing import TorchVisonTransformWrapper

from ...errors import UsageError
from ...lazy import ADAPTERS, Adapter, register, run_alone
from ...lazy.record import Outcome
from ...registry import TRANSFORMS
from ...transforms.base import from_sample
from . import pillow, steps, views  # noqa: F401


class _Named:
    def __call__(self, results: dict) -> Any:
        return run_alone(self, results, super().__call__)  # type: ignore[misc]


class _FromKey:
    """Adds ``from_key``: the sample's key that holds the angle or magnitude.

    The value is used as it is, with its own sign, and ``prob`` then defaults to 1.
    """

    def __init__(self, *args: Any, from_key: str | None = None, **kwargs: Any) -> None:
        name = self._value_name()
        if from_key is not None:
            if args or name in kwargs or 'magnitude_range' in kwargs:
                raise UsageError(
                    f'{type(self).__name__}: from_key replaces {name} and magnitude_range. Give '
                    'only one of them.'
                )
            kwargs = {'prob': 1.0, **kwargs, name: 0.0}
        super().__init__(*args, **kwargs)
        self.from_key = from_key

    def __call__(self, results: dict) -> Any:
        return super(_FromKey, self._given(results)).__call__(results)  # type: ignore[misc]

    def _value_name(self) -> str:
        return 'angle' if isinstance(self, stock.Rotate) else 'magnitude'

    def _given(self, results: dict) -> Any:
        """A copy that has the sample's value as its own."""
        if self.from_key is None:
            return self
        given, value = object.__new__(type(self)), float(from_sample(results, self.from_key, 1)[0])
        vars(given).update(vars(self), from_key=None, random_negative_prob=0.0)
        setattr(given, self._value_name(), value)
        return given


class _FromKeyAdapter(Adapter):
    _given, _value_name = _FromKey._given, _FromKey._value_name

    def transform(self, results: dict) -> dict:
        return super(_FromKeyAdapter, self._given(results)).transform(results)  # type: ignore[misc]


def _name(cls: type) -> type:
    takes_key = cls in (stock.Rotate, stock.Shear, stock.Translate)
    members = {'__module__': __name__, '__doc__': f'{cls.__name__}, which targets follow.'}
    named = type(cls.__name__, (*[_FromKey] * takes_key, _Named, cls), members)
    bases: Any = (*[_FromKeyAdapter] * takes_key, ADAPTERS[cls][0])
    register(named, type(cls.__name__, bases, {'carries_targets': True}))
    globals()[cls.__name__] = named  # where pickle looks for it
    return named


def _wrapping(wrapper: type, kind: type) -> Callable:
    """mmengine builds a step from a class or a function."""
    return lambda **kwargs: wrapper(kind, **kwargs)


for _cls, (_adapter, _) in list(ADAPTERS.items()):
    _is_stock = _cls.__module__.startswith(('mmcv.', 'mmpretrain.'))
    _is_named = _cls not in (mmcv.TestTimeAug, TorchVisonTransformWrapper)
    if _is_stock and _is_named and _adapter.outcome is Outcome.WAITED:
        TRANSFORMS.register_module(module=_name(_cls))
TRANSFORMS.register_module('ToPIL', module=globals()['NumpyToPIL'])
TRANSFORMS.register_module('ToNumpy', module=globals()['PILToNumpy'])
_wrapper = _name(TorchVisonTransformWrapper)
for _kind in pillow.TORCHVISION:
    TRANSFORMS.register_module(f'torchvision/{_kind.__name__}', module=_wrapping(_wrapper, _kind))
