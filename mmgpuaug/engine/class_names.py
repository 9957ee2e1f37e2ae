"""Notices when a dataset numbers its classes otherwise than the model was taught."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import Hook

from .. import log
from ..guards.memory import unwrapped


def names_in(metainfo: Any) -> list[str]:
    """The class names of a dataset's or a checkpoint's metainfo; it may have none."""
    names = metainfo.get('classes') if isinstance(metainfo, Mapping) else None
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def is_retriever(runner: Any) -> bool:
    """It compares queries with a gallery, so their classes need not be the ones that it learnt."""
    return hasattr(unwrapped(runner), 'prototype')


def first_moved(taught: Sequence[str], given: Sequence[str]) -> tuple[str, int, int] | None:
    """A name that both lists hold at different places, with those. Lists may repeat a name."""
    places = {name: index for index, name in enumerate(taught)}
    for index, name in enumerate(given):
        if name in places and (index >= len(taught) or taught[index] != name):
            return name, places[name], index
    return None


class ClassNamesHook(Hook):
    """Warns before the training, and beside each score, if the labels mean other classes.

    Each folder dataset numbers its own folders, so one that is missing or misspelt shifts the rest.
    """

    priority = 'LOWEST'  # after the line with the score

    def __init__(self) -> None:
        self.teacher = ''
        self.taught: list[str] = []

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        meta = checkpoint.get('meta') or {}
        self.teacher, self.taught = 'the checkpoint', names_in(meta.get('dataset_meta'))

    def learn(self, dataset: Any) -> None:
        self.teacher, self.taught = 'train_dataloader', names_in(getattr(dataset, 'metainfo', None))

    def problem(self, runner: Any, phase: str, dataset: Any) -> str | None:
        moved = first_moved(self.taught, names_in(getattr(dataset, 'metainfo', None)))
        if moved is None or is_retriever(runner):
            return None
        return (
            f'the class {moved[0]!r} is number {moved[1]} in {self.teacher} and number {moved[2]} '
            f'in {phase}_dataloader, so the scores are wrong. Give every dataset the same class '
            "folders, or type='ImageListDataset' with the same classes=[...]."
        )

    def before_train(self, runner: Any) -> None:
        self.learn(getattr(runner.train_dataloader, 'dataset', None))
        if runner.val_loop is not None:
            self._warn(runner, 'val')

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self._warn(runner, 'val')

    def after_test_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self._warn(runner, 'test')

    def _warn(self, runner: Any, phase: str) -> None:
        dataset = getattr(getattr(runner, f'{phase}_dataloader'), 'dataset', None)
        problem = self.problem(runner, phase, dataset)
        if problem:
            log.warn(problem)
