"""Reads a pipeline that is still a config, and refuses one that cannot work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmcv.transforms import TestTimeAug
from mmpretrain.datasets import PackInputs, PackMultiTaskInputs

from ..errors import UsageError, type_name
from ..networks import ApplyToBatch, ModelCrop, NetworkStep, RunInPreprocessor
from ..preprocessor.building import lookup, nested_steps
from ..zoos.pretrain import PackRawInputs
from .config_tree import Site

PACKS = (PackInputs, PackMultiTaskInputs, PackRawInputs)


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

    def check(self, site: Site) -> None:
        """Also has its PackRawInputs send whole results, if their pipeline needs those."""
        steps = site.steps
        for position, step in enumerate(steps):
            late = self.kind(step) in PACKS and self.having(steps[position + 1 :], ModelCrop)
            if late:
                raise UsageError(
                    f'{site.path}: {type_name(late[0])} comes after {type_name(step)}, which has '
                    'already packed the image. Insert it after the load step, before the resize.'
                )
        for pack in self.raw_packs(site):
            if pack.get('pipeline') not in self.pipelines:
                raise UsageError(
                    f'{site.path}: PackRawInputs names the pipeline {pack.get("pipeline")!r}, and '
                    f"the model's data_preprocessor has {list(self.pipelines)}. Add it to "
                    'pipelines; a data_preprocessor inside model hides the top-level one.'
                )
            if self.having(self.pipelines[pack['pipeline']], RunInPreprocessor):
                pack['keep_results'] = True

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
