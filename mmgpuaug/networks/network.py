"""The network of a step: one copy per process, outside every module tree."""

from __future__ import annotations

import inspect
import io
import os
import re
import weakref
import zipfile
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import log
from ..compat import pytorch
from ..errors import UsageError
from ..plan import global_seed
from . import factories, identity, library
from .factories import is_config
from .weights import load_weights

_HANDLE = '<nn.Module '
_LOADS_ITSELF = re.compile('init_cfg|pretrained|kornia')
_networks: weakref.WeakValueDictionary[str, FrozenNetwork] = weakref.WeakValueDictionary()
_handles: dict[str, nn.Module] = {}


def module_handle(module: nn.Module) -> str:
    """A string that stands for ``module`` in this process. mmengine prints and copies configs."""
    handle = f'{_HANDLE}{type(module).__name__} {id(module):#x}>'
    _handles[handle] = module
    return handle


class FrozenNetwork:
    """Holds a network where checkpoints, optimizers, EMA, ``train()`` and ``half()`` miss it.

    Attributes:
        file: That of an exported network.
    """

    def __init__(self, model: Any, checkpoint: str | None, functions: bool = False) -> None:
        self.batch_size: int | None = None  # of a program that was exported for one
        self.device: torch.device | None = None
        self._program: Any = None
        self._script: bytes | None = None
        self._source = model  # which keeps its id from being given to another object
        exported = isinstance(model, str) and os.path.isfile(model) and not is_config(model)
        self.file = model if exported else None
        with global_seed(0, torch.device('cpu')):  # the run's own draws stay as they were
            self.module = self._build(model, checkpoint is None, functions)
        if checkpoint is not None:
            module: Any = self.module
            load_weights(module.model if is_config(model) else module, checkpoint)
        ready = isinstance(model, nn.Module) or self.file or _LOADS_ITSELF.search(repr(model))
        if checkpoint is None and not ready and list(self.module.parameters()):
            log.warn_once(
                f'the network {type(self.module).__name__} has no checkpoint=. Unless it loads its '
                'own weights, they are random.'
            )

    @classmethod
    def shared(cls, model: Any, checkpoint: str | None, functions: bool = False) -> FrozenNetwork:
        """The process's one copy of this network.

        Args:
            functions: Whether a function stands for itself, and is no factory of a network.
        """
        if isinstance(model, str) and model.startswith(_HANDLE):
            if model not in _handles:
                raise UsageError(
                    f'model={model!r} stood for an object of the process that wrote this config. '
                    "Name the network with a config or 'package.module:factory' and a checkpoint."
                )
            model = _handles[model]
        files = [Path(f) for f in (model, checkpoint) if isinstance(f, str) and os.path.isfile(f)]
        stamps: list = [(f.resolve(), f.stat().st_mtime_ns, f.stat().st_size) for f in files]
        if isinstance(model, nn.Module):  # it may have been trained since it was last used
            stamps.append(sum(map(pytorch.write_count, model.parameters())))
        name = sorted(model.items()) if isinstance(model, Mapping) else model
        key = repr((id(model) if callable(model) else name, checkpoint, stamps, functions))
        network = _networks.get(key) or cls(model, checkpoint, functions)
        if network.has_weights or not functions:  # an augmentation is each step's own to edit
            _networks[key] = network
        return network

    @cached_property
    def has_weights(self) -> bool:
        """Whether it has parameters or running statistics."""
        statistics = (getattr(layer, 'running_mean', None) for layer in self.module.modules())
        return any(one is not None for one in (*self.module.parameters(), *statistics))

    def __deepcopy__(self, memo: dict) -> FrozenNetwork:
        return self

    def __call__(self, batch: torch.Tensor, amp: bool = False, training: bool = False) -> Any:
        if batch.device != self.device:
            self._move(batch.device)
        if self._program is None:  # an exported program is frozen in the mode that it had
            self.module.train(training)
        with torch.no_grad(), torch.autocast(batch.device.type, enabled=amp):
            weights = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            return self.module(batch.to(next(weights, torch.float32)))

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """A hash of its weights and layers, and one of all else that can change its output."""
        source = self._source
        if is_config(source):
            source = self.module.settings
        elif isinstance(source, str) and not self.file:
            source = factories.resolve(source)
        elif isinstance(source, Mapping) and factories.is_reference(source.get('type')):
            source = {**source, 'type': factories.resolve(source['type'])}
        rest = '' if self.file else identity.fingerprint(self.module, source)
        return identity.layers_fingerprint(self.module, self.file), rest

    @cached_property
    def digest(self) -> str:
        """Tells its weights from others. A file that is moved or saved again keeps it."""
        return identity.weights_digest(self.module)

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
        self.device = device

    def _build(self, model: Any, initialise: bool, functions: bool) -> nn.Module:
        if isinstance(model, Mapping):
            module = factories.build(model)
            if initialise and hasattr(module, 'init_weights') and 'init_cfg' in repr(model):
                module.init_weights()
        elif is_config(model):
            module = library.current.configured_model(model)
        elif isinstance(model, str) and not self.file and factories.is_reference(model):
            module = factories.resolve(model)
        elif isinstance(model, str):
            module = self._load_file(model)
        else:
            module = model
        if callable(module) and not isinstance(module, nn.Module):
            module = Function(module) if functions and not inspect.isclass(module) else module()
        if functions and callable(module) and not isinstance(module, nn.Module):
            module = Function(module)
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


class Function(nn.Module):
    """Any callable, in the place of a network."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]
