"""Checks every file, label and annotation of a dataset."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmcv.transforms import LoadAnnotations, LoadImageFromFile
from mmpretrain.datasets import CustomDataset
from rich.progress import track

from ..errors import describe, printable
from ..files import BadFileError, LoadOptions
from ..files.formats import is_hidden
from ..lazy import steps_in
from ..loader import leaf_datasets
from ..preprocessor.labels import wrong_labels
from ..targets.misfits import Misfit, class_misfits, listed_misfits, map_misfits
from ..tuning.limits import Limits
from ..zoos.mmcv import loading
from ..zoos.pretrain import ImageListDataset

_AT_A_TIME = 256
Faults = list[tuple[str, str]]  # each sample's name, and its problem


@dataclass
class Scan:
    """What is wrong with some samples.

    Attributes:
        files: Those whose image cannot be decoded.
        labels: Those with a class label out of range.
        annotations: Those whose annotations cannot be loaded.
        misfits: Those whose annotations do not fit their image, or the dataset's classes.
        unopened: How many images were not looked at, since no stock step loads them.
    """

    files: Faults = field(default_factory=list)
    labels: Faults = field(default_factory=list)
    annotations: Faults = field(default_factory=list)
    misfits: list[tuple[str, Misfit]] = field(default_factory=list)
    unopened: int = 0

    def add(self, other: Scan) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


def scan(dataset: Any, load: LoadOptions, num_classes: int | None, one_hot: bool) -> Scan:
    """Open every sample. Labels are checked only against a ``num_classes`` that is given."""
    found = Scan()
    with ThreadPoolExecutor(Limits.read().cores) as threads:
        for leaf in leaf_datasets(dataset):
            checker = _Checker(leaf, load, num_classes, one_hot)
            if checker.loader is None and len(list(leaf_datasets(leaf))) > 1:
                continue  # it mixes the samples of datasets that have their own turn
            for start in track(range(0, len(leaf), _AT_A_TIME), 'scanning', transient=True):
                infos = [_info(leaf, i) for i in range(start, min(start + _AT_A_TIME, len(leaf)))]
                for one in threads.map(checker, infos):
                    found.add(one)
    return found


class _Checker:
    """Checks a sample with the load steps of its dataset."""

    def __init__(self, leaf: Any, load: LoadOptions, classes: int | None, one_hot: bool) -> None:
        self.loader, self._load = _loader(leaf), load
        self._classes, self._one_hot = classes, one_hot
        self._annotators = [step for step in _steps(leaf) if isinstance(step, LoadAnnotations)]
        # Only mmseg's datasets have an ignore_index, and their classes are those of their maps.
        self._ignored = getattr(leaf, 'ignore_index', None)
        self._map_classes = self._ignored is not None and len(leaf.metainfo.get('classes', ()))

    def __call__(self, info: dict) -> Scan:
        found, results = Scan(unopened=self.loader is None and 'img_path' in info), dict(info)
        given, classes = np.ravel(info.get('gt_label', [])), self._classes
        indices = given.dtype.kind in 'iu' and 'gt_score' not in info
        if classes and indices and wrong_labels(given, classes, not self._one_hot).any():
            found.labels.append((describe(info), f'label {given.tolist()}'))
        if self.loader is not None:
            path = str(info['img_path'])
            try:
                image = loading.opener_of(self.loader, path, self._load).decoded(path)
            except BadFileError as error:
                found.files.append((describe(info), error.problem))
                return found
            results['img_shape'] = results['ori_shape'] = image.shape[:2]
        if self._annotators:
            self._annotate(results, found)
        return found

    def _annotate(self, results: dict, found: Scan) -> None:
        name, misfits = describe(results), list(listed_misfits(results))
        try:
            for step in self._annotators:
                results = step(results)
        except KeyError:  # it needs what an earlier step of the user's would have added
            pass
        except Exception as error:
            cause = f'{type(error).__name__}: {printable(error)}'
            if path := results.get('seg_map_path'):
                cause = f'with the label map {printable(path)}, {cause}'
            found.annotations.append((name, cause))
        else:
            misfits += map_misfits(results)
            if self._map_classes:
                misfits += class_misfits(results, self._map_classes, self._ignored)
        found.misfits += [(name, misfit) for misfit in misfits]


def skips_bad_files(dataset: Any, load: LoadOptions) -> bool:
    """Whether a run goes on past a file that it cannot read."""
    return all(
        loading.skips_bad_files(step, load) for step in map(_loader, leaf_datasets(dataset)) if step
    )


def left_out(dataset: Any) -> list[str]:
    """The files in the class folders of stock's datasets that those skip for their endings."""
    names = []
    for leaf in leaf_datasets(dataset):
        stock = isinstance(leaf, CustomDataset) and not isinstance(leaf, ImageListDataset)
        for folder in getattr(leaf, 'folder_to_idx', ()) if stock else ():
            for _, _, files in os.walk(os.path.join(leaf.img_prefix, folder)):
                names += [
                    name for name in files if not (leaf.is_valid_file(name) or is_hidden(name))
                ]
    return names


def _steps(leaf: Any) -> list[Any]:
    return list(steps_in(getattr(leaf.pipeline, 'transforms', ())))


def _loader(leaf: Any) -> LoadImageFromFile | None:
    return next((step for step in _steps(leaf) if type(step) is LoadImageFromFile), None)


def _info(dataset: Any, index: int) -> dict:
    return (
        dataset.get_data_info(index)
        if hasattr(dataset, 'get_data_info')
        else dataset.data_list[index]
    )
