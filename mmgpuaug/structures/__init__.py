"""Plain data: the images of a batch, the Plan, and its random key. Needs NumPy and torch alone."""

from .geometry import Border, Interp, Paste, Pick, Resample, Warp
from .images import Images
from .pixel import Pixel
from .plan import Plan, Views
from .planning import Note, Planning
from .randomness import Key, Stream, global_seed
from .shortcut import Shortcut
from .sources import Facts, Jpeg, Layers, Plane, Sources
from .stage import Stage
from .stages import (
    PALETTE_SIZE,
    Attach,
    Blank,
    Call,
    Clahe,
    Colour,
    ColourKind,
    Fill,
    Filter,
    Finish,
    Masked,
    Mix,
    Narrow,
    Rescale,
    Tint,
)

__all__ = [
    'PALETTE_SIZE',
    'Attach',
    'Blank',
    'Border',
    'Call',
    'Clahe',
    'Colour',
    'ColourKind',
    'Facts',
    'Fill',
    'Filter',
    'Finish',
    'Images',
    'Interp',
    'Jpeg',
    'Key',
    'Layers',
    'Masked',
    'Mix',
    'Narrow',
    'Note',
    'Paste',
    'Pick',
    'Pixel',
    'Plan',
    'Plane',
    'Planning',
    'Resample',
    'Rescale',
    'Shortcut',
    'Sources',
    'Stage',
    'Stream',
    'Tint',
    'Views',
    'Warp',
    'global_seed',
]
