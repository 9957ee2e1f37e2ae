"""The two recipes in torchvision v2, kornia and DALI, each used as its own docs advise.

The work is the stock recipes': light resizes bilinearly with no antialiasing; heavy resizes with
antialiased bicubic, applies each of two RandAugment layers half the time, erases a quarter of the
images, and mixes every batch. Where a peer lacks something, it does the cheaper thing that it has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import Runner
from mmpretrain.structures import DataSample
from torchvision.transforms import v2

from mmgpuaug.bench.timing import Clock, Epoch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = 1000
Batches = Sequence[Sequence[str]]


def peer_routes(
    batches: Batches,
    heavy: bool,
    device: torch.device,
    only: str | None = None,
    threads: int | None = None,
    mixes: bool = True,
) -> dict[str, Epoch]:
    """The peers that are installed, or ``only`` that one.

    Args:
        threads: DALI's, with which it runs ahead. The others have torch's.
        mixes: Whether the heavy recipe ends with Mixup or CutMix.
    """
    makers: dict[str, Any] = {}
    if find_spec('torchcodec'):
        makers['torchvision v2'] = _torchvision
        makers['kornia'] = find_spec('kornia') and _kornia
    makers['DALI'] = has_dali() and partial(_dali, threads=threads)
    return {
        name: _route(make(batches, heavy, device), _mixer(heavy and mixes), batches)
        for name, make in makers.items()
        if make and only in (None, name)
    }


def has_dali() -> bool:
    return bool(find_spec('nvidia') and find_spec('nvidia.dali'))


def dali_feed(
    files: list[str], heavy: bool, threads: int, runner: Runner, phase: str
) -> Iterator[dict]:
    """DALI's batches as the runner's model takes them: mixed as its config says, with samples."""
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    from . import dali_pipeline

    preprocessor = runner.model.data_preprocessor
    size, device = runner.cfg[f'{phase}_dataloader']['batch_size'], preprocessor.device
    pipeline = dali_pipeline.build(files, size, heavy, device, MEAN, STD, threads)
    for (batch,) in DALIGenericIterator(pipeline, ['inputs', 'labels']):
        inputs, labels = batch['inputs'], batch['labels'].long().to(device, non_blocking=True)
        samples = [DataSample(gt_label=label) for label in labels]
        if preprocessor.batch_augments is not None:
            scores = torch.zeros(size, CLASSES, device=device).scatter_(1, labels, 1)
            inputs, scores = preprocessor.batch_augments(inputs, scores)
            for sample, score in zip(samples, scores, strict=True):
                sample.gt_score = score
        yield dict(inputs=inputs, data_samples=samples)


def _route(step: Callable[[Sequence[str]], torch.Tensor], mix: Callable, batches: Batches) -> Epoch:
    def route(clock: Clock) -> Iterator[None]:
        for paths in batches:
            with clock.stage('all'):
                shape = mix(step(paths)).shape
            assert shape == (len(paths), 3, 224, 224), shape
            clock.images += len(paths)
            yield

    return route


def _decode(paths: Sequence[str], device: torch.device) -> list[torch.Tensor]:
    from torchcodec.decoders import decode_jpeg as decode

    return list(decode([Path(path) for path in paths], device=device))


def _mixer(mixes: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)]
    )
    return lambda x: mix(x, torch.randint(CLASSES, (len(x),), device=x.device))[0] if mixes else x


def _torchvision(batches: Batches, heavy: bool, device: torch.device) -> Callable:
    modes = v2.InterpolationMode
    mode = modes.BICUBIC if heavy else modes.BILINEAR
    steps = [
        v2.RandomResizedCrop(224, interpolation=mode, antialias=heavy),
        v2.RandomHorizontalFlip(),
    ]
    if heavy:  # one of its 14 operations is the identity; its warps of tensors are bilinear at best
        layer = v2.RandAugment(1, magnitude=27, interpolation=modes.BILINEAR, fill=[124, 116, 104])
        steps += [v2.RandomApply([layer], p=0.5 * 14 / 13)] * 2
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    if heavy:
        steps.append(v2.RandomErasing(0.25, (0.02, 1 / 3), value='random', inplace=True))
    transform = v2.Compose(steps)
    return lambda paths: torch.stack([transform(image) for image in _decode(paths, device)])


def _kornia(batches: Batches, heavy: bool, device: torch.device) -> Callable:
    import kornia.augmentation as K

    # It batches only images of one size, so the crop runs an image at a time.
    crop = K.RandomResizedCrop((224, 224), resample='BICUBIC' if heavy else 'BILINEAR')
    steps: list[Any] = [K.RandomHorizontalFlip()]
    if heavy:
        steps += [K.auto.RandAugment(n=2, m=27), K.RandomErasing((0.02, 1 / 3), p=0.25)]
    rest = K.AugmentationSequential(*steps, K.Normalize(MEAN, STD)).to(device)

    @torch.no_grad()
    def step(paths: Sequence[str]) -> torch.Tensor:
        crops = [crop(image[None] / 255) for image in _decode(paths, device)]
        return rest(torch.cat(crops).clamp_(0, 1))

    return step


def _dali(batches: Batches, heavy: bool, device: torch.device, threads: int | None) -> Callable:
    from . import dali_pipeline

    files = [path for paths in batches for path in paths]
    pipeline = dali_pipeline.build(files, len(batches[0]), heavy, device, MEAN, STD, threads)
    return lambda paths: torch.from_dlpack(pipeline.run()[0].as_tensor())
