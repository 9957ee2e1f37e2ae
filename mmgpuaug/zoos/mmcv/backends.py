"""What is known of mmengine's storage backends."""

from __future__ import annotations

from typing import Any

from mmengine import fileio

from ...compat.functions import is_replaced
from ...files.backends import Backend, Reach, read_file

# For each of stock's classes: what its `get` reaches, and whether threads may call it.
# Petrel's client keeps a connection for each thread. Memcached's has one buffer for all reads.
_STOCK = {
    fileio.LocalBackend: (Reach.FILE_SYSTEM, True),
    fileio.HardDiskBackend: (Reach.FILE_SYSTEM, True),
    fileio.HTTPBackend: (Reach.SERVER, True),
    fileio.PetrelBackend: (Reach.SERVER, True),
    fileio.MemcachedBackend: (Reach.SERVER, False),
}


def backend_of(step: Any, path: str) -> Backend:
    """The one through which a stock load step would read ``path``.

    A user's own is taken for a server's if it is given a URL. Threads call it only if it says
    ``thread_safe = True``.
    """
    arguments = getattr(step, 'file_client_args', None)
    if arguments is not None:
        backend = fileio.FileClient.infer_client(arguments, path).client
    else:
        arguments = step.backend_args
        backend = fileio.get_file_backend(path, backend_args=arguments, enable_singleton=True)
    if type(backend) in _STOCK and not is_replaced(backend.get):
        reach, thread_safe = _STOCK[type(backend)]
    else:
        reach = Reach.SERVER if '://' in path else Reach.UNKNOWN
        thread_safe = getattr(backend, 'thread_safe', False) is True
    get = read_file if reach is Reach.FILE_SYSTEM else backend.get
    return Backend(get, f'{type(backend).__qualname__}({arguments})', reach, thread_safe)
