"""Plans some samples of a dataset, to learn what its images take in a batch and in the cache."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..cache import ImageCache, Meter
from ..errors import CudaInWorkerError
from ..lazy.run import DecodeFailed
from ..loader import Loader
from ..loader.collating import Column, Packing
from ..loader.fetch import Fetcher
from ..loader.parcel import Ticket
from ..plan import Key
from .sizes import some_indices

T = TypeVar('T')
SAMPLES = 8
_ENOUGH_BYTES = 32 << 20  # large images are slow to load, and a few of them tell as much
# Headers are quick to read, and a slot's size depends on how much the images vary. Of a small set
# only one in so many is read, or the survey would be a noticeable part of its epoch.
_FEWEST_HEADERS, _MOST_HEADERS, _ONE_IN, _HEADER_SECONDS = 32, 128, 32, 0.25
_DEVIATIONS = 3  # by which a slot, or the image cache, exceeds the mean
_LIKELY_CROP = 3 << 20  # the bytes of a crop whose box is not known yet
_LIKELY_FIELDS = 1 << 14


class _Meter(Meter):
    @property
    def mean_bytes(self) -> int:
        """The room that one entry takes."""
        return self.nbytes // max(len(self._lengths), 1)


class _Fetched(NamedTuple):
    """A sample of the survey.

    Attributes:
        sample: None unless its pixels wait.
        source_bytes: Those of its decoded sources, as far as they are known.
        target_bytes: Those of its maps, masks and boxes, if they travel with its pixels.
    """

    sample: Any
    meter: _Meter
    source_bytes: int
    target_bytes: int = 0


@dataclass
class Survey:
    """What some samples of a dataset take.

    Attributes:
        length: That of the dataset.
        in_batch: Each sample's bytes in a batch: if it is read from its ``file``, if it is
            ``cached``, and if a worker has ``finished`` it. It is empty if no pixels wait.
        in_cache: Each sample's bytes in the image cache.
        cold: Whether boxes are not known yet. All sizes are then those of whole images.
    """

    length: int
    in_batch: dict[str, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    in_cache: list[int] = field(default_factory=list)
    cold: bool = False

    def batch_costs(self, loader: Loader, batch_size: int) -> dict[str, int]:
        """The mean batch, the slot that nearly all fit in, and a cold batch that does not."""
        sources = np.array(self.in_batch['cached' if loader.cache.size else 'file'])
        if loader.cache.size and not loader.cache.holds_all:  # each image may come either way
            sources = np.maximum(sources, self.in_batch['file'])
        cold = self.bound(sources, batch_size) if self.cold and sources.max() > _LIKELY_CROP else 0
        ways = [np.minimum(sources, _LIKELY_CROP) if cold else sources]
        if loader.options.shares_plans or loader.lacks_kernels():
            ways.append(np.array(self.in_batch['finished']))
        mean = max(int(sizes.mean() * batch_size) for sizes in ways)
        slot = max(self.bound(sizes, batch_size) for sizes in ways)
        return dict(batch_bytes=mean, slot_bytes=slot, cold_bytes=cold)

    def bound(self, sizes: Any, n: int) -> int:
        """A bound on the sum of ``n`` samples, of which these are some."""
        # A sum varies, and so does the estimate of its mean unless every sample was seen.
        unseen = 1 - len(sizes) / self.length
        spread = np.std(sizes) * (n + unseen * n * n / len(sizes)) ** 0.5
        return int(np.mean(sizes) * n + _DEVIATIONS * spread)

    def add_waiting(self, fetcher: Fetcher, fetched: list[_Fetched]) -> None:
        """Plan these samples together, which takes far less time than a plan for each."""
        groups = collections.defaultdict(list)
        for one in fetched:
            paused = fetcher.paused([one.sample])
            groups[bool(paused), any(pause.cold for pause in paused)].append(one)
        for (_, cold), group in groups.items():
            try:
                self._add_alike(fetcher, group, cold)
            except Exception:  # they differ in type, or one is bad, which is left out
                for one in group if len(group) > 1 else ():
                    self.add_waiting(fetcher, [one])

    def _add_alike(self, fetcher: Fetcher, group: list[_Fetched], cold: bool) -> None:
        columns = _columns(fetcher, [one.sample for one in group])
        read = replace(fetcher.run.read, finishes=False)
        from_file = Packing(columns, replace(read, cache=None))
        pieces = _Meter(group[0].meter.asked_for)  # planning a mosaic may shrink its large pieces
        cached = Packing(columns, replace(read, device_kinds=False, cache=None if cold else pieces))
        reading: Any = cached.planned.reading
        # A transform's cached result has its sample's other values with it.
        lengths = reading.lengths + _LIKELY_FIELDS if cold else reading.kept_lengths
        room = dict(zip(cached.planned.roots, ImageCache.room_for(lengths), strict=True))
        finished = _finished_lengths(columns, len(group))
        ways = dict(file=from_file.lengths(), cached=cached.lengths(), finished=finished)
        for way, pixels in ways.items():
            self.in_batch[way] += np.add(pixels, [one.target_bytes for one in group]).tolist()
        for one, roots in zip(group, cached.roots_by_sample(), strict=True):
            kept = int(np.mean([room[root] for root in roots]))
            if len(roots) > 1:  # a mosaic's other images are samples of the same set, and kept once
                self.in_cache.append(max(one.meter.mean_bytes, pieces.mean_bytes, kept))
            else:
                self.in_cache.append(one.meter.nbytes + kept)
        self.cold |= cold


def _columns(fetcher: Fetcher, samples: list) -> list[Column]:
    """The images that wait. Either all the samples have paused, or none has."""
    paused = fetcher.paused(samples)
    if not paused:
        return fetcher.columns(samples)
    images = [one.image for one in paused if one.image is not None]
    return [Column(images, hashed=[False] * len(images))] if images else []


def _roots(columns: list[Column]) -> set:
    return {root for column in columns for image in column.images for root in image.roots()}


def _finished_lengths(columns: list[Column], count: int) -> list[int]:
    """Each sample's bytes after its plan. Workers do not finish one that has paused."""
    lengths = [0] * count
    for column in (column for column in columns if not column.hashed):
        for row, image in enumerate(column.images):
            lengths[row % count] += math.prod(image.size) * image.pixel.nbytes
    return lengths


def _fetch(fetcher: Fetcher, cache_asked_for: bool, index: int) -> _Fetched:
    meter = _Meter(cache_asked_for)
    with trial_sample(fetcher, index, meter) as sample:
        roots = _roots(_columns(fetcher, [sample]))
        if roots and fetcher.knows_collate:
            sources = sum(math.prod(root.size) * root.pixel.nbytes for root in roots)
            return _Fetched(sample, meter, max(sources, meter.nbytes), fetcher.head_bytes(sample))
        if isinstance(sample, dict):
            sample.values()  # makes the pixels, as the collate function will
    return _Fetched(None, meter, meter.nbytes)


def is_enough(sizes: list[int]) -> bool:
    return len(sizes) >= SAMPLES or (len(sizes) > 1 and sum(sizes) > _ENOUGH_BYTES)


@contextlib.contextmanager
def trial_sample(fetcher: Fetcher, index: int, cache: Any = None) -> Iterator[Any]:
    """A sample as a worker fetches it, to be read in the block. No bad file is counted."""
    ticket = Ticket([index], Key(batch=index))
    run = fetcher.new_run(ticket, defers=True)
    skipped = run.load.skipped
    run.load = replace(run.load, skipped=None if skipped is None else skipped.clone())
    run.read = replace(run.read, cache=cache)
    try:
        with run.active():
            yield fetcher.samples(ticket, run, [0])[0]
    except DecodeFailed as failure:
        raise failure.error from None


def each_that_loads(load: Callable[[int], T], indices: Iterable[int]) -> Iterator[T]:
    """What ``load`` gives for each index. If it fails on all of the first few, its first error."""
    errors, has_loaded = [], False
    for index in indices:
        try:
            yield load(index)
            has_loaded = True
        except CudaInWorkerError:
            raise
        except Exception as error:
            errors.append(error)
            if len(errors) == SAMPLES:
                break
    if not has_loaded:
        raise errors[0]


def take_survey(fetcher: Fetcher, cache_asked_for: bool = False) -> Survey:
    """For ``cache_asked_for``, see ``ImageCache.asked_for``."""
    survey = Survey(len(fetcher.dataset))
    sizes, unplanned = list[int](), list[_Fetched]()
    deadline = time.monotonic() + _HEADER_SECONDS
    count = min(max(survey.length // _ONE_IN, _FEWEST_HEADERS), _MOST_HEADERS)
    indices = some_indices(fetcher.dataset, count)
    for fetched in each_that_loads(partial(_fetch, fetcher, cache_asked_for), indices):
        sizes.append(fetched.source_bytes)
        if fetched.sample is None:
            survey.in_cache.append(fetched.meter.nbytes)
        else:
            unplanned.append(fetched)
        # To plan large images may decode them, which must count towards the deadline.
        if sum(one.source_bytes for one in unplanned) > _ENOUGH_BYTES:
            survey.add_waiting(fetcher, unplanned)
            unplanned = []
        if is_enough(sizes) and (time.monotonic() > deadline or not (unplanned or survey.in_batch)):
            break
    survey.add_waiting(fetcher, unplanned)
    return survey
