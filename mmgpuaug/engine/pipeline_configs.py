"""Reads a pipeline that is still a config, and refuses one that cannot work."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmcv.transforms import TestTimeAug
from mmengine.registry import FUNCTIONS
from mmpretrain import datasets

from .. import log
from ..bindings import RunInPreprocessor
from ..errors import UsageError, type_name
from ..lazy import ADAPTERS, PausingStep
from ..loader.collating import STANDARD_COLLATES
from ..networks import ApplyToBatch, ModelCrop, NetworkStep
from ..preprocessor.building import build_step, lookup, nested_steps
from ..preprocessor.trial import check_size_is_fixed
from ..targets import MOVING_KEYS
from ..zoos.pretrain import PackRawInputs
from .config_tree import Site

PACKS = (datasets.PackInputs, datasets.PackMultiTaskInputs, PackRawInputs)
_POLICIES = (datasets.RandAugment, datasets.AutoAugment)


def own_collate(loader: Any) -> str:
    """If a dataloader's config has a collate function that we do not know, words that say so."""
    collate = (loader or {}).get('collate_fn')
    kind = lookup(collate, FUNCTIONS) if isinstance(collate, Mapping) else collate
    if collate is None or any(kind is known for known in STANDARD_COLLATES):
        return ''
    return f'its dataloader has its own collate_fn, {type_name(collate)}'


@dataclass
class PipelineConfigs:
    """Reads steps as a config's default ``scope`` does.

    Attributes:
        pipelines: Those of the preprocessor.
    """

    scope: str | None
    pipelines: dict[str, list]

    def kind(self, step: Any) -> Any:
        return lookup(step, scope=self.scope)

    def having(self, steps: Any, base: Any) -> list:
        """The steps, at any depth, that are a ``base``."""
        kinds = ((step, self.kind(step)) for step in nested_steps(steps))
        return [step for step, kind in kinds if isinstance(kind, type) and issubclass(kind, base)]

    def networks(self, steps: Any) -> list:
        """The steps, at any depth, that workers must not run."""

        def is_function(step: Any) -> bool:
            plain = self.kind(step) is ApplyToBatch and isinstance(step, Mapping)
            return plain and step.get('model') is None and step.get('checkpoint') is None

        found = self.having(steps, NetworkStep | RunInPreprocessor)
        return [step for step in found if not is_function(step)]

    def raw_packs(self, site: Site) -> list:
        """The PackRawInputs that a pipeline ends in. Test-time views have one each."""
        packs = site.steps[-1:]
        if packs and self.kind(packs[0]) is TestTimeAug and isinstance(packs[0], Mapping):
            groups = packs[0]['transforms']
            packs = groups[0] if len(groups) == 1 else []
        is_raw = (self.kind(one) is PackRawInputs and isinstance(one, Mapping) for one in packs)
        return list(packs) if all(is_raw) else []

    def views(self, site: Site) -> list[list]:
        """A pipeline's last step or, if that is test-time augmentation, the steps of each view."""
        last = site.steps[-1:]
        if last and self.kind(last[0]) is TestTimeAug and isinstance(last[0], Mapping):
            return list(map(list, itertools.product(*last[0]['transforms'])))
        return [last]

    def is_known(self, step: Any) -> bool:
        """Whether it has an adapter or pauses. To build any other may take a download."""
        kind, is_wrapped = self.kind(step), type_name(step).startswith('torchvision/')
        pauses = isinstance(kind, type) and issubclass(kind, PausingStep)
        return isinstance(step, Mapping) and (kind in ADAPTERS or pauses or is_wrapped)

    def built(self, step: Any, site: Site) -> Any:
        """A known step, as the preprocessor builds it: in mmpretrain's scope, or in its own."""
        for one in nested_steps(step):
            if lookup(one) is not self.kind(one):
                one['_scope_'] = self.scope
        try:
            return build_step(step)
        except UsageError as error:
            raise UsageError(f'{site.path}: {error}') from error

    def check_arguments(self, site: Site) -> None:
        """Refuse a step with an adapter that cannot be built. Another scope may know more names."""
        for step in site.steps if self.scope in (None, 'mmpretrain') else ():
            inside = list(nested_steps(step))
            if all(map(self.is_known, inside)) and not self.having(step, (PausingStep, *PACKS)):
                self.built(step, site)

    def check_order(self, site: Site) -> None:
        steps = site.steps
        for position, step in enumerate(steps):
            late = self.kind(step) in PACKS and self.having(steps[position + 1 :], ModelCrop)
            if late:
                raise UsageError(
                    f'{site.path}: {type_name(late[0])} comes after {type_name(step)}, which has '
                    'already packed the image. Insert it after the load step, before the resize.'
                )

    def check_size(self, site: Site) -> None:
        """Refuse a classifier's pipeline that packs the crops of a network as they come."""
        for view in self.views(site):
            *steps, pack = *site.steps[:-1], *(view or [None])
            crops = [n for n, step in enumerate(steps) if self.having(step, ModelCrop)]
            later = steps[crops[-1] :] if crops else []
            is_last = self.kind(pack) in PACKS and self.kind(pack) is not PackRawInputs
            if is_last and all(map(self.is_known, nested_steps(later))):
                check_size_is_fixed([self.built(step, site) for step in later], site.path)

    def mention_targets_left(self, staying: list, site: Site) -> None:
        """Warn if a pipeline packs a target that one of the steps that run as in stock ignores."""
        packs = [one for one in self.having(site.steps, PACKS) if isinstance(one, Mapping)]
        keys = [key for pack in packs for key in pack.get('algorithm_keys') or ()]
        targets = [key for key in keys if key in MOVING_KEYS]
        blind = [step for step in nested_steps(staying) if self._moves_the_image_alone(step)]
        if targets and blind:
            log.warn_once(
                f'{site.path}: {type_name(blind[0])} stays in the workers, where it moves the '
                f'image and not its {targets[0]}, as in stock. For both to move, write '
                f"type='mmgpuaug.{type_name(blind[0])}'."
            )

    def _moves_the_image_alone(self, step: Any) -> bool:
        """mmcv's geometric steps move masks, boxes and keypoints too, and mmpretrain's do not."""
        kind = self.kind(step)
        if kind not in ADAPTERS or not kind.__module__.startswith('mmpretrain.'):
            return False
        return kind in _POLICIES or ADAPTERS[kind][0].moves_pixels

    def check_workers(self, steps: Any, path: str, why: str) -> None:
        """Refuse to leave a network in stock's workers. A crop with a cache file needs none."""
        for step in self.networks(steps):
            cache = step.get('cache') if isinstance(step, Mapping) else getattr(step, 'cache', None)
            if not self.having([step], ModelCrop) or isinstance(cache, bool | None):
                raise UsageError(
                    f'{path}: {type_name(step)} would have to run in the dataloader workers, '
                    f'because {why}. Change that, or set num_workers=0. A crop can also be given '
                    "cache='boxes.npz', filled by `python -m mmgpuaug crop CONFIG`, after which it "
                    'crops in the workers without the network.'
                )
