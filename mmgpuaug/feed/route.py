"""One pipeline, split into what a worker runs at once and the tails that are planned later."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import mmcv
import numpy as np

from ..errors import StaysStockError
from ..files import LoadImageFromFile, is_packable, pixel_of
from ..structures import Note, Pixel
from ..targets import TARGET_KEYS
from ..transforms.fitting import unfit_steps
from .batch import UNFINISHED
from .cuda_use import is_library
from .pack import PackRawInputs, RawImage, data_sample_of, loaded_of, raw_sample, unfinished_of
from .split import Row, Split, Splitter
from .steps import type_name
from .tail import Tail
from .watch import Seals, Settings

if TYPE_CHECKING:
    from .pipeline import Pipeline


class Route:
    """One pipeline as it is split at this moment. Calling it gives a sample with a RawImage.

    Args:
        tokens: For each tail's name, the token under which the training process keeps it.

    Attributes:
        tails: By name. That of a PackRawInputs is None: the preprocessor has its steps.
        takes_anything: Whether its tail starts with an ordinary transform.
    """

    def __init__(self, pipeline: Pipeline, tokens: Mapping[str, str]) -> None:
        name, self.splitter = pipeline.name, Splitter(pipeline.on_cuda, pipeline.cleared)
        self.split: Split = self.splitter.split(pipeline.transforms)
        self.tails: dict[str, Tail | None] = {}
        self._views, self._digest, targets = [], False, set()
        for number, (own, pack) in enumerate(self.split.views, 1):
            if isinstance(pack, PackRawInputs):
                if own:
                    raise StaysStockError('it has test-time steps before a PackRawInputs')
                view, tail, keys = pack.pipeline, None, []
                self._digest |= pack.digest
                targets.add(tuple(pack.targets))
            else:
                view = f'{name}, view {number}' if self.split.tta else name
                tail = Tail(own, tokens.get(view))
                self._digest, keys = self._digest | tail.needs_digest, tail.sample_keys
                packed = getattr(pack, 'algorithm_keys', None) or ()
                targets.add(tuple(key for key in packed if key in TARGET_KEYS))
            self.tails[view] = tail
            self._views.append((view, tail, getattr(pack, 'pack_fields', pack), keys))
        if len(targets) > 1:
            raise StaysStockError('its test-time views pack different targets')
        self._targets, self._head = targets.pop(), list(self.split.head)
        hosted = [[s._hosting is not None for s in own] for own, _ in self.split.views]
        self.takes_anything = all(one[:1] == [True] for one in hosted)
        kept = (getattr(pack, 'keep_results', False) for _, pack in self.split.views)
        self._keeps_results = any(map(any, hosted)) or any(kept)
        self._known_head = all(map(_is_known_step, self._head))
        self._fresh = self._known_head and LoadImageFromFile in map(type, self._head)
        readers = [n for n, step in enumerate(self._head) if type(step) is not mmcv.LoadAnnotations]
        self._load, self._alone, self._unfit = None, pipeline.alone, dict[tuple, dict]()
        if readers and type(self._head[readers[-1]]) is LoadImageFromFile:
            self._load = self._head[readers[-1]]
            # No later step looks at the pixels, so they can go straight to the batch's buffer.
            self._head[readers[-1]] = partial(self._load.transform, defer=True)

    def rows(self, name: str) -> list[Row]:
        return self.splitter.rows(name, self.split)

    def run_head(self, results: Any) -> Any:
        for step in self._head:
            results = step(results)
            if results is None:
                break
        return results

    def decoded(self, results: dict) -> dict | None:
        """What the head gave, fit for steps that run at once."""
        return results if self._load is None else self._load.decoded(results)

    def run_unfit(self, results: Any, notes: set[str]) -> tuple[Any, list]:
        """Run the tail's steps up to the last that cannot be planned for this image.

        Returns the results, and those steps. The training process sees to any after a barrier.
        """
        done: list = []
        while results is not None and is_packable(results.get('img')):
            pixel, tail = pixel_of(results), self._views[0][1] or Tail([])
            unfit = self._unfit_for(pixel, len(done))
            if not unfit:
                break
            notes.add(
                f'{type_name(tail[max(unfit)])} and the steps before it run in the workers, since '
                f'{unfit[max(unfit)]}. That is slower, and the image cache '
                'cannot serve them.'
            )
            results = self.decoded(results)
            for step in tail[len(done) : max(unfit) + 1]:
                results = results and step._run_alone(results, Note(), as_planned=True)
                done.append(step)
        return results, done

    def _unfit_for(self, pixel: Pixel, start: int) -> dict[int, str]:
        if (pixel, start) not in self._unfit:
            tails = [tail[: tail.before_barrier] for tail in self.tails.values() if tail]
            found = [unfit_steps(tail, pixel, self._alone, start) for tail in tails]
            for tail, unfit in zip(tails, found, strict=True):
                if unfit and self.split.tta:  # its views share one image
                    raise StaysStockError(
                        f'its test-time {type_name(tail[min(unfit)])} cannot move: '
                        f'{unfit[min(unfit)]}'
                    )
            self._unfit[pixel, start] = found[0] if found else {}
        return self._unfit[pixel, start]

    def pack(self, results: dict, done: int = 0) -> dict:
        """The sample, from what the head and ``done`` steps of the tail gave.

        Its test-time views share one image.
        """
        # The pixels are read after the batch's last sample, when a buffer may have been reused.
        copies = {key: copy.deepcopy(results[key]) for key in self._targets if key in results}
        if not self._fresh and isinstance(results.get('img'), np.ndarray):
            copies['img'] = results['img'].copy()
        results = {**results, **copies} if copies else results
        for step in self.split.lifted:
            results = step(results)
        if self._keeps_results:
            packs = {name: pack for name, _, pack, _ in self._views}
            loaded = unfinished_of(results, packs, self._targets, self.takes_anything)
            loaded = loaded._replace(digest=self._digest and not self.takes_anything)
        else:
            loaded = loaded_of(results, self._targets, self._digest)
        views, sent = [], (loaded.extras or {}).get(UNFINISHED)
        for name, tail, pack, keys in self._views:
            sample = sent.sample(name) if sent else data_sample_of(results, self._targets, pack)
            for key in (key for key in keys if key in results and key not in sample):
                sample.set_field(results[key], key, field_type='metainfo')
            views.append(raw_sample(RawImage(loaded, name, tail, done), sample))
        if self.split.tta:
            return {key: [view[key] for view in views] for key in views[0]}
        return views[0]

    def seal(self, samples: Any, seals: Seals) -> None:
        """Seal the ``'data_samples'`` that it has packed, if a tail is to write in them."""
        for number, (_, tail, _, _) in enumerate(self._views):
            if tail is not None and (tail or self._targets):
                seals.add(samples[number] if self.split.tta else samples, self._targets)


def _is_known_step(step: Any) -> bool:
    """A container does not count, since it may hold a user's step."""
    return is_library(type(step)) and not hasattr(step, 'transforms')


class WatchedRoute(Route):
    """A route that can tell whether its pipeline still has the steps and settings that it had.

    Args:
        trusted: Whether the dataset runs no code of a user's. If the head has none either, nothing
            can edit a step during a fetch, and the settings are not compared.
    """

    def __init__(
        self, pipeline: Pipeline, tokens: Mapping[str, str], trusted: bool = False
    ) -> None:
        super().__init__(pipeline, tokens)
        self.pipeline, self._steps = pipeline, list(pipeline.transforms)
        # The head runs at once, so its settings are free to change.
        # So are those of ordinary transforms in the tail, which may keep any state.
        free = {id(step) for step in self.split.lifted} | {
            id(s)
            for own, _ in self.split.views
            for host in own
            if host._hosting
            for s in (host, *getattr(host, 'transforms', ()))
        }
        planned = [step for step in self._steps[len(self.split.head) :] if id(step) not in free]
        watched = [*planned, *(pack for _, pack in self.split.views)]
        self._settings = Settings(() if trusted and self._known_head else watched)

    def changed(self) -> bool:
        return list(self.pipeline.transforms) != self._steps or self._settings.changed()
