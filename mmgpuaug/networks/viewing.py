"""Steps that show a small view of each image to a network: the crops, and MaskBySeg."""

from __future__ import annotations

import contextvars
import copy
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from .. import log
from ..errors import UsageError, require_choice
from ..kernels.memory import may_be_out_of_memory
from ..lazy import LazyImage, peek, run_alone
from ..lazy.bases import Origin
from ..lazy.making import executed
from ..lazy.pausing import Call
from ..lazy.run import NewKernels
from ..plan import Finish
from ..plan.pixel import MOST_CHANNELS
from ..transforms.base import Scaling, width_height
from . import identity, library
from .step import NetworkStep

# Outside our loader no lazy image passes from step to step to carry a Look. So the last one is kept
# here, under the id of the array that its step returned.
_last_alone = contextvars.ContextVar[dict[int, Any]]('look')
_LOOK = '_look'  # the key that hands it to the next step, for the length of its call


class Reduced(NamedTuple):
    """What the host needs of a network's output: a row for each image, and whether that is odd."""

    rows: torch.Tensor
    doubtful: torch.Tensor | None = None


@dataclass
class Look:
    """An image as a step found it, so that a crop and a MaskBySeg beside it run one network once.

    Attributes:
        position: That of the step in its pipeline, or of the container that holds it.
        corner: Where the step has cropped it.
        found: By :meth:`ViewingStep.reduction`, what the network has given for it.
    """

    step: ViewingStep
    image: LazyImage
    origin: Origin
    position: int
    corner: tuple[int, int] = (0, 0)
    found: dict[tuple, np.ndarray] = field(default_factory=dict)


def cache_key(network: str, history: Sequence[str] | None, digest: bytes | None) -> bytes | None:
    """A hash of a source's ``digest``, what has happened to it since, and the ``network``."""
    if history is None or digest is None:
        return None
    return xxhash.xxh3_128_digest(
        xxhash.xxh3_128_digest(repr([network, *history]).encode()) + digest
    )


class ViewingStep(NetworkStep, Scaling):
    """Subclasses write :meth:`changed`, :meth:`reduce` and :meth:`reduction`.

    Attributes:
        counts: Images since the last report: ``seen``, ``predicted`` and ``empty``.
    """

    random = False
    _blanks = False  # whether it is a MaskBySeg

    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        resize_shape: int | Sequence[int] = (512, 512),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        to_rgb: bool = True,
        on_empty: str = 'full',
        chunk_size: int | None = None,
        cache: bool | str = True,
        interpolation: str = 'bilinear',
        backend: str = 'pillow',
        adapter: Callable | str | None = None,
        amp: bool = False,
    ) -> None:
        super().__init__(model, checkpoint, mean, std, to_rgb, chunk_size, adapter, amp)
        require_choice(f'{self.name}: on_empty', on_empty, ('full', 'center', 'error'))
        self.resize_shape = width_height(f'{self.name}: resize_shape', resize_shape)
        self.on_empty, self.cache = on_empty, cache
        self._set_filter(interpolation, backend)
        self.counts: Counter[str] = Counter()
        self._has_warned = False
        self.carries_targets = not library.current.hook_dense_models()

    def reduce(self, output: Any, images: int) -> Reduced:
        """What the host needs of the network's output for ``images`` images, a row for each."""
        raise NotImplementedError

    def mention_doubt(self) -> None:
        """Say what is odd about an output that :meth:`reduce` has called doubtful."""

    def reduction(self) -> tuple:
        """The subclass's arguments that can change what :meth:`reduce` gives."""
        raise NotImplementedError

    def settings(self) -> tuple:
        """Its other arguments that can change a box or a mask."""
        return ()

    @property
    def _view(self) -> tuple:
        mean, std = self.mean.tolist(), self.std.tolist()
        return self.resize_shape, mean, std, self.to_rgb, self.interp.name

    @cached_property
    def _fingerprints(self) -> tuple:
        """Those of the network and the adapter. A worker's copy has only these of them."""
        return self.network.fingerprints, identity.fingerprint(self.adapt)

    @property
    def _key(self) -> str:
        """All that can change a box or a mask, beside the image. A hook may edit the settings."""
        network = *self._fingerprints, bool(self.amp)
        return repr((self.name, network, self._view, self.reduction(), self.settings()))

    def load(self) -> None:
        super().load()
        _ = self.cache and self._fingerprints

    def needs_pixel_hash(self, has_file: bool) -> bool:
        return bool(self.cache)

    def for_a_worker(self) -> Any:
        """A copy with no network, which can still tell whether it shares one with another."""
        light = copy.copy(self)
        light.model, light.adapter = f'<network {id(self.network)}, adapter {id(self.adapt)}>', None
        return light

    def shares_with(self, other: Any) -> bool:
        """Whether one run of the network serves both, if ``other`` stands right beside it."""
        if not isinstance(other, ViewingStep) or self._blanks == other._blanks:
            return False
        mine, theirs = ((s.model, s.checkpoint, s.adapter, s.amp, s._view) for s in (self, other))
        return mine == theirs

    @torch.no_grad()
    def run_batch(self, calls: Sequence[Call], seed: int | None) -> None:
        looks = [self._look(call.results, call.at[0] if call.at else 0) for call in calls]
        for call, look, image in zip(calls, looks, self.changed(calls, looks), strict=True):
            image.note = look if look.step is self else None
            call.results['img'] = image
            if _LOOK in call.results:
                call.results[_LOOK] = image.note

    def changed(self, calls: Sequence[Call], looks: Sequence[Look]) -> list[LazyImage]:
        """The image of each call after this step."""
        raise NotImplementedError

    def reduced(self, looks: Sequence[Look], new_kernels: NewKernels) -> list[np.ndarray]:
        """:meth:`predict`, for only those images that have not had it."""
        missing = [look for look in looks if self.reduction() not in look.found]
        for pixel in {look.image.pixel for look in missing}:
            alike = [look for look in missing if look.image.pixel == pixel]
            found = self.predict([look.image for look in alike], new_kernels)
            for look, row in zip(alike, found, strict=True):
                look.found[self.reduction()] = row
        return [look.found[self.reduction()] for look in looks]

    def transform(self, results: dict) -> dict | None:
        results[_LOOK] = _last_alone.get({}).get(id(peek(results, 'img')))
        try:
            done = run_alone(self, results)
        finally:
            look = results.pop(_LOOK)
        looks = {id(done['img']): look} if look else {}
        weakref.finalize(done['img'], looks.clear)  # it is kept for as long as that array
        _last_alone.set(looks)
        return done

    def _look(self, results: dict, position: int) -> Look:
        """What the network is to see: the image now, or as the step beside this one saw it."""
        image = results['img']
        left = image.note or results.get(_LOOK)
        # A container that has run none of its steps leaves the note, but still stands between.
        if left is not None and self.shares_with(left.step) and position - left.position <= 1:
            return left
        # A RandomApply that has chosen this step has drawn, but has not changed the image by that.
        known = image.but(random=any(op.position[0] for op in image.ops))
        origin = known.origin()
        if self.needs_pixel_hash(origin.file is not None):
            origin = known.origin(hash_pixels=True)
        return Look(self, image.but(followers=None, note=None), origin, position)

    def probe(self, device: torch.device) -> None:
        """Run the network on a blank image, so that a wrong output shows before training."""
        errors, given = [], max(len(self.mean), len(self.std))
        # With one mean and std, only the images will tell how many channels it is to take.
        for channels in dict.fromkeys([3, *range(1, MOST_CHANNELS + 1)] if given == 1 else [given]):
            try:
                self._reduced(torch.zeros(1, channels, *self.resize_shape, device=device))
                return
            except UsageError as error:
                errors.append(error)
                if error.__cause__ is None:  # it took them, and its output is at fault
                    raise
        raise errors[0]

    def predict(self, images: Sequence[LazyImage], new_kernels: NewKernels) -> list[np.ndarray]:
        """Run the network on images of one kind, in chunks. Returns a reduced row for each."""
        channels = images[0].pixel.channels
        self.require_channels(channels)
        gain, bias = (np.broadcast_to(v, channels) for v in (1 / self.std, -self.mean / self.std))
        finish = Finish(self.resize_shape, gain, bias)

        def work(chunk: slice) -> Reduced:
            views = [image.resized(self.resize_shape, self.interp) for image in images[chunk]]
            execution = executed(views, new_kernels)
            execution.images = execution.images.first_channels(channels)
            return self._reduced(execution.finish(finish, self.to_rgb))

        chunks = self.in_chunks(len(images), new_kernels(False).device, work)
        # Each copy to the host waits for the device, so the rows and the flags are joined for one.
        doubts = [chunk.doubtful for chunk in chunks if chunk.doubtful is not None]
        parts = [chunk.rows for chunk in chunks] + doubts
        flat = torch.cat([part.flatten() for part in parts]).cpu()
        pieces = zip(flat.split([part.numel() for part in parts]), parts, strict=True)
        arrays = [piece.view(part.shape).numpy() for piece, part in pieces]
        if any(flags.any() for flags in arrays[len(chunks) :]):
            self.mention_doubt()
        return [row for rows in arrays[: len(chunks)] for row in rows]

    def _reduced(self, view: torch.Tensor) -> Reduced:
        try:
            output = self.call(view)
        except (RuntimeError, AssertionError) as error:
            if may_be_out_of_memory(error):
                raise
            raise UsageError(
                f'{self.name}: the network failed on an input of shape {tuple(view.shape)}. Check '
                'that it takes that many channels (the load step has color_type) and that size '
                f'(resize_shape). It said: {error}'
            ) from error
        reduced = self.reduce(output, self.network.batch_size or len(view))
        return Reduced(*(part.narrow(0, 0, len(view)) for part in reduced if part is not None))

    def _refuse_in_a_worker(self, problem: str, otherwise: str) -> None:
        if torch.utils.data.get_worker_info() is not None:
            raise UsageError(
                f'{self.name} {problem}, and it runs no network in a dataloader worker. Add '
                f"runner_type = 'GpuAugRunner' to the config, so that it moves to the device. "
                f'{otherwise}'
            )

    def _report_empty(self, sample: str) -> None:
        if self.on_empty == 'error':
            raise UsageError(
                f"{self.name} found nothing in {sample}. Check the network's mean, std and to_rgb, "
                "or fall back with on_empty='full' or 'center'."
            )
        if not self._has_warned:
            self._has_warned = True
            log.warn(
                f'{self.name} found nothing in {sample}; on_empty={self.on_empty!r} applies. Such '
                'images are counted at the end of each epoch.'
            )
