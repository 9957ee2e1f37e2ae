"""Steps that show a small view of each image to a network: the crops, and MaskBySeg."""

from __future__ import annotations

import contextvars
import copy
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from .. import log
from ..errors import UsageError, require_choice
from ..kernels.memory import may_be_out_of_memory
from ..structures import Finish, Note, Plan
from ..structures.pixel import MOST_CHANNELS
from ..transforms.resize import Scaling, width_height
from . import identity
from .step import NetworkStep

# After a step has run on one image: its Look, by the id of the array that it returned.
_last_alone = contextvars.ContextVar[dict[int, Any]]('look')


class Reduced(NamedTuple):
    """What the host needs of a network's output: a row for each image, and whether that is odd."""

    rows: torch.Tensor
    doubtful: torch.Tensor | None = None


class Look:
    """Some images of a batch as a step found them. The step beside it may ask about the same.

    Attributes:
        plan: The steps so far, which no later one changes.
        corners: Where in each of these images the step has cropped it.
    """

    def __init__(self, step: ViewingStep, plan: Plan, index: np.ndarray) -> None:
        self.step, self.index, self.corners = step, index, np.zeros_like(plan.sizes)
        self.plan = copy.copy(plan)
        self.plan.sizes, self.plan.planning = plan.sizes.copy(), replace(plan.planning, note=Note())
        self.plan.stages = plan.stages[: plan.sealed] + copy.deepcopy(plan.stages[plan.sealed :])
        if plan.planning.pixels is not None:
            self.plan.planning.pixels = copy.copy(plan.planning.pixels.follow(plan, plan.sealed))
        self._found: dict[tuple, np.ndarray] = {}

    def reduced(self, step: ViewingStep, index: np.ndarray) -> list[np.ndarray]:
        """:meth:`ViewingStep.predict`, for only those images that have not had it."""
        keys = [(step.reduction(), i) for i in index.tolist()]
        missing = [key for key in keys if key not in self._found]
        if missing:
            rows = np.array([i for _, i in missing])
            self._found.update(zip(missing, step.predict(self.plan, rows), strict=True))
        return [self._found[key] for key in keys]

    def keys(
        self, network: str, digests: Sequence[Any], index: np.ndarray, signed: Callable
    ) -> list:
        """For each image, a hash of its digest, the steps so far and the ``network``; or None."""
        history = self.plan.planning.history
        if history is None or not digests:
            return [None] * len(index)
        prefix = xxhash.xxh3_128_digest(repr([network, *map(signed, history)]).encode())
        chosen = (digests[i] for i in index.tolist())
        return [digest and xxhash.xxh3_128_digest(prefix + digest) for digest in chosen]


class ViewingStep(NetworkStep, Scaling):
    """Subclasses write :meth:`reduce`, :meth:`reduction` and :meth:`settings`.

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

    def reduce(self, output: Any, images: int) -> Reduced:
        """What the host needs of the network's output for ``images`` images, a row for each."""
        raise NotImplementedError

    def mention_doubt(self) -> None:
        """Say what is odd about an output that :meth:`reduce` has called doubtful."""

    def reduction(self) -> tuple:
        """The subclass's arguments that can change what :meth:`reduce` gives."""
        raise NotImplementedError

    def settings(self) -> tuple:
        """Its other arguments that can change a box or a mask, as 0.1.0 listed them."""
        raise NotImplementedError

    @property
    def _view(self) -> tuple:
        mean, std = self.mean.tolist(), self.std.tolist()
        return self.resize_shape, mean, std, self.to_rgb, self.interp.name

    @cached_property
    def _first_key(self) -> str:
        """What 0.1.0 keyed its boxes by."""
        return repr((self.name, self.network.fingerprints[0], self._view, self.settings()))

    @cached_property
    def _key(self) -> str:
        adapter = identity.fingerprint(self._adapt)
        rest = self.network.fingerprints[1], self.reduction(), adapter, bool(self.amp)
        return repr((self._first_key, *rest))

    def load(self) -> None:
        super().load()
        _ = self.cache and self._key

    @property
    def _needs_digest(self) -> bool:  # type: ignore[override]
        return bool(self.cache)

    def shares_with(self, other: Any) -> bool:
        """Whether one run of the network serves both, if ``other`` stands right beside it."""
        if not isinstance(other, ViewingStep) or self._blanks == other._blanks:
            return False
        mine, theirs = ((s.model, s.checkpoint, s.adapter, s.amp, s._view) for s in (self, other))
        return mine == theirs

    def look(self, plan: Plan, index: np.ndarray) -> Look:
        """What the network is to see: these images now, or as the step beside it saw them."""
        plan.seal()  # on a hit too, so that the cache changes no stage
        note = plan.planning.note
        left = note.value
        if left is not None and self.shares_with(left.step) and np.isin(index, left.index).all():
            return left
        note.value = Look(self, plan, index)
        return note.value

    def transform(self, results: dict) -> dict | None:
        note = Note(_last_alone.get({}).get(id(results.get('img'))))
        done, looks = self._run_alone(results, note), {}
        if done and note.value:  # it is kept for as long as that array, and must not hold it
            planning = note.value.plan.planning
            planning.facts = planning.facts._replace(fields=())
            looks[id(done['img'])] = note.value
            weakref.finalize(done['img'], looks.clear)
        _last_alone.set(looks)
        return done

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

    def predict(self, plan: Plan, index: np.ndarray) -> list[np.ndarray]:
        """Run the network on the images of a sealed ``plan``, in chunks.

        Its reduced output comes to the host in one copy.
        """
        self.require_channels(plan.channels)
        pixels = plan.planning.pixels
        gain, bias = (
            np.broadcast_to(v, plan.channels) for v in (1 / self.std, -self.mean / self.std)
        )
        finish = Finish(self.resize_shape, gain, bias)

        def work(chunk: slice) -> Reduced:
            preview = pixels.preview(plan, index[chunk], self.resize_shape, self.interp)
            return self._reduced(preview.finish(finish, self.to_rgb))

        pixels.follow(plan, plan.sealed).result()  # for all chunks, so a smaller one is no help
        chunks = self.in_chunks(len(index), pixels.kernels.device, work)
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
        if not vars(self).get('_warned'):
            self._warned = True
            log.warn(
                f'{self.name} found nothing in {sample}; on_empty={self.on_empty!r} applies. Such '
                'images are counted at the end of each epoch.'
            )
