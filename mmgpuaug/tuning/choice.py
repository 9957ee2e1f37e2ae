"""Who decodes a loader's JPEGs: the rules, and the choice that ``decode='auto'`` measures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset, SequentialSampler

from ..compat import pytorch
from ..files import nvcodec
from ..loader import Loader
from ..loader.decoding import TrialBatch
from ..loader.parcel import Effort
from .decoder_check import check_decoder
from .pace import WORTH_IT, Feed, Outlook


class Choice(TypedDict):
    """What ``'auto'`` has come to. Checkpoints hold it, so it is plain data.

    Attributes:
        kinds: The kinds of JPEG that the card decodes, from the iteration ``since`` on.
        decoders: See :func:`decoder_name`; those of all ranks. It holds only for them.
    """

    kinds: list[str]
    since: int
    why: str
    decoders: list[str]


class Verdict(TypedDict):
    """One rank's view: the kinds that its card should take, why, and if its decoder is at fault."""

    kinds: list[str]
    why: str
    is_faulty: bool


def card_name(device: torch.device) -> str:
    """Empty if it is no CUDA card."""
    return torch.cuda.get_device_name(device) if device.type == 'cuda' else ''


def decoder_name(device: torch.device) -> str:
    """What the pixels and the speed of a card's decoder depend on."""
    version = getattr(nvcodec.library(), '__version__', 'missing')
    return f'{card_name(device)}, nvImageCodec {version}'


def why_workers(loader: Loader) -> str:
    """Why ``'auto'`` means the workers, however long training waits. Its cache must be settled."""
    options = loader.options
    if options.phase != 'train' or not (options.in_config or _is_shuffled(loader)):
        return "scores must come from stock's own pixels"
    if not card_name(options.device):
        return f'the model is on {options.device}'
    if options.hindrance:
        return 'its steps run as in stock'
    if not has_tickets(loader):
        return 'its batches are not made from lists of indices'
    if loader.lacks_kernels():
        return 'they make the pixels too, for want of the Triton kernels'
    if may_skip(loader):
        return 'bad files may be skipped'
    if has_network(loader) or loader.cuda_steps() or options.hashes:
        return "a network must see stock's own pixels"
    return 'the image cache keeps what they decode' if loader.cache.holds_all else ''


def _is_shuffled(loader: Loader) -> bool:
    """All that tells a loader of training from one of validation, in the user's own loop."""
    sampler = pytorch.sampler_of(loader)
    return not isinstance(sampler, SequentialSampler) and getattr(sampler, 'shuffle', True)


def has_tickets(loader: Loader) -> bool:
    """Whether each batch is ordered from a worker, who can then be told how to make it."""
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def has_network(loader: Loader) -> bool:
    return any(step.is_network for step in loader.pausing_steps())


def may_skip(loader: Loader) -> bool:
    load = loader.options.load
    asked = load.skip or any(getattr(step, 'ignore_empty', False) for step in loader.steps())
    return asked and load.skipped is not None


def judge(
    loader: Loader, outlook: Outlook, batches: Sequence[TrialBatch], encoded: Effort
) -> Verdict:
    """Try the card's decoder on some batches, and say whether it would be the quicker.

    Args:
        encoded: What one of them took its worker, who left the JPEGs as they were.
    """
    device, feed, pace = loader.options.device, outlook.feed, outlook.pace
    if not batches:
        why = 'its images are no plain JPEGs that go straight from their files to the batch'
        return Verdict(kinds=[], why=f'the workers decode, since {why}', is_faulty=False)
    checked = check_decoder(batches, device)
    on_card = Feed(feed.workers, _between(feed.effort, encoded, checked.share), checked.effort)
    # In later epochs the workers will not decode what the image cache keeps.
    cached = feed._replace(effort=_between(feed.effort, encoded, loader.cache.share))
    before, after = min(outlook.step, outlook.step_with(cached)), outlook.step_with(on_card)
    times = f'a step would take {1000 * after:.0f} ms with it, and {1000 * before:.0f} ms without'
    kinds = sorted(checked.kinds) if before >= WORTH_IT * after else []
    if kinds:
        parts = [
            f'{device} decodes {", ".join(kinds)} JPEGs, since training waited '
            f'{pace.waited / pace.step:.0%} of its time for {feed.workers} worker(s): {times}'
        ]
    else:
        parts = [f"the workers decode, since {device}'s decoder gains too little: {times}"]
    parts = parts * bool(checked.kinds)
    for fault in dict.fromkeys(checked.faults.values()):
        refused = ', '.join(sorted(kind for kind, own in checked.faults.items() if own == fault))
        parts.append(f"the workers decode {refused} JPEGs, since {device}'s decoder {fault}")
    return Verdict(kinds=kinds, why='; '.join(parts), is_faulty=bool(checked.faults))


def agreed(verdicts: Sequence[Verdict]) -> Verdict:
    """The cards take the kinds that every rank is for. The reason is that of the most wary."""
    wary = min(verdicts, key=lambda verdict: (len(verdict['kinds']), not verdict['is_faulty']))
    kinds = [kind for kind in wary['kinds'] if all(kind in one['kinds'] for one in verdicts)]
    return Verdict(kinds=kinds, why=wary['why'], is_faulty=wary['is_faulty'])


def _between(first: Effort, second: Effort, share: float) -> Effort:
    return Effort(*np.average([first, second], axis=0, weights=[1 - share, share]).tolist())
