"""Gives each dataset's classes the numbers that the model was taught for their names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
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
from ..guards.parts import held_by_loop, loaders_of, model_of
from ..loader import key_of, phase_of
from ..loader.datasets import datasets_in
from . import label_code
from .checkpoints import add_to_dataset_meta, has_resumed, our_meta
from .numbering import ClassNames, Match, names_in

_LABEL_KEYS = ('gt_label', 'gt_label_difficult')
# The metrics that take a label for a place in the model's output.
_CLASS_METRICS = frozenset((
    'Accuracy', 'SingleLabelMetric', 'StreamingAccuracy', 'StreamingSingleLabelMetric',
    'ConfusionMatrix', 'MultiLabelMetric', 'AveragePrecision', 'VOCMultiLabelMetric',
    'VOCAveragePrecision',
))  # fmt: skip
_OPT_OUT = 'gpuaug = dict(match_classes=False)'
_OPT_IN = 'gpuaug = dict(match_classes=dict(always=True))'


def is_retriever(runner: Any) -> bool:
    """It compares queries with a gallery or with texts, which may be of other classes."""
    return hasattr(model_of(runner), 'prototype')


@dataclass(frozen=True)
class Teacher:
    """Where the model's class numbers come from.

    Attributes:
        is_sure: False for a checkpoint of stock's or of an older release. That has ``classes``
            alone, which may not be in the order of the labels, so it never stops a run.
        users_code: The name of any code of the user's that the training's labels went through.
    """

    title: str
    names: ClassNames
    is_sure: bool = True
    users_code: str = ''

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping) -> Teacher:
        meta, stored = checkpoint.get('meta') or {}, our_meta(checkpoint).get('class_names')
        names = ClassNames(**stored) if stored else ClassNames(names_in(meta.get('dataset_meta')))
        users_code = our_meta(checkpoint).get('label_code', '')
        return cls('the checkpoint', names, bool(stored), users_code)

    @classmethod
    def of_loaders(cls, loaders: Sequence[DataLoader]) -> Teacher:
        """Datasets that name their classes differently teach no names."""
        found = [ClassNames.of(leaf) for loader in loaders for leaf in _leaves(loader.dataset)]
        alike = found and all(other.classes == found[0].classes for other in found)
        users_code = next(filter(None, map(label_code.in_loader, loaders)), '')
        return cls('train_dataloader', found[0] if alike else ClassNames(), True, users_code)

    def teach(
        self, runner: Any, name: str, loader: DataLoader, always: bool = False
    ) -> tuple[list[str], list[str]]:
        """Renumber the dataset of the loader ``name``, or raise if its scores may be wrong.

        Args:
            always: See ``ClassNamesHook``.

        Returns:
            A sentence for each change, and one for each doubt that remains.
        """
        changes: list[str] = []
        doubts: list[str] = []
        if is_retriever(runner):
            return changes, doubts
        # Sorted names are in the order of the labels, whether or not folders gave those.
        in_order = self.is_sure or self.names.classes == sorted(self.names.classes)
        for leaf in _leaves(loader.dataset):
            given = ClassNames.of(leaf)
            match = Match.of(self.names, given if in_order else ClassNames(given.classes))
            if not (match.moved or match.strangers):
                continue
            infos = _labelled_infos(leaf)
            labels = {label for info in infos for label in _labels(info)}
            used = match.among(labels) if infos else match
            if infos and in_order and used.moved and not used.strangers:
                fault = used.describe(used.moved[0], self.title, key_of(name))
                sign = '' if always else self._sign_of_mapping(runner, name, loader, match, labels)
                if sign:
                    doubts.append(self._ask(fault, sign))
                    continue
                _renumber(leaf, infos, used, self.names)
                changes.append(
                    f'{fault} So its labels now have the numbers that {self.title} gave their '
                    'names.'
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
            for wrapper in filter(pytorch.wrapped_datasets, datasets_in(loader.dataset)):
                if data_lists.keeps_metainfo(wrapper):
                    openmmlab.set_classes(wrapper, tuple(self.names.classes))
        return changes, doubts

    def _sign_of_mapping(
        self, runner: Any, name: str, loader: DataLoader, match: Match, labels: Collection[int]
    ) -> str:
        """Why the user may have matched labels and scores already, so that we would do it twice."""
        if unnamed := sorted(match.taught.keys() & labels - match.given.keys()):
            return f'it has the label {unnamed[0]}, for which it has no class'
        scores = getattr(getattr(model_of(runner), 'head', None), 'num_classes', None)
        if isinstance(scores, int) and scores < len(match.taught):
            return f'the model scores only {scores} of those {len(match.taught)} classes'
        code = (
            label_code.in_loader(loader)
            or self.users_code
            or label_code.after_loader(runner, phase_of(name))
        )
        return code and f'labels or scores go through {code}, which is yours'

    def _ask(self, fault: str, sign: str) -> str:
        question = (
            f'{fault} You may have allowed for that, since {sign}. If so, set {_OPT_OUT}. If not, '
            f'the scores are wrong until you set {_OPT_IN}, which renumbers the labels.'
        )
        if self.is_sure:
            raise UsageError(f'The classes are numbered in two ways: {question}')
        return question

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

    Args:
        always: Renumber even where the user's own code or labels may have done so.
    """

    priority = 'VERY_HIGH'  # before any hook loads a sample

    def __init__(self, always: bool = False) -> None:
        self.always, self.teacher = always, Teacher('', ClassNames())

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self.teacher = Teacher.of_checkpoint(checkpoint)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self.teacher.is_sure and self.teacher.names.classes:
            names, users_code = asdict(self.teacher.names), self.teacher.users_code
            our_meta(checkpoint).update(class_names=names, label_code=users_code)
            if self.teacher.names.folders:  # inferencers name a label by its place in this list
                shown = self.teacher.names.shown()
                if shown != names_in(checkpoint['meta'].get('dataset_meta')):
                    add_to_dataset_meta(checkpoint, dict(classes=tuple(shown)))

    def before_train(self, runner: Any) -> None:
        if has_resumed(runner):
            self._teach(runner, 'train')
        own = Teacher.of_loaders(list(loaders_of(runner, 'train').values()))
        # The model of a resumed run still knows a class whose folder has gone.
        knows_more = len(self.teacher.names.classes) > len(own.names.classes)
        if not (has_resumed(runner) and self.teacher.is_sure and knows_more):
            self.teacher = own
        _mention_another_order(self.teacher.names)
        self._teach(runner, 'val')  # so that a fault shows now, and not after an epoch

    def before_val(self, runner: Any) -> None:
        self._teach(runner, 'val')

    def before_test(self, runner: Any) -> None:
        self._teach(runner, 'test')

    def _teach(self, runner: Any, phase: str) -> None:
        for name, loader in loaders_of(runner, phase).items():
            before = names_in(getattr(loader.dataset, 'metainfo', None))
            changes, doubts = self.teacher.teach(runner, name, loader, self.always)
            for line in dict.fromkeys(changes + doubts):
                log.warn(line)
            if changes:
                _spread(runner, phase, loader, before)


def _mention_another_order(names: ClassNames) -> None:
    for label, (listed, folder) in enumerate(zip(names.classes, names.shown(), strict=False)):
        if listed != folder:
            log.warn(
                f'train_dataloader lists {listed!r} as class {label}, but its folders are numbered '
                f'in sorted order, so that label is {folder!r}. Checkpoints name the labels after '
                f'the folders. If code of yours renumbers them, set {_OPT_OUT}.'
            )
            return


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
