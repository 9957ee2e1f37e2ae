"""Hashes that tell networks apart, so that a cached box is never another network's.

Users' box caches are keyed by them, so a change to what they take in costs every user a pass.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from ..compat import pytorch
from ..kernels.memory import as_bytes
from . import factories

_DEPTH = 4
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LIBRARIES = (
    sysconfig.get_path('stdlib'), *site.getsitepackages(), site.getusersitepackages(),
    str(Path(__file__).parent.parent),
)  # fmt: skip


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith('mmgpuaug.')


def method_files(cls: type) -> dict[str, bytes]:
    """The text of each file that holds one of the class's own methods.

    Torch's files and ours do not count, so that an upgrade keeps a user's boxes.
    """
    if cls.__module__.startswith('torch.') or is_ours(cls):
        return {}
    methods = (inspect.unwrap(one) for one in vars(cls).values() if inspect.isfunction(one))
    files = (one.__code__.co_filename for one in methods if inspect.isfunction(one))
    return {file: _text(file) for file in dict.fromkeys(files)}


def layer_code(classes: Iterable[type]) -> Iterable[bytes]:
    """The :func:`method_files` of ``classes`` and their bases, each once."""
    bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    return {file: text for base in bases for file, text in method_files(base).items()}.values()


def layers_fingerprint(module: nn.Module, file: str | None, code: Callable = layer_code) -> str:
    """A hash of the weights, the layers, their public settings and their ``code``."""
    digest = xxhash.xxh3_128(Path(file).read_bytes() if file else b'')
    for name, value in [*module.state_dict().items(), *module.named_buffers()]:
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            digest.update(f'{name}{value.dtype}{tuple(value.shape)}'.encode())
            digest.update(_content(value))
    layers = [] if file else list(module.modules())
    for layer in layers:
        plain = {k: v for k, v in vars(layer).items() if k[0] != '_' and _is_plain(v)}
        plain.pop('training', None)
        digest.update(f'{type(layer).__name__}{sorted(plain.items())}'.encode())
    for text in code(dict.fromkeys(map(type, layers))):
        digest.update(text)
    return digest.hexdigest()


def weights_digest(module: nn.Module) -> str:
    """A short hash of the weights alone, whatever their names, their order and their file.

    Checkpoints store it, so a change to what it takes in would make them all refuse their networks.
    """
    values = [v for k, v in module.state_dict().items() if not k.endswith('num_batches_tracked')]
    if not values and isinstance(module, torch.jit.ScriptModule):  # frozen, or with no weights
        values = list(module.code_with_constants[1].const_mapping.values())
    tensors = (v for v in values if isinstance(v, torch.Tensor) and not nn.parameter.is_lazy(v))
    hashes = sorted(xxhash.xxh3_128_digest(_content(tensor)) for tensor in tensors)
    return xxhash.xxh3_64_hexdigest(b''.join(hashes))


def fingerprint(*parts: Any) -> str:
    """A hash of networks, configs and functions: their other state, and the user's code in them."""
    code: list[Any] = []
    digest = xxhash.xxh3_128(_state(parts, _DEPTH + 2, code).encode())
    for text in sorted(map(_text, _users_files(code))):
        digest.update(text)
    return digest.hexdigest()


def _state(value: Any, depth: int, code: list[Any]) -> str:
    """Text for a value, with no address in it. Its classes and functions join ``code``."""
    if isinstance(value, str) and factories.is_reference(value):
        return value.rpartition(':')[2]
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if nn.parameter.is_lazy(value):
        return 'lazy'
    if isinstance(value, torch.Tensor):
        content = xxhash.xxh3_64_hexdigest(_content(value))
        return f'{value.dtype}{tuple(value.shape)}{content}'
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return f'{value.dtype}{value.shape}{xxhash.xxh3_64_hexdigest(value.tobytes())}'
    named = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    code.append(value if named else type(value))
    name, members = getattr(code[-1], '__qualname__', ''), getattr(value, '__dict__', {})
    if isinstance(value, nn.Module):
        layers = list(value.modules()) if depth > _DEPTH else []  # a layer's own are among those
        members = list(map(_own_state, layers))
        code += map(type, layers)
        return name + ''.join(_state(one, _DEPTH, code) for one in members)
    if inspect.isfunction(value):
        members = [value.__defaults__, value.__kwdefaults__, *_enclosed(value)]
    elif inspect.ismethod(value):
        members = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        members = [value.func, value.args, value.keywords]
    elif named:
        return name
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        members, name = value, ''
    if depth == 0:
        return name
    if isinstance(members, Mapping):
        items = [
            f'{re.sub("0x[0-9a-f]+", "", str(key))}={_state(item, depth - 1, code)}'
            for key, item in members.items()
            if key != '_scope_'
        ]
    else:
        items = [_state(item, depth - 1, code) for item in members]
    return f'{name}{items if isinstance(members, list | tuple) else sorted(items)}'


def _own_state(layer: nn.Module) -> dict[str, Any]:
    """All that a layer holds beside its weights and its layers."""
    state = {key: value for key, value in vars(layer).items() if key not in _OF_EVERY_MODULE}
    if isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, 'forward'):
        text, constants = layer.code_with_constants
        read = [getattr(layer, name, None) for name in re.findall(r'= self\.(\w+)', text)]
        state = dict(code=text, constants=constants.const_mapping, read=read)
    return {**state, 'hooks': pytorch.forward_hooks(layer)}


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            yield cell.cell_contents


def _content(tensor: torch.Tensor) -> Any:
    return b'' if tensor.is_meta else as_bytes(tensor.detach().cpu().to_dense()).numpy().data


def _users_files(code: list[Any]) -> set[str]:
    """The files of ``code``, and of all that those refer to, less the installed libraries."""
    files: set[str] = set()
    for value in code:
        name = getattr(value, '__name__' if inspect.ismodule(value) else '__module__', None)
        members = getattr(sys.modules.get(name), '__dict__', {}) if isinstance(name, str) else {}
        file = members.get('__file__')
        if isinstance(file, str) and file not in files and not file.startswith(_LIBRARIES):
            files.add(file)
            code += [one for one in members.values() if inspect.ismodule(one) or callable(one)]
    return files


def _text(file: str) -> bytes:
    return ''.join(linecache.getlines(file)).encode()


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
