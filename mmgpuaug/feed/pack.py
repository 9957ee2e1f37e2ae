"""The end of a worker's pipeline: an image that has its last steps still before it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine.registry import TRANSFORMS
from mmpretrain.datasets.transforms import PackInputs, PackMultiTaskInputs

from .. import compat
from ..errors import UsageError
from ..files import Layout, Loaded, is_packable, unpackable
from ..structures import Facts, Key
from ..targets import TARGET_KEYS, collect_extras
from ..transforms import Track, make_plan
from .batch import PackedBatch
from .ring import one_off_buffer


@dataclass(eq=False)
class RawImage:
    """What a sample has under ``'inputs'`` until it is collated.

    Attributes:
        name: That of its track.
        steps: Those still to run. None means the preprocessor's pipeline of that name.
    """

    loaded: Loaded
    name: str
    steps: Sequence[Any] | None = None


class _Sample(dict):
    """``pseudo_collate`` rebuilds a sample's own type from lists; this one packs its list."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        inputs = self.get('inputs')
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], RawImage):
            self['inputs'] = pack_images(inputs)


def raw_sample(image: RawImage, data_sample: Any) -> dict:
    return _Sample(inputs=image, data_samples=data_sample)


def loaded_of(results: dict, targets: Collection[str], digest: bool) -> Loaded:
    """The packable image of ``results``, with the ``targets`` that are to follow it."""
    image = results['img']
    if len(image.shape) == 2:
        image = image[..., None]
    return Loaded(image, collect_extras(results, image.shape[:2], targets), digest)


def data_sample_of(results: dict, targets: Collection[str], pack: Callable[[dict], dict]) -> Any:
    """What the stock step ``pack`` makes of all but the image and its ``targets``."""
    rest = {key: value for key, value in results.items() if key != 'img' and key not in targets}
    return pack(rest)['data_samples']


@TRANSFORMS.register_module()
class PackRawInputs(PackInputs):
    """Ends a worker pipeline: hands the image, as it is, to a pipeline of the preprocessor.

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
        if not is_packable(results.get('img')):
            if self.fallback is None:
                raise unpackable(results, 'PackRawInputs')
            return self.fallback(results)
        image = RawImage(loaded_of(results, self.targets, self.digest), self.pipeline)
        return raw_sample(image, data_sample_of(results, (), self.pack_fields))

    def pack_fields(self, results: dict) -> dict:
        """The stock part of its work."""
        return self.tasks(results) if self.tasks else super().transform(results)

    def __repr__(self) -> str:
        return f'{type(self).__name__}(pipeline={self.pipeline!r})'


def tracks_of(images: Sequence[RawImage]) -> list[Track]:
    """A track for each pipeline that the images of a batch have come through."""
    rows: dict[tuple[str, bool], list[int]] = {}
    for row, image in enumerate(images):
        rows.setdefault((image.name, image.steps is None), []).append(row)
    return [
        Track(name, images[members[0]].steps, np.array(members))  # type: ignore[arg-type]
        for (name, _), members in sorted(rows.items())
    ]


def pack_images(images: Sequence[RawImage], **_: Any) -> PackedBatch:
    """Collate for a caller other than our loader. The preprocessor will do all the planning."""
    if not all(isinstance(image, RawImage) for image in images):
        raise UsageError('A batch mixes uint8 images with other ones. Load them all alike.')
    layout = Layout([image.loaded for image in images])
    sources = layout.write(one_off_buffer(layout.nbytes, torch.device('cpu')))
    empty = make_plan([], Facts(layout.sizes, layout.channels), Key())
    return PackedBatch(sources, tracks_of(images), empty)


compat.teach_default_collate(RawImage, pack_images)
