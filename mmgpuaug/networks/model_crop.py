"""What CropBySeg and CropByDet share: the box cache, and the way from a box to a crop."""

from __future__ import annotations

import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import xxhash

from .. import log
from ..errors import UsageError, describe, type_name
from ..files.shared import SharedTable
from ..kernels import select_kernels
from ..lazy import LazyImage, Run, Walker, lifted, steps_in
from ..lazy.bases import Source
from ..lazy.cropped import crop_sample
from ..lazy.filling import note_beginning
from ..lazy.pausing import Call
from ..lazy.results import SHOWN_KEYS, frame_of, lift
from ..lazy.run import NewKernels, active_run
from ..lazy.waiting import LIFTABLE
from ..loader.pipeline import in_worker
from ..targets.shapes import corners, mapped
from ..targets.window import Window
from . import migration
from .box_cache import CHECKS, BoxCache, Check
from .viewing import Look, ViewingStep, cache_key

_SAVE_INTERVAL = 120  # seconds
_WIDEST_MARGIN = 4.0  # of the box
_NEARLY_ALL = 0.95


class ModelCrop(ViewingStep):
    """Crops each image round what a frozen network finds in a small view of it.

    Subclasses also write :meth:`box`. See ``CropBySeg`` for the arguments.

    Attributes:
        on_boxes: If set, it is called with each sample, its box and its image's size.
        known: The boxes that workers can read, once :meth:`prepare` has been called.
    """

    known: SharedTable | None = None

    def __init__(
        self,
        *args: Any,
        margin: float = 20,
        square: bool = False,
        background: int | None = None,
        **kwargs: Any,
    ) -> None:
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
        if background is not None and (type(background) is not int or background < 0):
            raise UsageError(f'{self.name}: background={background!r} must be a class number.')
        self.margin, self.square, self.background = margin, square, background
        self.cache_file = None if isinstance(self.cache, bool | None) else os.fspath(self.cache)
        self.on_boxes: Any = None
        self._saved_at = time.monotonic()
        self._census: Counter[str] = Counter()

    def __call__(self, value: Any, *targets: Any) -> Any:
        """As a step of torchvision's, it takes a PIL image or a tensor, and gives its crop."""
        if isinstance(value, dict) and not targets:
            return self.transform(value)
        image = None if targets else lifted(value)
        if image is None:
            raise UsageError(
                f'{self.name} needs {LIFTABLE}, alone, and is given {type_name(type(value))}. It '
                'does not move masks or boxes.'
            )
        outer = active_run() or Run(new_kernels=self._kernels_of_its_device())
        run = Run(new_kernels=outer.new_kernels, hands_back=outer.hands_back, needs=outer.needs)
        call = Call(self, {'img': image}, (), Walker(run), 0)
        with run.active():
            call.walker.at_once(one for one in [call])
            return call.results['img'].make()

    def _kernels_of_its_device(self) -> NewKernels:
        """Outside a loader, the network stays where it is."""
        weight = next(self.network.module.parameters(), torch.empty(0))
        return partial(select_kernels, 'auto', self.network.device or weight.device)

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

    @property
    def _owner(self) -> bytes:
        """Marks the boxes that this network and these settings have found."""
        return xxhash.xxh3_64_digest(self._key.encode())

    @cached_property
    def _releases(self) -> list[migration.Release]:
        return migration.releases_in(self.store, self) if self.cache_file else []

    def signature(self) -> str:
        return repr((self._key, self.margin, self.square, self.on_empty))

    def load(self) -> None:
        super().load()
        if self.cache:
            _ = self.store.check(self._owner), self._releases

    def prepare(self, loader: str, images: int, built: Any) -> None:
        """Also let the workers read the boxes of a dataset of this length."""
        self.load()
        if self.cache:
            self.known = self.store.mirror((loader, self._key), images)

    def for_a_worker(self) -> Any:
        """A copy with no network, which only looks boxes up."""
        light = super().for_a_worker()
        if self.on_boxes is not None:  # it wants every sample, in this process
            light.known = light.on_boxes = None
        return light

    def __getstate__(self) -> dict:
        return {key: value for key, value in super().__getstate__().items() if key != 'store'}

    def will_be_known(self, image: LazyImage, following: Any) -> bool:
        return self._file_key(image, following) is not None

    def look_up(self, results: dict, run: Run, following: Any) -> dict | None:
        if not _is_openmmlabs(results['img']) and type(source := results['img'].base) is Source:
            results['img_path'] = getattr(source.loaded.image, 'path', None)  # for messages
        key = self._file_key(results['img'], following)
        box = key and self.known and self.known.get(key)
        if not box:
            if key:  # the next epoch will read its window
                note_beginning(results['img'], run)
            return None
        lift(results, run, self.carries_targets)
        (results['img'],) = self._cropped([results], _unpacked([box]), run, run.tally)
        return results

    def changed(self, calls: Sequence[Call], looks: Sequence[Look]) -> list[LazyImage]:
        boxes, sizes = self._find(looks, calls), _sizes(looks)
        self._take_census(boxes, sizes)
        for look, corner in zip(looks, self.windows(boxes, sizes)[0].tolist(), strict=True):
            look.corner = tuple(corner)
        samples = [call.results for call in calls]
        return self._cropped(samples, boxes, calls[0].walker.run, self.counts)

    def _file_key(self, image: LazyImage, following: Sequence[Any]) -> bytes | None:
        """The key under which a worker may find the image's box."""
        # A mask beside a crop needs the whole image, whether or not the box is known.
        paired = any(map(self.shares_with, steps_in(following)))
        if self.known is None or not self.cache or self.on_boxes is not None or paired:
            return None
        origin = image.origin()
        return cache_key(self._key, origin.history, origin.file)

    def _cropped(
        self, samples: list[dict], boxes: np.ndarray, run: Run, counts: Counter
    ) -> list[LazyImage]:
        forms = filter(None, (one['img'].tensor for one in samples))
        if any(form.dtype != torch.uint8 or form.patches for form in forms):
            raise UsageError(
                f'{self.name} must see the image as it is stored, from 0 to 255. Put it before '
                'ToTensor, ToDtype, Normalize and RandomErasing, and give it mean and std.'
            )
        sizes, empty = np.array([one['img'].size for one in samples]), boxes[:, 2] == 0
        counts.update(seen=len(samples), empty=int(empty.sum()))
        if self.on_boxes is not None:
            for sample, box, size in zip(samples, boxes, sizes, strict=True):
                self.on_boxes(sample, box, size)
        elif empty.any():
            self._report_empty(describe(samples[empty.argmax()]))
        windows = np.hstack(self.windows(boxes, sizes)).tolist()
        return [self._crop(one, run, *window) for one, window in zip(samples, windows, strict=True)]

    def _crop(
        self, results: dict, run: Run, top: int, left: int, height: int, width: int
    ) -> LazyImage:
        """One sample's cropped image. Its metainfo, and mmseg's or mmdet's annotations, follow."""
        image = results['img'].cropped(top, left, height, width)
        if not _is_openmmlabs(image):
            return image
        if self.carries_targets:
            results.update(img_shape=image.size, source_crop=_source_crop(image, results))
        else:
            window = Window(left, top, left + width, top + height)
            crop_sample(results, window, results['img'].size, run, self.background)
        results[SHOWN_KEYS] = (*results.get(SHOWN_KEYS, ()), 'source_crop')
        return image

    def _find(self, looks: Sequence[Look], calls: Sequence[Call]) -> np.ndarray:
        """Boxes from the cache, or else from the network. Each is then kept under both its keys."""
        if not self.cache:
            return _unpacked(self._new_boxes(looks, calls, range(len(looks))))
        store, owner, network = self.store, self._owner, self._key
        origins = [look.origin for look in looks]
        pairs = [
            [cache_key(network, o.history, one) for one in (o.pixels, o.file)] for o in origins
        ]
        found = [store.sure(pixel) or store.sure(file, by_file=True) for pixel, file in pairs]
        if not all(found):
            stored = [
                store.get(one, owner=owner) or store.get(file, True, owner) for one, file in pairs
            ]
            self._take_checked(found, stored, store.check(owner), looks, calls)
        if not all(found) and self._releases and not store.old_check(owner).failed:
            older = [
                box or migration.older_box(store, self._releases, self, look, call.walker.pipeline)
                for box, look, call in zip(found, looks, calls, strict=True)
            ]
            self._take_checked(found, older, store.old_check(owner), looks, calls)
        missing = [k for k, box in enumerate(found) if not box]
        for k, box in zip(missing, self._new_boxes(looks, calls, missing), strict=True):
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
        self, found: list, stored: list, check: Check, looks: Sequence[Look], calls: Sequence[Call]
    ) -> None:
        """Fill gaps in ``found`` from ``stored``, if the network agrees with the first few."""
        rows = [k for k, box in enumerate(stored) if box and not found[k] and not check.failed]
        tried = [looks[k] for k in rows[: check.left]]
        # A forked worker cannot use a network that the training process has put on the GPU.
        if tried and not (in_worker() and getattr(self.network.device, 'type', '') == 'cuda'):
            sizes = _sizes(tried)
            now = self.pixel_boxes(self.reduced(tried, calls[0].walker.run.new_kernels), sizes)
            slack = np.tile(-(-sizes // self.resize_shape)[:, ::-1], 2)  # a pixel of the view
            if (abs(now - _unpacked([stored[k] for k in rows[: len(tried)]])) > slack).any():
                log.warn(
                    f'{self.name}: the network no longer gives the boxes that {self.cache_file} '
                    'holds for it, so they are found anew.'
                )
                check.fail()
                return
            check.passes(len(tried))
        for k in rows:
            found[k] = stored[k]

    def _new_boxes(
        self, looks: Sequence[Look], calls: Sequence[Call], rows: Sequence[int]
    ) -> list[bytes]:
        self.counts.update(predicted=len(rows))
        if not rows:
            return []
        if in_worker() and not _is_openmmlabs(looks[rows[0]].image):
            raise UsageError(
                f"{self.name} runs no network in a worker of torch's DataLoader. Use "
                'mmgpuaug.DataLoader with a batch_size, or num_workers=0.'
            )
        self._refuse_in_a_worker(
            f'has no box for {describe(calls[rows[0]].results)}',
            "If it must stay in the workers, give it cache='boxes.npz', put no random step before "
            'it, and run `python -m mmgpuaug crop CONFIG` after every change to the images, the '
            'network or the settings.',
        )
        chosen = [looks[k] for k in rows]
        reduced = self.reduced(chosen, calls[0].walker.run.new_kernels)
        return [box.astype('<i4').tobytes() for box in self.pixel_boxes(reduced, _sizes(chosen))]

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
        """Count the boxes that point to a wrong config, and warn once a few have been seen."""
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
                f'the whole images. {cause}. If you train from a config, '
                '`python -m mmgpuaug browse CONFIG` shows its masks.'
            )
        if specks > 1 and specks >= _NEARLY_ALL * (images - whole):
            return (
                f"{self.name}'s boxes are all specks in the top left corner. If the detector gives "
                "them from 0 to 1, add box_format='normalized_xyxy' or 'normalized_cxcywh'."
            )
        return ''


def _is_openmmlabs(image: LazyImage) -> bool:
    """Whether it stands for an array. torchvision's PIL images and tensors have no metainfo."""
    return image.pillow is None and image.tensor is None


def _source_crop(image: LazyImage, results: dict) -> tuple[int, ...] | None:
    """Where the image now lies in its file; unknown if a step that made pixels has resized it."""
    if tuple(results.get('ori_shape', image.source_size)[:2]) != tuple(image.source_size):
        return None
    back = np.linalg.inv(frame_of(image)['homography_matrix'])
    (points,) = mapped(back, corners(np.array([[0.0, 0.0, *image.size[::-1]]])))
    return tuple(map(round, (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())))


def _sizes(looks: Sequence[Look]) -> np.ndarray:
    return np.array([look.image.size for look in looks])


def _unpacked(boxes: list[Any]) -> np.ndarray:
    return np.frombuffer(b''.join(boxes), dtype='<i4').reshape(-1, 4).astype(np.int64)


def model_crops(steps: Iterable[Any]) -> list[ModelCrop]:
    """The model-driven crops among built steps, at any depth."""
    return [step for step in steps_in(steps) if isinstance(step, ModelCrop)]


def log_counts(name: str, where: str, counts: Counter[str]) -> None:
    """See ``ViewingStep.counts``."""
    (log.warn if counts['empty'] else log.info)(
        f'{name} in {where}: {counts["seen"]} images, {counts["predicted"]} through the network, '
        f'{counts["empty"]} with nothing found.'
    )


def _save_in(pid: int, store: BoxCache) -> None:
    """A last save, for runs that have no hook to do it; never from a forked worker."""
    if os.getpid() == pid:
        store.save()
