"""Reads only what a batch's plan needs: a window, a cached result, or an image that is shrunk here.

Which way an image takes depends on the image, the plan, and whether the image cache has it or has
room for it. On the ``cpu`` kernels no way changes a pixel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import xxhash

from ..files import EncodedImage, Layout, Loaded, nvcodec
from ..files.header import JpegHeader
from ..files.reader import Store
from ..kernels import Execution, host_buffer, select_kernels
from ..plan import Border, Images, Jpeg, Plan, Resample, Shortcut

LARGE_PIXELS = 1 << 20  # a window of this size is resampled in the worker,
_SHRINKS = 4  # if that leaves at most this share of it
_WORTH_SKIPPING = 8_000  # pixels below a window, for which a file's decoding is stopped early
# No filter reads further than this from a pixel's place, counted in the larger of the two pixels.
FILTER_REACH = 5
_HOST = torch.device('cpu')


class Cache(Store, Protocol):
    """Keeps arrays by key, beside what it keeps of files."""

    @property
    def for_this_run(self) -> Cache:
        """One that is in memory, and ends with the run."""

    def __contains__(self, key: bytes) -> bool:
        """It reads no pixels. A later ``get`` may still miss."""

    def get(self, key: bytes) -> np.ndarray | None:
        """An array that must not be written."""

    def put(self, key: bytes, array: np.ndarray) -> None: ...


@dataclass(frozen=True)
class ReadOptions:
    """The ways that one loader's images may take.

    Attributes:
        windows: Whether a part of an image may stand for all of it.
        resamples: Whether a worker may scale images, on the ``cpu`` kernels.
        device_kinds: The kinds of JPEG that the device decodes; True for all, even large ones.
        finishes: Whether a worker runs all of a plan, for want of quick kernels on the device.
        use: Counts the ``images`` that could have come from the cache, and the ``hits``.
    """

    windows: bool = True
    resamples: bool = True
    cache: Cache | None = None
    device_kinds: frozenset[str] | bool = False
    finishes: bool = False
    use: Counter[str] = field(default_factory=Counter, compare=False)

    def device_takes(self, header: JpegHeader | None) -> bool:
        """Whether the device decodes a file that has this header."""
        kinds = self.device_kinds
        return header is not None and (kinds if isinstance(kinds, bool) else header.kind in kinds)


class Reading(Layout):
    """The layout of a batch of which only what ``plan`` reads is held.

    Args:
        plan: None if all of every image is needed.
        cached: For each image, after how many stages the image cache keeps it; -1 for not at all.

    Attributes:
        kept_lengths: The bytes that each image takes in the cache.
    """

    def __init__(
        self,
        samples: Sequence[Loaded],
        plan: Plan | None,
        options: ReadOptions,
        cached: np.ndarray,
    ) -> None:
        super().__init__(samples)
        self._cached, self._cache, self._use = cached.copy(), options.cache, options.use
        self._stages = plan.leading_resamples() if plan and options.windows else []
        self._steps = [op.signatures() for op in self._stages[: max(cached.max(), 0)]]
        rows = np.arange(len(samples))

        # By the number of stages done: an image's size, and the window that is read of it next.
        wholes = np.array([self.sizes, *(op.size for op in self._stages)])
        corners, sizes = np.zeros_like(wholes), wholes.copy()
        for number, op in enumerate(self._stages):
            corners[number], sizes[number] = _widened(*op.window(), wholes[number])
        self._first = corners[0].copy(), sizes[0].copy()

        kept = wholes[np.maximum(cached, 0), rows]
        self._kept = kept.tolist()
        self.kept_lengths = kept.prod(axis=1) * self.pixel.nbytes * (cached >= 0)
        self._pass_by_a_full_cache()
        headers = [  # a file that the cache may serve is not read for its header
            getattr(sample.image, 'header', None) if level < 0 else None
            for sample, level in zip(samples, self._cached.tolist(), strict=True)
        ]
        plain, done = np.array([one is not None for one in headers]), np.maximum(self._cached, 0)
        if options.resamples and options.device_kinds is not True and not self.to_float:
            done = _after_shrinking(done, sizes, wholes)
        self._straight = plain & (done == 0)  # from the file to the buffer
        if options.device_kinds:
            self.encoded = self._straight & list(map(options.device_takes, headers))
        whole = self._straight & ~self.encoded & ~_is_worth_cutting(sizes[0], self.sizes)
        bottoms = corners[0, whole, 0] + sizes[0, whole, 0]
        corners[0, whole], sizes[0, whole] = 0, self._from_the_top(rows[whole], bottoms)
        self.turns[self._straight] = [headers[i].orientation for i in rows[self._straight]]  # type: ignore[union-attr]

        self._done, self._corners, self.held = done, corners[done, rows], sizes[done, rows]
        if done.any() or (self.held != self.sizes).any():
            self.shortcut = Shortcut(done, self._corners, self.held)

    def write_image(self, row: int, space: np.ndarray) -> Jpeg | None:
        image, corner, size = self.samples[row].image, self._corners[row], self.held[row]
        self._use['images'] += bool(self.kept_lengths[row])
        if self._straight[row]:
            assert isinstance(image, EncodedImage)
            if self.encoded[row]:
                return image.write_encoded(corner, size, space)
            image.decode_window(corner, size, space)
            return None
        done, level = int(self._done[row]), int(self._cached[row])
        if level >= 0:
            pixels, at = self._through_cache(row, level), np.zeros(2, dtype=np.int64)
        else:
            (pixels, at), level = self._read(row), 0
        if level < done:
            pixels = self._resampled(row, pixels, at, level, done)
        else:
            corner = corner - at
        (top, left), (height, width) = corner.tolist(), size.tolist()
        window = pixels[top : top + height, left : left + width]
        space.view(pixels.dtype).reshape(window.shape)[...] = window
        return None

    def _from_the_top(self, rows: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
        """The sizes of these plain JPEGs, cut off at ``bottoms`` where that spares decoding."""
        sizes = self.sizes[rows]
        for n in np.flatnonzero((sizes[:, 0] - bottoms) * sizes[:, 1] >= _WORTH_SKIPPING).tolist():
            if self.samples[rows[n]].image.can_stop_early:  # type: ignore[union-attr]
                sizes[n, 0] = bottoms[n]
        return sizes

    def _pass_by_a_full_cache(self) -> None:
        """An image that the cache neither has nor will keep is read as it would be with none."""
        if self._cache is None:
            return
        for row, length in enumerate(self.kept_lengths.tolist()):
            if length and not (self._cache.has_room(length) or self._key(row) in self._cache):
                self._cached[row] = -1

    def _key(self, row: int) -> bytes:
        steps = b''.join([signatures[row] for signatures in self._steps[: self._cached[row]]])
        return pixels_key(self.samples[row].image, self._kept[row], steps)  # type: ignore[arg-type]

    def _through_cache(self, row: int, level: int) -> np.ndarray:
        """The image after ``level`` stages."""
        image = self.samples[row].image
        assert self._cache is not None and isinstance(image, EncodedImage)
        key = self._key(row)
        pixels = self._cache.get(key)
        self._use['hits'] += pixels is not None
        if pixels is None:
            pixels = self._resampled(row, *self._read(row), 0, level) if level else image.decode()
            self._cache.put(key, pixels)
        return pixels

    def _read(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """At least what the first stage reads of the source, and where that lies in it."""
        image, (corner, size) = self.samples[row].image, (one[row] for one in self._first)
        if not isinstance(image, EncodedImage):
            return image, np.zeros_like(corner)
        if image.header is None:
            return image.decode(), np.zeros_like(corner)
        start, shown, whole = corner, size, self.sizes[row]
        # A filter's weights depend on the size of all that it scales. So it gets that much, of
        # which only the part that a later crop shows need be decoded.
        if self._stages and size.prod() >= LARGE_PIXELS:
            start, shown = _shown(self._stages[0].take(np.array([row])), corner, size)
            if _is_worth_cutting(shown, size) and nvcodec.window_decoder():
                pixels, (top, left) = np.zeros((*size, 3), np.uint8), start - corner
                pixels[top:, left:][: shown[0], : shown[1]] = image.window(start, shown)
                return pixels, corner
        if _is_worth_cutting(size, whole):
            return image.window(corner, size), corner
        (needed,) = self._from_the_top(np.array([row]), (start + shown)[:1])
        if needed[0] == whole[0]:
            return image.decode(), np.zeros_like(corner)
        pixels = host_buffer(3 * int(whole.prod())).numpy().reshape(*whole, 3)
        image.decode_window(np.zeros_like(corner), needed, pixels[: needed[0]].ravel())
        return pixels, np.zeros_like(corner)

    def _resampled(
        self, row: int, pixels: np.ndarray, corner: np.ndarray, start: int, stop: int
    ) -> np.ndarray:
        stages = [op.take(np.array([row])) for op in self._stages[start:stop]]
        stages[0] = stages[0].within(corner[None])
        execution = Execution(select_kernels('cpu', _HOST), Images.over(pixels))
        return execution.run(stages).result().arrays()[0]


def decoded(file: EncodedImage, options: ReadOptions) -> np.ndarray:
    """All of a file's image in memory of its own, by way of the image cache if there is one."""
    pixels, cache = np.empty(file.shape, file.dtype), options.cache
    found = None if cache is None else cache.get(pixels_key(file, file.shape))
    if found is None:
        file.decode(pixels.view(np.uint8).ravel())
    else:
        pixels[...] = found
    if cache is not None:
        options.use.update(images=1, hits=found is not None)
        if found is None:
            cache.put(pixels_key(file, file.shape), pixels)
    return pixels


def pixels_key(file: EncodedImage, size: Sequence[int], steps: bytes = b'') -> bytes:
    """That of a file's image in the cache, after stages that have these signatures.

    Its size counts too: a stage that keeps only the top left, at its own size, has no signature.
    """
    return xxhash.xxh3_128_digest(b'pixels %d %d ' % (size[0], size[1]) + file.digest + steps)


def cache_levels(sizes: np.ndarray, fixed: Plan, options: ReadOptions) -> np.ndarray:
    """After how many stages to keep each image, given the plan of the ops before a random one.

    Only resamples count, and none if the first makes floats. An image that they make over twice as
    large is kept as it was decoded.
    """
    stages: list[Resample] = fixed.leading_resamples()
    copies = all((op.scaled == op.length).all() for op in stages)
    if not (stages and options.windows and (options.resamples or copies)) or stages[0].to_float:
        return np.zeros(len(sizes), dtype=np.int64)
    return len(stages) * (stages[-1].size.prod(axis=1) <= 2 * sizes.prod(axis=1))


def _widened(corner: np.ndarray, size: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, ...]:
    start = np.maximum(corner - nvcodec.WINDOW_MARGIN, 0)
    return start, np.minimum(corner + size + nvcodec.WINDOW_MARGIN, whole) - start


def _shown(op: Resample, corner: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the window that a stage scales, the part that has a say in what its later crop keeps."""
    if op.border[0] != Border.CONSTANT:
        return corner, size
    back, (left, top, right, bottom) = np.linalg.inv(op.matrices()[0]), op.visible()[0]
    ends = (back @ [[left, right], [top, bottom], [1, 1]])[1::-1]
    reach = FILTER_REACH * max(np.abs(back[:2, :2]).max(), 1) + nvcodec.WINDOW_MARGIN
    box = np.array([np.floor(ends.min(axis=1) - reach), np.ceil(ends.max(axis=1) + reach)])
    start, stop = box.astype(np.int64).clip(corner, corner + size)
    return start, stop - start


def _is_worth_cutting(window: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Whether to keep the window alone.

    Its decoder is the slower one, and must still read the rows above. It gains on half of a
    photograph or less, but not on a small one, where its fixed cost shows. With no such decoder, a
    window is copied out only of an image that is too large to send.
    """
    part, total = window.prod(axis=-1), whole.prod(axis=-1)
    small = (2 * part <= total) & (total - part >= 60_000) & (window.min(axis=-1) >= 8)
    return small & ((total >= LARGE_PIXELS) | bool(small.any() and nvcodec.window_decoder()))


def _after_shrinking(done: np.ndarray, windows: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """For a large image, the stages up to the first that leaves a small share of it."""
    read = windows[done, np.arange(len(done))].prod(axis=1)
    after = np.arange(len(wholes))[:, None] > done
    small = after & (_SHRINKS * windows.prod(axis=2) <= read) & (read >= LARGE_PIXELS)
    return np.where(small.any(axis=0), small.argmax(axis=0), done)
