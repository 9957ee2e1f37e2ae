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
) -> Any:
    cuda = device.type == 'cuda'

    @pipeline_def(enable_conditionals=True)
    def recipe() -> Any:
        jpegs, _ = fn.readers.file(files=files, labels=[0] * len(files))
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
        return fn.crop_mirror_normalize(
            images,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in mean],
            std=[255 * value for value in std],
            output_layout='CHW',
        )

    # On the CPU it must not run ahead, or its work would be counted against another route.
    serial = {} if cuda else dict(exec_async=False, exec_pipelined=False, exec_dynamic=False)
    warnings.filterwarnings('ignore', '.*nvidia.dali.fn.experimental')  # in its own rand_augment
    pipeline = recipe(
        batch_size=batch_size,
        num_threads=1,
        device_id=(device.index or 0) if cuda else None,
        seed=0,
        **serial,
    )
    pipeline.build()
    return pipeline
