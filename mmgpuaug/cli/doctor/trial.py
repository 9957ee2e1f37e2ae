"""A step of the model on a few samples."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from ... import log
from ...errors import UsageError
from ...guards.forecast import forecast, holdings
from ...loader import Loader
from ...tuning.limits import Limits
from .findings import Findings


def try_loader(runner: Any, loader: Loader, limits: Limits, findings: Findings) -> None:
    name, phase = loader.options.name, loader.options.phase
    dataset: Any = loader.dataset
    batch = next(itertools.islice(loader, 1), None)
    if batch is None:
        raise UsageError(f'{loader.options.key} gives no batch. Check its dataset and drop_last.')
    model = runner.model.train(phase == 'train')
    if phase == 'train':
        with torch.no_grad():
            data = model.data_preprocessor(batch, True)
            model(**data, mode='loss') if isinstance(data, dict) else model(*data, mode='loss')
        print(f'{name}: {len(dataset)} samples; a step runs.')
        return
    with torch.no_grad():
        outputs = getattr(model, f'{phase}_step')(batch)
    config = runner.built_cfg[f'{phase}_evaluator']
    if name != phase and isinstance(config, Mapping):  # it may have one for each loader
        config = config.get(name.partition('.')[2], config)
    evaluator = runner.build_evaluator(config)
    evaluator.dataset_meta = getattr(dataset, 'metainfo', {})
    evaluator.process(outputs, batch)
    before, total = holdings(evaluator), len(dataset)
    evaluator.process(copy.deepcopy(outputs), batch)
    expected = forecast(evaluator, before, len(outputs), total)
    print(f'{name}: {total} samples; the evaluator will peak near {log.amount(expected.host)}.')
    problem = expected.problem(limits.memory * limits.ranks, None)
    if problem and expected.host > limits.memory * limits.ranks:
        findings.fail(f'In {name}, {problem}')
    elif problem:
        findings.advice.append(f'In {name}, {problem}')
