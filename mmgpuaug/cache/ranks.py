"""Gives the ranks of a node one memory, with no collective call.

The first rank to ask binds a Unix socket that is named after the run, and hands its files to the
others. The socket is an abstract one, so that it too is gone with its process. Any user may connect
to such a socket or take its name, so each side checks whose process is at the other end.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import threading
import time
import weakref

import xxhash

from .. import log
from ..files.shared import SharedFile
from .memory import Memory

_PEER = struct.Struct('iII')  # its process, user and group
_TRIES, _PAUSE, _ANSWER_SECONDS = 100, 0.02, 30
_named: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def memory_named(name: str, size: int) -> Memory | None:
    """The memory that this user's processes on this node share under ``name``."""
    # A process must have it only once: to close a second descriptor would drop the first's lock.
    memory = _named.get(name) or _meet(name, size)
    if memory is not None:
        _named[name] = memory
    return memory


def _meet(name: str, size: int) -> Memory | None:
    own = Memory.create(size)
    if own is None:
        return None
    address = f'\0mmgpuaug-{os.geteuid()}-{xxhash.xxh3_128_hexdigest(name.encode())}'
    problem: OSError | None = None
    for _ in range(_TRIES):
        with contextlib.suppress(OSError):  # another rank has the name
            _offer(own, address)
            return own
        try:
            return _ask(address)
        except ConnectionError as error:  # that rank is not listening yet, or no longer
            problem = error
            time.sleep(_PAUSE)
        except OSError as error:
            problem = error
            break
    log.warn_once(f"this rank cannot reach its node's image cache ({problem}), and keeps its own.")
    return own


def _offer(memory: Memory, address: str) -> None:
    """Hand out its files for as long as it lives."""
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen()
        on_failure.pop_all()
    _listeners.add(listener)
    files = [memory.records, memory.index]
    threading.Thread(target=_serve, args=(listener, files), daemon=True).start()
    weakref.finalize(memory, _stop, listener)


def _serve(listener: socket.socket, files: list[SharedFile]) -> None:
    with listener, contextlib.suppress(OSError):  # which is how _stop ends it
        while True:
            with listener.accept()[0] as rank, contextlib.suppress(OSError):
                _require_same_user(rank)
                socket.send_fds(rank, [b'.'], [file.descriptor for file in files])


def _stop(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):  # a forked child has closed its copy
        listener.shutdown(socket.SHUT_RDWR)


def _ask(address: str) -> Memory:
    with socket.socket(socket.AF_UNIX) as owner:
        owner.settimeout(_ANSWER_SECONDS)
        owner.connect(address)
        _require_same_user(owner)
        descriptors = socket.recv_fds(owner, 1, 2)[1]
    files = [SharedFile(os.fdopen(one, 'r+b', buffering=0)) for one in descriptors]
    if len(files) != 2:
        raise ConnectionResetError('it sent no files')
    for file in files:
        os.set_inheritable(file.descriptor, False)
    return Memory(*files)


def _require_same_user(peer: socket.socket) -> None:
    _, user, _ = _PEER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    if user != os.geteuid():
        raise PermissionError('another user has taken its name')


def _leave_names_to_the_parent() -> None:
    """A worker that kept a listener would keep its name taken, with nobody to answer."""
    for listener in list(_listeners):
        listener.close()


if sys.platform == 'linux':
    os.register_at_fork(after_in_child=_leave_names_to_the_parent)
