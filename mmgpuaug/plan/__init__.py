"""Plain data: the images of a batch, the Plan, and its random key. Needs NumPy and torch alone."""

from .geometry import Border, Interp, Paste, Pick, Resample, Warp
from .images import Images
from .pixel import Pixel
from .plan import Plan
from .planning import Planning
from .randomness import Key, global_seed
from .shortcut import Shortcut
from .sources import Jpeg, Sources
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
    Widen,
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
    'Fill',
    'Filter',
    'Finish',
    'Images',
    'Interp',
    'Jpeg',
    'Key',
    'Masked',
    'Mix',
    'Narrow',
    'Paste',
    'Pick',
    'Pixel',
    'Plan',
    'Planning',
    'Resample',
    'Rescale',
    'Shortcut',
    'Sources',
    'Stage',
    'Tint',
    'Warp',
    'Widen',
    'global_seed',
]
