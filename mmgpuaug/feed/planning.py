"""Plans a batch in a worker, as far as that can be done without its pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ..files import EncodedImage, Layout
from ..networks import UnknownBoxError
from ..structures import Facts, Key, Pixel, Plan
from ..targets import mask_census, moving_keys
from ..transforms import Track, make_plan
from ..transforms.fitting import unfit_steps
from .finishing import Finishing
from .pack import RawImage, tracks_of
from .reading import Reading, ReadOptions, cache_levels
from .tail import Tail

_CENSUS_BATCHES = 4


class View(NamedTuple):
    """A batch's plan and data samples. There are several only under test-time augmentation.

    Attributes:
        recording: What the kernels' ``record`` has made of the plan.
    """

    plan: Plan
    tracks: list[Track]
    samples: Any
    recording: Any = None


class Planned(NamedTuple):
    """A batch before any pixel is touched.

    Attributes:
        cold: Whether it waits for boxes, or other results, that later epochs will know.
        cached: For each image, after how many stages the image cache keeps it; -1 for not at all.
        owned: If an image is made of several sources, the rows of each one's.
    """

    views: list[View]
    reading: Reading
    cold: bool
    cached: np.ndarray
    owned: list[list[int]] | None = None


def plan_batch(
    images: list[list[RawImage]],
    samples: list[list],
    key: Key,
    options: ReadOptions,
    caching: bool,
) -> Planned:
    """Plan each view of a batch, and how to read its images.

    Args:
        images, samples: For each view, those of every row.
    """
    loaded = [image.loaded for image in images[0]]
    whole, alone = Layout(loaded), len(images) == 1
    files = np.array([isinstance(one.image, EncodedImage) for one in loaded])
    digests = [one.file_digest if one.digest else None for one in loaded]
    targets = moving_keys(one.extras for one in loaded)

    def levels(fixed: Plan) -> np.ndarray:
        return np.where(files, cache_levels(whole.sizes, fixed, options), -1)

    views, cold, hashed = [], False, np.zeros(len(loaded), dtype=bool)
    cached = np.where(files & caching, 0, -1)
    for raw, fields in zip(images, samples, strict=True):
        tracks = tracks_of(raw)
        facts = whole.facts(fields, targets)._replace(files=digests)
        reaches = [_reach(track, facts.pixel, len(tracks) == 1) for track in tracks]
        choose = levels if caching and alone else None
        try:
            plan, tracks, chosen = _plan(tracks, reaches, facts, key, choose)
            cached = cached if chosen is None else chosen
        except UnknownBoxError:
            stops = [t.start + Tail((t.steps or ())[t.start :]).before_barrier for t in tracks]
            stops = list(map(min, stops, reaches))
            plan, tracks, _ = _plan(tracks, stops, facts, key, None)
            cold = cold or bool(files.all())
            cached[:] = -1  # what is kept later is the crop, and not the whole image
        if any(map(_starts_cached, tracks)):  # what is kept is that step's result
            cold, cached[:] = True, -1
        for track in tracks:
            if track.steps is None or Tail(track.steps[track.done :]).needs_digest:
                hashed[track.rows] = [loaded[row].digest for row in track.rows]
        views.append(View(plan, tracks, fields))
    if key.batch < _CENSUS_BATCHES and 'gt_seg_map' in targets:
        views[0].plan.tally.update(mask_census(one.extras for one in loaded))
    cached = np.where(hashed, np.minimum(cached, 0), cached)
    reading = Reading(loaded, views[0].plan if alone else None, options, cached, hashed)
    if reading.shortcut is not None:  # no step after a barrier may join a stage that has run
        views[0].plan.sealed = max(views[0].plan.sealed, int(reading.shortcut.done.max()))
    whole_plan = all(t.steps is not None and t.done == len(t.steps) for t in views[0].tracks)
    if options.finishes and options.windows and alone and whole_plan and not views[0].plan.views:
        return Planned(views, cast(Reading, Finishing(reading, views[0].plan)), cold, cached)
    return Planned(views, reading, cold, cached)


def _reach(track: Track, pixel: Pixel, alone: bool) -> int:
    """Where a worker's planning ends."""
    if not isinstance(track.steps, Tail):
        return 0
    rest = Tail(track.steps[track.start :])
    reach = rest.before_barrier if track.start else rest.reach
    return track.start + min([reach, *unfit_steps(rest[:reach], pixel, alone)])


def _starts_cached(track: Track) -> bool:
    hosting = track.steps[0]._hosting if track.steps and not track.start else None
    return hosting is not None and hosting.cache_token is not None


def _plan(
    tracks: Sequence[Track],
    stops: Sequence[int],
    facts: Facts,
    key: Key,
    levels: Callable[[Plan], np.ndarray] | None,
) -> tuple[Plan, list[Track], np.ndarray | None]:
    """The plan of each track up to its stop, and the tracks with that much done.

    With ``levels``, the steps that draw nothing get stages of their own, and the third result says
    how many of those the image cache is to hold.
    """
    pairs = list(zip(tracks, stops, strict=True))
    ready = [t._replace(steps=t.steps[:stop]) for t, stop in pairs if t.steps is not None]
    fixed = cached = None
    if levels is not None:
        ends = [next((n for n, s in enumerate(t.steps) if s.random), len(t.steps)) for t in ready]
        ends = [max(end, track.done) for track, end in zip(ready, ends, strict=True)]
        first = [t._replace(steps=t.steps[:end]) for t, end in zip(ready, ends, strict=True)]
        fixed = make_plan(first, facts, key)
        cached = levels(fixed)
        fixed.sealed = max(fixed.sealed, int(cached.max()))
        ready = [t._replace(done=end) for t, end in zip(ready, ends, strict=True)]
    plan = make_plan(ready, facts, key, fixed)
    return plan, [track._replace(done=stop) for track, stop in pairs], cached
