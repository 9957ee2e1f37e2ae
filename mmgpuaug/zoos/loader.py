"""The dataloader of an mmseg or mmdet recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from mmengine.dataset import Compose

from ..errors import StaysStockError
from ..feed import FeedLoader, leaf_datasets, pipelines_of
from ..feed.fetch import Fetcher
from ..feed.pipeline import Deferral, Pipeline, is_trusted
from ..feed.planning import Planned, View
from ..feed.reading import Reading, ReadOptions
from ..feed.split import Row
from ..files import EncodedImage, LoadImageFromFile
from ..structures import Key, Sources
from .batches import SentSamples, TracedInput
from .deferring import DeferPixels, DeferringDataset, run_traced
from .graph import Graph
from .split import TracedSplit, load_twins
from .twins import MIXING_DATASETS


class TracedRoute:
    """One pipeline as it is split at this moment.

    Args:
        following: The steps of a mixing dataset that gets this pipeline's results.
    """

    def __init__(self, pipeline: Any, following: Sequence[Any]) -> None:
        if any(isinstance(step, DeferPixels) for step in pipeline.transforms):
            raise StaysStockError('it is in the explicit form')
        self.split, self.tails = TracedSplit.of(pipeline.transforms, following), dict[str, Any]()
        head, self._tail = list(self.split.head), pipeline.transforms[len(self.split.head) :]
        # A file that may be skipped is decoded at once, while the dataset can still draw another.
        if head and type(head[-1]) is LoadImageFromFile and not head[-1].skips:
            head[-1] = partial(head[-1].transform, defer=True)
        self._head = Compose(head)

    def rows(self, name: str) -> list[Row]:
        return self.split.rows(name)

    def __call__(self, results: dict) -> Any:
        return run_traced(self._tail, self._head(results))


def mixing_datasets(dataset: Any) -> list[Any]:
    leaves = list(leaf_datasets(dataset))
    for leaf in leaves:
        load_twins(type(leaf))
    return [leaf for leaf in leaves if type(leaf) in MIXING_DATASETS]


def routes_of(dataset: Any, pipelines: Sequence[Any]) -> list[TracedRoute]:
    following: dict[int, list] = {}
    for mixing in reversed(mixing_datasets(dataset)):  # the innermost first
        for inner in pipelines_of(mixing.dataset):
            following.setdefault(id(inner), []).extend(mixing.pipeline)
    return [TracedRoute(one, following.get(id(one), ())) for one in pipelines]


class _Tracing(Deferral):
    """The fetch of one batch. A step that a hook or the dataset edits acts as in stock."""

    def __init__(self, dataset: Any) -> None:
        super().__init__({})
        self._dataset, self._known = dataset, dict[int, tuple[list, TracedRoute]]()

    def run(self, pipeline: Pipeline, results: Any) -> Any:
        steps, route = self._known.get(id(pipeline), (None, None))
        if route is None or steps != pipeline.transforms:
            (route,) = routes_of(self._dataset, [pipeline])
            self._known[id(pipeline)] = list(pipeline.transforms), route
        return route(results)


@dataclass
class TracedFetcher(Fetcher):
    """Its samples come with their steps run, and their images traced."""

    def deferred(self, indices: Sequence[Any]) -> list[dict]:
        if self.read.finishes:
            raise StaysStockError('its device has no quick kernels')
        try:
            with _Tracing(self.dataset).active():
                samples = self._get(indices)
        except Exception as error:
            if isinstance(error, StaysStockError) or is_trusted(self.dataset):
                raise
            cause = str(error).partition('\n')[0][:200]  # if it is no fault of ours, it comes again
            raise StaysStockError(
                f"the dataset works on its pipeline's result ({type(error).__name__}: {cause})"
            ) from error
        if not all(
            isinstance(one, dict) and type(one.get('inputs')) is TracedInput for one in samples
        ):
            raise StaysStockError(
                'its images are of a type that the device does not take, or the dataset does not '
                "return its pipeline's one result"
            )
        return samples

    def plan(self, samples: list[dict], key: Key, read: ReadOptions, caching: bool) -> Planned:
        images = [sample['inputs'].image for sample in samples]
        graph = Graph.of(images)
        files = [isinstance(one.image, EncodedImage) for one in graph.loaded]
        if read.cache is None and not read.device_kinds:
            for source in (source for source in graph.sources if source.reused):
                source.keep_decoded()
        cached = np.where(np.array(files) & caching, 0, -1)
        reading = Reading(graph.loaded, graph.plan, read, cached, np.zeros(len(files), dtype=bool))
        rows = {source: row for row, source in enumerate(graph.sources)}
        owned = [[rows[source] for source in image.sources()] for image in images]
        view = View(graph.plan, [], [sample['data_samples'] for sample in samples])
        return Planned([view], reading, False, cached, owned)

    def _for_sending(self, view: View, sources: Sources) -> View:
        return super()._for_sending(view, sources)._replace(samples=SentSamples.of(view.samples))


class TracedLoader(FeedLoader):
    """A FeedLoader for mmseg's and mmdet's steps."""

    _fetcher = TracedFetcher

    def _pipelines(self) -> list[Any]:
        lists = [mixing.pipeline for mixing in mixing_datasets(self.dataset)]
        return [one for one in pipelines_of(self.dataset) if not any(one is own for own in lists)]

    def _routes(self, pipelines: list[Any]) -> list[Any]:
        return routes_of(self.dataset, pipelines)

    def _announce(self, rows: list[Row]) -> None:
        last = [step for one in self._pipelines() for step in getattr(one, 'transforms', ())[-1:]]
        holders = [*last, *leaf_datasets(self.dataset)]
        if not any(isinstance(one, DeferPixels | DeferringDataset) for one in holders):
            super()._announce(rows)
