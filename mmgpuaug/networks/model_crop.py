"""What CropBySeg and CropByDet share: the box cache, and the way from a box to a crop."""

from __future__ import annotations

import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from operator import methodcaller
from typing import Any

import numpy as np
import torch
import xxhash

from .. import compat, log
from ..errors import UsageError
from ..files.shared import SharedTable
from ..structures import Plan
from ..targets.shapes import corners, mapped
from .box_cache import CHECKS, BoxCache, Check
from .step import steps_in
from .viewing import Look, ViewingStep

_SAVE_INTERVAL = 120  # seconds
_WIDEST_MARGIN = 4.0  # of the box
_NEARLY_ALL = 0.95
_signature = methodcaller('signature')


class UnknownBoxError(Exception):
    """A crop that is being planned without pixels needs its network."""


class ModelCrop(ViewingStep):
    """Crops each image round what a frozen network finds in a small view of it.

    Subclasses also write :meth:`box`. See ``CropBySeg`` for the arguments.

    Attributes:
        on_boxes: If set, it is called with each sample, its box and its image's size.
        known: The boxes that workers can read, once :meth:`share` has been called.
    """

    known: SharedTable | None = None

    def __init__(self, *args: Any, margin: float = 20, square: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(margin, bool) or not isinstance(margin, int | float) or margin < 0:
            raise UsageError(
                f'{self.name}: margin={margin!r} must be pixels (int) or a fraction (float).'
            )
        if isinstance(margin, float) and not margin <= _WIDEST_MARGIN:
            raise UsageError(
                f'{self.name}: margin={margin!r} is a float, so it means {margin:g} times the box '
                f'on each side, and the most is {_WIDEST_MARGIN}. For pixels, write a whole number.'
            )
        self.margin, self.square = margin, square
        self.cache_file = None if isinstance(self.cache, bool | None) else os.fspath(self.cache)
        self.on_boxes: Any = None
        self._saved_at = time.monotonic()
        self._census: Counter[str] = Counter()

    def box(self, reduced: np.ndarray) -> np.ndarray:
        """x0, y0, x1, y1, as fractions of the image; zeros if nothing was found."""
        raise NotImplementedError

    @cached_property
    def store(self) -> BoxCache:
        store = BoxCache.shared(
            None if self.cache_file else weakref.ref(self.network), self.cache_file
        )
        weakref.finalize(self, _save_in, os.getpid(), store)
        return store

    @cached_property
    def _owner(self) -> bytes:
        return xxhash.xxh3_64_digest(self._key.encode())

    def signature(self) -> str:
        return repr((self._key, self.margin, self.square, self.on_empty))

    def uniform_size(self, before: bool) -> bool:
        return False

    def load(self) -> None:
        super().load()
        if self.cache:
            self.store.check(self._owner)

    def share(self, loader: str, images: int) -> None:
        """Before workers start: let them read the boxes of a dataset of this length."""
        if self.cache:
            self.known = self.store.mirror((loader, self._key), images)

    def is_plain_when_known(self) -> bool:
        """Whether a worker can plan it, for images whose boxes are cached."""
        return self.known is not None and bool(self.cache) and self.on_boxes is None

    def has_stored_boxes(self) -> bool:
        """Whether its cache file may let it crop in a worker, as an ordinary transform."""
        return self.cache_file is not None and self.store.has_boxes_for(self._owner)

    def __getstate__(self) -> dict:
        state = {k: v for k, v in super().__getstate__().items() if k != 'store'}
        if self.known is not None and compat.is_pickling_for_a_worker():
            state['model'] = state['adapter'] = None  # the worker only looks boxes up
        return state

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        look, facts = self.look(plan, index), plan.planning.facts
        if plan.planning.pixels is None:  # in a worker
            files = look.keys(self._key, facts.files, index, _signature)
            found = [key and self.known and self.known.get(key) for key in files]
            if not all(found):
                raise UnknownBoxError
            boxes, counts = _unpacked(found), plan.tally
        else:
            boxes, counts = self._find(look, index), self.counts
            self._take_census(boxes, plan.sizes[index])
        empty = boxes[:, 2] == 0
        counts.update(seen=len(index), empty=int(empty.sum()))
        if self.on_boxes is not None:
            for i, box in zip(index, boxes, strict=True):
                self.on_boxes(facts.fields[i], box, plan.sizes[i])
        elif empty.any():
            self._report_empty(plan.describe(index[empty][0]))
        look.corners[index], sizes = self.windows(boxes, plan.sizes[index])
        plan.crop(index, look.corners[index], sizes)
        _note_source_crops(plan, index)

    def _find(self, look: Look, index: np.ndarray) -> np.ndarray:
        """Boxes from the cache, or else from the network. Each is then kept under both its keys."""
        if not self.cache:
            return _unpacked(self._new_boxes(look, index))
        facts, store, owner = look.plan.planning.facts, self.store, self._owner
        files, pixels = (
            look.keys(self._key, digests, index, _signature)
            for digests in (facts.files, facts.digests)
        )
        pairs = list(zip(pixels, files, strict=True))
        found = [store.sure(pixel) or store.sure(file, by_file=True) for pixel, file in pairs]
        if not all(found):
            stored = [
                store.get(one, owner=owner) or store.get(file, True, owner) for one, file in pairs
            ]
            self._take_checked(found, stored, store.check(owner), look, index)
        if not all(found) and self.cache_file:
            keys = look.keys(self._first_key, facts.digests, index, _first_signature)
            self._take_checked(
                found, list(map(store.get, keys)), store.old_check(owner), look, index
            )
        missing = [k for k, box in enumerate(found) if not box]
        for k, box in zip(missing, self._new_boxes(look, index[missing]), strict=True):
            found[k] = box
        for keys_of_one, found_box in zip(pairs, found, strict=True):
            for key, by_file in zip(keys_of_one, (False, True), strict=True):
                if key and found_box and not store.sure(key, by_file):
                    store.put(key, found_box, by_file, owner)
        if self.cache_file and time.monotonic() - self._saved_at > _SAVE_INTERVAL:
            store.save()
            self._saved_at = time.monotonic()
        return _unpacked(found)

    def _take_checked(
        self, found: list, stored: list, check: Check, look: Look, index: np.ndarray
    ) -> None:
        """Fill gaps in ``found`` from ``stored``, if the network agrees with the first few."""
        rows = [k for k, box in enumerate(stored) if box and not found[k] and not check.failed]
        tried = rows[: check.left]
        # A forked worker cannot use a network that the training process has put on the GPU.
        if tried and not (_in_worker() and getattr(self.network.device, 'type', '') == 'cuda'):
            sizes = look.plan.sizes[index[tried]]
            now = self.pixel_boxes(look.reduced(self, index[tried]), sizes)
            slack = np.tile(-(-sizes // self.resize_shape)[:, ::-1], 2)  # a pixel of the view
            if (abs(now - _unpacked([stored[k] for k in tried])) > slack).any():
                log.warn(
                    f'{self.name}: the network no longer gives the boxes that {self.cache_file} '
                    'holds for it, so they are found anew.'
                )
                check.fail()
                return
            check.passes(len(tried))
        for k in rows:
            found[k] = stored[k]

    def _new_boxes(self, look: Look, index: np.ndarray) -> list[bytes]:
        self.counts.update(predicted=len(index))
        if not len(index):
            return []
        self._refuse_in_a_worker(
            f'has no box for {look.plan.describe(index[0])}',
            "If it must stay in the workers, give it cache='boxes.npz', put no random step before "
            'it, and run `python -m mmgpuaug crop CONFIG` after every change to the images, the '
            'network or the settings.',
        )
        boxes = self.pixel_boxes(look.reduced(self, index), look.plan.sizes[index])
        return [box.astype('<i4').tobytes() for box in boxes]

    def pixel_boxes(self, reduced: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
        """Whole-pixel boxes in images of ``sizes``, rounded outwards; zeros for nothing found."""
        sizes = np.tile(sizes[:, ::-1], 2)
        exact = (np.array(list(map(self.box, reduced))) * sizes).round(4).clip(0, sizes)
        boxes = np.column_stack([np.floor(exact[:, :2]), np.ceil(exact[:, 2:])]).astype(np.int64)
        return boxes * (boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True)

    def windows(self, boxes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Corner and size of each crop, with its margin, inside its image."""
        start, end, empty = boxes[:, 1::-1], boxes[:, :1:-1], boxes[:, 2] == 0
        margin = self.margin
        if isinstance(margin, float):
            margin = np.rint((end - start) * margin).astype(np.int64)
        start, end = np.maximum(start - margin, 0), np.minimum(end + margin, sizes)
        size = end - start
        if self.square:  # it slides inside the image, and is cut short rather than padded
            size = np.minimum(size.max(axis=1, keepdims=True), sizes)
            start = ((start + end - size) // 2).clip(0, sizes - size)
        whole = sizes.min(axis=1, keepdims=True) if self.on_empty == 'center' else sizes
        size = np.where(empty[:, None], whole, size)
        return np.where(empty[:, None], (sizes - size) // 2, start), size

    def _take_census(self, boxes: np.ndarray, sizes: np.ndarray) -> None:
        before, empty = self._census['images'], boxes[:, 2] == 0
        whole = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) >= _NEARLY_ALL * sizes.prod(axis=1)
        specks = (boxes[:, :1:-1] <= -(-2 * sizes // self.resize_shape)).all(axis=1) & ~empty
        self._census.update(
            images=len(boxes), whole=int((whole | empty).sum()), specks=int(specks.sum())
        )
        if before < CHECKS <= self._census['images'] and (problem := self.problem()):
            log.warn_once(problem)

    def problem(self) -> str:
        """What the boxes so far say is wrong with the config, and its mend; or nothing."""
        images, whole, specks = (self._census[key] for key in ('images', 'whole', 'specks'))
        if images > 1 and whole >= _NEARLY_ALL * images:
            scaled = (self.std != 1).any()
            cause = 'Check checkpoint, mean, std and to_rgb' if scaled else (
                'It gets the pixels as they are: if it was trained on 0 to 1, add std=255, or for '
                '16 bits std=65535'
            )  # fmt: skip
            return (
                f'{self.name} finds everything or nothing in nearly every image, so the crops are '
                f'the whole images. {cause}. `python -m mmgpuaug browse CONFIG` shows its masks.'
            )
        if specks > 1 and specks >= _NEARLY_ALL * (images - whole):
            return (
                f"{self.name}'s boxes are all specks in the top left corner. If the detector gives "
                "them from 0 to 1, add box_format='normalized_xyxy' or 'normalized_cxcywh'."
            )
        return ''


def _note_source_crops(plan: Plan, index: np.ndarray) -> None:
    """Where the images now lie in their files; unknown if an earlier step has resized those."""
    if plan.source_crops is None:
        plan.source_crops = np.full((len(plan), 4), np.nan)
    sources, sizes = plan.planning.facts.sizes[index].tolist(), plan.sizes[index, ::-1]
    shown = corners(np.column_stack([0 * sizes, sizes]).astype(np.float64))
    points = mapped(np.linalg.inv(plan.matrices()[index]), shown)
    plan.source_crops[index] = np.column_stack([points.min(axis=1), points.max(axis=1)])
    for i, size in zip(index.tolist(), sources, strict=True):
        if plan.samples and list(plan.samples[i].get('ori_shape', size)[:2]) != size:
            plan.source_crops[i] = np.nan


def _first_signature(step: Any) -> str:
    if isinstance(step, ModelCrop):
        return repr((step._first_key, step.margin, step.square, step.on_empty))
    return step.signature()


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _unpacked(boxes: list[Any]) -> np.ndarray:
    return np.frombuffer(b''.join(boxes), dtype='<i4').reshape(-1, 4).astype(np.int64)


def model_crops(steps: Iterable[Any]) -> list[ModelCrop]:
    """The model-driven crops among built steps, at any depth."""
    return [step for step in steps_in(steps) if isinstance(step, ModelCrop)]


def _save_in(pid: int, store: BoxCache) -> None:
    """A last save, for runs that have no hook to do it; never from a forked worker."""
    if os.getpid() == pid:
        store.save()
