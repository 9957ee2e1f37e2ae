"""The end of a worker's pipeline: an image that has its last steps still before it."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmpretrain.datasets.transforms import PackInputs, PackMultiTaskInputs

from .. import compat
from ..errors import StaysStockError, UsageError
from ..files import EncodedImage, Layout, Loaded, is_packable, pixel_of, unpackable
from ..files.packing import MASK_CHANNELS
from ..registry import new_transform
from ..structures import Key
from ..targets import TARGET_KEYS, collect_extras
from ..transforms import Track, make_plan
from .batch import UNFINISHED, PackedBatch
from .ring import one_off_buffer

_NO_IMAGE = np.zeros((1, 1, 3), np.uint8)


@dataclass(eq=False)
class RawImage:
    """What a sample has under ``'inputs'`` until it is collated.

    Attributes:
        name: That of its track.
        steps: Those still to run. None means the preprocessor's pipeline of that name.
        done: How many of them it has been through after all.
    """

    loaded: Loaded
    name: str
    steps: Sequence[Any] | None = None
    done: int = 0


@dataclass
class Unfinished:
    """What an ordinary transform in the training process will need of a sample.

    Attributes:
        results: Its dict, less what travels in the batch's buffer.
        packs: By track, the stock step that makes its data sample.
        targets: The targets that those pack.
        untouched: Whether no device step comes before the transform.
        flat: Whether its image had no channel axis.
        file: The hash of its file, if its image is just what that holds.
    """

    results: dict
    packs: Mapping[str, Callable[[dict], dict]]
    targets: tuple[str, ...] = ()
    untouched: bool = False
    has_image: bool = True
    flat: bool = False
    file: bytes | None = None

    def sample(self, track: str) -> Any:
        """The data sample as far as it can be made before the transform."""
        try:
            return data_sample_of(self.results, self.targets, self.packs[track])
        except (AttributeError, TypeError, ValueError):  # the transform may be what makes the label
            return self.packs[track]({})['data_samples']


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
    image, masks = results['img'], MASK_CHANNELS in results and pixel_of(results).masks
    if len(image.shape) == 2:
        image = image[..., None]
    return Loaded(image, collect_extras(results, image.shape[:2], targets), digest, int(masks))


def own_copy(results: dict) -> dict:
    """A deep copy, as far as one can be made. In a worker it must also be fit to send."""
    copies, in_worker = {}, torch.utils.data.get_worker_info() is not None
    for key, value in results.items():
        value = value.detach() if isinstance(value, torch.Tensor) else value
        try:
            copies[key] = pickle.loads(pickle.dumps(value)) if in_worker else copy.deepcopy(value)
        except (AttributeError, RuntimeError, TypeError, pickle.PicklingError) as error:
            if in_worker:
                raise StaysStockError(
                    f'results[{key!r}] cannot leave a worker ({error})'
                ) from error
            copies[key] = value
    return copies


def unfinished_of(
    results: dict, packs: Mapping[str, Callable], targets: tuple[str, ...], untouched: bool
) -> Loaded:
    """As :func:`loaded_of`, with all of ``results`` kept for an ordinary transform."""
    image, rest = results.get('img'), dict(results)
    if is_packable(image):
        loaded = loaded_of(results, () if untouched else TARGET_KEYS, digest=False)
        rest = {k: v for k, v in rest.items() if k != 'img' and (untouched or k not in TARGET_KEYS)}
    else:
        loaded = Loaded(_NO_IMAGE)
    file = isinstance(image, EncodedImage)
    sent = Unfinished(own_copy(rest), packs, targets, untouched, 'img' in results)
    sent.flat = file or getattr(image, 'ndim', None) == 2
    sent.file = loaded.file_digest if untouched else None
    return loaded._replace(extras={**(loaded.extras or {}), UNFINISHED: sent})


def data_sample_of(results: dict, targets: Collection[str], pack: Callable[[dict], dict]) -> Any:
    """What the stock step ``pack`` makes of all but the image and its ``targets``."""
    rest = {key: value for key, value in results.items() if key != 'img' and key not in targets}
    return pack(rest)['data_samples']


@new_transform
class PackRawInputs(PackInputs):
    """Ends a worker pipeline: hands the image, as it is, to a pipeline of the preprocessor.

    Args:
        pipeline: A key of ``GpuDataPreprocessor(pipelines=...)``.
        algorithm_keys: As in ``PackInputs``. Masks, depth maps, boxes and keypoints among them
            follow the image. By default, those that the sample has.
        meta_keys: As in ``PackInputs``.
        digest: Whether to hash the image, which the box cache of a model-driven crop needs.
        fallback: Stock steps, ending in a pack step, for all but 8-bit grey and colour images.
        multi_task_fields, task_handlers: As in ``PackMultiTaskInputs``.
        keep_results: Send the whole results dict, which a ``RunInPreprocessor`` needs.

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
        keep_results: bool = False,
    ) -> None:
        keys = TARGET_KEYS if algorithm_keys is None else algorithm_keys
        super().__init__('img', [key for key in keys if key not in TARGET_KEYS], meta_keys)
        self.targets = [key for key in keys if key in TARGET_KEYS]
        self.pipeline, self.digest, self.keep_results = pipeline, digest, keep_results
        self.fallback = Compose(fallback) if fallback else None
        self.tasks = None
        if multi_task_fields is not None:
            self.tasks = PackMultiTaskInputs(multi_task_fields, task_handlers=task_handlers or {})

    def transform(self, results: dict) -> dict:
        packable = is_packable(results.get('img'))
        if self.fallback is not None and not (packable and pixel_of(results).is_plain):
            return self.fallback(results)
        if not packable:
            raise unpackable(results, 'PackRawInputs')
        if self.keep_results:
            packs = {self.pipeline: self.pack_fields}
            loaded = unfinished_of(results, packs, tuple(self.targets), untouched=False)
            sample = loaded.extras[UNFINISHED].sample(self.pipeline)  # type: ignore[index]
            return raw_sample(RawImage(loaded._replace(digest=self.digest), self.pipeline), sample)
        image = RawImage(loaded_of(results, self.targets, self.digest), self.pipeline)
        return raw_sample(image, data_sample_of(results, (), self.pack_fields))

    def pack_fields(self, results: dict) -> dict:
        """The stock part of its work."""
        packed = self.tasks(results) if self.tasks else super().transform(results)
        for key in (key for key in self.targets if key in results and 'img' in results):
            packed['data_samples'].set_field(results[key], key)  # no device step is left to do it
        return packed

    def __repr__(self) -> str:
        return f'{type(self).__name__}(pipeline={self.pipeline!r})'


def tracks_of(images: Sequence[RawImage]) -> list[Track]:
    """A track for each pipeline that the images of a batch have come through."""
    rows: dict[tuple[str, bool, int], list[int]] = {}
    for row, image in enumerate(images):
        rows.setdefault((image.name, image.steps is None, image.done), []).append(row)
    groups = [(images[members[0]], np.array(members)) for _, members in sorted(rows.items())]
    return [Track(one.name, one.steps, members, one.done, one.done) for one, members in groups]  # type: ignore[arg-type]


def pack_images(images: Sequence[RawImage], **_: Any) -> PackedBatch:
    """Collate for a caller other than our loader. The preprocessor will do all the planning."""
    if not all(isinstance(image, RawImage) for image in images):
        raise UsageError(
            'A batch mixes images that the device takes with others, such as uint8 with float64. '
            'Load them all alike.'
        )
    layout = Layout([image.loaded for image in images])
    sources = layout.write(one_off_buffer(layout.nbytes, torch.device('cpu')))
    empty = make_plan([], layout.facts(), Key())
    return PackedBatch(sources, tracks_of(images), empty)


compat.teach_default_collate(RawImage, pack_images)
