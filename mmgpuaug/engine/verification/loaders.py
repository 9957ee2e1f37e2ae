"""Runs a loader as training would, beside stock's dataset, and gathers the verdicts."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from ...compat import pytorch
from ...errors import describe, type_name
from ...guards import WorkerGuardHook
from ...guards.limits import Limits
from ...guards.memory import unwrapped
from ...loader import Loader
from ...plan import Key, global_seed
from ...transforms.base import Step
from .. import config_tree
from ..inspection import loader_of, preprocessed
from ..snapshots import Snapshots, flattened
from .differences import ModelInput, model_inputs, of_fields
from .samples import AFTER_THE_STEPS, Reach, SecondLook, Verdict, judge_inputs
from .stock import HOST, Fetched, Stock, by_turn

PASSES = 2  # the second has other draws in training, and is served by the caches
_RERUNS = 8  # of a user's dataset, to see whether it gives one sample from one seed


@dataclass
class Report:
    """The verdicts on one loader's samples.

    Attributes:
        settings: How the loader ran, for the reader.
        gaps: What could not be compared for any of its samples.
    """

    phase: str
    settings: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    @property
    def departures(self) -> list[Verdict]:
        return [one for one in self.verdicts if one.departs_at]

    @property
    def is_empty(self) -> bool:
        return not self.departures and all(one.reach is Reach.NOTHING for one in self.verdicts)


class _Batch(NamedTuple):
    """``ours`` has each sample's views, or is the error that the batch has raised."""

    indices: Sequence[Any]
    key: Key
    ours: list[list[ModelInput]] | Exception


def verify(runner: Any, phases: Sequence[str], images: int) -> list[Report]:
    """Compare so many images of each of these loaders, in each of ``PASSES`` passes."""
    trains = ['train'] * bool(runner.cfg.get('train_dataloader'))  # which gives val its cache
    loaders = {phase: _built(runner, phase) for phase in dict.fromkeys([*trains, *phases])}
    WorkerGuardHook().guard(loaders, Limits.read())
    preprocessor = unwrapped(runner).data_preprocessor
    augments = getattr(preprocessor, 'batch_augments', None)
    reports = [Report(phase) for phase in phases]
    with pytorch.replaced(preprocessor, 'batch_augments', None) if augments else nullcontext():
        for report in reports:
            loader = loaders[report.phase]
            if isinstance(loader.dataset, IterableDataset):
                report.gaps.append('an iterable dataset, whose samples have no seeds of their own')
                continue
            try:
                _Comparison(runner, loader, report, images).run()
            finally:
                loader.close()
    for report in (report for report in reports if report.phase == 'train'):
        if augments:
            report.gaps.append('the batch augments, such as Mixup, which draw for a whole batch')
        report.gaps += [
            f'{site.path}, which a hook switches to later'
            for feed in config_tree.feeds(runner.cfg)
            if feed.name.startswith('train_from')
            for site in feed.sites
        ]
    return reports


def _built(runner: Any, phase: str, **changes: Any) -> Loader:
    """A dataset or a step may draw when it is built."""
    with global_seed(runner.seed, HOST):
        return loader_of(runner, phase, **changes)


class _Comparison:
    """Of one loader."""

    def __init__(self, runner: Any, loader: Loader, report: Report, images: int) -> None:
        self.runner, self.loader, self.report = runner, loader, report
        self.preprocessor, self.training = (
            unwrapped(runner).data_preprocessor,
            report.phase == 'train',
        )
        self.batches = self._chosen(images)
        self.stock = Stock(runner, report.phase, loader)
        self.second_look = SecondLook(self.stock)

    def run(self) -> None:
        # One worker that lasts, so that a step with a memory has seen what stock's has.
        workers = min(self.loader.num_workers, 1)
        options = dict(num_workers=workers, persistent_workers=bool(workers))
        pytorch.reconfigure_loader(self.loader, batch_sampler=self.batches, **options)
        doubted: dict[int, tuple[_Batch, list[Fetched], list[Verdict]]] = {}
        for number, batch in enumerate(self._passes(self.loader)):
            fetched = [self.stock.fetch(i, batch.key, row) for row, i in enumerate(batch.indices)]
            verdicts = [
                Verdict(_name(one, i)) for one, i in zip(fetched, batch.indices, strict=True)
            ]
            self.report.verdicts += verdicts
            if isinstance(batch.ours, Exception):
                self._failed(batch.ours, fetched, verdicts)
                continue
            self._judge_inputs(batch, fetched, dict(enumerate(verdicts)))
            if not all(one.is_within_bounds for one in verdicts):
                doubted[number] = batch, fetched, verdicts
        self._describe()
        if doubted:
            self._look_again(doubted)

    def _chosen(self, images: int) -> list[list[Any]]:
        """Training's own first batches. Another loader's would all be of one class."""
        own = (list(one)[:images] for one in self.loader.batch_sampler)  # type: ignore[union-attr]
        first = next(own, [])
        count = -(-images // max(len(first), 1))
        if self.training or not first:
            return [first, *itertools.islice(own, count - 1)] if first else []
        total, rng = len(self.loader.dataset), np.random.default_rng(self.runner.seed)  # type: ignore[arg-type]
        indices = rng.choice(total, min(images, total), replace=False).tolist()
        return [indices[at : at + len(first)] for at in range(0, len(indices), len(first))]

    def _passes(self, loader: Loader) -> Iterator[_Batch]:
        for _ in range(PASSES):
            key, batches = copy.copy(loader.keys).for_pass(), iter(loader)
            for indices in self.batches:
                try:
                    ours: Any = self._model_inputs(next(batches), key, len(indices))
                except Exception as error:
                    ours = error
                yield _Batch(indices, key, ours)
                key = key._replace(batch=key.batch + 1)
            next(batches, None)

    def _model_inputs(self, batch: Any, key: Key, count: int) -> list[list[ModelInput]]:
        with global_seed(key.number('verify'), self.loader.options.device):
            return model_inputs(preprocessed(self.preprocessor, batch, self.training), count)

    def _failed(self, error: Exception, fetched: list[Fetched], verdicts: list[Verdict]) -> None:
        """A batch of ours has raised. That is a departure only if stock's has not."""
        said = f'{type(error).__name__}: {str(error).strip().splitlines()[-1:]}'
        try:
            self._stock_inputs([one.require() for one in fetched], Key())
        except Exception:
            for verdict in verdicts:
                verdict.gaps.add(f'a batch that fails in stock too ({said})')
        else:
            verdicts[0].departs_at, verdicts[0].faults = 'its batch', [f'it raises {said}']

    def _stock_inputs(self, samples: list[Any], key: Key) -> list[list[ModelInput]]:
        with global_seed(key.number('collate'), HOST):
            batch = self.stock.collate(samples)
        return self._model_inputs(batch, key, len(samples))

    def _judge_inputs(
        self,
        batch: _Batch,
        fetched: list[Fetched],
        verdicts: dict[int, Verdict],
        bounds: Any = None,
    ) -> None:
        """A sample that stock cannot make is replaced, so that the others keep their places."""
        spare = next((one.sample for one in fetched if one.error is None), None)
        if spare is None:
            return
        try:
            theirs = self._stock_inputs(
                [spare if f.error else f.sample for f in fetched], batch.key
            )
        except Exception as error:
            for verdict in verdicts.values():
                verdict.reach = Reach.NOTHING
                verdict.gaps.add(f"the model's input, which stock cannot make ({error!r:.200})")
            return
        for row, verdict in verdicts.items():
            if fetched[row].error is None:
                bound = (bounds or fetched)[row].widest_bound
                judge_inputs(
                    verdict, batch.ours[row], theirs[row], fetched[row], self.preprocessor, bound
                )  # type: ignore[index]

    def _look_again(self, doubted: dict[int, tuple[_Batch, list[Fetched], list[Verdict]]]) -> None:
        """Repeat our batches in this process, on a new dataset, with a snapshot after each step."""
        loader = _built(self.runner, self.report.phase, num_workers=0)
        loader.options.read, loader.watch = self.loader.options.read, (snapshots := Snapshots())
        pytorch.reconfigure_loader(loader, batch_sampler=self.batches)
        for number, again in enumerate(itertools.islice(self._passes(loader), max(doubted) + 1)):
            ours = snapshots.take(len(again.indices))
            if number in doubted:
                self._judge_steps(*doubted[number], ours)
        loader.close()

    def _judge_steps(
        self, batch: _Batch, first: list[Fetched], verdicts: list[Verdict], ours: list
    ) -> None:
        fetched, left = list(first), {}
        for row, verdict in enumerate(verdicts):
            if not verdict.is_within_bounds:
                fetch = partial(self.stock.fetch, batch.indices[row], batch.key, row)
                again = self.second_look.judge_steps(verdict, by_turn(ours[row]), first[row], fetch)
                if again is not None:
                    fetched[row], left[row] = again, verdict
        by_steps = {row: verdict.differences for row, verdict in left.items()}
        self._judge_inputs(batch, fetched, left, bounds=first)
        # A sample of another size changes the padding of the others.
        odd = any(one.departs_at or one.reach is not Reach.MODEL_INPUT for one in verdicts)
        for row, verdict in left.items():
            if verdict.is_within_bounds or verdict.reach is Reach.NOTHING:
                verdict.differences = verdict.differences + by_steps[row]
                continue
            varies = partial(self._varies, batch, row, fetched[row])
            reason = self.second_look.explain_the_end(verdict, fetched[row], varies)
            if odd and verdict.inputs and len({one.pixels.shape for one in verdict.inputs}) > 1:
                reason = "the model's input, since another sample has changed the batch's padding"
            if reason:
                verdict.reach, verdict.differences = Reach.SOME_STEPS, by_steps[row]
                verdict.inputs = None
                verdict.gaps.add(reason)
            else:
                verdict.depart(AFTER_THE_STEPS, verdict.differences)

    def _varies(self, batch: _Batch, row: int, fetched: Fetched) -> bool:
        """Whether stock's steps give the same again, and its dataset makes something else of it."""
        first = _contents(fetched.sample)
        for _ in range(_RERUNS):
            again = self.stock.fetch(batch.indices[row], batch.key, row, fetched.given)
            if any(one.is_past for one in of_fields(_contents(again.sample), first, ())):
                return True
        return False

    def _describe(self) -> None:
        loader, report = self.loader, self.report
        workers = 'one worker' if loader.num_workers else 'no workers'
        report.settings = [workers, *filter(None, map(loader.choices.get, ('decode', 'cache')))]
        if loader.options.hindrance:
            report.settings.append(f'no pixels wait, since {loader.options.hindrance}')
        if not self.batches:
            report.gaps.append('anything, since it gives no batch')
        own = dict.fromkeys(type_name(step) for step in self.stock.steps if isinstance(step, Step))
        report.gaps += [
            f'{name} with stock, which has no such step; it was compared with itself on one image'
            for name in own
        ]


def _contents(sample: Any) -> dict[str, Any]:
    return flattened(dict(sample=sample))


def _name(fetched: Fetched, index: Any) -> str:
    fields = next(iter(fetched.seen.values())).snapshot.fields if fetched.seen else {}
    return describe(dict(sample_idx=index, img_path=fields.get('img_path')))
