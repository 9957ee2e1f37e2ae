"""A sample of mmseg's or mmdet's behind a crop network.

Such a sample has two frames. Its image, and the annotations that were loaded by then, are the
crop's. ``ori_shape``, the files and the raw ``instances`` stay the source's, as load steps expect.

Each later step is watched, and works in the frame of what it reads. What it makes from the source
is cut, so a load step needs to know nothing of crops. What it makes from the crop is left as it is.
If it mixes the two, and has not asked where the crop lies, the run stops.

``ori_shape`` also carries the record of the crop to the model; see ``bindings.uncropping``.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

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
from .image import LazyImage
from .run import Run, current_run
from .step_reads import WINDOW_KEYS, Records, call_and_note_reads
from .values import peek, real

_MEND = "Put it before the crop, or have it work in the window that results['source_crop'] gives."
_ROUNDING = 0.01  # of a pixel, by a step that takes boxes to another form and back
# These keys show what the crop has left of the image.
_OF_THE_CROP = frozenset({'img', 'img_shape', 'pad_shape', 'scale_factor'})
# These say nothing of which sample it is, so a step can load nothing by them.
_ANONYMOUS = frozenset(
    {'ori_shape', 'height', 'width', 'scale', 'keep_ratio', 'flip', 'flip_direction'}
    | {'seg_fields', 'label_map', 'reduce_zero_label', 'mix_results'}
    | {*_OF_THE_CROP, *WINDOW_KEYS, *MAPS, MASKS, *COORDINATES, *PLACELESS}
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
    results: dict,
    window: Window,
    size: tuple[int, ...],
    run: Run,
    background: int | None = None,
    done: Collection[str] = (),
) -> None:
    """Cut the annotations of an image of ``size``, of which ``window`` is left, and note that.

    Args:
        done: The annotations that have been cut already, by a crop of the user's.
    """
    loaded = {key: one for key, one in annotations_in(results).items() if key not in done}
    crop = _narrowed(results, window, size, run)
    kept = cut(results, loaded, window, size)
    if kept is not None and crop.kept is not None and len(kept) == crop.kept.sum():
        kept, later = crop.kept.copy(), kept
        kept[crop.kept] = later
    fresh = {key: value for key, value in loaded.items() if key not in crop.inside}
    background = crop.background if background is None else background
    crop = replace(crop, background=background, kept=kept, inside=crop.inside.union(done))
    _note(results, crop, fresh, run)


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
    before = Before(step, results)
    before.keep_copies()
    returned, read, records = call_and_note_reads(step, results)
    before.settle(returned, read, records)
    return returned


class Before:
    """A sample as a step gets it, to be compared with what the step returns.

    Attributes:
        image, annotations: The objects that the step is given.
        pixels, contents: The same, or copies if the step may edit them in place.
    """

    def __init__(self, step: Any, results: dict) -> None:
        self.name, self.crop = type_name(step), crop_of(results)
        self.image = self.pixels = peek(results, 'img')
        self.annotations = self.contents = annotations_in(results)
        self.source_crop, self.read = results.get('source_crop'), set[str]()

    def keep_copies(self) -> None:
        """So that an edit in place shows. Copying a lazy image makes no pixels."""
        self.contents = copy.deepcopy(self.annotations)
        if isinstance(self.image, np.ndarray | LazyImage):
            self.pixels = copy.deepcopy(self.image)

    def settle(self, results: Any, read: Collection[str], records: Records | None = None) -> None:
        """After the step, which has ``read`` those keys."""
        if not isinstance(results, dict) or 'img' not in results:
            return
        if self.crop is not None and crop_of(results) is None:
            self._require_the_record(results, self.crop)
        if crop_of(results) is not self.crop:  # it holds steps that have been seen to
            return
        self.read = set(read)
        declared: Any = results.get('source_crop')
        crops = declared is not None and declared is not self.source_crop
        if self.crop is not None:
            loaded = {} if crops else self._loaded(results, self.crop)
            if records and not (loaded and self._has_same_pixels(results)):
                self._require_one_frame(results, self.crop, records)
            if not crops:
                self._require_no_edit(results, self.crop, loaded)
                self._take_what_it_made(results, self.crop, loaded)
        if crops:
            self._take_its_crop(results, Window(*(round(float(one)) for one in declared)))

    def _refuse(self, fault: str, mend: str = 'Put it before the crop.') -> NoReturn:
        raise UsageError(f'{self.name} {fault} {mend}')

    def _require_the_record(self, results: dict, crop: Crop) -> None:
        """Training needs it only until the annotations are cut. mmseg's mosaic drops it then."""
        if not (current_run().training and crop.inside):
            self._refuse(
                f'replaces the ori_shape of {describe(results)} behind a crop, which needs it to '
                'place annotations and predictions.',
                'Leave it, or put the step before the crop.',
            )

    def _take_its_crop(self, results: dict, declared: Window) -> None:
        """A step of the user's has said what it kept of the image that it was given."""
        size = tuple(self.image.shape[:2])
        if _image_size(results) != declared.size:
            self._refuse(
                f'gives source_crop={tuple(declared)} for {describe(results)}, and an image of '
                'another size than that.',
                'Leave the scaling to a later step.',
            )
        now = annotations_in(results)
        done = [key for key in now if size_of(key, now[key]) != size and self._changed(key, now)]
        crop_sample(results, declared, size, current_run(), done=done)
        empty = {key: one for key, one in self.contents.items() if not len(one)}
        _note(results, results['ori_shape'].crop, empty, current_run())  # those are whole as well

    def _changed(self, key: str, now: dict[str, Any]) -> bool:
        if key not in self.annotations:
            return True
        is_untouched = now[key] is (self.contents if key in self.read else self.annotations)[key]
        return not (is_untouched or np.array_equal(_plain(now[key]), _plain(self.contents[key])))

    def _has_same_image(self, results: dict) -> bool:
        """Whether the step has put no other in its place. A copy of a lazy image is the same."""
        image, old = peek(results, 'img'), self.image
        if type(image) is type(old) is LazyImage:
            return image.base is old.base and image.ops is old.ops
        return image is old or image is getattr(old, 'made', None)

    def _has_same_pixels(self, results: dict) -> bool:
        image = peek(results, 'img')
        return self._has_same_image(results) and (
            type(image) is LazyImage or np.array_equal(image, real(self.pixels))
        )

    def _loaded(self, results: dict, crop: Crop) -> dict[str, Any]:
        """The annotations in the source's frame that the step has added or changed."""
        now, old = annotations_in(results), self.contents
        clues = self.read - _ANONYMOUS - old.keys()
        seen = self.read & (_OF_THE_CROP | crop.inside.difference(PLACELESS))
        source, size = results['ori_shape'][:2], _image_size(results)

        def is_the_sources(key: str) -> bool:
            if key in PLACELESS:  # these go with their boxes, if the step has given those too
                boxes = next(one for one, rows in ROWS.items() if key in rows)
                if boxes in now and self._changed(boxes, now):
                    return is_the_sources(boxes)
                return key not in old or key not in self.read
            if size_of(key, now[key]) == source != size:  # a map shows its frame by its size
                return True
            if self.read & WINDOW_KEYS:
                return False
            if not seen:
                return True
            if not clues or not _is_new(key, now[key], old.get(key)):
                return False
            if key in old and key in self.read and not self._has_same_pixels(results):
                return False  # it is an augmentation
            if _unmoved_window(crop, size, results) and size == source:  # the two frames are one
                return True
            self._refuse(
                f'reads both {key if key in seen else min(seen)} and {min(map(str, clues))} of '
                f'{describe(results)} behind a crop, and {"changes" if key in old else "adds"} '
                f"{key}. So it is not clear whether they are now the source's or the crop's.",
                _MEND,
            )

        may_reload = clues or not self.read & _OF_THE_CROP.union(old)
        keys = (
            key
            for key in now
            if key not in old or (may_reload and key in crop.inside and self._changed(key, now))
        )
        return {key: now[key] for key in keys if is_the_sources(key)}

    def _require_one_frame(self, results: dict, crop: Crop, records: Records) -> None:
        """Refuse a step that has laid the dataset's records over what the crop has left."""
        has_dropped = crop.kept is not None and not crop.kept.all()
        rows = self.read & crop.inside.intersection(ROWS[BOXES])
        if records.placed and self.read & _OF_THE_CROP:
            cropped, whole = min(self.read & _OF_THE_CROP), records.placed[0]
        elif records.by_instance and has_dropped and rows:
            cropped, whole = min(rows), 'the rows of instances'
        else:
            return
        if not self.read & WINDOW_KEYS:
            self._refuse(
                f'uses {cropped} of {describe(results)} with {whole} behind a crop. The first is '
                'of the crop, and the second of the whole image.',
                _MEND,
            )

    def _require_no_edit(self, results: dict, crop: Crop, loaded: Collection[str]) -> None:
        """What is scored is the annotation from before the crop, which would lack the edit."""
        now = annotations_in(results)
        scored = [key for key in now if key not in loaded and len(crop.whole.get(key, ()))]
        if (
            scored
            and self._has_same_image(results)
            and any(self._changed(key, now) for key in scored)
        ):
            self._refuse(
                f'edits the annotations of {describe(results)} behind a crop, and those of the '
                'whole image are scored.',
                'Put it and the step that loads them before the crop, or after the resize.',
            )

    def _take_what_it_made(self, results: dict, crop: Crop, loaded: dict[str, Any]) -> None:
        """Cut what it has ``loaded``. Whatever else it has added is in the crop's frame."""
        now, run = annotations_in(results), current_run()
        derived = {k: v for k, v in now.items() if k not in self.annotations and k not in loaded}
        if not (loaded or derived):
            return
        empty = {key: one for key, one in derived.items() if not len(one)}
        inside = crop.inside.difference(loaded).union(derived)
        window = _unmoved_window(crop, _image_size(results), results)
        if window is None:  # as in stock, what is loaded after a resize stays in the source's frame
            inside = inside.union(key for key, one in loaded.items() if is_blank(key, one))
            outdated = {*loaded, *(PLACELESS if BOXES in loaded else ())}
            whole = {key: one for key, one in crop.whole.items() if key not in outdated}
            _note(results, replace(crop, inside=inside, whole=whole), empty, run)
            return
        kept = cut(results, loaded, window, results['ori_shape'][:2])
        if kept is None and crop.kept is not None:
            keep_rows(results, crop.kept, loaded.keys() & ROWS[BOXES])
        elif kept is not None and crop.kept is not None and not crop.kept.all():
            self._require_fresh_rows(results, loaded, np.array_equal(kept, crop.kept))
        whole = {key: one for key, one in crop.whole.items() if key not in loaded}
        crop = replace(crop, kept=crop.kept if kept is None else kept, inside=inside, whole=whole)
        _note(results, crop, loaded | empty, run)

    def _require_fresh_rows(self, results: dict, loaded: Collection[str], fit: bool) -> None:
        """After new boxes are cut. The other annotations have lost the rows of the old ones."""
        stale = [key for key in ROWS[BOXES] if key in self.annotations and key not in loaded]
        if stale and not fit:
            self._refuse(
                f'gives {describe(results)} other boxes behind a crop, which has dropped the rows '
                f'of {stale[0]} that the first ones left outside.'
            )


def _image_size(results: dict) -> tuple[int, ...]:
    """It is empty for a PIL image, or a list of views."""
    return tuple(getattr(peek(results, 'img'), 'shape', ())[:2])


def _is_new(key: str, value: Any, earlier: Any) -> bool:
    """Whether an annotation shows something in a place where it did not.

    One that has only been filtered or renumbered does not.
    """
    if not len(value):
        return False
    if earlier is None:
        return not is_blank(key, value)
    now, old = _plain(value), _plain(earlier)
    if key == MASKS:
        return len(now) >= len(old)
    if now.shape[1:] != old.shape[1:] or not len(old):
        return True
    if key in COORDINATES:
        gaps = np.abs(now[:, None] - old).reshape(len(now), len(old), -1).max(axis=2)
        return bool(gaps.min(axis=1).max() > _ROUNDING)
    _, first, classes = np.unique(old.ravel(), return_index=True, return_inverse=True)
    return now.shape != old.shape or not np.array_equal(now.ravel()[first][classes], now.ravel())


def _plain(value: Any) -> np.ndarray:
    if hasattr(value, 'to_ndarray'):  # a copy, so that sparse masks stay so
        return copy.copy(value).to_ndarray()
    return np.asarray(getattr(value, 'tensor', value))
