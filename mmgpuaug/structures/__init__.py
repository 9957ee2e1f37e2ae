"""Plain data: the packed batch and the Plan. Needs NumPy and torch alone."""

from .images import Images
from .packed import PackedBatch, Plane
from .plan import Plan
from .stages import (
    PALETTE_SIZE,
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
    'Border',
    'Call',
    'Colour',
    'ColourKind',
    'Fill',
    'Filter',
    'Finish',
    'Images',
    'Interp',
    'Mix',
    'Narrow',
    'PackedBatch',
    'Plan',
    'Plane',
    'Resample',
    'Stage',
    'Warp',
]
