"""Runs the parts of the report, each in a process of its own and with a time limit."""

from __future__ import annotations

import contextlib
import enum
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MISSING_STATUS = 77  # a part exits with it if this machine lacks what it needs
GRACE = 4  # seconds in which an interrupted part may sum up, as pytest does


class Verdict(enum.Enum):
    PASSED = 'passed'
    MISSING = 'left out'
    FAILED = 'FAILED'
    TIMED_OUT = 'STOPPED at its time limit'


@dataclass(frozen=True)
class Part:
    """A command, and the variables that are added to its environment."""

    title: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    title: str
    verdict: Verdict
    output: str
    seconds: float = 0

    @property
    def is_fault(self) -> bool:
        return self.verdict in (Verdict.FAILED, Verdict.TIMED_OUT)


def run_together(parts: Sequence[Part], limit: float) -> list[Outcome]:
    """Start all the parts at once, and end those that still run after ``limit`` seconds."""
    with contextlib.ExitStack() as stack:
        deadline = time.monotonic() + limit
        running = [_Running(part, stack) for part in parts]
        _wait(running, deadline)
        late = [one for one in running if not one.has_ended()]
        for one in late:
            one.send(signal.SIGINT)
        _wait(late, time.monotonic() + GRACE)
        return [one.outcome(timed_out=one in late) for one in running]


def _wait(running: Sequence[_Running], deadline: float) -> None:
    # The list makes each part look, so that each notes its own end.
    while False in [one.has_ended() for one in running] and time.monotonic() < deadline:
        time.sleep(0.1)


class _Running:
    """A part's process. It has a process group of its own, so that its workers end with it."""

    def __init__(self, part: Part, stack: contextlib.ExitStack) -> None:
        self._part, self._start = part, time.monotonic()
        self._seconds: float | None = None
        self._output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
        own = dict(PYTHONPATH=path, PYTHONUNBUFFERED='1', PYTHONFAULTHANDLER='1')
        self._process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env={**os.environ, **own, **part.variables},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(self._end)

    def has_ended(self) -> bool:
        if self._seconds is None and self._process.poll() is not None:
            self._seconds = time.monotonic() - self._start
        return self._seconds is not None

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def outcome(self, timed_out: bool) -> Outcome:
        self._output.seek(0)
        output, status = self._output.read().decode(errors='replace'), self._process.returncode
        verdict = {0: Verdict.PASSED, MISSING_STATUS: Verdict.MISSING}.get(status, Verdict.FAILED)
        if timed_out:
            verdict = Verdict.TIMED_OUT
        elif status < 0:
            output += f'\nThe process was ended by {signal.Signals(-status).name}.'
        seconds = self._seconds or time.monotonic() - self._start
        return Outcome(self._part.title, verdict, output, seconds)

    def _end(self) -> None:
        self.send(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may hang inside the driver
            self._process.wait(1)
