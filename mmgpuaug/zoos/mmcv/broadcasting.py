"""Takes several images of one sample, such as a video's frames, through the same steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import mmcv
from mmcv.transforms.utils import cache_random_params

from ...compat import repeated_draws
from ...lazy import Lazy, LazyList, Walker, adapter_for, peek
from ...lazy.adapters import Walk
from ...lazy.values import unguarded
from .adapting import adapts
from .containers import Container


@contextlib.contextmanager
def same_draws(step: Any) -> Iterator[None]:
    """mmcv's ``cache_random_params``, under which steps keep their adapters.

    The draws are kept on the steps, so a walk must end before another sample's starts.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(step, mmcv.BaseTransform):
            repeated_draws.tidy(step)
        if adapter_for(step) is None or getattr(step, 'avoid_cache_randomness', False):
            stack.enter_context(cache_random_params(step))
        else:
            stack.enter_context(repeated_draws.repeating(step))
            for inner in step if isinstance(step, Iterable) else ():
                stack.enter_context(same_draws(inner))
        yield


@adapts(mmcv.TransformBroadcaster)
class TransformBroadcaster(Container):
    """It leaves a LazyList of images."""

    def walk(self, walker: Walker, results: dict, at: tuple[int, ...]) -> Walk:
        yield from ()
        if self.mapping is not None or self.remapping is not None or walker.follows:
            return walker.as_written(self, results)  # any key may then hold an image
        frames = peek(results, 'img')
        given = {**results, 'img': frames.items} if type(frames) is LazyList else results
        with same_draws(self.transforms) if self.share_random_params else contextlib.nullcontext():
            outputs = [self._walked(walker, frame, at) for frame in self.scatter_sequence(given)]
        for key in outputs[0]:
            values = [frame[key] for frame in outputs]
            is_lazy = key == 'img' and any(isinstance(one, Lazy) for one in values)
            results[key] = LazyList(values) if is_lazy else values
        return results

    def _walked(self, walker: Walker, frame: dict, at: tuple[int, ...]) -> dict:
        output = walker.at_once(walker.walk(self.transforms, frame.copy(), at))
        if output is None:
            raise ValueError('Transforms wrapped by TransformBroadcaster should not return None.')
        return frame | unguarded(output)
