"""The last step in a worker, and the packing of a batch into one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from mmcv.transforms import Compose
from mmengine.registry import TRANSFORMS
from mmpretrain.datasets.transforms import PackInputs, PackMultiTaskInputs
from torch.utils.data._utils.collate import default_collate_fn_map

from ..errors import UsageError
from ..kernels import host_buffer
from ..kernels.base import MAX_IMAGE_BYTES
from ..structures import Images, PackedBatch, Plane
from ..structures.packed import Jpeg
from .decode import EncodedImage
from .extras import PLANE_KEYS, TARGET_KEYS, collect_extras, describe
from .shared_memory import shared_buffer

_UNUSED_APP_MARKER = 0xEF


@dataclass
class RawImage:
    """One sample's image, H x W x C, on its way to :func:`pack_images`."""

    image: np.ndarray | EncodedImage
    pipeline: str
    digest: bool = False
    extras: dict[str, Any] | None = None

    def __getstate__(self) -> dict:
        # A collate function that does not pack must not leave the decoding to the main process.
        if isinstance(self.image, EncodedImage) and not self.image.keep:
            self.image = self.image.decode()
        return vars(self)


class _Sample(dict):
    """``pseudo_collate`` rebuilds a sample's own type from lists; this one packs its list."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        inputs = self.get('inputs')
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], RawImage):
            self['inputs'] = pack_images(inputs)


def is_packable(image: Any) -> bool:
    """Whether the kernels take it: uint8, with one or three channels."""
    if isinstance(image, EncodedImage):
        return True
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        return False
    return (
        image.ndim >= 2
        and image.shape[2:] in ((), (1,), (3,))
        and 0 < image.size <= MAX_IMAGE_BYTES
    )


def unpackable(results: dict, user: str) -> UsageError:
    image: Any = results.get('img')
    found = f'{image.dtype} of shape {image.shape}' if hasattr(image, 'dtype') else type(image)
    return UsageError(
        f"{user} needs results['img'] as a uint8 array with 1 or 3 channels, under 2 GiB, but "
        f'{describe(results)} has {found}. Put it after the load step and before any step that '
        'converts or packs the image.'
    )


@TRANSFORMS.register_module()
class PackRawInputs(PackInputs):
    """Ends a worker pipeline: hands the image, as it is, to a device pipeline.

    Args:
        pipeline: A key of ``GpuDataPreprocessor(pipelines=...)``.
        algorithm_keys: As in ``PackInputs``. Masks, depth maps, boxes and keypoints among them
            follow the image. By default, those that the sample has.
        meta_keys: As in ``PackInputs``.
        digest: Whether to hash the image, which the box cache of a model-driven crop needs.
        fallback: Stock steps, ending in a pack step, for images that are not uint8.
        multi_task_fields, task_handlers: As in ``PackMultiTaskInputs``.

    Example:
        >>> step = dict(type='PackRawInputs', pipeline='train')
    """

    def __init__(
        self,
        pipeline: str,
        algorithm_keys: Sequence[str] | None = None,
        meta_keys: Sequence[str] = PackInputs.DEFAULT_META_KEYS,
        digest: bool = True,
        fallback: list | None = None,
        multi_task_fields: Sequence[str] | None = None,
        task_handlers: dict | None = None,
    ) -> None:
        keys = TARGET_KEYS if algorithm_keys is None else algorithm_keys
        super().__init__('img', [key for key in keys if key not in TARGET_KEYS], meta_keys)
        self.targets = [key for key in keys if key in TARGET_KEYS]
        self.pipeline, self.digest = pipeline, digest
        self.fallback = Compose(fallback) if fallback else None
        self.tasks = None
        if multi_task_fields is not None:
            self.tasks = PackMultiTaskInputs(multi_task_fields, task_handlers=task_handlers or {})

    def transform(self, results: dict) -> dict:
        image: Any = results.get('img')
        if not is_packable(image):
            if self.fallback is None:
                raise unpackable(results, 'PackRawInputs')
            return self.fallback(results)
        if len(image.shape) == 2:
            image = image[..., None]
        rest = {key: value for key, value in results.items() if key != 'img'}
        sample = (self.tasks(rest) if self.tasks else super().transform(rest))['data_samples']
        extras = collect_extras(results, image.shape[:2], self.targets)
        raw = RawImage(image, self.pipeline, self.digest, extras)
        return _Sample(inputs=raw, data_samples=sample)

    def __repr__(self) -> str:
        return f'{type(self).__name__}(pipeline={self.pipeline!r})'


def pack_images(samples: Sequence[RawImage], **_: Any) -> PackedBatch:
    """Put a batch in one buffer; in a worker, that is the shared memory that carries it."""
    kinds = {s.image.shape[2] if isinstance(s, RawImage) else 0 for s in samples}
    if len(kinds) > 1:
        raise UsageError(
            'A batch mixes grey and colour images, or uint8 and other ones. Load them all alike, '
            "for example with LoadImageFromFile(color_type='color')."
        )
    layouts = [_lay_out(sample) for sample in samples]
    starts = np.cumsum([0] + [layout[0] for layout in layouts])
    in_worker = torch.utils.data.get_worker_info() is not None
    data = (shared_buffer if in_worker else host_buffer)(int(starts[-1]))
    buffer, digests, jpegs = data.numpy(), [], []
    for sample, start, layout in zip(samples, starts[:-1].tolist(), layouts, strict=True):
        written, jpeg = _write_image(sample.image, buffer[start:])
        digests.append(_digest(written, sample.image.shape, jpeg) if sample.digest else None)
        jpegs.append(jpeg)
        for offset, plane in layout[2]:
            buffer[start + offset :][: plane.nbytes] = plane.ravel().view(np.uint8)
    sizes = np.array([sample.image.shape[:2] for sample in samples], dtype=np.int64)
    images = Images.contiguous(data, starts[:-1], sizes, kinds.pop())
    extras = [layout[1] for layout in layouts]
    return PackedBatch(images, starts, [s.pipeline for s in samples], digests, extras, jpegs)


def _lay_out(sample: RawImage) -> tuple[int, dict | None, list[tuple[int, np.ndarray]]]:
    """A sample's length in the buffer, its extras with Planes for masks, and those masks."""
    image, planes = sample.image, []
    height, width, channels = image.shape
    kept = isinstance(image, EncodedImage) and image.keep
    length = len(image.data) if kept else height * width * channels
    if sample.extras is None:
        return length, None, []
    extras = dict(sample.extras)
    for key in (key for key in PLANE_KEYS if key in extras):
        given = extras[key]
        wide = 'float32' if given.dtype.kind == 'f' else 'int32'
        stored = 'uint8' if given.dtype.name in ('uint8', 'bool') else wide
        layers = len(given) if given.ndim == 3 else 1
        # torch can do little with unsigned types wider than a byte.
        dtype = stored if given.dtype.kind == 'u' else given.dtype.name
        extras[key] = Plane(length, layers, stored, dtype)
        planes.append((length, given.astype(stored, copy=False)))
        length += planes[-1][1].nbytes
    return length, extras, planes


def _write_image(
    image: np.ndarray | EncodedImage, space: np.ndarray
) -> tuple[np.ndarray, Jpeg | None]:
    if isinstance(image, np.ndarray):
        out = space[: image.size]
        out.reshape(image.shape)[...] = image
    elif image.keep:
        out = space[: len(image.data)]
        out[:] = np.frombuffer(image.data, dtype=np.uint8)
        # Hide the EXIF from the decoder: the turn is free as part of the resample.
        out[image.header.exif_markers] = _UNUSED_APP_MARKER
        return out, Jpeg(len(out), image.header.orientation, image.path)
    else:
        out = space[: image.shape[0] * image.shape[1] * 3]
        image.decode(out)
    return out, None


def _digest(content: np.ndarray, shape: tuple[int, ...], jpeg: Jpeg | None) -> bytes:
    # The seed tells apart images that have the same bytes in another shape.
    return xxhash.xxh3_128_digest(content.data, seed=shape[0] << 32 | shape[1] << 1 | bool(jpeg))


default_collate_fn_map[RawImage] = pack_images
