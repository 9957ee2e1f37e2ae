"""Fills the image cache from the training process, for samples that have waited for a crop network.

Only there is a box known in the first epoch. In the second, a worker knows it too, and looks for
the file's image after that crop. So the crop is kept now, under the key that the worker will use,
and the file is not decoded a second time.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..files import EncodedImage, Loaded
from ..kernels import Execution
from ..kernels.cpu import CpuKernels
from ..plan import Images, Plan
from .bases import Op, Resident, Shared, Source
from .merging import merge
from .reading import ReadOptions, cache_levels, pixels_key
from .run import Run, host_kernels

if TYPE_CHECKING:
    from .image import LazyImage

_BEGINNINGS = 'beginnings'  # their key in Run.shared, which travels with paused samples


class Beginning(NamedTuple):
    """The way of a paused image so far. With the ops that follow, it gives the worker's key.

    Attributes:
        file: All that a plan needs of the file, without its bytes.
        scales: Whether the ops compute pixels, which only the ``cpu`` kernels do as a worker does.
    """

    file: EncodedImage
    ops: tuple[Op, ...]
    scales: bool


def note_beginning(image: LazyImage, run: Run) -> None:
    """In a worker, for an image that is about to pause for a box that later epochs will know."""
    source = image.base
    if not (isinstance(source, Source) and source.is_cacheable) or image.random:
        return
    plan, file = merge([image], [source]), source.loaded.image
    assert isinstance(file, EncodedImage)
    stages = plan.leading_resamples()
    if len(stages) == len(plan.stages) and not file.to_float:  # else it is kept before the crop
        outline = EncodedImage(b'', file.path, file.decoder, shape=file.shape, dtype=file.dtype)
        outline.digest = file.digest
        scales = any((stage.scaled != stage.length).any() for stage in stages)
        beginnings = run.shared.setdefault(_BEGINNINGS, {})
        beginnings[file.digest, image.origin().history] = Beginning(outline, image.ops, scales)


def keep_out(image: LazyImage) -> None:
    """Keep a paused image out of the cache, since later epochs will ask for what is made of it."""
    for root in image.roots():
        if isinstance(root, Source):
            root.read = replace(root.read, cache=None)


def keep_crops(images: Iterable[LazyImage], run: Run) -> None:
    """In the training process, for images that are about to be made: keep what a worker would."""
    beginnings = run.shared.get(_BEGINNINGS, {})
    for image in images if beginnings else ():
        while isinstance(image.base, Shared):
            image = image.base.image
        if isinstance(root := image.base, Resident):
            beginning = beginnings.get((root.known_as.file, root.known_as.history))
            if beginning and (not beginning.scales or type(root.new_kernels(False)) is CpuKernels):
                _keep(image, root, beginning, run.read)


def _keep(image: LazyImage, root: Resident, beginning: Beginning, read: ReadOptions) -> None:
    fixed = tuple(op for op in image.ops if not op.position[0])
    source, cache = Source(Loaded(beginning.file)), read.cache
    whole_way = merge([image.but(base=source, ops=beginning.ops + fixed)], [source])
    (level,) = cache_levels(np.array([source.size]), whole_way, read).tolist()
    stages = whole_way.leading_resamples()[:level]
    size = stages[-1].size[0] if stages else source.size
    key = pixels_key(beginning.file, size, b''.join(stage.signatures()[0] for stage in stages))
    if cache is None or key in cache or not cache.has_room(int(np.prod(size)) * root.pixel.nbytes):
        return
    if level:
        cache.put(key, _resampled(root, merge([image.but(ops=fixed)], [root])))
    elif not beginning.ops:  # the image is kept as it was decoded, which is how it has come here
        cache.put(key, root.images.tensor(root.row).cpu().numpy())


def _resampled(root: Resident, plan: Plan) -> np.ndarray:
    """The image after the plan's first resamples. Only their window comes back from the device."""
    first, *rest = plan.leading_resamples()
    corner, size = first.window()
    (top, left), (height, width) = corner[0].tolist(), size[0].tolist()
    window = root.images.tensor(root.row)[top : top + height, left : left + width].cpu().numpy()
    execution = Execution(host_kernels(False), Images.over(window))
    return execution.run([first.within(corner), *rest]).result().arrays()[0]
