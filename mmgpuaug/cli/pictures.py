"""Contact sheets of images with their masks, boxes, keypoints and labels."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patches import Rectangle
from mmengine.model import ImgDataPreprocessor

from ..compat import openmmlab
from ..errors import UsageError, printable
from ..lazy import LazyImage
from ..lazy.run import NewKernels
from ..networks import ModelCrop, ViewingStep
from ..networks.segmenting import Segmenting
from ..verification.differences import normalisation
from ..verification.snapshots import Snapshot

_LONGEST_SIDE = 480  # of a cell's bitmap
_TARGET_AXES = dict(gt_seg_map=2, gt_masks=3, gt_bboxes=2, gt_keypoints=3)


@dataclass
class Cell:
    """An H x W x C image, RGB or grey, and the targets to draw over it."""

    title: str
    image: np.ndarray
    caption: str = ''
    targets: dict[str, np.ndarray] = field(default_factory=dict)


def _on_host(sample: Any) -> dict[str, np.ndarray]:
    """Those of its targets that have a shape that can be drawn."""
    found = {key: sample.get(key) for key in _TARGET_AXES}
    return {
        key: value.cpu().numpy() if isinstance(value, torch.Tensor) else value
        for key, value in found.items()
        if getattr(value, 'ndim', None) == _TARGET_AXES[key]
        and (key != 'gt_bboxes' or value.shape[1] == 4)
    }


def image_cell(
    title: str, values: np.ndarray, is_rgb: bool, is_bytes: bool, masks: int = 0
) -> Cell:
    """An image of any kind: its first three channels, or its first, with its last mask over it.

    One that is not bytes is shown from its least to its greatest value, which the caption gives.
    """
    channels, caption = values.shape[2] - masks, ''
    image = values[..., : 3 if channels >= 3 else 1][..., :: 1 if is_rgb else -1]
    if not is_bytes:
        finite = image[np.isfinite(image)]
        least, most = (finite.min(), finite.max()) if finite.size else (0, 0)
        image, caption = (image - least) * (255 / (most - least or 1)), f'{least:.5g} to {most:.5g}'
    targets = {'mask': values[..., -1] > 127} if masks else {}
    return Cell(title, np.nan_to_num(image).round().clip(0, 255).astype('u1'), caption, targets)


def step_cell(title: str, snapshot: Snapshot) -> Cell:
    """A sample after one of its steps."""
    image, fields = snapshot.image, snapshot.fields
    assert image is not None
    name = Path(fields.get('img_path', '')).name if title == 'source' else ''
    name = printable(name if len(name) <= 24 else f'{name[:12]}…{name[-11:]}')
    is_bytes, values = image.dtype == np.uint8, image.astype(np.float32)
    cell = image_cell(title, values, bool(snapshot.pillow), is_bytes, snapshot.masks)
    cell.caption = f'{name}\n{image.shape[1]} x {image.shape[0]}\n{cell.caption}'.strip()
    cell.targets.update(_on_host(fields))
    return cell


def network_cell(step: ViewingStep, before: Snapshot, new_kernels: NewKernels) -> Cell:
    """The image before ``step``, with its network's mask, and the window if it is a crop."""
    assert before.image is not None
    cell, image = step_cell('network', before), LazyImage.of(before.image.copy(), before.masks)
    with torch.no_grad():
        (found,) = step.predict([image], new_kernels)
    cell.caption, cell.targets = '', {'mask': found != 0} if isinstance(step, Segmenting) else {}
    if isinstance(step, ModelCrop):
        sizes = np.array([image.size])
        corner, size = step.windows(step.pixel_boxes([found], sizes), sizes)
        cell.targets['gt_bboxes'] = np.hstack([corner[:, ::-1], (corner + size)[:, ::-1]])
    return cell


def model_input(
    title: str,
    pixels: torch.Tensor,
    sample: Any,
    preprocessor: Any,
    classes: Sequence[str],
    view: int | None = None,
    before: Snapshot | None = None,
) -> Cell:
    """One normalised C x H x W input, with the normalisation undone, and its labels.

    Args:
        before: What the steps have left, if that is known.
    """
    mean, std = normalisation(preprocessor, view)
    values = (pixels.float().cpu().numpy() * std + mean).transpose(1, 2, 0)
    masks = before.masks if before else 0
    if isinstance(preprocessor, ImgDataPreprocessor):
        is_rgb = openmmlab.converts_channels(preprocessor)
    else:
        asked = (getattr(preprocessor, name, False) for name in ('to_rgb', 'channel_conversion'))
        is_rgb = any(asked) and len(pixels) == 3
    was_bytes = before is not None and getattr(before.image, 'dtype', None) == np.uint8
    is_bytes = values.min() > -1 and 2 * (not was_bytes) <= values.max() < 256
    cell = image_cell(title, values, is_rgb, is_bytes, masks)
    if not view and getattr(sample.get('mask'), 'ndim', 0) == 2:  # the patches that it hides
        cell.targets['mask'] = sample.mask.cpu().numpy() != 0

    name = functools.partial(_class_name, classes=classes)
    lines = [name(label) for label in sample.gt_label.tolist()] if 'gt_label' in sample else []
    if 'gt_score' in sample:
        scores, labels = sample.gt_score.topk(min(3, len(sample.gt_score)))
        pairs = zip(scores.tolist(), labels.tolist(), strict=True)
        lines = [f'{score:.2f} {name(label)}' for score, label in pairs if score > 0]
    cell.caption = '\n'.join([*lines, cell.caption]).strip()
    cell.targets.update(_on_host(sample) if view is None else {})  # targets follow no view
    return cell


def add_annotations(cell: Cell, sample: Any, classes: Sequence[str], at_source_size: bool) -> None:
    """Draw an mmseg or mmdet sample's map, masks and boxes over its model input.

    Args:
        at_source_size: Whether they were loaded after the resize, as they are for validation.
    """
    zoom = np.array(sample.get('scale_factor', (1, 1)) if at_source_size else (1, 1))[:2]

    def zoomed(labels: Any) -> np.ndarray:
        labels = torch.as_tensor(labels).cpu().numpy().astype(np.float32)
        size = np.rint(labels.shape[::-1] * zoom).astype(int).tolist()
        labels, (height, width) = cv2.resize(labels, size, interpolation=0), cell.image.shape[:2]
        return np.pad(labels, [(0, height), (0, width)])[:height, :width]

    if (maps := sample.get('gt_sem_seg')) is not None:
        cell.targets['gt_seg_map'] = zoomed(maps.values()[0][0])
    instances: Any = sample.get('gt_instances') or {}
    if 'masks' in instances:
        cell.targets['gt_masks'] = np.array(list(map(zoomed, instances.masks.to_ndarray())))
    if 'bboxes' in instances and instances.bboxes.shape[1] == 4:
        boxes = getattr(instances.bboxes, 'tensor', instances.bboxes)
        cell.targets['gt_bboxes'] = boxes.cpu().numpy() * np.tile(zoom, 2)
    if 'labels' in instances:
        common = Counter[int](instances.labels.tolist()).most_common(3)
        cell.caption = '\n'.join(
            f'{count} {_class_name(label, classes)}' for label, count in common
        )


def _class_name(label: int, classes: Sequence[str]) -> str:
    return printable(str(classes[label])[:22]) if 0 <= label < len(classes) else f'class {label}'


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in ('.png', '.jpg', '.jpeg', '.pdf', '.svg'):
        raise UsageError(f'{path} must end in .png, .jpg, .pdf or .svg.')


def contact_sheet(rows: Sequence[Sequence[Cell]], path: Path) -> None:
    check_ending(path)
    columns, above = max(map(len, rows)), None
    figure = Figure((2 * columns, 2.2 * len(rows)), layout='constrained')
    for row, line in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        titles = [cell.title for cell in row]  # they differ where datasets have their own steps
        for cell, axes in zip(row, line, strict=False):
            _draw(cell, axes)
            axes.title.set(**_as_text('' if titles == above else cell.title), fontsize=10)
        for axes in line[len(row) :]:
            axes.set_visible(False)
        above = titles
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw(cell: Cell, axes: Any) -> None:
    height, width = cell.image.shape[:2]
    shrink = min(_LONGEST_SIDE / max(height, width), 1)
    size = (max(round(width * shrink), 1), max(round(height * shrink), 1))
    extent, targets = (0, width, height, 0), cell.targets
    small = cv2.resize(cell.image, size, interpolation=cv2.INTER_AREA)
    axes.imshow(small, extent=extent, cmap='gray', vmin=0, vmax=255)
    # A network's mask spans the image. A target's may go on into the batch's padding.
    maps = [targets['mask']] if 'mask' in targets else []
    maps += [targets['gt_seg_map'][:height, :width]] if 'gt_seg_map' in targets else []
    maps += [(k + 1) * (m[:height, :width] > 0) for k, m in enumerate(targets.get('gt_masks', ()))]
    for labels in maps:
        labels = cv2.resize(labels.astype(np.float32), size, interpolation=cv2.INTER_NEAREST)
        colours = colormaps['Set2']((labels.astype(int) - 1) % 7)
        colours[labels == 255, :3] = 1  # the ignore value
        colours[..., 3] = 0.55 * (labels != 0)
        axes.imshow(colours, extent=extent)
    for x0, y0, x1, y1 in targets.get('gt_bboxes', ()):
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color='cyan'))
    points = targets.get('gt_keypoints', np.zeros((0, 3))).reshape(-1, 3)
    axes.scatter(*points[points[:, 2] > 0, :2].T, s=8, color='red')
    axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0))
    axes.xaxis.label.set(**_as_text(cell.caption), fontsize=8)


def _as_text(text: str) -> dict[str, Any]:
    """Properties that draw any text. A character that no installed font has is spelt out."""
    fonts = {character: _font_with(character) for character in set(text) - {'\n'}}
    shown = ''.join(c if fonts.get(c, True) else ascii(c)[1:-1] for c in text)
    families = [FontProperties().get_name(), *sorted(filter(None, fonts.values()))]
    return dict(text=shown, fontfamily=list(dict.fromkeys(families)), parse_math=False)


@functools.cache
def _font_with(character: str) -> str | None:
    """The name of a font that has it, the default one if possible."""
    upright = (font for font in fontManager.ttflist if font.style == 'normal')
    for name in [FontProperties().get_name(), *sorted({font.name for font in upright})]:
        # Last Resort has a box for everything, and TeX's fonts have their glyphs in wrong places.
        if not name.startswith(('Last Resort', 'cm')):
            with contextlib.suppress(RuntimeError, ValueError):  # such as an emoji font of bitmaps
                path = findfont(FontProperties(family=[name]), fallback_to_default=False)
                if get_font(path).get_char_index(ord(character)):
                    return name
    return None
