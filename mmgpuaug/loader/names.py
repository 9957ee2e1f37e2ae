"""A loader is named by its place in the config.

``val_dataloader`` is ``'val'``. Where that key holds several loaders, for a loop of the user's,
they are ``'val.day'`` and ``'val.night'``, or ``'val.0'`` and ``'val.1'``.
"""

from __future__ import annotations

PHASES = ('train', 'val', 'test')


def phase_of(name: str) -> str:
    return name.partition('.')[0]


def key_of(name: str) -> str:
    """The loader's key in the config, as ``--cfg-options`` takes it."""
    phase, dot, inner = name.partition('.')
    return f'{phase}_dataloader{dot}{inner}'
