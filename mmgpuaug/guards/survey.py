"""Plans a sample of a dataset, to learn what its images will take on each way of reading them."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..feed import FeedLoader
from ..feed.fetch import Fetcher
from ..feed.image_cache import ImageCache
from ..files import BadFileError, EncodedImage
from ..structures import Key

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

    def batch_costs(self, loader: FeedLoader, batch_size: int) -> dict[str, int]:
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

    def add(self, fetcher: Fetcher, samples: list[dict]) -> None:
        """Take in samples that could share a batch."""
        ways = dict(decoded=(False, False), encoded=(True, False), cached=(False, True))
        for way, (on_device, caching) in ways.items():
            kinds = {image.header.kind for image in _files(samples) if image.header and on_device}
            asked = fetcher.read.device_kinds if on_device else False
            read = replace(fetcher.read, device_kinds=asked or frozenset(kinds))
            planned = fetcher.plan(samples, Key(), read, caching)
            reading, self.cold = planned.reading, self.cold or planned.cold
            lengths = np.diff(reading.starts)
            self.in_batch[way] += [
                int(lengths[rows].sum()) for rows in planned.owned or ()
            ] or lengths.tolist()
            if on_device:
                self.pixels += (reading.sizes.prod(axis=1) * reading.encoded).tolist()
                self._keep_examples(
                    [reading.samples[i].image for i in np.flatnonzero(reading.encoded).tolist()]
                )
        # A transform's cached result has its sample's other values with it.
        unknown = np.diff(reading.starts) + _LIKELY_FIELDS
        self.in_cache += ImageCache.room_for(
            unknown if planned.cold else reading.kept_lengths
        ).tolist()

    def _keep_examples(self, images: list[Any]) -> None:
        for image in images:
            found = self.examples.setdefault(image.header.kind, [])
            found += [image] * (len(found) < _EXAMPLES)


def some_indices(dataset: Any, count: int) -> list[int]:
    length = len(dataset)
    return np.random.default_rng(0).choice(length, min(count, length), replace=False).tolist()


def is_enough(sizes: list[int]) -> bool:
    return len(sizes) >= SAMPLES or (len(sizes) > 1 and sum(sizes) > _ENOUGH_BYTES)


def take_survey(fetcher: Fetcher) -> Survey | None:
    """None if no sample can be loaded. Raises StaysStockError if batches cannot be planned."""
    groups, sizes, held = collections.defaultdict(list), [], 0
    deadline, skipped = time.monotonic() + _HEADER_SECONDS, fetcher.load.skipped
    fetcher.load.skipped = None  # a bad file is reported, or counted, when its batch meets it
    try:
        for index in some_indices(fetcher.dataset, _MOST_HEADERS):
            try:
                sample = fetcher.deferred([index])[0]
            except BadFileError:
                continue
            image = _image(sample)
            groups[_raw(sample).loaded.kind].append(sample)
            sizes.append(int(np.prod(image.shape)) * image.dtype.itemsize)
            held += len(image.data) if getattr(image, 'header', None) else sizes[-1]
            if is_enough(sizes) and (held > 2 * _ENOUGH_BYTES or time.monotonic() > deadline):
                break
    finally:
        fetcher.load.skipped = skipped
    survey = Survey(len(fetcher.dataset))
    for samples in groups.values():
        survey.add(fetcher, samples)
    return survey if groups else None


def _raw(sample: dict) -> Any:
    inputs = sample['inputs']
    return inputs[0] if isinstance(inputs, list) else inputs


def _image(sample: dict) -> Any:
    return _raw(sample).loaded.image


def _files(samples: list[dict]) -> list[EncodedImage]:
    return [image for image in map(_image, samples) if isinstance(image, EncodedImage)]
