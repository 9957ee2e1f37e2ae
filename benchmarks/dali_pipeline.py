"""The two recipes as DALI pipelines, after its own ImageNet example."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment


def build(
    files: list[str],
    batch_size: int,
    heavy: bool,
    device: torch.device,
    mean: Sequence[float],
    std: Sequence[float],
    threads: int | None = None,
) -> Any:
    """A pipeline of images and labels. With ``threads`` it shuffles and runs ahead, to train."""
    cuda = device.type == 'cuda'

    @pipeline_def(enable_conditionals=True)
    def recipe() -> Any:
        jpegs, labels = fn.readers.file(
            files=files, labels=[0] * len(files), shuffle_after_epoch=bool(threads)
        )
        images = fn.decoders.image_random_crop(  # decodes only the crop
            jpegs,
            device='mixed' if cuda else 'cpu',
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
        )
        interpolation = types.INTERP_CUBIC if heavy else types.INTERP_LINEAR
        images = fn.resize(images, size=[224, 224], interp_type=interpolation, antialias=heavy)
        if heavy:  # its warps are bilinear at best, and it erases with a constant, not noise
            for _layer in range(2):
                if fn.random.coin_flip(dtype=types.BOOL):
                    images = rand_augment.rand_augment(images, n=1, m=27, shape=[224, 224])
            if fn.random.coin_flip(probability=0.25, dtype=types.BOOL):
                corner = fn.random.uniform(range=[0, 130], shape=[2])
                images = fn.erase(images, anchor=corner, shape=[94, 94], fill_value=128)
        images = fn.crop_mirror_normalize(
            images,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in mean],
            std=[255 * value for value in std],
            output_layout='CHW',
        )
        return images, labels

    # Taking turns on the CPU, it must not run ahead: its work would count against another route.
    serial = dict(exec_async=False, exec_pipelined=False, exec_dynamic=False)
    # DALI's own rand_augment calls operators that it has deprecated, and overrides any filter.
    with warnings.catch_warnings(record=True) as caught:
        pipeline = recipe(
            batch_size=batch_size,
            num_threads=threads or 1,
            device_id=(device.index or 0) if cuda else None,
            seed=0,
            **({} if cuda or threads else serial),
        )
        pipeline.build()
    for warning in caught:
        if 'nvidia.dali.fn.experimental' not in str(warning.message):
            warnings.warn(warning.message, stacklevel=2)
    return pipeline
