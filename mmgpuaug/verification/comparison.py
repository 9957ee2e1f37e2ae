"""Runs a loader as training would, beside stock's dataset, and gathers the verdicts."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from ..compat import pytorch
from ..errors import describe, type_name
from ..loader import Loader
from ..plan import Key, global_seed
from ..transforms.base import Step
from .differences import ModelInput, are_equal
from .fetched import HOST, Fetched, Stock
from .report import Report
from .samples import Reach, SecondLook, Verdict, judge_inputs, said
from .snapshots import Snapshot, Snapshots

PASSES = 2  # the second has other draws in training, and is served by the caches


class _Batch(NamedTuple):
    """One batch of ours. ``inputs`` has the views of each sample, unless it has raised."""

    indices: Sequence[Any]
    key: Key
    inputs: list[list[ModelInput]]
    error: Exception | None


class _Doubted(NamedTuple):
    """A batch of which some samples need a second look."""

    batch: _Batch
    fetched: list[Fetched]
    verdicts: list[Verdict]


@dataclass
class Comparison(ABC):
    """Of one loader, which is made for the purpose.

    Attributes:
        batches: The indices of each batch that is to be compared.
        preprocessor: What has normalised the model's inputs, if it is no step.
        keeps_worker: Whether one worker lasts through both passes, so that a step with a memory has
            seen what stock's has.
        mixes: Whether a sample in a batch may hold pixels of the others.
    """

    loader: Loader
    stock: Stock
    report: Report
    batches: list[list[Any]]
    preprocessor: Any = None
    mixes: bool = False
    keeps_worker: ClassVar[bool] = True

    @abstractmethod
    def first_key(self, loader: Any) -> Key:
        """That of the pass which is about to begin."""

    @abstractmethod
    def model_inputs(self, batch: Any, key: Key, count: int) -> list[list[ModelInput]]:
        """The views of each sample of a batch, ours or stock's."""

    @abstractmethod
    def second_loader(self) -> tuple[Loader, Snapshots]:
        """One that has no workers and gives the same batches, and what is to watch it."""

    def run(self) -> None:
        workers = min(self.loader.num_workers, 1)
        options = dict(num_workers=workers, persistent_workers=bool(workers and self.keeps_worker))
        pytorch.reconfigure_loader(self.loader, batch_sampler=self.batches, **options)
        doubted: dict[int, _Doubted] = {}
        for number, batch in enumerate(self._passes(self.loader)):
            fetched = [self.stock.fetch(i, batch.key, row) for row, i in enumerate(batch.indices)]
            verdicts = list(map(Verdict, map(_name, fetched, batch.indices)))
            self.report.verdicts += verdicts
            if batch.error is None:
                bounds = [one.widest_bound for one in fetched]
                self._judge_inputs(batch, fetched, dict(enumerate(verdicts)), bounds)
            elif self._fails_in_stock(fetched, batch.key):
                for verdict in verdicts:
                    verdict.gaps.add(f'a batch that fails in stock too ({said(batch.error)})')
                continue
            if not all(one.is_within_bounds for one in verdicts):
                doubted[number] = _Doubted(batch, fetched, verdicts)
        self._describe()
        if doubted:
            self._look_again(doubted)

    def _passes(self, loader: Loader) -> Iterator[_Batch]:
        for _ in range(PASSES):
            key, batches = self.first_key(loader), iter(loader)
            for indices in self.batches:
                try:
                    inputs, error = self.model_inputs(next(batches), key, len(indices)), None
                except Exception as raised:
                    inputs, error = [], raised
                yield _Batch(indices, key, inputs, error)
                key = key._replace(batch=key.batch + 1)
            next(batches, None)

    def _fails_in_stock(self, fetched: list[Fetched], key: Key) -> bool:
        try:
            self._stock_inputs([one.require() for one in fetched], key)
        except Exception:
            return True
        return False

    def _stock_inputs(self, samples: list[Any], key: Key) -> list[list[ModelInput]]:
        with global_seed(key.number('collate'), HOST):
            batch = self.stock.collate(samples)
        return self.model_inputs(batch, key, len(samples))

    def _judge_inputs(
        self, batch: _Batch, fetched: list[Fetched], verdicts: dict[int, Verdict], bounds: list
    ) -> None:
        """A sample that stock cannot make is replaced, so that the others keep their places."""
        made = [one.sample for one in fetched if one.error is None]
        verdicts = {row: one for row, one in verdicts.items() if fetched[row].error is None}
        if not verdicts:
            return
        try:
            samples = [one.sample if one.error is None else made[0] for one in fetched]
            theirs = self._stock_inputs(samples, batch.key)
        except Exception as error:
            for verdict in verdicts.values():
                verdict.reach = min(verdict.reach, Reach.SOME_STEPS)
                verdict.gaps.add(f"the model's input, which stock cannot make ({said(error)})")
            return
        for row, verdict in verdicts.items():
            pair = batch.inputs[row], theirs[row]
            judge_inputs(verdict, *pair, fetched[row], self.preprocessor, bounds[row])

    def _look_again(self, doubted: dict[int, _Doubted]) -> None:
        """Repeat our batches in this process, with a snapshot after each step."""
        loader, snapshots = self.second_loader()
        loader.watch = snapshots
        pytorch.reconfigure_loader(loader, batch_sampler=self.batches)
        for number, again in enumerate(itertools.islice(self._passes(loader), max(doubted) + 1)):
            watched = snapshots.take(len(again.indices))
            if number in doubted:
                self._judge_again(doubted[number], again, watched)
        loader.close()

    def _judge_again(self, doubted: _Doubted, again: _Batch, watched: list[list[Snapshot]]) -> None:
        (batch, first, verdicts), fetched = doubted, list(doubted.fetched)
        agreeing: dict[int, Verdict] = {}
        looks: dict[int, SecondLook] = {}
        for row, verdict in enumerate(verdicts):
            if self.mixes or not verdict.is_within_bounds:
                fetch = partial(self.stock.fetch, batch.indices[row], batch.key, row)
                look = looks[row] = SecondLook(self.stock, verdict, first[row], fetch, watched[row])
                if look.steps_agree():
                    fetched[row], agreeing[row] = look.fetched, verdict
        if batch.error is not None:
            for verdict in agreeing.values():
                verdict.departs_at, verdict.faults = (
                    'their batch',
                    [f'it raises {said(batch.error)}'],
                )
            return
        # With a generator of its own, a step has drawn otherwise for the batch that was watched.
        inputs = list(batch.inputs)
        for row in agreeing if again.error is None else ():
            if not are_equal(inputs[row], again.inputs[row]) and looks[row].has_own_draws():
                inputs[row] = again.inputs[row]
        bounds = [one.widest_bound for one in first]
        self._judge_inputs(batch._replace(inputs=inputs), fetched, agreeing, bounds)
        others_differ = any(one.departs_at or one.reach < Reach.MODEL_INPUT for one in verdicts)
        for row in agreeing:
            looks[row].conclude(others_differ)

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


def _name(fetched: Fetched, index: Any) -> str:
    fields = next(iter(fetched.seen.values())).snapshot.fields if fetched.seen else {}
    return describe(dict(sample_idx=index, img_path=fields.get('img_path')))
