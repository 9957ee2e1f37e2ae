"""Adapters, and the table that finds a step's own.

An adapter is a subclass of a step's class that works on a lazy image. The step itself is never
changed: for each call, an instance of the adapter is given the step's own attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from .image import LazyImage
from .record import Outcome

if TYPE_CHECKING:
    from .steps import Walker

# It yields whenever a step needs the whole batch, and returns the results.
Walk = Generator[Any, None, Any]
# Base classes that say nothing of a step's pixels. torch.compile replaces methods of nn.Module.
_PLUMBING = ('builtins', 'abc', 'torch.nn.modules.module')


class Declined(Exception):
    """Says why a call cannot wait, where that shows only after its step has drawn.

    The library's own function then gets the pixels.
    """


class Adapter:
    """Comes first among an adapter's bases. Its ``transform`` gets a plain dict.

    Attributes:
        draws: Whether its ops depend on more than the image. The caches hold nothing after those.
        moves_pixels: Whether targets would have to follow it.
        needs_image: Whether it is called only with a LazyImage under ``'img'``.
        carries_targets: Whether targets follow it even in a pipeline that packs none.
        holds_steps: Whether it has :meth:`walk`, in place of ``transform``.
        takes_pillow: Whether its step works on a PIL image, and not on an array.
        packs: Whether it returns the sample, with ``'inputs'`` and ``'data_samples'``.
        makes_views: Whether it leaves a list of images under ``'img'``.
        keeps_state: Whether it remembers earlier samples.
        outcome: What the record says of it.
    """

    draws = needs_image = True
    moves_pixels = carries_targets = holds_steps = packs = keeps_state = False
    takes_pillow = makes_views = False
    outcome = Outcome.WAITED

    def declines(self, image: LazyImage) -> str:
        """Why the step itself must run on this image's pixels, if it must."""
        if (image.pillow is not None) == self.takes_pillow:
            return ''
        return 'it is given an array' if self.takes_pillow else 'it is given a PIL image'

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        """Run the steps that it holds through ``walker``. Alternatives get the same places."""
        raise NotImplementedError

    def packs_targets(self) -> bool:
        """For a pack step: whether the targets are to follow the image's ops."""
        return False

    if TYPE_CHECKING:  # the step's own attributes and methods

        def __getattr__(self, name: str) -> Any: ...


class EightBit(Adapter):
    """For a step that takes values from 0 to 255, in grey or BGR."""

    def declines(self, image: LazyImage) -> str:
        if not image.pixel.is_plain:
            return f"it has no kernel for {image.pixel}, which ScaleIntensity(dtype='uint8') mends"
        return super().declines(image)


class Unpatched:
    """Tells whether an instance of a class still has the methods that its library gave it."""

    def __init__(self, cls: type) -> None:
        self._classes = [one for one in cls.__mro__ if one.__module__ not in _PLUMBING]
        self._live = [vars(one) for one in self._classes]
        self._original = self._methods()
        self._names = frozenset(name for _, name in self._original)
        self._judge()

    def holds_for(self, step: Any) -> bool:
        if self._live != self._seen:
            self._judge()
        return self._intact and self._names.isdisjoint(step.__dict__)

    def _methods(self) -> dict[tuple[type, str], Any]:
        members = ((one, *item) for one in self._classes for item in vars(one).items())
        # While a batch is fetched, a door of plain.steps stands before some classes' __call__.
        own = ((one, name, getattr(member, 'behind', member)) for one, name, member in members)
        return {(one, name): member for one, name, member in own if callable(member)}

    def _judge(self) -> None:
        """A method may also have been replaced before we were imported."""
        packages = {one.__module__.partition('.')[0] for one in self._classes} | {'mmengine'}
        methods, self._seen = self._methods(), list(map(dict, self._live))
        self._intact = methods == self._original and all(
            _package_of(method) in packages for method in methods.values()
        )


def _package_of(method: Any) -> str:
    """Where its code was written, whatever name ``functools.wraps`` has given it."""
    function = getattr(method, '__func__', None) or getattr(method, 'func', method)
    module = (
        function.__globals__['__name__'] if inspect.isfunction(function) else function.__module__
    )
    return str(module).partition('.')[0]


# By a step's exact class, since a subclass may do anything with its image.
Table = dict[type, tuple[type[Adapter], Unpatched]]
ADAPTERS: Table = {}  # of the steps that pass on a results dict


def register(step_class: type, adapter: type[Adapter], table: Table = ADAPTERS) -> None:
    table[step_class] = adapter, Unpatched(step_class)


def instance_of(cls: type, attributes: dict) -> Any:
    """One that shares them with their owner, so an edit through either reaches both."""
    instance: Any = object.__new__(cls)
    object.__setattr__(instance, '__dict__', attributes)
    return instance


def adapter_for(step: Any, table: Table = ADAPTERS) -> Adapter | None:
    """None for a step that we do not know, or one of whose methods has been replaced."""
    entry = table.get(type(step))
    if entry is None or not entry[1].holds_for(step):
        return None
    return instance_of(entry[0], step.__dict__)


def inherited_adapter(step: Any) -> Adapter | None:
    """That of the nearest of the step's classes that has one. It may not do what the step does."""
    for cls in type(step).__mro__:
        if cls in ADAPTERS:
            return instance_of(ADAPTERS[cls][0], step.__dict__)
    return None
