"""What CropBySeg and CropByDet share: the network, the cache, and the way from box to crop."""

from __future__ import annotations

import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from .. import compat, log
from ..errors import UsageError, require_choice
from ..files.shared import SharedTable
from ..kernels.memory import is_out_of_memory
from ..structures import Finish, Plan
from ..transforms.resize import Scaling, width_height
from .box_cache import BoxCache
from .network import FrozenNetwork

_DEFAULT_CHUNK = {'cuda': 32, 'cpu': 2}
_SAVE_INTERVAL = 120  # seconds
_WIDEST_MARGIN = 4.0  # of the box


class UnknownBoxError(Exception):
    """A crop that is being planned without pixels needs its network."""


class ModelCrop(Scaling):
    """Crops each image round what a frozen network finds in a small view of it.

    Subclasses write :meth:`reduce` and :meth:`boxes`. See ``CropBySeg`` for the arguments.

    Attributes:
        counts: Images since the last report: ``seen``, ``predicted`` and ``empty``.
        on_boxes: If set, it is called with each sample, its box and its image's size.
        known: The boxes that workers can read, once :meth:`share` has been called.
    """

    random = False
    known: SharedTable | None = None

    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        resize_shape: int | Sequence[int] = (512, 512),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        to_rgb: bool = True,
        margin: float = 20,
        square: bool = False,
        on_empty: str = 'full',
        chunk_size: int | None = None,
        cache: bool | str = True,
        interpolation: str = 'bilinear',
        backend: str = 'pillow',
    ) -> None:
        self.name = name = type(self).__name__
        require_choice(f'{name}: on_empty', on_empty, ('full', 'center', 'error'))
        if isinstance(margin, bool) or not isinstance(margin, int | float) or margin < 0:
            raise UsageError(
                f'{name}: margin={margin!r} must be pixels (int) or a fraction (float).'
            )
        if isinstance(margin, float) and not margin <= _WIDEST_MARGIN:
            raise UsageError(
                f'{name}: margin={margin!r} is a float, so it means {margin:g} times the box on '
                f'each side, and the most is {_WIDEST_MARGIN}. For pixels, write a whole number.'
            )
        if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
            raise UsageError(f'{name}: chunk_size={chunk_size!r} must be a positive whole number.')
        self.mean = np.ravel(0.0 if mean is None else mean).astype(np.float64)
        self.std = np.ravel(1.0 if std is None else std).astype(np.float64)
        if not {len(self.mean), len(self.std)} <= {1, 3} or not self.std.all():
            raise UsageError(f'{name}: mean and std take one or three numbers, and std no zero.')
        self.model = os.fspath(model) if isinstance(model, os.PathLike) else model
        self.checkpoint = None if checkpoint is None else os.fspath(checkpoint)
        self.resize_shape = width_height(f'{name}: resize_shape', resize_shape)
        self.to_rgb, self.margin, self.square, self.on_empty = to_rgb, margin, square, on_empty
        self.chunk_size, self.cache = chunk_size, cache
        self.cache_file = None if isinstance(cache, bool | None) else os.fspath(cache)
        self._set_filter(interpolation, backend)
        self.counts: Counter[str] = Counter()
        self.on_boxes: Any = None
        self._saved_at = time.monotonic()

    def reduce(self, output: Any, images: int) -> torch.Tensor:
        """What the host needs of the network's output for ``images`` images, a row for each."""
        raise NotImplementedError

    def boxes(self, reduced: np.ndarray) -> np.ndarray:
        """(n, 4) x0, y0, x1, y1, as fractions of the image; zeros where nothing was found."""
        raise NotImplementedError

    def settings(self) -> tuple:
        """The subclass's arguments that can change a box."""
        raise NotImplementedError

    @cached_property
    def network(self) -> FrozenNetwork:
        return FrozenNetwork.shared(self.model, self.checkpoint)

    @cached_property
    def store(self) -> BoxCache:
        store = BoxCache.shared(
            None if self.cache_file else weakref.ref(self.network), self.cache_file
        )
        weakref.finalize(self, _save_in, os.getpid(), store)
        return store

    @cached_property
    def _key(self) -> str:
        view = (
            self.resize_shape,
            self.mean.tolist(),
            self.std.tolist(),
            self.to_rgb,
            self.interp.name,
        )
        return repr((self.name, self.network.fingerprint, view, self.settings()))

    def signature(self) -> str:
        return repr((self._key, self.margin, self.square, self.on_empty))

    def uniform_size(self, before: bool) -> bool:
        return False

    def load(self) -> None:
        """Load the network and the cache now, so that a fault in either shows early."""
        _ = self.network, self.cache and (self._key, self.store)

    @property
    def _needs_digest(self) -> bool:  # type: ignore[override]
        return bool(self.cache)

    def share(self, loader: str, images: int) -> None:
        """Before workers start: let them read the boxes of a dataset of this length."""
        if self.cache:
            self.known = self.store.mirror((loader, self._key), images)

    def is_plain_when_known(self) -> bool:
        """Whether a worker can plan it, for images whose boxes are cached."""
        return self.known is not None and bool(self.cache) and self.on_boxes is None

    def keep_only_boxes(self) -> None:
        """Before workers start: keep what the file cache needs, and let the network go."""
        self.load()
        del self.network

    def probe(self, device: torch.device) -> None:
        """Run the network on a blank image, so that a wrong output shows before training."""
        try:
            self._reduced(torch.zeros(1, 3, *self.resize_shape, device=device))
        except UsageError as error:
            try:  # it may be a network for grey images
                self._reduced(torch.zeros(1, 1, *self.resize_shape, device=device))
            except UsageError:
                raise error from error.__cause__

    def __getstate__(self) -> dict:
        # Copies (EMA's, a spawned worker's) find the process's own network and cache again.
        state = {k: v for k, v in vars(self).items() if k not in ('network', 'store')}
        if self.known is not None and compat.is_pickling_for_a_worker():
            state['model'] = None  # the worker only looks boxes up
        return state

    def __deepcopy__(self, memo: dict) -> ModelCrop:
        return self

    def arguments(self) -> dict[str, Any]:
        model = type(self.model).__name__ if isinstance(self.model, torch.nn.Module) else self.model
        return {**super().arguments(), 'model': model}

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.seal()  # on a hit too, so that the cache changes no stage
        facts, in_worker = plan.planning.facts, plan.planning.pixels is None
        files = self._keys(plan, facts.files, index)
        if in_worker:
            found = [key and self.known and self.known.get(key) for key in files]
            if not all(found):
                raise UnknownBoxError
            boxes, counts = _unpacked(found), plan.tally
        else:
            boxes, counts = self._find(plan, index, files), self.counts
        empty = boxes[:, 2] == 0
        counts.update(seen=len(index), empty=int(empty.sum()))
        if self.on_boxes is not None:
            for i, box in zip(index, boxes, strict=True):
                self.on_boxes(facts.fields[i], box, plan.sizes[i])
        elif empty.any():
            self._report_empty(plan.describe(index[empty][0]))
        plan.crop(index, *self.windows(boxes, plan.sizes[index]))

    def _keys(self, plan: Plan, digests: Sequence[bytes | None], index: np.ndarray) -> list[Any]:
        history = plan.planning.history
        if not self.cache or history is None or not digests:
            return [None] * len(index)
        prefix = xxhash.xxh3_128_digest(
            repr([self._key, *(s.signature() for s in history)]).encode()
        )
        chosen = (digests[i] for i in index.tolist())
        return [digest and xxhash.xxh3_128_digest(prefix + digest) for digest in chosen]

    def _find(self, plan: Plan, index: np.ndarray, files: list[Any]) -> np.ndarray:
        """Boxes from the cache, or else from the network. Each is then kept under both its keys."""
        pairs = list(zip(self._keys(plan, plan.planning.facts.digests, index), files, strict=True))
        found: list[Any] = [
            (file and self.store.get(file, by_file=True)) or (pixels and self.store.get(pixels))
            for pixels, file in pairs
        ]
        missing = [k for k, box in enumerate(found) if not box]
        if missing:
            boxes = self.pixel_boxes(self.predict(plan, index[missing]), plan.sizes[index[missing]])
            for k, box in zip(missing, boxes, strict=True):
                found[k] = box.astype('<i4').tobytes()
        self.counts.update(predicted=len(missing))
        for keys, box in zip(pairs, found, strict=True):
            for key, by_file in zip(keys, (False, True), strict=True):
                if key and not self.store.get(key, by_file):
                    self.store.put(key, box, by_file)
        if self.cache_file and time.monotonic() - self._saved_at > _SAVE_INTERVAL:
            self.store.save()
            self._saved_at = time.monotonic()
        return _unpacked(found)

    def predict(self, plan: Plan, index: np.ndarray) -> np.ndarray:
        """Run the network on the images of a sealed ``plan``, in chunks.

        Its reduced output comes to the host in one copy.
        """
        if torch.utils.data.get_worker_info() is not None:
            raise UsageError(
                f'{self.name} has no box for {plan.describe(index[0])}, and it runs no network in '
                "a dataloader worker. Add runner_type = 'GpuAugRunner' to the config, so that it "
                "moves to the device. If it must stay in the workers, give it cache='boxes.npz', "
                'put no random step before it, and run `python -m mmgpuaug crop CONFIG` after '
                'every change to the images, the network or the settings.'
            )
        if plan.channels == 1 and len(self.mean) + len(self.std) > 2:
            raise UsageError(f'{self.name}: the images have one channel, so give one mean and std.')
        pixels = plan.planning.pixels
        device = pixels.kernels.device
        gain, bias = (
            np.broadcast_to(v, plan.channels) for v in (1 / self.std, -self.mean / self.std)
        )
        finish = Finish(self.resize_shape, gain, bias)
        chunk = self.network.batch_size or self.chunk_size or _DEFAULT_CHUNK.get(device.type, 8)
        parts, start = [], 0

        def view(rows: np.ndarray) -> torch.Tensor:
            preview = pixels.preview(plan, rows, self.resize_shape, self.interp)
            return preview.finish(finish, self.to_rgb)

        pixels.follow(plan, plan.sealed).result()  # for all chunks, so a smaller one is no help
        while start < len(index):
            now = index[start : start + chunk]
            try:
                parts.append(self._reduced(view(now)))
                start += len(now)
            except Exception as error:
                if not is_out_of_memory(error) or len(now) == 1 or self.network.batch_size:
                    raise
                chunk = self.chunk_size = len(now) // 2
                log.warn(
                    f'{self.name} ran out of memory on {len(now)} images at a time, and now takes '
                    f'{chunk}. chunk_size sets that number.'
                )
        return torch.cat(parts).cpu().numpy()

    def pixel_boxes(self, reduced: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Whole-pixel boxes in images of ``sizes``, rounded outwards; zeros for nothing found."""
        sizes = np.tile(sizes[:, ::-1], 2)
        exact = (self.boxes(reduced) * sizes).round(4).clip(0, sizes)
        boxes = np.column_stack([np.floor(exact[:, :2]), np.ceil(exact[:, 2:])]).astype(np.int64)
        return boxes * (boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True)

    def _reduced(self, view: torch.Tensor) -> torch.Tensor:
        images, wanted = len(view), self.network.batch_size or len(view)
        if wanted > images:
            view = torch.cat([view, view.new_zeros(wanted - images, *view.shape[1:])])
        try:
            output = self.network(view)
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(
                f'{self.name}: the network failed on an input of shape {tuple(view.shape)}. Check '
                'that it takes that many channels (the load step has color_type) and that size '
                f'(resize_shape). It said: {error}'
            ) from error
        return self.reduce(output, wanted).narrow(0, 0, images)

    def _report_empty(self, sample: str) -> None:
        if self.on_empty == 'error':
            raise UsageError(
                f"{self.name} found nothing in {sample}. Check the network's mean, std and to_rgb, "
                "or fall back with on_empty='full' or 'center'."
            )
        if not vars(self).get('_warned'):
            self._warned = True
            log.warn(
                f'{self.name} found nothing in {sample}; on_empty={self.on_empty!r} applies. Such '
                'images are counted at the end of each epoch.'
            )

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


def _unpacked(boxes: list[Any]) -> np.ndarray:
    return np.frombuffer(b''.join(boxes), dtype='<i4').reshape(-1, 4).astype(np.int64)


def model_crops(steps: Iterable[Any]) -> list[ModelCrop]:
    """The model-driven crops among built steps, at any depth."""
    crops = []
    for step in steps:
        if isinstance(step, ModelCrop):
            crops.append(step)
        inner = getattr(step, 'subroutines', None) or getattr(step, 'transforms', ())
        crops += model_crops(inner if isinstance(inner, Iterable) else ())
    return crops


def _save_in(pid: int, store: BoxCache) -> None:
    """A last save, for runs that have no hook to do it; never from a forked worker."""
    if os.getpid() == pid:
        store.save()
