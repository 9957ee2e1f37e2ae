"""Lazy images in a step's own cache of samples, which takes no more memory than in stock.

Stock keeps each image as an array. A lazy image holds its sources, which may be far larger than it,
and those of a mosaic are several.
"""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Mapping
from typing import Any

from ..files import BadFileError, EncodedImage, Loaded
from ..files.opening import UnreadImage
from .bases import Resident, Source
from .image import LazyImage
from .making import is_heavy, made_through, shrunk
from .pieces import trimmed, with_pieces
from .reading import decoded
from .run import current_run
from .values import LazyDict, peek

_LIKELY_COMPRESSION = 8  # of a photograph's JPEG
# A source that several caches hold counts for the one that kept it first, until that lets go of it.
_first_keepers: weakref.WeakValueDictionary[Source, Kept] = weakref.WeakValueDictionary()


class Kept(LazyDict):
    """A sample in such a cache. Stock's own code can read it too.

    Attributes:
        smaller: The image at the size at which the step will use it, if that is made already.
        sources: The bytes of each source that it holds.
        nbytes, excess: Those of stock's array, and by how many its sources exceed that.
    """

    smaller: LazyImage | None
    sources: dict[Source, int]
    nbytes: int
    excess: int

    @classmethod
    def of(cls, image: LazyImage, wanted: LazyImage, fields: Mapping[str, Any]) -> Kept:
        """It holds no earlier batch, and no file that may turn out to be bad.

        Args:
            wanted: The image after the op that the step will start with, each time that it uses it.
        """
        kept, source = cls(fields), image.base
        if any(isinstance(root, Resident) for root in image.roots()):
            kept._hold(LazyImage.of(image.array()))
        elif isinstance(source, Source) and _file_will_do(source, image, wanted):
            file: Any = copy.copy(source.loaded.image)
            vars(file).pop('pixels', None)
            kept._hold(image.but(base=Source(Loaded(file), source.read)), shrunk(wanted))
        else:
            image = with_pieces(trimmed(image), shrunk).but()
            for root in image.roots():
                _decode_once(root)  # type: ignore[arg-type]
            kept._hold(image)
        return kept

    def _hold(self, image: LazyImage, smaller: LazyImage | None = None) -> None:
        roots: list = image.roots() + (smaller.roots() if smaller else [])
        self['img'], self.smaller, self.nbytes = image, smaller, _bytes_of(image)
        self.sources = {source: _bytes_held(source) for source in roots}
        self.excess = sum(self.sources.values()) - self.nbytes
        for source in roots:
            _first_keepers.setdefault(source, self)


def bound_memory(cache: list[dict]) -> None:
    """While the cache holds more than stock's would, make the image that holds the most."""
    if sum(getattr(one, 'excess', 0) for one in cache) <= 0:  # even if it shared no source
        return
    places = {id(one): place for place, one in enumerate(cache) if isinstance(one, Kept)}
    samples: list[Any] = [cache[place] for place in places.values()]
    own = {
        source: size
        for one in samples
        for source, size in one.sources.items()
        if id(_first_keepers.get(source, one)) in places
    }
    if sum(own.values()) <= sum(one.nbytes for one in samples):
        return
    most = max(samples, key=lambda one: sum(own.get(s, 0) for s in one.sources) - one.nbytes)
    image, lighter = peek(most, 'img'), Kept(dict.items(most))
    is_lazy = type(image) is LazyImage  # unless somebody has read it
    lighter._hold(made_through(image, len(image.ops)) if is_lazy else LazyImage.of(image))
    cache[places[id(most)]] = lighter
    bound_memory(cache)


def _file_will_do(source: Source, image: LazyImage, wanted: LazyImage) -> bool:
    """Whether to keep a large image as its file, which is then decoded only if stock reads it."""
    file, saved = source.loaded.image, _bytes_of(image) - _bytes_of(wanted)
    shrinks = is_heavy(source) and _bytes_of(wanted) < _bytes_of(source)
    return isinstance(file, EncodedImage) and shrinks and _bytes_held(source) <= saved


def _decode_once(source: Source) -> None:
    """A device that decodes is quicker than sending pixels, if a bad file ends the run anyway."""
    file, read = source.loaded.image, source.read
    if not isinstance(file, EncodedImage):
        return
    try:
        if file.skippable or not (read.device_kinds and read.device_takes(file.header)):
            source.loaded = Loaded(decoded(file, read))
    except BadFileError as error:
        current_run().fail(source, error)


def _bytes_of(image: LazyImage | Source) -> int:
    return math.prod(image.size) * image.pixel.nbytes


def _bytes_held(source: Source) -> int:
    image = source.loaded.image
    if isinstance(image, UnreadImage):  # to know more, it would have to be fetched
        return _bytes_of(source) // _LIKELY_COMPRESSION
    return len(image.data) if isinstance(image, EncodedImage) else image.nbytes
