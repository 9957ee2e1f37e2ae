"""Decides where a loader's JPEGs are decoded, and checks the device's decoder against stock."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .. import log
from ..errors import printable
from ..files import BadFileError, EncodedImage, nvcodec
from ..files.decode import decode_stored
from ..loader import Loader, upload
from .limits import Limits
from .loaders import our_loaders
from .probe import measure
from .survey import Survey
from .timing import BeforeFirstBatch

MOST_ERROR = 0.5  # grey levels, on average over a file or a window
_PIXELS_A_CORE = 80e6  # that a worker decodes in a second
# Roughly the images a second of ResNet-50 on a card of the H100's class, and on any other.
_LARGE_CARD, _OTHER_CARD = 5000, 1500


class DecoderHook(BeforeFirstBatch):
    """Carries out ``decode='auto'``, once the caches are settled."""

    def before_first_batch(self, runner: Any) -> None:
        self.settle(our_loaders(runner))

    def settle(self, loaders: dict[str, Loader]) -> None:
        for loader in loaders.values():
            if loader.options.decode == 'auto' and 'decode' not in loader.choices:
                survey = None if why_workers(loader) else measure(loader).survey
                settle_auto(loader, survey, Limits.read().cores)


def settle_explicit(loader: Loader) -> None:
    """Carry out ``decode='device'``, which needs no look at the files."""
    options = loader.options
    if options.decode == 'worker':
        loader.choices['decode'] = "the workers decode, as decode='worker' asks"
    if options.decode != 'device':
        return
    if _may_skip(loader):
        reason = 'a file that is to be skipped must be found bad before its batch is made'
    elif nvcodec.library() is None:
        reason = f'it needs nvImageCodec: {nvcodec.INSTALL}'
    else:
        options.read = replace(options.read, device_kinds=True)
        loader.choices['decode'] = f"{options.device} decodes JPEGs, as decode='device' asks"
        return
    options.decode = 'worker'
    loader.choices['decode'] = f"the workers decode despite decode='device', since {reason}"
    log.warn_once(f'{loader.choices["decode"]}.')


def settle_auto(loader: Loader, survey: Survey | None, cores: int) -> None:
    """Carry out ``decode='auto'``. The loader's cache must be settled."""
    options, refused = loader.options, {}
    reason = why_workers(loader) or _why_not_worth_it(loader, survey, cores)
    parts = [f'the workers decode, since {reason}']
    if survey is not None and not reason:
        faults = {kind: _fault(files, options.device) for kind, files in survey.examples.items()}
        refused = {kind: fault for kind, fault in sorted(faults.items()) if fault}
        kinds = sorted(faults.keys() - refused.keys())
        options.read = replace(options.read, device_kinds=frozenset(kinds))
        taken = f'{options.device} decodes {", ".join(kinds)} JPEGs, as {cores} core(s) are too few'
        parts = [taken] * bool(kinds)
        parts += [f'the workers decode {kind} JPEGs, since {why}' for kind, why in refused.items()]
    loader.choices['decode'] = '; '.join(parts)
    if options.phase == 'train' and card_rate(options.device):
        (log.warn if refused else log.info)(
            f"train_dataloader: {loader.choices['decode']}. gpuaug = dict(decode='worker') or "
            "'device' fixes the choice."
        )


def why_workers(loader: Loader) -> str:
    """Why ``'auto'`` means the workers, whatever the files are."""
    if loader.options.phase != 'train':
        return "scores must come from stock's own pixels"
    if not card_rate(loader.options.device):
        return f'the model is on {loader.options.device}'
    if loader.lacks_kernels():
        return 'they make the pixels too, for want of the Triton kernels'
    if _may_skip(loader):
        return 'bad files may be skipped'
    if (
        any(step.is_network for step in loader.pausing_steps())
        or loader.cuda_steps()
        or loader.options.hashes
    ):
        return "a network must see stock's own pixels"
    return 'the image cache keeps what they decode' if loader.cache.size else ''


def card_rate(device: torch.device) -> int:
    """The images a second that the workers should be able to give. 0 if it is no CUDA card."""
    if device.type != 'cuda':
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return _LARGE_CARD if (major, minor) == (8, 0) or major in (9, 10) else _OTHER_CARD


def _why_not_worth_it(loader: Loader, survey: Survey | None, cores: int) -> str:
    if survey is None or not survey.examples:
        return 'its images are no plain JPEGs that go straight from their files to the batch'
    needed = int(
        np.ceil(card_rate(loader.options.device) * np.mean(survey.pixels) / _PIXELS_A_CORE)
    )
    if needed <= cores:
        return f'{cores} core(s) can keep up with this card'
    if nvcodec.library() is None:
        return (
            f'nvImageCodec is missing. They would need about {needed} cores to keep up with this '
            f'card, and have {cores}. To let the card decode: {nvcodec.INSTALL}'
        )
    return ''


def _may_skip(loader: Loader) -> bool:
    load = loader.options.load
    asked = load.skip or any(getattr(step, 'ignore_empty', False) for step in loader.steps())
    return asked and load.skipped is not None


def _fault(files: list[EncodedImage], device: torch.device) -> str:
    """How the device's decoder departs from stock on these files, whole and in a window."""
    streams, windows, expected = [], [], []
    for file in files:
        size, data = np.array(file.shape[:2]), np.empty(len(file.data), np.uint8)
        for corner, extent in ((0 * size, size), (size // 3, -(-size // 2))):
            jpeg = file.write_encoded(corner, extent, data)
            try:
                expected.append((printable(file.path), decode_stored(data.tobytes(), jpeg)))
            except BadFileError:  # it is reported when its batch meets it
                break
            streams.append(data)
            windows.append(jpeg.window)
    if not streams:
        return 'none of those that were tried could be read'
    try:
        images = upload.device_decoder(device).decode(streams, windows)
        found = [None if image is None else image.cpu().numpy() for image in images]
    except Exception as error:
        return f"the device's decoder failed ({type(error).__name__}: {error})"
    for (path, stock), image in zip(expected, found, strict=True):
        if image is None or image.shape != stock.shape:
            return f"the device's decoder failed on {path}"
        if (error_level := np.abs(image.astype(np.int16) - stock).mean()) > MOST_ERROR:
            return f"the device's decoder is {error_level:.2f} grey levels from stock on {path}"
    return ''
