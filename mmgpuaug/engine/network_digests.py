"""Stops a run whose crop network is not the one that its checkpoint was trained behind."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.hooks import Hook

from ..errors import UsageError, printable
from ..guards.parts import loaders_of, preprocessor_networks
from ..loader.datasets import steps_of
from ..networks import NetworkStep
from .checkpoints import add_to_dataset_meta, has_resumed, our_meta

# An inferencer keeps only a checkpoint's ``dataset_meta``, so that has the networks too.
_IN_DATASET_META = 'mmgpuaug_networks'


class UsedNetwork(NamedTuple):
    """A step's network, as a checkpoint stores it.

    Attributes:
        step: The name of the step's class.
        source: The file of its weights, or else its class. It is only for messages.
    """

    step: str
    source: str
    digest: str

    @classmethod
    def of(cls, step: NetworkStep) -> UsedNetwork:
        network = step.network
        file = step.checkpoint or network.file
        file = os.path.abspath(file) if file and os.path.exists(file) else file
        return cls(type(step).__name__, file or type(network.module).__name__, network.digest)


class NetworkDigestHook(Hook):
    """Stores a digest of each frozen network in the checkpoints, and checks it when one is used.

    The networks are not in the checkpoint, and other weights give other crops, on which the model
    scores worse with no other sign.
    """

    priority = 'VERY_HIGH'  # before any hook loads a sample

    def __init__(self) -> None:
        self.trained_with: list[UsedNetwork] = []

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        stored = our_meta(checkpoint).get('networks', ())
        self.trained_with = [UsedNetwork(**one) for one in stored]
        if stored:  # a resume warns if the rest is not its dataset's metainfo
            (checkpoint['meta'].get('dataset_meta') or {}).pop(_IN_DATASET_META, None)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._remember(runner)
        if self.trained_with:
            stored = our_meta(checkpoint)['networks'] = [one._asdict() for one in self.trained_with]
            add_to_dataset_meta(checkpoint, {_IN_DATASET_META: stored})

    def before_train(self, runner: Any) -> None:
        if has_resumed(runner):
            self.check(_steps_of(runner))
        else:  # fine-tuning teaches the model the new crops
            self.trained_with = []
        self._remember(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._remember(runner)  # a hook may have switched to a recipe with another network

    def before_val(self, runner: Any) -> None:
        self.check(_steps_of(runner, 'val'))

    def before_test(self, runner: Any) -> None:
        self.check(_steps_of(runner, 'test'))

    def check(self, steps: Iterable[Any]) -> None:
        _check(self.trained_with, steps)

    def _remember(self, runner: Any) -> None:
        found = (*self.trained_with, *_networks(_steps_of(runner)))
        self.trained_with = list({(one.step, one.digest): one for one in found}.values())


def check_inferencer(dataset_meta: Mapping, steps: Iterable[Any]) -> None:
    """The hook's check, for an inferencer's steps and what it has kept of its checkpoint."""
    _check([UsedNetwork(**one) for one in dataset_meta.get(_IN_DATASET_META, ())], steps)


def _check(trained_with: Sequence[UsedNetwork], steps: Iterable[Any]) -> None:
    """Raise if a network among ``steps`` stands in for one of the training's.

    One that is only added, such as a crop for a model that learnt from cropped files, is fine.
    """
    now = _networks(steps) if trained_with else []
    in_use, known = ({one.digest for one in some} for some in (now, trained_with))
    for new in (one for one in now if one.digest not in known):
        for old in trained_with:
            if old.step == new.step and old.digest not in in_use:
                raise UsageError(
                    f"{new.step}'s network is not the one that the checkpoint was trained with. "
                    f'The weights of {printable(new.source)} have the digest {new.digest}; in '
                    f'training, those of {printable(old.source)} had {old.digest}. Point the '
                    "step's checkpoint at the old weights, or train again. To go on with the new "
                    'ones, set gpuaug = dict(match_networks=False).'
                )


def _steps_of(runner: Any, phase: str | None = None) -> list[Any]:
    loaders = loaders_of(runner, phase).values()
    steps = [step for loader in loaders for step in steps_of(loader.dataset)]
    return preprocessor_networks(runner) + steps


def _networks(steps: Iterable[Any]) -> list[UsedNetwork]:
    """A network that is not frozen changes its statistics as it runs, so it is left out."""
    networks = (step for step in steps if isinstance(step, NetworkStep) and step.is_network)
    return [UsedNetwork.of(step) for step in networks if getattr(step, 'frozen', True)]
