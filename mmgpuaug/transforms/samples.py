"""Writes results into the data samples of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmpretrain.structures import MultiTaskDataSample


def set_columns(
    samples: Sequence[Any], fields: Mapping[str, Sequence], metainfo: Mapping[str, Sequence]
) -> None:
    """Give sample ``i`` item ``i`` of every column.

    This fills a sample's dict and its two sets of names at once. ``set_field`` does the same one
    key at a time, which for a batch costs more than all the planning.
    """
    if isinstance(samples[0], MultiTaskDataSample):  # its metainfo lives in each task's sample
        for i, sample in enumerate(samples):
            for task in sample.values():
                set_columns([task], {}, {key: [column[i]] for key, column in metainfo.items()})
        return
    states = [vars(sample) for sample in samples]
    for key, column in (*fields.items(), *metainfo.items()):
        for state, value in zip(states, column, strict=True):
            state[key] = value
    field_names, meta_names = set(fields), set(metainfo) - states[0]['_data_fields']
    for state in states:
        state['_data_fields'] |= field_names
        state['_metainfo_fields'] |= meta_names
