"""The frozen network of a model-driven crop: one copy per process, outside every module tree."""

from __future__ import annotations

import inspect
import io
import linecache
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from .. import log
from ..errors import UsageError
from ..kernels.memory import as_bytes
from ..structures import global_seed
from . import factories
from .weights import load_weights

_HANDLE = '<nn.Module '
_networks: weakref.WeakValueDictionary[str, FrozenNetwork] = weakref.WeakValueDictionary()
_handles: dict[str, nn.Module] = {}


def module_handle(module: nn.Module) -> str:
    """A string that stands for ``module`` in this process. mmengine prints and copies configs."""
    handle = f'{_HANDLE}{type(module).__name__} {id(module):#x}>'
    _handles[handle] = module
    return handle


class FrozenNetwork:
    """Holds a network where checkpoints, optimizers, EMA, ``train()`` and ``half()`` miss it."""

    def __init__(self, model: Any, checkpoint: str | None) -> None:
        self.batch_size: int | None = None  # of a program that was exported for one
        self._program: Any = None
        self._script: bytes | None = None
        with global_seed(0, torch.device('cpu')):  # the run's own draws stay as they were
            self.module = self._build(model, initialise=checkpoint is None)
        if checkpoint is not None:
            load_weights(self.module, checkpoint)
        self._files = [model] if isinstance(model, str) and Path(model).is_file() else []
        self._device: torch.device | None = None
        ready = isinstance(model, nn.Module) or self._files or 'init_cfg' in repr(model)
        if checkpoint is None and not ready and list(self.module.parameters()):
            log.warn_once(
                f'the crop network {type(self.module).__name__} has no checkpoint=. Unless it '
                'loads its own weights, they are random.'
            )

    @classmethod
    def shared(cls, model: Any, checkpoint: str | None) -> FrozenNetwork:
        """The process's one copy of this network."""
        if isinstance(model, str) and model.startswith(_HANDLE):
            if model not in _handles:
                raise UsageError(
                    f'model={model!r} stood for an object of the process that wrote this config. '
                    "Name the network with a config or 'package.module:factory' and a checkpoint."
                )
            model = _handles[model]
        files = [Path(f) for f in (model, checkpoint) if isinstance(f, str) and Path(f).is_file()]
        stamps = [(file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        name = sorted(model.items()) if isinstance(model, Mapping) else model
        key = repr((id(model) if callable(model) else name, checkpoint, stamps))
        network = _networks.get(key)
        if network is None:
            network = _networks[key] = cls(model, checkpoint)
            network._source = model  # keeps its id from being given to another object
        return network

    _source: Any

    def __deepcopy__(self, memo: dict) -> FrozenNetwork:
        return self

    def __call__(self, batch: torch.Tensor) -> Any:
        if batch.device != self._device:
            self._move(batch.device)
        if self._program is None:  # an exported program is frozen in the mode that it had
            self.module.eval()
        with torch.no_grad(), torch.autocast(batch.device.type, enabled=False):
            weights = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            return self.module(batch.to(next(weights, torch.float32)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the layers, their plain settings and their code."""
        digest = xxhash.xxh3_128()
        for file in self._files:
            digest.update(Path(file).read_bytes())
        tensors = [*self.module.state_dict().items(), *self.module.named_buffers()]
        for name, value in tensors:
            if isinstance(value, torch.Tensor):
                digest.update(f'{name}{value.dtype}{tuple(value.shape)}'.encode())
                digest.update(as_bytes(value.cpu()).numpy().data)
        layers = [] if self._files else list(self.module.modules())
        for layer in layers:
            plain = {k: v for k, v in vars(layer).items() if k[0] != '_' and _is_plain(v)}
            plain.pop('training', None)
            digest.update(f'{type(layer).__name__}{sorted(plain.items())}'.encode())
        for source in _sources(dict.fromkeys(type(layer) for layer in layers)):
            digest.update(source.encode())
        return digest.hexdigest()

    def _move(self, device: torch.device) -> None:
        if self._program is not None:  # its graph names devices too
            from torch.export.passes import move_to_device_pass

            self.module = move_to_device_pass(self._program, device).module()
        elif self._script is not None:  # to() misses the constants of a traced or frozen graph
            weights = self.module.state_dict()
            self.module = torch.jit.load(io.BytesIO(self._script), map_location=device)
            self.module.load_state_dict(weights)
        else:
            self.module.to(device)
        self._device = device

    def _build(self, model: Any, initialise: bool) -> nn.Module:
        if isinstance(model, Mapping):
            module = factories.build(model)
            if initialise and hasattr(module, 'init_weights') and 'init_cfg' in repr(model):
                module.init_weights()
        elif isinstance(model, str) and not Path(model).is_file() and factories.is_reference(model):
            module = factories.resolve(model)
        elif isinstance(model, str):
            module = self._load_file(model)
        else:
            module = model
        if callable(module) and not isinstance(module, nn.Module):
            module = module()
        if not isinstance(module, nn.Module):
            raise UsageError(f'model={model!r} gives {type(module).__name__}, not an nn.Module.')
        return module

    def _load_file(self, path: str) -> nn.Module:
        names = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
        if path.endswith('.pt2') and names:
            self._program = torch.export.load(path)
            first = self._program.graph_signature.user_inputs[0]
            node = next(node for node in self._program.graph.nodes if node.name == first)
            size = node.meta['val'].shape[0]
            self.batch_size = size if isinstance(size, int) else None
            return self._program.module()
        if any(name.endswith('/constants.pkl') for name in names):
            self._script = Path(path).read_bytes()
            return torch.jit.load(io.BytesIO(self._script), map_location='cpu')
        problem = (
            'is neither a .pt2 nor a TorchScript file' if Path(path).exists() else 'is no file'
        )
        raise UsageError(
            f"model={path!r} {problem}. Name the network as dict(type='MyUNet'), "
            "'package.module:factory' or an exported file, and give its weights as checkpoint=."
        )


def _sources(classes: Iterable[type]) -> list[str]:
    """The files that hold the methods of ``classes``, whole: ``forward`` may use any part."""
    files = dict.fromkeys(
        inspect.unwrap(method).__code__.co_filename
        for cls in classes
        for base in cls.__mro__
        if not base.__module__.startswith('torch.')
        for method in vars(base).values()
        if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method))
    )
    return [''.join(linecache.getlines(file)) for file in files]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
