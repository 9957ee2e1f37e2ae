"""Checks every file and label of a dataset."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmpretrain.datasets import CustomDataset
from rich.progress import track

from ..errors import describe
from ..files import BadFileError, LoadOptions
from ..files.formats import is_hidden
from ..guards.limits import Limits
from ..loader import leaf_datasets
from ..preprocessor.labels import wrong_labels
from ..zoos.mmcv import loading
from ..zoos.pretrain import ImageListDataset

_AT_A_TIME = 256
Faults = list[tuple[str, str]]


def scan(
    dataset: Any, load: LoadOptions, num_classes: int | None, one_hot: bool
) -> tuple[Faults, Faults]:
    """The samples whose file cannot be decoded, and those with a label out of range."""
    files: Faults = []
    labels: Faults = []
    with ThreadPoolExecutor(Limits.read().cores) as threads:
        for leaf in leaf_datasets(dataset):
            loader = _loader(leaf)
            for start in track(range(0, len(leaf), _AT_A_TIME), 'scanning', transient=True):
                infos = [_info(leaf, i) for i in range(start, min(start + _AT_A_TIME, len(leaf)))]
                if loader is not None:
                    problems = threads.map(partial(_file_problem, loader, load), infos)
                    files += [(describe(i), p) for i, p in zip(infos, problems, strict=True) if p]
                if not num_classes:
                    continue
                for info in infos:
                    given = np.ravel(info.get('gt_label', []))
                    indices = given.dtype.kind in 'iu' and 'gt_score' not in info
                    if indices and wrong_labels(given, num_classes, allow_ignore=not one_hot).any():
                        labels.append((describe(info), f'label {given.tolist()}'))
    return files, labels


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


def _loader(leaf: Any) -> LoadImageFromFile | None:
    steps = getattr(leaf.pipeline, 'transforms', ())
    return next((step for step in steps if type(step) is LoadImageFromFile), None)


def _info(dataset: Any, index: int) -> dict:
    return (
        dataset.get_data_info(index)
        if hasattr(dataset, 'get_data_info')
        else dataset.data_list[index]
    )


def _file_problem(step: LoadImageFromFile, load: LoadOptions, info: dict) -> str:
    path = str(info['img_path'])
    try:
        loading.opener_of(step, path, load).decoded(path)
    except BadFileError as error:
        return error.problem
    return ''
