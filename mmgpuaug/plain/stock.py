"""A dataset's samples as its own transforms make them, for ``loader.verify()``."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ..errors import type_name
from ..lazy import Run, lazy_of, made, steps_in
from ..lazy.waiting import all_made
from ..loader import Loader
from ..loader.datasets import fetches_batches
from ..loader.pipeline import Fetching
from ..plan import Key, global_seed
from ..tuning.decoder_check import MOST_ERROR
from ..verification.bounds import image_step_error
from ..verification.differences import of_fields
from ..verification.fetched import HOST, Fetched, Turn
from ..verification.snapshots import Snapshot, flattened, made_as_in_a_batch
from .adapting import IMAGE_STEPS
from .samples import SAMPLE, output_of
from .stacking import listed, unlisted
from .steps import taken_over
from .structure import leaves, mapped, members_of


def is_image(value: Any) -> bool:
    """A PIL image, or a tensor that may be one image or a stack of them."""
    if not isinstance(value, torch.Tensor) or isinstance(value, tv_tensors.Mask):
        return isinstance(value, Image.Image)
    has_levels = value.dtype.is_floating_point or value.dtype == torch.uint8
    return has_levels and value.ndim >= 3 and value.shape[-3] in (1, 3) and value.numel() > 0


def beside_the_images(value: Any) -> Any:
    """All else of a sample, in dicts whose keys tell a comparison what kind each value is."""
    if is_image(value):
        return 'an image'
    if (members := members_of(value)) is not None:
        inside = {key: beside_the_images(member) for key, member in members.items()}
        return {'type': type(value).__name__, **inside}
    if isinstance(value, tv_tensors.Mask | tv_tensors.BoundingBoxes):
        return {type(value).__name__.lower(): value}
    return {'label': value} if isinstance(value, torch.Tensor | int) else value


def snapshot_of(step: Any, results: dict, depth: int = 1) -> Snapshot:
    """Of several images, it holds the first. One that waits goes on waiting."""
    value = output_of(results)
    fields = flattened(beside_the_images(value))
    image = _first_image(value)
    return Snapshot(step, depth, None if image is None else _pixels_of(image), fields)


def _first_image(value: Any) -> Any:
    images = filter(is_image, leaves(value))
    return next((one for one in images if getattr(one, 'ndim', 3) == 3), None)


def _pixels_of(image: Any) -> np.ndarray:
    """H x W x C, in the library's order of channels."""
    if (lazy := lazy_of(image)) is not None:
        pixels = made_as_in_a_batch(lazy)
        image = pixels[..., ::-1] if lazy.tensor is None else lazy.tensor.make(pixels)
    if not isinstance(image := made(image), torch.Tensor):
        return np.atleast_3d(np.array(image))
    return flattened(image.as_subclass(torch.Tensor).permute(1, 2, 0))['']


def _holding(pixels: np.ndarray, like: Any) -> Any:
    """An image of the kind of ``like``."""
    if isinstance(like, Image.Image):
        image = like.copy()
        image.frombytes(pixels.tobytes())
        return image
    return like.clone().copy_(torch.from_numpy(pixels.copy()).permute(2, 0, 1))


def _are_equal(first: Any, second: Any) -> bool:
    one, other = flattened(first), flattened(second)
    return one.keys() == other.keys() and not any(d.is_past for d in of_fields(one, other, ()))


class PlainStock:
    """The loader's own dataset, since that is stock's whenever no loader of ours is fetching.

    See ``verification.fetched.Stock``.
    """

    adapters, is_trusted, repeats = IMAGE_STEPS, False, True

    def __init__(self, loader: Loader) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._run = Run(lazy=False, new_kernels=loader.options.new_kernels)
        on_card = loader.options.read.device_kinds or loader.routing.device_kinds
        self._decoder_error = MOST_ERROR if on_card else 0.0
        self._before: Any = None  # the image that the next step gets, if it is known
        self._unwatched: dict[int, Any] = {}
        self.steps: list[Any] = []
        self.unsteady: set[str] = set()

    def fetch(
        self, index: Any, key: Key, row: int, given: Mapping[Turn, Snapshot] | None = None
    ) -> Fetched:
        fetched = Fetched(key.sample_seed(row), given or {}, bound=self._decoder_error)
        watched = replace(self._run, watch=lambda *seen: self._keep(fetched, *seen))
        watched.run_pipeline = Fetching(watched, pausing=False)
        try:
            with taken_over():
                fetched.sample = self._sample(index, fetched.seed, watched)
            if not given:
                self._check_the_walk(index, fetched)
            fetched.sample = self._unwatched.get(fetched.seed, fetched.sample)
        except Exception as error:
            fetched.error = error
        return fetched

    def collate(self, samples: list[Any]) -> Any:
        return self._collate(unlisted(copy.deepcopy(samples)))

    def _check_the_walk(self, index: Any, fetched: Fetched) -> None:
        """What shows us each step is our own code. If that changes a sample, the true one counts.

        A step that has a generator of its own changes it from call to call, and is no such case.
        """
        sample = self._sample(index, fetched.seed, self._run)
        if not _are_equal(sample, fetched.sample) and _are_equal(
            sample, self._sample(index, fetched.seed, self._run)
        ):
            self._unwatched[fetched.seed] = sample

    def _sample(self, index: Any, seed: int, run: Run) -> Any:
        with global_seed(seed, HOST), run.active():
            if fetches_batches(self._dataset):
                return listed(all_made(self._dataset.__getitems__([index])))[0]
            return all_made(self._dataset[index])

    def _keep(self, fetched: Fetched, step: Any, results: dict, at: tuple) -> None:
        """After a step. The next goes on from our image, if that was given."""
        if step is None:
            self._before = None
        if step is None or len(at) > 1:
            return
        self.steps += [one for one in steps_in([step]) if all(one is not s for s in self.steps)]
        snapshot = snapshot_of(step, results)
        if SAMPLE in results or not np.array_equal(self._before, snapshot.image):  # type: ignore[arg-type]
            fetched.bound += image_step_error(step)
        ours, theirs = fetched.keep(snapshot, type_name(step)), snapshot.image
        self._before = theirs if ours is None else ours
        if ours is None or theirs is None:
            return
        if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
            value, fetched.bound = all_made(output_of(results)), 0.0
            old = _first_image(value)
            value = mapped(lambda leaf: _holding(ours, old) if leaf is old else leaf, value)
            results[SAMPLE if SAMPLE in results else 'img'] = value
