"""Splits a pipeline that is still a config, and refuses what cannot work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmcv.transforms import TestTimeAug
from mmpretrain import datasets

from .. import log
from ..errors import StaysStockError, UsageError
from ..feed import PackRawInputs
from ..feed.split import PACKS, Split, Splitter
from ..feed.steps import (
    CannotMoveError,
    build_step,
    check_size_is_fixed,
    device_config,
    lookup,
    nested_steps,
    type_name,
)
from ..networks import ApplyToBatch, NetworkStep, RunInPreprocessor
from ..targets import moving_keys
from ..transforms import DeviceTransform

# Stock's geometric steps that know nothing of masks, boxes and keypoints.
_MOVE_THE_IMAGE_ALONE = (
    datasets.RandomResizedCrop, datasets.RandomCrop, datasets.ResizeEdge, datasets.Rotate,
    datasets.EfficientNetRandomCrop, datasets.EfficientNetCenterCrop, datasets.Shear,
    datasets.Translate, datasets.RandAugment, datasets.AutoAugment,
)  # fmt: skip


class ConfigSplitter(Splitter):
    """Reads steps as the config's default ``scope`` does.

    Args:
        existing: The device pipelines that the config already has.
    """

    def __init__(self, scope: str | None, existing: Mapping[str, Sequence]) -> None:
        super().__init__()
        self.scope, self.existing = scope, existing

    def kind(self, step: Any) -> Any:
        return lookup(step, scope=self.scope)

    def is_network(self, step: Any) -> bool:
        return bool(self.networks(step))

    def networks(self, steps: Any) -> list:
        """The configs, at any depth, of the steps that workers must not run."""

        def counts(step: Any) -> bool:
            kind = self.kind(step)
            if kind is ApplyToBatch and isinstance(step, Mapping):
                return step.get('model') is not None or step.get('checkpoint') is not None
            return isinstance(kind, type) and issubclass(kind, NetworkStep | RunInPreprocessor)

        return list(filter(counts, nested_steps(steps)))

    def hosted(self, step: Any) -> Any:
        return dict(type='RunInPreprocessor', transforms=[step])

    def is_hosted(self, step: Any) -> bool:
        return self.kind(step) is RunInPreprocessor

    def built(self, step: Any) -> DeviceTransform:
        return build_step(self.on_device(step))

    def obstacle(self, step: Any, path: str) -> str:
        try:
            if not isinstance(step, Mapping):
                raise CannotMoveError(type_name(step), 'it is an object, not a config')
            self.built(step)
        except CannotMoveError as error:
            return f'{error.name} cannot move: {error.reason}'
        except UsageError as error:
            raise UsageError(f'{path}: {error}') from error
        return ''

    def split(self, steps: Sequence, path: str = '') -> Split:
        if steps and not isinstance(steps[-1], Mapping):
            raise StaysStockError(f'it ends with a built {type_name(steps[-1])}, not with a config')
        result = super().split(steps, path)
        for moved, pack in result.views:
            if self.kind(pack) is PackRawInputs:  # --tta on a config that was offloaded before
                moved[:0] = self.existing.get(pack['pipeline'], ())
            check_size_is_fixed(list(map(self.built, moved)), path)
        return result

    def on_device(self, steps: Any) -> Any:
        return device_config(steps, self.scope)

    def is_packed_raw(self, steps: Sequence) -> bool:
        """Whether the pipeline hands over to the device already."""
        last = steps[-1] if steps else None
        if self.kind(last) is TestTimeAug and isinstance(last, Mapping):
            groups = last['transforms']
            return len(groups) == 1 and all(self.kind(s) is PackRawInputs for s in groups[0])
        return self.kind(last) is PackRawInputs

    def check_order(self, steps: Sequence, path: str) -> None:
        for position, step in enumerate(steps):
            late = self.crops(steps[position + 1 :]) if self.kind(step) in PACKS else None
            if late:
                raise UsageError(
                    f'{path}: {type_name(late[0])} comes after {type_name(step)}, which has '
                    'already packed the image. Insert it after the load step, before the resize.'
                )

    def mention_targets_left(self, steps: Sequence, staying: Sequence, path: str) -> None:
        """Warn if ``steps`` pack a target that one of those ``staying`` in the workers ignores."""
        configs = (step for step in nested_steps(steps) if isinstance(step, Mapping))
        targets = moving_keys(step.get('algorithm_keys') for step in configs)
        blind = [step for step in nested_steps(staying) if self.kind(step) in _MOVE_THE_IMAGE_ALONE]
        if targets and blind:
            name = self.kind(blind[0]).__name__
            log.warn_once(
                f'{path}: {name} stays in the workers, where it moves the image and not its '
                f"{targets[0]}, as in stock. For both to move, write type='mmgpuaug.{name}'."
            )

    def check_workers(self, steps: Sequence, path: str, why: str) -> None:
        """Refuse to leave a network in the workers. A crop with a cache file needs none."""
        for step in self.networks(steps):
            cache = step.get('cache') if isinstance(step, Mapping) else getattr(step, 'cache', None)
            if not self.crops([step]) or isinstance(cache, bool | None):
                raise UsageError(
                    f'{path}: {type_name(step)} would have to run in the dataloader workers, '
                    f'because {why}. Change that, or set num_workers=0. A crop can also be given '
                    "cache='boxes.npz', filled by `python -m mmgpuaug crop CONFIG`, after which it "
                    'crops in the workers without the network.'
                )
