"""Reads and replaces what an mmengine ``BaseDataset`` stores of each sample."""

from __future__ import annotations

from mmengine.dataset import BaseDataset


def stored_infos(dataset: BaseDataset) -> list[dict]:
    """Copies of the entries that ``load_data_list`` gave, without a subclass's additions."""
    rows = range(BaseDataset.__len__(dataset))
    return [BaseDataset.get_data_info(dataset, row) for row in rows]


def store_infos(dataset: BaseDataset, infos: list[dict]) -> None:
    """By default a dataset keeps its entries pickled, and has no public way to change them."""
    dataset.data_list = infos
    if dataset.serialize_data:
        dataset.data_bytes, dataset.data_address = dataset._serialize_data()


def keeps_metainfo(wrapper: object) -> bool:
    """mmengine's wrappers copy their dataset's metainfo. Others ask the dataset each time."""
    return '_metainfo' in getattr(wrapper, '__dict__', {})
