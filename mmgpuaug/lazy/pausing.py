"""The kinds of step that run in the training process, for which a sample pauses in its worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..errors import describe, type_name
from .cropped import call_watched
from .image import LazyImage
from .results import SHOWN_KEYS
from .run import NeedsTrainingProcess, Run
from .values import peek

if TYPE_CHECKING:
    from .steps import Walker


class PausingStep:
    """A step that runs in the training process. A sample that meets it in a worker pauses.

    Attributes:
        is_network: Whether a worker must not run it even where the sample cannot pause.
        keeps_state: Whether running it changes its attributes.
        on_host: Whether it wants the pixels on the host, and not on the model's device.
    """

    is_network = keeps_state = False
    on_host = True

    def prepare(self, loader: str, images: int, built: Any) -> None:
        """Before the workers of a loader with that many images start: load what it needs."""

    def look_up(self, results: dict, run: Run, following: Any) -> dict | None:
        """In a worker: its results, if a cache has them. ``following`` holds the next step."""
        return None

    def will_be_known(self, image: LazyImage, following: Any) -> bool:
        """Whether :meth:`look_up` will succeed for this image in later epochs."""
        return False

    def needs_pixel_hash(self, has_file: bool) -> bool:
        """Whether it keeps its results under a hash of the source's pixels."""
        return False

    def for_a_worker(self) -> Any:
        """What a spawned worker gets in its place. Networks and functions never travel."""
        return AbsentStep(type_name(self), self.on_host)


class AbsentStep(PausingStep):
    """Holds the place of a step that lives in the training process."""

    is_network = True

    def __init__(self, name: str, on_host: bool = True) -> None:
        self.__name__, self.on_host = name, on_host

    def __call__(self, results: dict) -> dict:
        raise NeedsTrainingProcess(f'{self.__name__} is not in the workers')


class OrdinarySteps(PausingStep):
    """Transforms of one results dict that run in the training process, where they may use CUDA.

    Attributes:
        is_dense: Whether the pipeline is mmseg's or mmdet's, where a transform that sets
            ``source_crop`` counts as a crop network.
    """

    is_network = keeps_state = True
    is_dense = False

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = list(transforms)

    @property
    def __name__(self) -> str:
        return ' + '.join(map(type_name, self.transforms))

    def __call__(self, results: Any) -> Any:
        """The keys that the transforms add will go on the data sample."""
        before, name = set(results), describe(results)
        for step in self.transforms:
            try:
                results = call_watched(step, results, may_crop=self.is_dense)
            except Exception as error:
                if hasattr(error, 'add_note'):
                    error.add_note(f'It came from {type_name(step)}, on {name}.')
                raise
            if not isinstance(results, dict):
                return results
        added = results.keys() - before
        for key in results.keys() - {'img'}:  # a step may write every result to one buffer
            if isinstance(value := peek(results, key), np.ndarray | torch.Tensor):
                results[key] = (
                    value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
                )
        if results.pop('source_shape', None) is not None:  # it does not say how it moved the pixels
            results.pop('homography_matrix', None)
        results[SHOWN_KEYS] = (*results.get(SHOWN_KEYS, ()), *sorted(added, key=str))
        return results


class Call(NamedTuple):
    """A sample that waits for a BatchStep, with the Walker that has brought it there.

    Attributes:
        seed: For a batch of one. Every sample draws it, so later draws do not depend on the route.
    """

    step: BatchStep
    results: dict
    at: tuple[int, ...]
    walker: Walker
    seed: int


class BatchStep(PausingStep):
    """A pausing step that works on many samples at once.

    Attributes:
        random: False if the result depends on the image alone.
        carries_targets: Whether targets follow its ops. If not, it sees to them itself.
    """

    random, on_host, carries_targets = True, False, True

    def run_batch(self, calls: Sequence[Call], seed: int) -> None:
        """Give each call's results the new ``'img'``."""
        raise NotImplementedError
