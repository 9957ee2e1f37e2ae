"""A sample of mmseg's or mmdet's behind a crop network.

The crop cuts the annotations that are loaded by then. Each later step is watched, and what it loads
is cut too, so a load step needs to know nothing of crops. ``ori_shape`` stays the source's, as load
steps expect, and carries the record of the crop to the model; see ``bindings.uncropping``.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import UsageError, describe, type_name
from ..targets.window import (
    BOXES,
    COORDINATES,
    MAPS,
    MASKS,
    PLACELESS,
    ROWS,
    Window,
    annotations_in,
    cut,
    is_blank,
    keep_rows,
    size_of,
)
from .run import Run, current_run
from .values import LazyDict, peek

_ROUNDING = 0.01  # of a pixel, by a step that takes boxes to another form and back
# These say nothing of which sample it is. A step that reads only them and annotations cannot load.
_ANONYMOUS = frozenset(
    {'img', 'img_shape', 'ori_shape', 'pad_shape', 'scale', 'scale_factor', 'keep_ratio', 'flip'}
    | {'flip_direction', 'homography_matrix', 'source_crop', 'seg_fields', 'mix_results'}
    | {*MAPS, MASKS, *COORDINATES, *PLACELESS}
)


@dataclass(frozen=True, eq=False)
class Crop:
    """What the crops so far have done to a sample.

    Attributes:
        window: What is left of the source. None if a step had moved the pixels before a crop.
        background: The class that a segmentor is taken to predict outside it, if one was given.
        trains: Whether the sample is for our training loader, so that nobody scores it.
        kept: Which of the source's instances are left, once boxes have been cut.
        inside: The keys of the annotations that are in the crop's frame.
        whole: Those annotations as they were loaded, if they are to be scored.
    """

    window: Window | None
    background: int | None = None
    trains: bool = False
    kept: np.ndarray | None = None
    inside: frozenset[str] = frozenset()
    whole: dict[str, Any] = field(default_factory=dict)


class CroppedShape(tuple):
    """The source's height and width. It is the one thing that every pack step passes on."""

    crop: Crop

    def __deepcopy__(self, memo: dict) -> CroppedShape:
        return self


def crop_of(sample: Any) -> Crop | None:
    """That of a results dict or a data sample."""
    shape = sample.get('ori_shape')
    return shape.crop if type(shape) is CroppedShape else None


def crop_sample(
    results: dict, window: Window, size: tuple[int, ...], run: Run, background: int | None = None
) -> None:
    """Cut the annotations of an image of ``size``, of which ``window`` is left, and note that."""
    loaded, crop = annotations_in(results), _narrowed(results, window, size, run)
    kept = cut(results, loaded, window, size)
    if kept is not None and crop.kept is not None and len(kept) == crop.kept.sum():
        kept, later = crop.kept.copy(), kept
        kept[crop.kept] = later
    fresh = {key: value for key, value in loaded.items() if key not in crop.inside}
    _note(results, replace(crop, background=background, kept=kept), fresh, run)


def _narrowed(results: dict, window: Window, size: tuple[int, ...], run: Run) -> Crop:
    """The sample's record after one more crop. It also writes the metainfo."""
    height, width = results.setdefault('ori_shape', size)[:2]
    trains = run.training and run.key is not None
    crop = crop_of(results) or Crop(Window(0, 0, width, height), trains=trains)
    shift = np.array([[1, 0, -window.left], [0, 1, -window.top], [0, 0, 1]], dtype=np.float32)
    matrix = results.get('homography_matrix')
    results['homography_matrix'] = shift if matrix is None else shift @ matrix
    outer = _unmoved_window(crop, size, results)
    crop = replace(crop, window=outer and window.shifted(outer.left, outer.top))
    results.update(img_shape=window.size, source_crop=crop.window and tuple(crop.window))
    return crop


def _unmoved_window(crop: Crop, size: tuple[int, ...], results: dict) -> Window | None:
    """The crop's window, if an image of ``size`` is still just that part of the source."""
    unmoved = crop.window and crop.window.size == tuple(size) and not results.get('flip')
    return crop.window if unmoved else None


def _note(results: dict, crop: Crop, loaded: dict[str, Any], run: Run) -> None:
    """Write the record, with the annotations that have been cut, as they were ``loaded``."""
    scored = {k: v for k, v in loaded.items() if not run.training or not len(v)}
    shape = results['ori_shape'] = CroppedShape(results['ori_shape'])
    shape.crop = replace(crop, inside=crop.inside.union(loaded), whole=crop.whole | scored)


def call_watched(step: Any, results: dict, may_crop: bool = False) -> Any:
    """Call a step that we do not know. Behind a crop, see to the annotations that it loads.

    Args:
        may_crop: Whether it counts as a crop itself if it sets ``source_crop``.
    """
    if not may_crop and crop_of(results) is None:
        return step(results)
    before, shown = Before(step, results), LazyDict(dict.items(results))
    shown.read = read = set[str]()
    returned = step(shown)
    shown.read = None
    results.clear()
    results.update(dict.items(shown))
    returned = results if returned is shown else returned
    before.settle(returned, frozenset(read))
    return returned


class Before:
    """A sample as a step gets it."""

    def __init__(self, step: Any, results: dict) -> None:
        self.name, self.crop, self.image = type_name(step), crop_of(results), peek(results, 'img')
        self.annotations, self.source_crop = annotations_in(results), results.get('source_crop')
        whole = self.crop.whole if self.crop else {}
        scored = (key for key in self.annotations if len(whole.get(key, ())))
        self.scored = {key: _content(results, key) for key in scored}

    def settle(self, results: Any, read: Collection[str]) -> None:
        """After the step, which has ``read`` those keys."""
        if not isinstance(results, dict) or 'img' not in results:
            return
        if self.crop is not None and crop_of(results) is None:
            self._refuse_a_lost_record(results, self.crop)
        if crop_of(results) is not self.crop:  # it holds steps that have been seen to
            return
        declared = results.get('source_crop')
        if declared is not None and declared is not self.source_crop:
            self._take_its_crop(results, Window(*(round(float(one)) for one in declared)), read)
        elif self.crop is not None:
            loaded = self._loaded(results, read)
            self._refuse_an_edit(results, loaded)
            if loaded:
                self._take_what_it_loaded(results, self.crop, loaded, read)

    def _refuse_a_lost_record(self, results: dict, crop: Crop) -> None:
        """Training needs it only until the annotations are cut. mmseg's mosaic drops it then."""
        if not (current_run().training and crop.inside):
            raise UsageError(
                f'{self.name} replaces the ori_shape of {describe(results)} behind a crop, which '
                'needs it to place annotations and predictions. Leave it, or put the step before '
                'the crop.'
            )

    def _take_its_crop(self, results: dict, declared: Window, read: Collection[str]) -> None:
        """A step of the user's has said what it kept of the image that it was given."""
        size, run = self.image.shape[:2], current_run()
        if tuple(peek(results, 'img').shape[:2]) != declared.size:
            raise UsageError(
                f'{self.name} gives source_crop={tuple(declared)} for {describe(results)}, and an '
                'image of another size than that. Leave the scaling to a later step.'
            )
        loaded = annotations_in(results)
        if all(k not in read and v is self.annotations.get(k) for k, v in loaded.items()):
            crop_sample(results, declared, size, run)
        else:  # it has seen to the annotations itself
            crop = _narrowed(results, declared, size, run)
            crop = replace(crop, kept=None, inside=crop.inside.union(loaded))
            _note(results, crop, {k: v for k, v in self.annotations.items() if not len(v)}, run)

    def _has_same_image(self, results: dict) -> bool:
        image = peek(results, 'img')
        return image is self.image or image is getattr(self.image, 'made', None)

    def _loaded(self, results: dict, read: Collection[str]) -> dict[str, Any]:
        """The annotations that the step has added, or has replaced by others from the source."""
        now, old = annotations_in(results), self.annotations
        loaded = {key: one for key, one in now.items() if key not in old}
        clues = {*read} - _ANONYMOUS - old.keys()
        if read and not clues:
            return loaded
        leaves_the_image = self._has_same_image(results) or 'img' not in read
        for key in (key for key in now if key in old and now[key] is not old[key]):
            size = size_of(key, now[key])
            is_whole = size == results['ori_shape'][:2] and size != size_of(key, old[key])
            if key not in read or is_whole:
                if not np.array_equal(_plain(now[key]), _plain(old[key])):  # and not just a copy
                    loaded[key] = now[key]
            elif leaves_the_image and _is_new(key, now[key], old[key]):
                clue = min(map(str, clues))
                raise UsageError(
                    f'{self.name} reads both {key} and {clue} of {describe(results)} behind a '
                    f'crop, and changes {key}. So it is not clear whether they are now the '
                    "source's or the crop's. Put it before the crop."
                )
        return loaded

    def _refuse_an_edit(self, results: dict, loaded: Collection[str]) -> None:
        """What is scored is the annotation from before the crop, which would lack the edit."""
        if self._has_same_image(results) and any(
            key not in loaded and _content(results, key) != content
            for key, content in self.scored.items()
        ):
            raise UsageError(
                f'{self.name} edits the annotations of {describe(results)} behind a crop, and '
                'those of the whole image are scored. Put it and the step that loads them before '
                'the crop, or after the resize.'
            )

    def _take_what_it_loaded(
        self, results: dict, crop: Crop, loaded: dict[str, Any], read: Collection[str]
    ) -> None:
        run = current_run()
        crop = replace(crop, whole={k: v for k, v in crop.whole.items() if k not in loaded})
        # What a step makes of cropped annotations, such as an edge map, is in their frame.
        derives = any(key in read and key not in PLACELESS for key in crop.inside)
        window = _unmoved_window(crop, peek(results, 'img').shape[:2], results)
        if window is None:  # as in stock, what is loaded after a resize stays in the source's frame
            inside = [key for key, one in loaded.items() if derives or is_blank(key, one)]
            _note(
                results, replace(crop, inside=crop.inside.difference(loaded).union(inside)), {}, run
            )
            return
        # A map shows by its size which frame it is in. Coordinates are the source's, unless the
        # step could have scaled them to the crop.
        size, sees_the_crop = results['ori_shape'][:2], derives or {'img', 'img_shape'} & {*read}
        fitting = [k for k, v in loaded.items() if size_of(k, v) == window.size != size]
        doubtful = [k for k in loaded if (k in COORDINATES and sees_the_crop) or k in fitting]
        for key in doubtful:
            if not (is_blank(key, loaded[key]) or (key in fitting and derives)):
                raise UsageError(
                    f'{self.name} adds {key} to {describe(results)} behind a crop, and looks at '
                    "what that has left. So it is not clear whether they are the source's or the "
                    "crop's. Put it before the crop."
                )
        loaded = {key: one for key, one in loaded.items() if key not in fitting}
        kept = cut(results, loaded, window, size)
        if kept is None and crop.kept is not None:
            keep_rows(results, crop.kept, loaded.keys() & ROWS[BOXES])
        elif kept is not None and crop.kept is not None and not crop.kept.all():
            self._refuse_stale_rows(results, loaded, np.array_equal(kept, crop.kept))
        kept = crop.kept if kept is None else kept
        _note(results, replace(crop, kept=kept, inside=crop.inside.union(fitting)), loaded, run)

    def _refuse_stale_rows(self, results: dict, loaded: Collection[str], fit: bool) -> None:
        """After new boxes are cut. The other annotations have lost the rows of the old ones."""
        stale = [key for key in ROWS[BOXES] if key in self.annotations and key not in loaded]
        if stale and not fit:
            raise UsageError(
                f'{self.name} gives {describe(results)} other boxes behind a crop, which has '
                f'dropped the rows of {stale[0]} that the first ones left outside. Put it before '
                'the crop.'
            )


def _is_new(key: str, value: Any, earlier: Any) -> bool:
    """Whether an annotation shows something in a place where it did not. A filter does not."""
    if key in PLACELESS or not len(value):
        return False
    now, old = _plain(value), _plain(earlier)
    if key not in COORDINATES:
        return len(now) >= len(old) and not np.array_equal(now, old)
    if now.shape[1:] != old.shape[1:] or not len(old):
        return True
    gaps = np.abs(now[:, None] - old).reshape(len(now), len(old), -1).max(axis=2)
    return bool(gaps.min(axis=1).max() > _ROUNDING)


def _plain(value: Any) -> np.ndarray:
    if hasattr(value, 'to_ndarray'):  # a copy, so that sparse masks stay so
        return copy.copy(value).to_ndarray()
    return np.asarray(getattr(value, 'tensor', value))


def _content(results: dict, key: str) -> bytes:
    """Equal for equal annotations. A tensor's own pickle holds its address."""
    value = results.get(key)
    return pickle.dumps(_plain(value) if hasattr(value, 'tensor') else value)
