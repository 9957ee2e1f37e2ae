"""What the checks have found."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...errors import UsageError
from .. import plain_message


class Findings:
    def __init__(self) -> None:
        self.failures: list[str] = []
        self.advice: list[str] = []

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[None]:
        """Whatever goes wrong here would stop the run too."""
        print(f'\n== {title}')
        try:
            yield
        except Exception as error:
            kind = '' if isinstance(error, UsageError) else f'{type(error).__name__}: '
            self.fail(kind + plain_message(error))
            print('failed; see below')

    def fail(self, message: str) -> None:
        if message not in self.failures:
            self.failures.append(message)
