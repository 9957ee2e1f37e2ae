"""Finds out what a step that we do not know reads of a sample. ``cropped`` judges it by that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .values import LazyDict, peek

# These say where a crop lies in its source.
WINDOW_KEYS = frozenset({'source_crop', 'homography_matrix'})


class Records(NamedTuple):
    """What a step has used of the dataset's own records, which no crop or resize moves.

    Attributes:
        placed: For a message, those that say where something is in the source, such as a raw box
            or the path of a label map.
        by_instance: Whether it has read anything of any raw instance.
    """

    placed: tuple[str, ...] = ()
    by_instance: bool = False


def call_and_note_reads(step: Any, results: dict) -> tuple[Any, set[str], Records]:
    """What the step returns, the keys that it has read, and what it has used of the records."""
    shown, fields = LazyDict(dict.items(results)), set[str]()
    is_watched = _watch_instances(shown, fields)
    matrix = results.get('homography_matrix')
    shown.read = noted = set[str]()
    returned = step(shown)
    shown.read, read = None, noted.copy()  # a copy that the step returns goes on noting
    if read.issuperset(results):  # it has copied the dict, which shows no interest in any one key
        read, paths = read - WINDOW_KEYS, []
    else:
        paths = sorted(key for key in read - {'img_path'} if str(key).endswith('_path'))
    results.clear()
    results.update(dict.items(shown))
    returned = results if returned is shown else returned
    if not isinstance(returned, dict):
        return returned, read, Records()
    if peek(returned, 'homography_matrix') is not matrix:  # mmdet's steps read it to add their move
        read = read - {'homography_matrix'}
    placed = _end_watch(returned, fields) if is_watched else []
    return returned, read, Records((*placed, *paths), bool(fields))


def _watch_instances(results: dict, fields: set[str]) -> bool:
    """Have ``fields`` collect what is read of any instance. False if they are no plain dicts."""
    instances = peek(results, 'instances')
    if instances is None:
        return True
    if not isinstance(instances, list) or {*map(type, instances)} - {dict, LazyDict}:
        return False
    results['instances'] = watched = [LazyDict(dict.items(one)) for one in instances]
    for one in watched:
        one.read = fields
    return True


def _end_watch(results: dict, fields: set[str]) -> list[str]:
    """Make the instances plain dicts again. Returns their part of ``Records.placed``."""
    instances = peek(results, 'instances')
    if not isinstance(instances, list):
        return []
    results['instances'] = [
        dict(dict.items(one)) if type(one) is LazyDict else one for one in instances
    ]
    old = [one for one in instances if type(one) is LazyDict]
    # A label or a flag is one value. A box, a polygon or a point has several.
    several = list | tuple | dict | np.ndarray
    names = {name for one in old for name in fields if isinstance(peek(one, name), several)}
    placed = [f'the {name} of instances' for name in sorted(names)]
    return placed if len(old) == len(instances) else [*placed, 'new instances']
