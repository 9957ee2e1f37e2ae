"""Plans a sample of a dataset, to learn what its images will take on each way of reading them."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..cache.store import ImageCache
from ..files import BadFileError, EncodedImage
from ..lazy import ReadOptions
from ..lazy.run import DecodeFailed
from ..loader import Loader
from ..loader.collating import Column, Packing, columns_of
from ..loader.fetch import Fetcher
from ..loader.parcel import Ticket
from ..loader.pipeline import paused_of
from ..plan import Key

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

    def add(self, sample: Any, read: ReadOptions, meter: _Meter) -> int:
        """Take in a sample. Returns the bytes of its decoded sources, or 0 if no pixels wait."""
        paused, kept = paused_of(sample), meter.take()
        if paused is None:
            columns = (columns_of([sample]) or [[]])[0]
        else:
            columns = [Column([paused.image], hashed=[False])] if paused.image else []
        if not columns:
            self.in_cache.append(kept)
            return 0
        cold, read = bool(paused and paused.cold), replace(read, finishes=False)
        files = [
            root.loaded.image for one in columns for image in one.images for root in image.roots()
        ]
        kinds = frozenset(file.header.kind for file in files if getattr(file, 'header', None))
        ways = dict(
            decoded=replace(read, device_kinds=False, cache=None),
            encoded=replace(read, device_kinds=read.device_kinds or kinds, cache=None),
            cached=replace(read, device_kinds=False, cache=meter),
        )
        readings: dict[str, Any] = {}
        for way, options in ways.items():
            packing = Packing(columns, options, cacheable=not cold)
            self.in_batch[way] += packing.lengths()
            readings[way] = packing.planned.reading
        encoded, cached = readings['encoded'], readings['cached']
        self.pixels.append(int((encoded.sizes.prod(axis=1) * encoded.encoded).sum()))
        self._keep_examples([encoded.samples[i].image for i in np.flatnonzero(encoded.encoded)])
        # A transform's cached result has its sample's other values with it.
        lengths = cached.lengths + _LIKELY_FIELDS if cold else cached.kept_lengths
        self.in_cache.append(
            kept + meter.take() // len(ways) + int(ImageCache.room_for(lengths).sum())
        )
        self.cold |= cold
        return int(cached.sizes.prod(axis=1).sum()) * cached.pixel.nbytes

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
    """Stands for the image cache, and counts what steps that read the pixels would put in it."""

    _bytes = 0

    def get(self, key: bytes) -> None:
        return None

    def put(self, key: bytes, image: np.ndarray) -> None:
        self._bytes += ImageCache.room_for(image.nbytes)

    def take(self) -> int:
        taken, self._bytes = self._bytes, 0
        return taken


def sample_at(fetcher: Fetcher, index: int, cache: Any = None) -> Any:
    """A sample as a worker fetches it. A bad file is counted only when its batch meets it."""
    ticket = Ticket([index], Key(batch=index))
    run = fetcher.new_run(ticket, defers=True)
    skipped = run.load.skipped
    run.load = replace(run.load, skipped=None if skipped is None else skipped.clone())
    run.read = replace(run.read, cache=cache)
    with run.active():
        return fetcher.samples(ticket, run, [0])[0]


def take_survey(fetcher: Fetcher) -> Survey | None:
    """None if no sample can be loaded."""
    survey, meter, sizes = Survey(len(fetcher.dataset)), _Meter(), []
    deadline = time.monotonic() + _HEADER_SECONDS
    for index in some_indices(fetcher.dataset, _MOST_HEADERS):
        try:
            sizes.append(survey.add(sample_at(fetcher, index, meter), fetcher.run.read, meter))
        except (BadFileError, DecodeFailed):
            continue
        if is_enough(sizes) and time.monotonic() > deadline:
            break
    return survey if sizes else None
