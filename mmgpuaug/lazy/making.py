"""Makes the pixels of lazy images: plans them, reads what the plan needs, and runs it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..errors import UnlikeImagesError
from ..files import Layout, Loaded
from ..kernels import Execution, host_buffer, upload
from ..kernels.cpu.geometry import by_rows
from ..plan import Images, Plan, Sources
from .bases import Canvas, Resident, Root, Source
from .filling import keep_crops
from .merging import merge
from .pieces import cut_out, trimmed, with_pieces
from .reading import Reading, ReadOptions, cache_levels
from .run import NewKernels, current_run, host_kernels

if TYPE_CHECKING:
    from .image import LazyImage

# A piece of a canvas whose source has more bytes is shrunk before it travels. YOLOX's image has
# five pieces, and RTMDet's shows about as many, so together they stay under 8 MB.
HEAVY_BYTES = 1_500_000


class Planned:
    """Lazy images as plans over their distinct roots.

    No pixel is touched yet, but for the heavy pieces of canvases, which are shrunk one by one.

    Args:
        columns: Lists of images, each of which gets a plan. Test-time views give several.

    Attributes:
        columns: The same images, as they are planned.
        reading: How the roots are read, if all are Sources.
    """

    def __init__(self, columns: Sequence[Sequence[LazyImage]], read: ReadOptions) -> None:
        self.columns = columns = [_lightened(images, read) for images in columns]
        found = (root for images in columns for image in images for root in image.roots())
        self.roots: list[Root] = list(dict.fromkeys(found))
        self.reading: Reading | None = None
        sources = [root for root in self.roots if isinstance(root, Source)]
        if len(sources) < len(self.roots):
            self._require_alike(sources)
            self.plans = [merge(images, self.roots) for images in columns]
            return
        loaded, alone = [source.loaded for source in sources], len(columns) == 1
        sizes = Layout(loaded).sizes
        # Files that the device has taken over leave the workers no pixels to keep.
        caching = read.cache is not None and not read.device_kinds
        files = np.array([caching and source.is_cacheable for source in sources])
        cached = np.where(files, 0, -1)

        def keep_after(fixed: Plan) -> None:
            cached[files] = cache_levels(sizes, fixed, read)[files]
            fixed.sealed = max(int(cached.max()), 0)

        on_fixed = keep_after if alone and files.any() else None
        self.plans = [merge(images, self.roots, on_fixed) for images in columns]
        self.reading = Reading(loaded, self.plans[0] if alone else None, read, cached)

    def sources(self, device: torch.device, buffer: Callable = host_buffer) -> Sources:
        """Read the roots into a ``buffer``. If kernels have made some, all come to ``device``."""
        if self.reading is not None:
            return _written(self.reading, self.roots, buffer)
        on_host = [root for root in self.roots if isinstance(root, Source)]
        places = {root: (root.images, root.row) for root in self.roots if type(root) is Resident}
        if on_host:
            read = _written(Layout([one.loaded for one in on_host]), on_host, buffer).images
            places.update({source: (read, row) for row, source in enumerate(on_host)})  # type: ignore[misc]
        return Sources.held(_joined([places[root] for root in self.roots], device))  # type: ignore[index]

    def _require_alike(self, sources: list[Source]) -> None:
        floats = any(getattr(one.loaded.image, 'to_float', False) for one in sources)
        pixels = list(dict.fromkeys(root.pixel for root in self.roots))
        if len(pixels) > 1 or floats:
            raise UnlikeImagesError(f'it has {" and ".join(map(str, pixels[:2]))}')


def _lightened(images: Sequence[LazyImage], read: ReadOptions) -> list[LazyImage]:
    """The same images, of whose sources as little as can be must be read and sent.

    ``Reading`` sees to that where each source has a row of its own, which canvases do not allow.
    """
    if not (read.windows and any(type(image.base) is Canvas for image in images)):
        return list(images)

    def lighten(piece: LazyImage) -> LazyImage:
        piece = cut_out(piece)
        return shrunk(piece) if read.resamples else piece

    return [with_pieces(trimmed(image), lighten) for image in images]


def is_heavy(source: Source) -> bool:
    """Whether it would be too much to send, as one of several for an image."""
    file = source.loaded.image
    if source.read.device_kinds is True and getattr(file, 'header', None):
        return len(file.data) > HEAVY_BYTES
    return math.prod(source.size) * source.pixel.nbytes > HEAVY_BYTES


def shrunk(piece: LazyImage) -> LazyImage:
    """The same image. If its source is heavy, it is made here as far as its smallest size."""
    if not (isinstance(piece.base, Source) and is_heavy(piece.base)):
        return piece
    areas = list(map(math.prod, piece.sizes()))
    count = areas.index(min(areas))
    return made_through(piece, count) if count else piece


def made_through(image: LazyImage, count: int) -> LazyImage:
    """The same image, from an array of its own that its first ``count`` ops make on the host."""
    made = executed([image.after(count)], host_kernels).result()
    (view,) = made.arrays()
    loaded = Loaded(by_rows(view, np.empty(view.shape, view.dtype)), made.pixel.masks)
    return image.but(base=Source(loaded, _read_of(image)), ops=image.ops[count:])


def _read_of(image: LazyImage) -> ReadOptions:
    """How the loader that it comes from reads files."""
    first = image.roots()[0]
    return first.read if isinstance(first, Source) else ReadOptions()


def _written(layout: Layout, roots: Sequence[Root], buffer: Callable) -> Sources:
    return layout.write(
        buffer(layout.nbytes), lambda row, error: current_run().fail(roots[row], error)
    )


def _joined(places: Sequence[tuple[Images, int]], device: torch.device) -> Images:
    """Rows of several batches of one kind, as one batch."""
    batches = list({id(images): images for images, _ in places}.values())
    firsts = np.cumsum([0, *map(len, batches)]).tolist()
    first_of = {id(images): first for images, first in zip(batches, firsts, strict=False)}
    buffers = [upload(images.data, device) for images in batches]
    starts = np.cumsum([0, *map(len, buffers)])
    whole = Images(
        buffers[0] if len(buffers) == 1 else torch.cat(buffers),
        np.concatenate([one.offsets + start for one, start in zip(batches, starts, strict=False)]),
        np.concatenate([one.sizes for one in batches]),
        np.concatenate([one.strides for one in batches]),
        batches[0].pixel,
    )
    return whole.take(np.array([first_of[id(images)] + row for images, row in places]))


def executed(images: Sequence[LazyImage], new_kernels: NewKernels, deep: bool = False) -> Execution:
    """Queue all the work of ``images``. Any files among their roots are decoded on the host."""
    read = _read_of(images[0])
    planned = Planned([images], replace(read, device_kinds=False) if read.device_kinds else read)
    (plan,) = planned.plans
    kernels = new_kernels(deep or plan.is_deep)
    sources = planned.sources(kernels.device)
    start = replace(sources.images, data=upload(sources.data, kernels.device))
    return Execution(kernels, start, shortcut=sources.shortcut).follow(plan)


@torch.no_grad()
def rendered(image: LazyImage) -> np.ndarray:
    """One image as a new H x W x C array. It is made where its root lies."""
    start, root = time.perf_counter(), image.roots()[0]
    keep_crops([image], current_run())
    new_kernels = root.new_kernels if isinstance(root, Resident) else host_kernels
    execution = executed([image], new_kernels)
    if execution.kernels.device.type == 'cpu':
        view = execution.result().arrays()[0]
    else:
        view = execution.result().tensor(0).cpu().numpy()
    pixels = by_rows(view, np.empty(view.shape, view.dtype))
    current_run().note_made(time.perf_counter() - start)
    return pixels


def made_here(images: Sequence[LazyImage]) -> list[LazyImage]:
    """The same images, with their ops run on the host now."""
    made = executed(images, host_kernels).result()
    return [
        image.on(Source(Loaded(array, made.pixel.masks)))
        for image, array in zip(images, made.arrays(), strict=True)
    ]
