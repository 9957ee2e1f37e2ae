"""The errors for faults that the user can mend, and the words in them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class UsageError(ValueError):
    """A fault in a config, file or sample. The message says where it is and what to change."""


class TargetError(UsageError):
    """A mask, box or keypoint that cannot follow its image."""


class CudaInWorkerError(UsageError, RuntimeError, AssertionError):
    """CUDA could not start in a worker. Code that falls back to the CPU expects the other two."""


class UnlikeImagesError(Exception):
    """The images of a batch cannot share one Plan, for the reason given."""


class MissingImageError(UsageError, KeyError):
    """A step needs an image that is packed already. Stock's error there is a KeyError."""

    __str__ = UsageError.__str__


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; or nothing."""
    by_folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).casefold(), list(by_folded), n=1)
    return f' Did you mean {by_folded[close[0]]!r}?' if close else ''


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    """Refuse ``value`` for the option ``key`` unless it is one of ``choices``."""
    allowed = list(choices)
    if value not in allowed:
        raise UsageError(f'{key}={value!r} is not valid. Use one of {allowed}.')


def printable(text: object) -> str:
    """Text in which control characters, and bytes of a name that are not UTF-8, are spelt out."""
    text = str(text)
    return text if text.isprintable() else ''.join(map(_spelt_out, text))


def _spelt_out(character: str) -> str:
    if '\udc80' <= character <= '\udcff':  # how Python holds such a byte
        return f'\\x{ord(character) - 0xDC00:x}'
    return character if character.isprintable() else repr(character)[1:-1]


class VerificationError(RuntimeError):
    """A loader has not given stock's samples. The message is the whole report."""


def describe(sample: Any) -> str:
    """Names a results dict or a data sample in a message."""
    path, index = sample.get('img_path'), sample.get('sample_idx')
    name = 'a sample' if index is None else f'sample {index}'
    return f'{name} ({printable(path)})' if path else name


def type_name(step: Any) -> str:
    """The bare name of a config's type, of a function, or of an object's class."""
    kind = step.get('type') if isinstance(step, Mapping) else step
    if isinstance(kind, str):
        return kind.rpartition(':')[2].rpartition('.')[2]
    return getattr(kind, '__name__', type(kind).__name__)
