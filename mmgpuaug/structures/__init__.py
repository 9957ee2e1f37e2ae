"""Plain data: the images of a batch, the Plan, and its random key. Needs NumPy and torch alone."""

from .images import Images
from .plan import Plan
from .planning import Note, Planning
from .randomness import Key, Stream, global_seed
from .shortcut import Shortcut
from .sources import Facts, Jpeg, Layers, Plane, Sources
from .stages import (
    PALETTE_SIZE,
    Blank,
    Border,
    Call,
    Colour,
    ColourKind,
    Fill,
    Filter,
    Finish,
    Interp,
    Mix,
    Narrow,
    Resample,
    Stage,
    Warp,
)

__all__ = [
    'PALETTE_SIZE',
    'Blank',
    'Border',
    'Call',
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
    'Mix',
    'Narrow',
    'Note',
    'Plan',
    'Plane',
    'Planning',
    'Resample',
    'Shortcut',
    'Sources',
    'Stage',
    'Stream',
    'Warp',
    'global_seed',
]
