"""Runs the user's dataset in a child process, so that looking at it leaves no trace in this one."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from ..compat import workers
from ..errors import CudaInWorkerError

T = TypeVar('T')
PATIENCE = 60.0  # seconds; a step may load a network, or a backend connect, when it is first used


class ChildFailed(Exception):
    """The work raised, or its process hung or died. The message is one line that says which."""


class Child(Generic[T]):
    """Starts ``work`` in a process that counts as a dataloader worker of ``dataset``.

    Use it in a ``with`` block, whose end ends the process.

    Args:
        context: That of ``multiprocessing`` which starts it.
    """

    def __init__(self, work: Callable[[], T], dataset: Any, context: Any) -> None:
        self._answers, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(work, dataset, theirs), daemon=True)
        with theirs:
            self._process.start()
        self._deadline = time.monotonic() + PATIENCE

    def __enter__(self) -> Child[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self._answers.close()
        self._process.kill()
        self._process.join(timeout=5)  # one that waits for a lost network disk cannot die

    def result(self) -> T:
        """What the work returns. Raises ChildFailed, or the work's own CudaInWorkerError."""
        if not self._answers.poll(max(self._deadline - time.monotonic(), 0)):
            raise ChildFailed(f'loading a few samples did not end in {PATIENCE:g} s')
        try:
            answer = pickle.loads(self._answers.recv_bytes())
        except (EOFError, OSError):
            self._process.join(timeout=5)
            code = self._process.exitcode
            raise ChildFailed(f'the process that loaded samples died, with code {code}') from None
        if isinstance(answer, ChildFailed | CudaInWorkerError):
            raise answer
        return answer


def _serve(work: Callable[[], Any], dataset: Any, answers: Connection) -> None:
    gc.freeze()  # a collection would copy the parent's pages, and finalise the parent's garbage
    orphaned = threading.Timer(2 * PATIENCE, os._exit, [1])
    orphaned.daemon = True
    orphaned.start()
    try:
        _let_go_of_inherited_files()
        workers.become_a_worker(dataset)
        answer = pickle.dumps(work())
    except CudaInWorkerError as error:
        answer = pickle.dumps(error)
    except BaseException as error:  # the user's own may be of a class that cannot be pickled
        first_line = str(error).strip().partition('\n')[0]
        answer = pickle.dumps(ChildFailed(f'{type(error).__name__}: {first_line}'))
    answers.send_bytes(answer)


def _let_go_of_inherited_files() -> None:
    """A forked child shares each open file's position, and each connection, with its parent.

    So here a file is opened anew, a connection is closed, and what goes to a log or to the
    terminal is lost.
    """
    if sys.platform != 'linux':
        return
    import fcntl

    inherited = [int(name) for name in os.listdir('/proc/self/fd')]
    nowhere, (closed, peer) = os.open(os.devnull, os.O_RDWR), socket.socketpair()
    peer.close()
    for descriptor in inherited:
        with contextlib.suppress(OSError):  # the listing's own descriptor has gone
            kind, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor <= 2 or (stat.S_ISREG(kind) and flags & os.O_ACCMODE == os.O_WRONLY):
                os.dup2(nowhere, descriptor)
            elif stat.S_ISSOCK(kind):
                os.dup2(closed.fileno(), descriptor, inheritable=False)
            elif stat.S_ISREG(kind):
                own = os.open(f'/proc/self/fd/{descriptor}', flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)
