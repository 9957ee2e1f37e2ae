"""Brings what an mmseg or mmdet model predicts for a crop back to the source's frame.

The model is told that the crop is the original image, so its own code undoes resizes, flips and
pads. What it returns is then put in its place in the source, beside the whole annotations.

The libraries' inferencers, ``inference_model`` and mmseg's ``test.py`` build no runner of ours, and
no step can reach their model. So this hooks the call and the ``predict`` of every mmengine model,
from the time that a crop is built for such a pipeline. A sample that has not been cropped passes
untouched.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel, BaseTTAModel
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData, PixelData

from ..errors import UsageError, describe
from ..lazy.cropped import Crop, crop_of
from ..targets.window import BOXES, MASKS, PROPOSALS, Window

_NO_CLASS = 255
_NEVER = -1e4  # a logit that float16 holds
# Under which names the pack steps put annotations on a data sample.
_MAP_FIELDS = dict(gt_seg_map='gt_sem_seg', gt_depth_map='gt_depth_map', gt_edge_map='gt_edge_map')
_INSTANCE_FIELDS = {BOXES: 'bboxes', 'gt_bboxes_labels': 'labels', MASKS: 'masks'}
_SAMPLES = ('data_samples', 'batch_data_samples')  # what the libraries call that argument
# A config in pure Python has no scope, but its runner or inferencer has imported one of these.
# mmdet itself says nothing, since mmpretrain imports it wherever it is installed.
_DENSE_MODULES = ('mmseg', 'mmdet.apis', 'mmgpuaug.zoos.det')


def hook_dense_models() -> bool:
    """For a step that is being built: whether its pipeline is mmseg's or mmdet's. If so, hook."""
    scope = getattr(DefaultScope.get_current_instance(), 'scope_name', None)
    # Another scope may be that of a library built on them, such as mmyolo.
    signs = _DENSE_MODULES if scope in (None, 'mmgpuaug') else ('mmseg', 'mmdet')
    is_dense = scope != 'mmpretrain' and any(name in sys.modules for name in signs)
    if is_dense and BaseModel.__call__ is not _call:
        BaseModel.__call__, BaseModel.__init_subclass__ = _call, classmethod(_on_subclass)
        for kind in _subclasses(BaseModel):
            _hook_methods(kind)
    return is_dense


def _subclasses(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return {one for child in children for one in (child, *_subclasses(child))}


def _on_subclass(kind: type, /, **options: Any) -> None:
    """A registry imports a library's models only when it first builds one."""
    super(BaseModel, kind).__init_subclass__(**options)
    _hook_methods(kind)


def _hook_methods(kind: type) -> None:
    for name, hooked in (('predict', _predicting), ('merge_preds', _clearing_outside)):
        if inspect.isfunction(method := vars(kind).get(name)):
            setattr(kind, name, hooked(method))


def _call(model: BaseModel, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of ``BaseModel.__call__``."""
    call = super(BaseModel, model).__call__
    mode = args[2] if len(args) > 2 else kwargs.get('mode')
    if mode == 'predict':
        return _in_the_source(call, model, args, kwargs)
    if mode == 'loss':
        samples, crops = _crops_in(args, kwargs)
        if any(crops):
            _require_cropped(samples, crops)
    return call(*args, **kwargs)


def _predicting(predict: Callable) -> Callable:
    """Wraps a model's ``predict``. A caller with ``rescale=False`` asks for the input's frame."""

    @functools.wraps(predict)
    def hooked(model: BaseModel, /, *args: Any, **kwargs: Any) -> Any:
        if (args[2] if len(args) > 2 else kwargs.get('rescale')) is False:
            return predict(model, *args, **kwargs)
        return _in_the_source(functools.partial(predict, model), model, args, kwargs)

    return hooked


def _crops_in(args: tuple, kwargs: dict) -> tuple[Sequence[Any], list[Crop | None]]:
    """The data samples among a call's arguments, and the crop of each."""
    named = (kwargs[name] for name in _SAMPLES if name in kwargs)
    samples = args[1] if len(args) > 1 else next(named, None)
    samples = samples if isinstance(samples, list | tuple) else ()
    return samples, [crop_of(one) if _is_dense(one) else None for one in samples]


def _in_the_source(call: Callable, model: BaseModel, args: tuple, kwargs: dict) -> Any:
    """What a call that predicts returns. The calls inside it see no crop."""
    samples, crops = _crops_in(args, kwargs)
    crops = [crop if crop and not crop.trains else None for crop in crops]
    if not any(crops):
        return call(*args, **kwargs)
    _require_cropped(samples, crops, only=PROPOSALS)  # a prediction uses no other annotation
    shown = [_shown(one, crop) if crop else one for one, crop in zip(samples, crops, strict=True)]
    results = call(
        *(shown if one is samples else one for one in args),
        **{name: shown if one is samples else one for name, one in kwargs.items()},
    )
    for result, sample, crop in zip(results, samples, crops, strict=True):
        if crop is not None:
            _put_back(result, crop, tuple(sample.ori_shape), model)
    return results


def _is_dense(sample: Any) -> bool:
    """Whether it is a data sample of mmseg's or mmdet's, whose classes declare these fields."""
    return hasattr(type(sample), 'pred_sem_seg') or hasattr(type(sample), 'pred_instances')


def _packed_keys(sample: Any) -> list[str]:
    """The annotations on a data sample that have a place in the image."""
    instances = sample.get('gt_instances') or {}
    keys = [key for key in (BOXES, MASKS) if _INSTANCE_FIELDS[key] in instances]
    fields = {**_MAP_FIELDS, PROPOSALS: 'proposals'}
    return keys + [key for key, name in fields.items() if name in sample]


@torch.compiler.disable
def _require_cropped(samples: Any, crops: list[Crop | None], only: str | None = None) -> None:
    for sample, crop in zip(samples, crops, strict=True):
        keys = [key for key in _packed_keys(sample) if only in (None, key)] if crop else []
        if crop and (left_out := [key for key in keys if key not in crop.inside]):
            raise UsageError(
                f'{left_out[0]} of {describe(sample)} has not been cropped with the image. Load it '
                'before the crop. Under GpuAugRunner it may also load after the crop, if no step '
                'has resized, flipped or padded the image by then.'
            )


def _shown(sample: Any, crop: Crop) -> Any:
    """The data sample that the model gets. It is a copy, since a batch may be run again."""
    if crop.window is None:
        raise UsageError(
            f'The predictions for {describe(sample)} cannot be put back in the source, since a '
            'step has resized, flipped or padded the image before the crop. Put the crop first.'
        )
    cropped = crop.inside - {*crop.whole, 'gt_edge_map', PROPOSALS}  # no metric reads those two
    if lost := [key for key in _packed_keys(sample) if key in cropped]:
        raise UsageError(
            f'{lost[0]} of {describe(sample)} has been cropped, and predictions are scored on the '
            'whole image. In a pipeline that validates, load it after the resize.'
        )
    shown = sample.clone()
    shown.set_metainfo(dict(ori_shape=crop.window.size))
    return shown


@torch.compiler.disable
def _put_back(result: Any, crop: Crop, shape: tuple[int, ...], model: BaseModel) -> None:
    assert crop.window is not None
    window, background = crop.window, crop.background
    if background is None:  # with reduce_zero_label, class 0 is a real one
        background = _NO_CLASS if result.get('reduce_zero_label') else 0
    result.set_metainfo(
        dict(ori_shape=shape, source_crop=tuple(window), crop_background=background)
    )
    if result.get('flip') and ('pred_instances' in result or 'pred_panoptic_seg' in result):
        window = _mirrored(window, shape, result.flip_direction)  # mmdet does not undo a flip
    place = functools.partial(_placed, window=window, shape=shape, sample=result)
    for name, value in list(result.items()):
        if name == 'seg_logits':
            result.seg_logits = PixelData(data=_logits(value.data, background, place))
        elif name.startswith('pred_') and isinstance(value, InstanceData):
            _move_instances(value, window, place)
        elif name.startswith('pred_') and isinstance(value, PixelData):
            fill = _outside(name, value, background, model)
            maps = {key: place(one, fill) for key, one in value.items()}
            result.set_data({name: PixelData(metainfo=value.metainfo, **maps)})
    _restore_annotations(result, crop.whole)


def _mirrored(window: Window, shape: tuple[int, ...], direction: str) -> Window:
    right = (shape[1] - window.right - window.left) * (direction != 'vertical')
    down = (shape[0] - window.bottom - window.top) * (direction != 'horizontal')
    return window.shifted(right, down)


def _placed(
    maps: torch.Tensor, fill: float, window: Window, shape: tuple[int, ...], sample: Any
) -> torch.Tensor:
    """Maps of the window, in maps of the source. Some heads round their size by a pixel."""
    height, width = maps.shape[-2:]
    if maps.numel() and np.abs(np.subtract((height, width), window.size)).max() > 1:
        raise UsageError(
            f'The model has predicted {height} x {width} pixels for {describe(sample)}, whose crop '
            f'has {window.size[0]} x {window.size[1]}. It must scale them to ori_shape.'
        )
    right, bottom = shape[1] - window.left - width, shape[0] - window.top - height
    return F.pad(maps, (window.left, right, window.top, bottom), value=fill)


def _logits(logits: torch.Tensor, background: int, place: Callable) -> torch.Tensor:
    """Outside, the background is certain. One channel holds a probability, and not a logit."""
    if len(logits) == 1:
        return place(logits, float(background == 1))
    placed = place(logits, _NEVER)
    if background < len(logits):
        placed[background] = place(logits[background], 0)
    return placed


def _outside(name: str, maps: PixelData, background: int, model: BaseModel) -> int:
    """What a predicted map holds outside the crop."""
    if name != 'pred_panoptic_seg':
        return background if name == 'pred_sem_seg' else 0
    void = getattr(getattr(model, 'panoptic_fusion_head', model), 'num_classes', None)
    if void is None and 'ignore_index' not in maps:
        maps.set_metainfo(dict(ignore_index=_NO_CLASS))
    return maps.get('ignore_index', void)


def _move_instances(instances: InstanceData, window: Window, place: Callable) -> None:
    corner = [window.left, window.top]
    if hasattr(boxes := instances.get('bboxes'), 'translate_'):
        instances.bboxes = boxes.clone()
        instances.bboxes.translate_(corner)
    elif boxes is not None:  # a turned box is a centre, a size and an angle
        shift = [*corner, 0, 0, 0] if boxes.shape[-1] == 5 else corner * (boxes.shape[-1] // 2)
        instances.bboxes = boxes.float() + boxes.new_tensor(shift, dtype=torch.float32)
    if (points := instances.get('keypoints')) is not None:
        shift = corner + [0] * (points.shape[-1] - 2)
        instances.keypoints = points.float() + points.new_tensor(shift, dtype=torch.float32)
    if (masks := instances.get('masks')) is not None:
        instances.masks = place(masks, 0)


def _restore_annotations(result: Any, whole: dict[str, Any]) -> None:
    """Put the source's in the places of the cropped ones, in the form that those have."""
    for key, name in _MAP_FIELDS.items():
        if key in whole and name in result:
            ((field, cropped),) = result.get(name).items()
            maps = {field: _like(cropped, whole[key][None])}
            result.set_data({name: PixelData(metainfo=result.get(name).metainfo, **maps)})
    columns = {field: whole[key] for key, field in _INSTANCE_FIELDS.items() if key in whole}
    if not columns:
        return
    ignored = whole.get('gt_ignore_flags', np.zeros(max(map(len, columns.values()))))
    for name, flag in (('gt_instances', 0), ('ignored_instances', 1)):
        if (cropped := result.get(name)) is not None:
            rows, fields = (ignored == flag).nonzero()[0], filter(cropped.__contains__, columns)
            values = {field: _like(cropped[field], columns[field][rows]) for field in fields}
            result.set_data({name: InstanceData(metainfo=cropped.metainfo, **values)})


def _like(packed: Any, loaded: Any) -> Any:
    """An annotation as it was loaded, in the class and on the device of its packed form."""
    if torch.is_tensor(packed):
        return torch.as_tensor(getattr(loaded, 'tensor', loaded)).to(packed, copy=True)
    if hasattr(packed, 'tensor'):
        return loaded.to(packed.device)
    return loaded.dense() if hasattr(loaded, 'dense') else loaded


def _clearing_outside(merge: Callable) -> Callable:
    """Test-time views are merged by their logits, which cannot say that a pixel has no class."""

    @functools.wraps(merge)
    def merge_preds(self: BaseTTAModel, data_samples_list: Any) -> Any:
        merged = merge(self, data_samples_list)
        for row, views in enumerate(data_samples_list):
            if all(hasattr(one, 'crop_background') and 'pred_sem_seg' in one for one in views):
                labels = merged[row].pred_sem_seg.data
                outside = torch.ones_like(labels, dtype=torch.bool)
                for left, top, right, bottom in (one.source_crop for one in views):
                    outside[..., top:bottom, left:right] = False
                labels.masked_fill_(outside, views[0].crop_background)
        return merged

    return merge_preds
