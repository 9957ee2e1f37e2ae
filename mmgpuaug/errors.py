"""The error for faults that the user can mend."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """A fault in a config, file or sample. The message says where it is and what to change."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; or nothing."""
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f' Did you mean {close[0]!r}?' if close else ''


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    """Refuse ``value`` for the option ``key`` unless it is one of ``choices``."""
    allowed = list(choices)
    if value not in allowed:
        raise UsageError(f'{key}={value!r} is not valid. Use one of {allowed}.')


def describe(sample: Any) -> str:
    """Names a results dict or a data sample in a message."""
    path, index = sample.get('img_path'), sample.get('sample_idx')
    name = 'a sample' if index is None else f'sample {index}'
    return f'{name} ({path})' if path else name
