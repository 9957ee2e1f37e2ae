"""Plans what a worker could not: the steps from a barrier on, and the explicit pipelines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .. import log
from ..errors import UsageError
from ..feed import PackedBatch, stage
from ..feed.batch import UNFINISHED
from ..feed.columns import set_columns
from ..feed.host import HostRun, rows_after
from ..feed.pack import RawImage, pack_images
from ..feed.steps import DevicePipeline, type_name
from ..kernels import Execution, Kernels
from ..networks import HostStep
from ..structures import Facts, Key, Pixel, Plan, Sources
from ..targets import metainfo, moving_keys
from ..transforms import Hosting, Track, make_plan
from ..transforms.base import needs_deep
from ..transforms.fitting import unfit_steps


class _Unfit(HostStep):
    """A step that cannot be planned for a batch's images, and so is called on each."""


@dataclass
class Job:
    """A batch on its device, with all that it takes to plan the rest of it and to run it.

    Attributes:
        tracks: Those of the batch, each with its steps.
    """

    batch: PackedBatch
    sources: Sources
    tracks: list[Track]
    facts: Facts
    key: Key
    kernels: Kernels

    @classmethod
    def of(
        cls,
        batch: PackedBatch,
        samples: Sequence[Any],
        pipelines: Mapping[str, DevicePipeline],
        key: Key,
        new_kernels: Callable[[bool], Kernels],
        training: bool,
    ) -> Job:
        """``new_kernels`` is told whether the plan may be deep."""
        facts = batch.sources.facts(samples, moving_keys(batch.sources.extras))
        tracks, deep = batch.tracks, batch.plan.is_deep
        if batch.unplanned:
            tracks = [_with_steps(track, pipelines) for track in tracks]
            tracks = [_fitted(track, facts.pixel, len(tracks) == 1) for track in tracks]
            deep |= any(needs_deep(track.steps, facts.pixel) for track in tracks)
        kernels = new_kernels(deep)
        sources = stage(batch.sources, kernels.device)
        return cls(batch, sources, tracks, facts._replace(training=training), key, kernels)

    @property
    def has_host_steps(self) -> bool:
        return any(track.host_steps for track in self.tracks)

    def through_host_steps(self, run: HostRun) -> PackedBatch | list[torch.Tensor]:
        """The batch after its next ordinary transforms, or else each sample's finished input."""
        tracks = [track._replace(done=track.host_steps.start) for track in self.tracks]
        for track in tracks:
            users = any(type(track.steps[n]) is not _Unfit for n in track.host_steps)
            if users and not all(
                UNFINISHED in (self.sources.extras[row] or ()) for row in track.rows
            ):
                raise UsageError(
                    f'pipelines[{track.name!r}] has a RunInPreprocessor, which needs the whole '
                    'results dict. Give its PackRawInputs keep_results=True.'
                )
        before = [
            track._replace(steps=track.steps[: track.host_steps.start]) for track in self.tracks
        ]
        plan, execution = replace(self, tracks=before).complete()
        rows, samples = rows_after(plan, execution, self.sources), self.facts.fields
        if self.batch.edited:
            rows = [(replace(sent, file=None), results) for sent, results in rows]
        set_columns(samples, {}, metainfo(plan, self.sources))
        images = run.run(tracks, rows, samples)
        if not isinstance(images[0], RawImage):
            return images  # type: ignore[return-value]
        batch = pack_images(images)  # type: ignore[arg-type]
        batch.key, batch.listed, batch.room = self.key, self.batch.listed, self.batch.room
        set_columns(samples, {}, metainfo(batch.plan, batch.sources))
        return batch

    def complete(self) -> tuple[Plan, Execution]:
        """The whole plan, and its run, which a crop network may have begun."""
        plan, facts = self.batch.plan, self.facts
        execution = self.batch.execution(self.kernels, self.sources)
        if not self.batch.unplanned:
            return plan, execution
        if execution.images is not self.sources.images:  # a hook has edited the pixels
            plan, facts = plan.take(np.arange(len(plan))), facts._replace(digests=(), files=())
            plan.sealed = execution.done
        return make_plan(self.tracks, facts, self.key, plan, execution), execution

    def run(self) -> tuple[Plan, Execution]:
        """The whole plan, with all of its stages queued."""
        batch = self.batch
        if batch.recording is not None and not batch.edited:
            images = self.kernels.replay(batch.recording, self.sources.data)
            if images is not None:
                return batch.plan, Execution(self.kernels, images)
        plan, execution = self.complete()
        return plan, execution.follow(plan)

    def replay(self, stop: int) -> tuple[Plan, Execution]:
        """As :meth:`complete`, with the same draws, for the first ``stop`` steps of each track.

        The batch must hold its images whole.
        """
        assert self.sources.shortcut is None
        tracks = [
            track._replace(steps=track.steps[:stop], done=track.start) for track in self.tracks
        ]
        execution = Execution(type(self.kernels)(self.kernels.device), self.sources.images)
        return make_plan(tracks, self.facts, self.key, pixels=execution), execution


def _with_steps(track: Track, pipelines: Mapping[str, DevicePipeline]) -> Track:
    if track.steps is not None:
        return track
    if track.name not in pipelines:
        raise UsageError(
            f"PackRawInputs names the pipeline {track.name!r}, and the model's data_preprocessor "
            f'has {list(pipelines)}. Add it to pipelines, or mend the name.'
        )
    return track._replace(steps=pipelines[track.name].steps)


def _fitted(track: Track, pixel: Pixel, alone: bool) -> Track:
    steps = list(track.steps)
    for position, reason in unfit_steps(steps, pixel, alone, track.start).items():
        log.warn_once(
            f'{type_name(steps[position])} runs in the training process, an image at a time, since '
            f'{reason}. That is slow. It could run in the workers if '
            'it came before any network, and before PackRawInputs.'
        )
        steps[position] = _Unfit([steps[position]], Hosting(shows_keys=False))
        track = track._replace(steps=steps)
    return track
