"""A step of the model on a few samples."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch

from ... import log
from ...errors import UsageError
from ...guards.forecast import forecast, holdings
from ...guards.limits import Limits
from .findings import Findings


def try_phase(runner: Any, phase: str, loader: Any, limits: Limits, findings: Findings) -> None:
    batch = next(itertools.islice(loader, 1), None)
    if batch is None:
        raise UsageError(f'{phase}_dataloader gives no batch. Check its dataset and drop_last.')
    model = runner.model.train(phase == 'train')
    if phase == 'train':
        with torch.no_grad():
            data = model.data_preprocessor(batch, True)
            model(**data, mode='loss') if isinstance(data, dict) else model(*data, mode='loss')
        print(f'train: {len(loader.dataset)} samples; a step runs.')
        return
    evaluator = runner.build_evaluator(runner.built_cfg[f'{phase}_evaluator'])
    evaluator.dataset_meta = getattr(loader.dataset, 'metainfo', {})
    with torch.no_grad():
        outputs = getattr(model, f'{phase}_step')(batch)
    evaluator.process(outputs, batch)
    before, total = holdings(evaluator), len(loader.dataset)
    evaluator.process(copy.deepcopy(outputs), batch)
    expected = forecast(evaluator, before, len(outputs), total)
    print(f'{phase}: {total} samples; the evaluator will peak near {log.amount(expected.host)}.')
    problem = expected.problem(limits.memory * limits.ranks, None)
    if problem and expected.host > limits.memory * limits.ranks:
        findings.fail(f'In {phase}, {problem}')
    elif problem:
        findings.advice.append(f'In {phase}, {problem}')
