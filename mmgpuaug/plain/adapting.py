"""Makes the adapters of steps that take an image and give one, as torchvision's and timm's do.

Such an adapter runs the step's own code on a stand-in, so that code makes every draw. Only the
functions that it calls for the pixels are ours.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import nn

from ..compat.functions import with_globals
from ..lazy import (
    Adapter,
    Declined,
    LazyImage,
    Walker,
    current_run,
    lazy_of,
    made,
    register,
    waiting,
)
from ..lazy.adapters import Table, Walk, instance_of
from ..lazy.waiting import STANDS_FOR
from .samples import output_of, through

# They are kept apart from OpenMMLab's, in whose pipelines such a step is given the whole dict.
IMAGE_STEPS: Table = {}


class OwnCode(Adapter):
    """It runs the step's own code, as a ``twin`` of its class, which calls our functions.

    ``packs`` says that it gives a tensor, so that a sample can pause in a Compose that ends in it.

    Attributes:
        direct: For a step that draws nothing and makes one call: that call, given the adapter and
            a lazy image. It spares two stand-ins, which cost more than such a step does.
    """

    twin: ClassVar[type]
    direct: ClassVar[Callable[..., LazyImage] | None] = None

    def declines(self, image: LazyImage) -> str:
        return ''

    def transform(self, results: dict) -> dict:
        if self.direct is not None and 'img' in results:
            try:
                return {'img': self.direct(results['img'])}
            except Declined:
                pass
        return through(_entry(self.twin, self.__dict__), output_of(results), results)


class Container(OwnCode):
    """It asks the step's own code which of its steps run, and in what order. It then walks them."""

    holds_steps, needs_image = True, False

    def steps(self) -> Sequence[Any]:
        """All that it holds."""
        return instance_of(self.twin, self.__dict__).transforms

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        steps = self.steps()
        if self.draws:
            drawn: list[Any] = []
            askers = [lambda _, step=step: drawn.append(step) for step in steps]
            _entry(self.twin, {**self.__dict__, 'transforms': askers})(None)
            steps = drawn
        return walker.walk_all(steps, results, at)


class Series(Container):
    """Its steps all run, in order. At the top, each has a line of its own in the record."""

    draws = False


def _entry(twin: type, attributes: dict) -> Callable:
    step = instance_of(twin, attributes)
    return step.forward if isinstance(step, nn.Module) else step


def adapt_own(
    cls: type,
    draws: bool = True,
    *,
    kind: type[OwnCode] = OwnCode,
    mixin: type | None = None,
    packs: bool = False,
    direct: Callable[..., LazyImage] | None = None,
    **names: Any,
) -> None:
    """Register a class whose methods run as they are written, with ``names`` among their globals.

    Args:
        mixin: Has the methods that differ all the same.
    """
    library, members = cls.__module__.partition('.')[0], dict[str, Any]()
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        is_static = isinstance(member, staticmethod)
        function = member.__func__ if is_static else member  # type: ignore[union-attr]
        if inspect.isfunction(function) and function.__module__.partition('.')[0] == library:
            function = with_globals(function, type=_type_stood_for, **names)
            members[name] = staticmethod(function) if is_static else function
    members.pop('__init_subclass__', None)
    twin = type(cls.__name__, (cls,), members)
    twin = type(cls.__name__, (mixin, twin), {}) if mixin else twin
    adapter = type(cls.__name__, (kind,), dict(twin=twin, draws=draws, packs=packs, direct=direct))
    register(cls, adapter, IMAGE_STEPS)


def _type_stood_for(value: Any) -> type:
    """v2's ``fill`` and ``dtype`` may be dicts, in which a step looks up its input's exact type."""
    return STANDS_FOR.get(type(value), type(value))


def on_stand_ins(lazily: Callable[..., LazyImage], real: Callable) -> Any:
    """A library's function of an image, which calls ``lazily`` with that of a stand-in.

    The library's own serves any other image, and a call that is Declined. So that is how a bad
    argument gets the library's error, too.
    """
    function = functools.partial(attempt, lazily, real)
    vars(function).update(lazily=lazily, real=real)
    return function


def attempt(lazily: Callable, real: Callable, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    image = lazy_of(value)
    if image is not None:
        try:
            changed = lazily(image, *args, **kwargs)
            return value if changed is image else waiting(changed)
        except Declined as why:
            if (line := current_run().line) is not None:
                line.why = str(why)
    return real(made(value), *args, **kwargs)
