"""What we add to an mmpretrain sample as it is packed, in a worker or after the explicit form."""

from __future__ import annotations

from typing import Any

from mmpretrain.datasets import PackInputs
from mmpretrain.structures import MultiTaskDataSample

from ..lazy import LazyImage, LazyList, LazyTensor, ops
from ..lazy.results import SHOWN_KEYS, frame_of
from ..targets import MIRROR_KEYS, TARGET_KEYS

# The metainfo that stock's steps write.
WRITTEN_KEYS = ('img_shape', 'scale_factor', 'flip', 'flip_direction')
_FRAME_KEYS = frozenset({'homography_matrix', 'source_shape'})


def as_inputs(image: Any) -> Any:
    """What ``PackInputs`` makes of ``results['img']``, with the pixels still waiting."""
    if type(image) is LazyImage and image.made is None:
        return LazyTensor(image.then(ops.swap_channels) if image.pillow else image)
    if type(image) is LazyList:
        return LazyList(list(map(as_inputs, image.items)))
    return PackInputs.format_input(getattr(image, 'made', image))


def tasks_of(sample: Any) -> list[Any]:
    """Where a sample's metainfo lives. A multi-task sample that has tasks keeps it in each."""
    return (sample.values() if type(sample) is MultiTaskDataSample else None) or [sample]


def extra_metainfo(results: dict, sample: Any) -> dict[str, Any]:
    """What ``to_source`` needs, and the keys that a step has asked to show."""
    image, extra = results.get('img'), {}
    if type(image) is LazyImage:
        extra = frame_of(image)
        if tuple(results.get('img_shape', ())[:2]) != image.size:  # not every stock step writes it
            extra['output_shape'] = image.size
        # A step of ours writes both keys of the frame. Any other that is packed is the user's own.
        if not (extra.keys().isdisjoint(vars(sample)) or results.keys() >= _FRAME_KEYS):
            extra = {key: value for key, value in extra.items() if key not in vars(sample)}
    keys = results.get(SHOWN_KEYS, ())
    for key in (*keys, *MIRROR_KEYS) if 'gt_keypoints' in results else keys:
        if key in results and _is_free(sample, key):
            extra[key] = results[key]
    return extra


def _is_free(sample: Any, key: Any) -> bool:
    """Whether a step's own key can go on a sample without getting in a head's way."""
    if not isinstance(key, str) or key.startswith(('pred_', '_')):
        return False
    taken = key in ('img', 'num_classes', *TARGET_KEYS) or hasattr(type(sample), key)
    return not (taken or key in sample.keys())  # noqa: SIM118 (those of its data fields alone)
