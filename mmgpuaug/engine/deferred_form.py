"""mmseg's and mmdet's explicit form: DeferPixels holds the steps, or a DeferringMixDataset does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import type_name
from ..lazy import ADAPTERS
from ..lazy.record import Outcome, Place, Row
from ..loader.datasets import DATASET_ADOPTERS
from ..preprocessor.building import nested_steps
from .config_tree import Site
from .explicit_form import ExplicitForm, StaysStockError

_STEP, _DATASET = 'DeferPixels', 'DeferringMixDataset'


class DeferredForm(ExplicitForm):
    def is_written(self, site: Site) -> bool:
        mixing = self._mixing_round(site)
        if mixing is not None:
            return type_name(mixing.holder) == _DATASET
        return _STEP in map(type_name, site.steps)

    def rewritten(self, site: Site) -> list:
        if self.feed.name == 'test':
            raise StaysStockError("the library's inferencers and test.py edit this pipeline")
        if self.networks(site.steps):
            raise StaysStockError('it has a network, for which only GpuAugRunner pauses')
        mixing, steps = self._mixing_round(site), site.steps
        last = (mixing or site).steps[-1:]
        if mixing is not None and self.dataset_of(mixing).__module__.startswith('mmseg.'):
            raise StaysStockError("mmseg's MultiImageMixDataset has no explicit form")
        if not last or self._outcome(last[0]) is not Outcome.PACKED or self._stacks(last[0]):
            name = type_name(last[0]) if last else 'nothing'
            raise StaysStockError(f'it ends with {name}, not with PackSegInputs or PackDetInputs')
        if mixing is not None:
            return steps
        # The libraries' tools find the load step as the pipeline's first, and replace it.
        start = int(type_name(steps[0]).startswith('Load'))
        return [*steps[:start], dict(type=_STEP, transforms=steps[start:])]

    def replace(self, site: Site, rewritten: list) -> None:
        site.holder[site.key] = rewritten
        if self.dataset_of(site) in DATASET_ADOPTERS:
            site.holder['type'] = _DATASET

    def rows(self, site: Site) -> list[Row]:
        """A mixing dataset's lines come after those of the pipeline inside it."""
        mixing, name = self._mixing_round(site), self.feed.name
        inside = [one for one in self.feed.sites if self._is_inside(one, site)]
        if mixing is not None and mixing.holder is not site.holder:
            return []
        steps = [step for one in (*inside[::-1], site) for step in _flattened(one.steps)]
        rows, unless = [], ''
        for step in reversed(steps[:-1]):
            outcome = self._outcome(step)
            if outcome is Outcome.WAITED:
                rows.append(Row(name, type_name(step), Place.DEVICE, unless))
            elif type_name(step).startswith('Load'):
                rows.append(Row(name, type_name(step), Place.WORKERS, 'it reads the files'))
            elif outcome is None:
                rows.append(Row(name, type_name(step), Place.WORKERS, 'it has no adapter'))
                unless = f'unless {type_name(step)} reads the pixels'
            else:
                rows.append(Row(name, type_name(step), Place.WORKERS, 'it reads no pixels'))
        moves = any(row.runs == Place.DEVICE for row in rows)
        return [*rows[::-1], *[Row(name, 'normalisation', Place.DEVICE)] * (not moves)]

    def _outcome(self, step: Any) -> Outcome | None:
        """What its adapter comes to. None if it has none, or holds a step that has none."""
        kinds = list(map(self.kind, nested_steps(step)))
        return ADAPTERS[kinds[0]][0].outcome if kinds and ADAPTERS.keys() >= {*kinds} else None

    def _stacks(self, pack: Any) -> bool:
        """Whether a pack step is for several frames, which only our loader collates."""
        return ADAPTERS[self.kind(pack)][0].makes_views is True

    def _mixing_round(self, site: Site) -> Site | None:
        """The pipeline of the outermost mixing dataset that holds this one, which may be itself."""
        for outer in self.feed.sites:
            holds = outer.holder is site.holder or self._is_inside(site, outer)
            if holds and self._mixes(outer):
                return outer
        return None

    def _mixes(self, site: Site) -> bool:
        is_named = 'type' in site.holder and type_name(site.holder) == _DATASET
        return is_named or self.dataset_of(site) in DATASET_ADOPTERS

    def _is_inside(self, site: Site, outer: Site) -> bool:
        return site.path != outer.path and site.path.startswith(outer.path.removesuffix(outer.key))


def _flattened(steps: list) -> list:
    """With the steps that a DeferPixels holds in its place."""
    held = (
        step['transforms'] if type_name(step) == _STEP and isinstance(step, Mapping) else [step]
        for step in steps
    )
    return [step for group in held for step in group]
