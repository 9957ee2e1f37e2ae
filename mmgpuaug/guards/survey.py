"""Plans a sample of a dataset, to learn what its images will take on each way of reading them."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..cache.store import ImageCache
from ..errors import CudaInWorkerError
from ..files import EncodedImage
from ..lazy import ReadOptions
from ..lazy.run import DecodeFailed
from ..loader import Loader
from ..loader.collating import Column, Packing, columns_of
from ..loader.fetch import Fetcher
from ..loader.parcel import Ticket
from ..loader.pipeline import paused_of
from ..plan import Key

T = TypeVar('T')
SAMPLES = 8
_ENOUGH_BYTES = 32 << 20  # large images are slow to load, and a few of them tell as much
# Headers are quick to read, and a slot's size depends on how much the images vary.
_MOST_HEADERS, _HEADER_SECONDS = 128, 0.25
_DEVIATIONS = 3  # by which a slot, or the image cache, exceeds the mean
_LIKELY_CROP = 3 << 20  # the bytes of a crop whose box is not known yet
_LIKELY_FIELDS = 1 << 14
_EXAMPLES = 4  # of each kind of JPEG


@dataclass
class Survey:
    """What some samples of a dataset take.

    Attributes:
        length: That of the dataset.
        in_batch: Each sample's bytes in a batch: if ``decoded``, ``cached``, or left ``encoded``.
            It is empty if no pixels wait.
        in_cache: Each sample's bytes in the image cache.
        cold: Whether boxes are not known yet. All sizes are then those of whole images.
        pixels: Those of each JPEG that the device could decode, and 0 for any other image.
        examples: Some of those files, by kind.
    """

    length: int
    in_batch: dict[str, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    in_cache: list[int] = field(default_factory=list)
    cold: bool = False
    pixels: list[int] = field(default_factory=list)
    examples: dict[str, list[EncodedImage]] = field(default_factory=dict)

    def batch_costs(self, loader: Loader, batch_size: int) -> dict[str, int]:
        """The mean batch, the slot that nearly all fit in, and a cold batch that does not."""
        kinds, room = loader.options.read.device_kinds, loader.cache.size
        sizes = np.array(self.in_batch['cached' if room else 'encoded' if kinds else 'decoded'])
        cold = self.bound(sizes, batch_size) if self.cold and sizes.max() > _LIKELY_CROP else 0
        if cold:
            sizes = np.minimum(sizes, _LIKELY_CROP)
        mean, slot = int(sizes.mean() * batch_size), self.bound(sizes, batch_size)
        return dict(batch_bytes=mean, slot_bytes=slot, cold_bytes=cold)

    def bound(self, sizes: Any, n: int) -> int:
        """A bound on the sum of ``n`` samples, of which these are some."""
        # A sum varies, and so does the estimate of its mean unless every sample was seen.
        unseen = 1 - len(sizes) / self.length
        spread = np.std(sizes) * (n + unseen * n * n / len(sizes)) ** 0.5
        return int(np.mean(sizes) * n + _DEVIATIONS * spread)

    def add(self, fetcher: Fetcher, index: int) -> int:
        """Take in a sample. Returns the bytes of its decoded sources, as far as they are known."""
        meter = _Meter()
        with trial_sample(fetcher, index, meter) as sample:
            paused = paused_of(sample)
            if paused is None:
                columns = (columns_of([sample]) or [[]])[0]
            else:
                columns = [Column([paused.image], hashed=[False])] if paused.image else []
            if columns and fetcher.knows_collate:
                read = replace(fetcher.run.read, finishes=False)
                return self._add_waiting(columns, bool(paused and paused.cold), read, meter)
            if isinstance(sample, dict):
                sample.values()  # makes the pixels, as the collate function will
        self.in_cache.append(meter.bytes)
        return meter.bytes

    def _add_waiting(
        self, columns: list[Column], cold: bool, read: ReadOptions, meter: _Meter
    ) -> int:
        roots: list = [root for one in columns for image in one.images for root in image.roots()]
        files = [root.loaded.image for root in roots]
        kinds = frozenset(file.header.kind for file in files if getattr(file, 'header', None))
        ways = dict(
            decoded=replace(read, device_kinds=False, cache=None),
            encoded=replace(read, device_kinds=read.device_kinds or kinds, cache=None),
            cached=replace(read, device_kinds=False, cache=meter),
        )
        packings = {way: Packing(columns, one, cacheable=not cold) for way, one in ways.items()}
        readings: dict[str, Any] = {way: one.planned.reading for way, one in packings.items()}
        for way, packing in packings.items():
            self.in_batch[way] += packing.lengths()
        encoded, cached = readings['encoded'], readings['cached']
        self.pixels.append(int((encoded.sizes.prod(axis=1) * encoded.encoded).sum()))
        self._keep_examples([encoded.samples[i].image for i in np.flatnonzero(encoded.encoded)])
        # A transform's cached result has its sample's other values with it.
        lengths = cached.lengths + _LIKELY_FIELDS if cold else cached.kept_lengths
        # The other images of a mosaic are samples of the same set, and are kept once.
        self.in_cache.append(meter.bytes + int(ImageCache.room_for(lengths).mean()))
        self.cold |= cold
        return max(int(cached.sizes.prod(axis=1).sum()) * cached.pixel.nbytes, meter.bytes)

    def _keep_examples(self, images: list[Any]) -> None:
        for image in images:
            found = self.examples.setdefault(image.header.kind, [])
            found += [image] * (len(found) < _EXAMPLES)


def some_indices(dataset: Any, count: int) -> list[int]:
    length = len(dataset)
    return np.random.default_rng(0).choice(length, min(count, length), replace=False).tolist()


def is_enough(sizes: list[int]) -> bool:
    return len(sizes) >= SAMPLES or (len(sizes) > 1 and sum(sizes) > _ENOUGH_BYTES)


class _Meter:
    """Stands for the image cache, and counts what making pixels in a worker would put in it."""

    def __init__(self) -> None:
        self._lengths: dict[bytes, int] = {}

    @property
    def bytes(self) -> int:
        return sum(self._lengths.values())

    def get(self, key: Any) -> None:
        return None

    def put(self, key: Any, image: np.ndarray) -> None:
        self._lengths[key] = ImageCache.room_for(image.nbytes)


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


def take_survey(fetcher: Fetcher) -> Survey:
    survey, sizes = Survey(len(fetcher.dataset)), []
    deadline = time.monotonic() + _HEADER_SECONDS
    indices = some_indices(fetcher.dataset, _MOST_HEADERS)
    for size in each_that_loads(partial(survey.add, fetcher), indices):
        sizes.append(size)
        if is_enough(sizes) and (time.monotonic() > deadline or not survey.in_batch):
            break
    return survey
