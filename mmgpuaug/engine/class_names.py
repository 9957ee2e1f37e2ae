"""Gives each dataset's classes the numbers that the model was taught for their names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from .. import log
from ..compat import data_lists, openmmlab, pytorch
from ..errors import UsageError, type_name
from ..guards.loaders import held_by_loop, loaders_of
from ..guards.memory import unwrapped
from ..loader import key_of, phase_of
from ..loader.datasets import datasets_in
from .checkpoints import has_resumed, our_meta
from .numbering import ClassNames, Match, names_in

_LABEL_KEYS = ('gt_label', 'gt_label_difficult')
# The metrics that take a label for a place in the model's output.
_CLASS_METRICS = frozenset((
    'Accuracy', 'SingleLabelMetric', 'StreamingAccuracy', 'StreamingSingleLabelMetric',
    'ConfusionMatrix', 'MultiLabelMetric', 'AveragePrecision', 'VOCMultiLabelMetric',
    'VOCAveragePrecision',
))  # fmt: skip
_OPT_OUT = 'gpuaug = dict(match_classes=False)'


def is_retriever(runner: Any) -> bool:
    """It compares queries with a gallery or with texts, which may be of other classes."""
    return hasattr(unwrapped(runner), 'prototype')


@dataclass(frozen=True)
class Teacher:
    """Where the model's class numbers come from.

    Attributes:
        is_sure: False for a checkpoint of stock's or of an older release. That has ``classes``
            alone, which may not be in the order of the labels, so it never stops a run.
    """

    title: str
    names: ClassNames
    is_sure: bool = True

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping) -> Teacher:
        meta, stored = checkpoint.get('meta') or {}, our_meta(checkpoint).get('class_names')
        names = ClassNames(**stored) if stored else ClassNames(names_in(meta.get('dataset_meta')))
        return cls('the checkpoint', names, is_sure=bool(stored))

    @classmethod
    def of_dataset(cls, dataset: Any) -> Teacher:
        """Joined datasets that name their classes differently teach no names."""
        first, *others = map(ClassNames.of, _leaves(dataset))
        alike = all(other.classes == first.classes for other in others)
        return cls('train_dataloader', first if alike else ClassNames())

    def teach(self, runner: Any, name: str, dataset: Any) -> tuple[list[str], list[str]]:
        """Renumber the dataset of the loader ``name``, or raise if its scores would be wrong.

        Returns:
            A sentence for each change, and one for each doubt that remains.
        """
        changes: list[str] = []
        doubts: list[str] = []
        if is_retriever(runner):
            return changes, doubts
        # Sorted names are in the order of the labels, whether or not folders gave those.
        in_order = self.is_sure or self.names.classes == sorted(self.names.classes)
        for leaf in _leaves(dataset):
            given = ClassNames.of(leaf)
            match = Match.of(self.names, given if in_order else ClassNames(given.classes))
            if not (match.moved or match.strangers):
                continue
            infos = _labelled_infos(leaf)
            used = match.among({n for info in infos for n in _labels(info)}) if infos else match
            if infos and in_order and used.moved and not used.strangers:
                _renumber(leaf, infos, used, self.names)
                changes.append(
                    f'{used.describe(used.moved[0], self.title, key_of(name))} So its labels now '
                    f'have the numbers that {self.title} gave their names. If code of yours '
                    f'renumbers them too, set {_OPT_OUT}.'
                )
            elif used.strangers and match.strangers_keep_their_places():
                renamed = [label for label in used.strangers if label in match.taught]
                if infos and renamed:
                    doubts.append(
                        f'{used.describe(renamed[0], self.title, key_of(name))} It counts as '
                        f'{match.taught[renamed[0]]!r}, which has its number.'
                    )
            elif used.moved or (infos and used.strangers):
                doubts.append(self._refuse_or_doubt(runner, name, used, bool(infos)))
        if changes:
            for wrapper in filter(pytorch.wrapped_datasets, datasets_in(dataset)):
                if data_lists.keeps_metainfo(wrapper):
                    openmmlab.set_classes(wrapper, tuple(self.names.classes))
        return changes, doubts

    def _refuse_or_doubt(self, runner: Any, name: str, match: Match, has_labels: bool) -> str:
        label = match.strangers[0] if has_labels and match.strangers else match.moved[0]
        fault = match.describe(label, self.title, key_of(name))
        mend = (
            'Rename or remove that class'
            if label in match.strangers
            else f'Give the dataset the classes of {self.title}, in the same order'
        )
        resumes = phase_of(name) == 'train'
        if resumes:
            mend += ', or start a new run with load_from in place of the resume'
        metrics = _type_names(runner.cfg.get(f'{phase_of(name)}_evaluator'))
        if self.is_sure and (has_labels if resumes else not _CLASS_METRICS.isdisjoint(metrics)):
            raise UsageError(
                f'The classes cannot be matched by name: {fault} {mend}. To keep the numbers as '
                f'they are, set {_OPT_OUT}.'
            )
        return f'{fault} If a label is a place in the output, the scores are wrong. {mend}.'


class ClassNamesHook(Hook):
    """Numbers the classes of a validation, a test or a resumed training as the model learnt them.

    Each folder dataset numbers its own folders, so one that is missing shifts the rest. The names
    come from the training set, or else from the checkpoint, where this hook stores them.
    """

    priority = 'VERY_HIGH'  # before any hook loads a sample

    def __init__(self) -> None:
        self.teacher = Teacher('', ClassNames())

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self.teacher = Teacher.of_checkpoint(checkpoint)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self.teacher.is_sure and self.teacher.names.classes:
            our_meta(checkpoint)['class_names'] = asdict(self.teacher.names)

    def before_train(self, runner: Any) -> None:
        if has_resumed(runner):
            self._teach(runner, 'train')
        loader = next(iter(loaders_of(runner, 'train').values()), None)
        own = Teacher.of_dataset(getattr(loader, 'dataset', None))
        # The model of a resumed run still knows a class whose folder has gone.
        knows_more = len(self.teacher.names.classes) > len(own.names.classes)
        if not (has_resumed(runner) and self.teacher.is_sure and knows_more):
            self.teacher = own
        self._teach(runner, 'val')  # so that a fault shows now, and not after an epoch

    def before_val(self, runner: Any) -> None:
        self._teach(runner, 'val')

    def before_test(self, runner: Any) -> None:
        self._teach(runner, 'test')

    def _teach(self, runner: Any, phase: str) -> None:
        for name, loader in loaders_of(runner, phase).items():
            before = names_in(getattr(loader.dataset, 'metainfo', None))
            changes, doubts = self.teacher.teach(runner, name, loader.dataset)
            for line in dict.fromkeys(changes + doubts):
                log.warn(line)
            if changes:
                _spread(runner, phase, loader, before)


def _spread(runner: Any, phase: str, loader: DataLoader, old_classes: list[str]) -> None:
    """Bring a renumbered dataset to those who have copied it: workers, metrics and pictures."""
    pytorch.reconfigure_loader(loader)
    for holder in (*held_by_loop(runner, phase, Evaluator), runner.visualizer):
        if names_in(holder.dataset_meta) == old_classes:
            holder.dataset_meta = getattr(loader.dataset, 'metainfo', None)


def _leaves(dataset: Any) -> list[Any]:
    return [one for one in datasets_in(dataset) if not pytorch.wrapped_datasets(one)]


def _labelled_infos(dataset: Any) -> list[dict]:
    """A dataset's entries if their classes are whole numbers in ``gt_label``, and else none."""
    if not isinstance(dataset, BaseDataset) or not len(dataset):
        return []
    if 'gt_label' not in BaseDataset.get_data_info(dataset, 0):  # masks or boxes, which are large
        return []
    infos = data_lists.stored_infos(dataset)
    whole = all(isinstance(label, Integral) for info in infos for label in _labels(info))
    return infos if whole and not any('gt_score' in info for info in infos) else []


def _labels(info: dict) -> Iterator[Any]:
    for value in (info[key] for key in _LABEL_KEYS if key in info):
        yield from value if isinstance(value, list | tuple) else [value]


def _renumber(dataset: Any, infos: list[dict], match: Match, taught: ClassNames) -> None:
    """A label that has no name, such as one that the loss ignores, stays."""

    def new(value: Any) -> Any:
        several = isinstance(value, list | tuple)
        return list(map(new, value)) if several else match.labels.get(value, value)

    for info in infos:
        info.update({key: new(info[key]) for key in _LABEL_KEYS if key in info})
    data_lists.store_infos(dataset, infos)
    openmmlab.set_classes(dataset, tuple(taught.classes))
    if folders := ClassNames.of(dataset).folders:
        kept = {name: new(label) for name, label in folders.items() if label in match.labels}
        dataset.folder_to_idx = {**taught.folders, **kept}


def _type_names(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        yield type_name(config)
        config = list(config.values())
    for inner in config if isinstance(config, list | tuple) else ():
        yield from _type_names(inner)
