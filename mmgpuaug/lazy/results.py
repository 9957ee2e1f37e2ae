"""A sample's results dict, as it passes between adapters and code that we do not know.

Adapters have a plain dict, with a LazyImage under ``'img'``. Targets that follow that image are out
of the dict meanwhile, so that no stock step moves them a second time. All other code has a
LazyDict, with every key that it would have in stock.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import TargetError
from ..files import is_packable
from ..targets import MOVING_KEYS, TARGET_KEYS, Targets
from .following import Followers, LazyTarget
from .image import LazyImage
from .run import Run
from .values import Lazy, LazyDict, real, unguarded

# How many channels the image had when MaskBySeg appended some, and how many it appended.
MASK_CHANNELS = '_mask_channels'
# Keys that go on the data sample, though the pack step does not list them.
SHOWN_KEYS = '_shown_keys'
_MOVING, _TARGETS = frozenset(MOVING_KEYS), frozenset(TARGET_KEYS)


def lift(results: dict, run: Run, carry: bool) -> LazyImage | None:
    """Make ``results['img']`` lazy, and return it. None if the kernels cannot take it.

    Args:
        carry: Whether the targets are to follow it from here on.
    """
    image = results.get('img')
    if type(image) is not LazyImage:
        if not is_packable(image):
            return None
        image = results['img'] = _lazy_copy(image, results)
    if carry and image.followers is None and not _MOVING.isdisjoint(results):
        try:
            targets = Targets.of(results, image.size, run.ignore)
        except TargetError as error:
            run.warnings.add(f'a target does not follow its image, as in stock: {error}')
            return image
        given = {key: results.pop(key) for key in targets.values}
        image = results['img'] = image.but(followers=Followers(targets, given))
    return image


def _lazy_copy(array: Any, results: dict) -> LazyImage:
    """A copy, since the step that made the array may use it again for the next sample."""
    depth, masks = results.get(MASK_CHANNELS, (0, 0))
    image = LazyImage.of(array.copy(), masks * (array.shape[2:] == (depth,)))
    if 'source_shape' in results and 'homography_matrix' in results:  # one of our steps wrote them
        image.matrix = tuple(np.ravel(results['homography_matrix'])[:6].tolist())
        image.source_size = results['source_shape']
    return image


def put_down(results: dict, as_given: bool = False) -> None:
    """Move the targets that follow the image, and put them back in the dict.

    Args:
        as_given: Whether mmdet's boxes and masks get their classes back, which its steps need.
    """
    image = results.get('img')
    if type(image) is LazyImage and image.followers is not None:
        results.update(image.followers.as_given() if as_given else image.followers.moved)
        results['img'] = image.but(followers=None)


def frame_of(image: LazyImage) -> dict[str, Any]:
    """The metainfo that ``to_source`` needs."""
    matrix = np.array((*image.matrix, 0.0, 0.0, 1.0)).reshape(3, 3)
    return {'homography_matrix': matrix, 'source_shape': image.source_size}


def guarded(results: Any) -> Any:
    """``results`` as code that we do not know may have it."""
    if type(results) is not dict:
        return results
    image = results.get('img')
    if not (isinstance(image, Lazy) or isinstance(results.get('inputs'), Lazy)):
        return results
    shown = LazyDict(results)
    if type(image) is LazyImage and image.followers is not None:
        shown.update({key: LazyTarget(image.followers, key) for key in image.followers.moved_keys})
    return shown


def taken_back(shown: Any) -> Any:
    """What such code has returned, for the adapters. What it has not touched goes on waiting."""
    if type(shown) is not LazyDict:
        return shown
    results = unguarded(shown)
    image = results.get('img')
    followers = image.followers if type(image) is LazyImage else None
    waiting = {key: one for key, one in results.items() if type(one) is LazyTarget}
    keys = _TARGETS.intersection(results).union(followers.moved_keys if followers else ())
    if followers and all(getattr(waiting.get(key), 'followers', None) is followers for key in keys):
        return {key: value for key, value in results.items() if key not in waiting}
    results.update({key: real(one) for key, one in waiting.items()})
    if followers:
        results['img'] = image.but(followers=None)  # type: ignore[union-attr]
    return results
