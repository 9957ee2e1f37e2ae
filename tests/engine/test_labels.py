"""Whatever labels and loss stock trains on give stock's first loss."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmpretrain.datasets import CustomDataset
from mmpretrain.models import LinearClsHead
from mmpretrain.registry import DATASETS, MODELS
from torch import nn

from mmgpuaug import UsageError, offload
from mmgpuaug.cli import main
from mmgpuaug.preprocessor import module

from ..support import NO_VALIDATION, build, flower_config

LABELS = {
    'two classes': lambda i: dict(gt_label=i % 2),
    'ages': lambda i: dict(gt_label=20 + 7 * i),
    'float ages': lambda i: dict(gt_label=torch.tensor([20.5 + i])),
    'three numbers': lambda i: dict(gt_score=[i / 3, -i, 100.0]),
    'three ranks': lambda i: dict(gt_score=torch.tensor([i % 3, 0, 2])),
    'soft': lambda i: dict(gt_score=np.roll([0.6, 0.3, 0.1], i)),
    'some -1': lambda i: dict(gt_label=i % 4 - 1),
    'some 255': lambda i: dict(gt_label=[0, 255, 2][i % 3]),
    'some -100': lambda i: dict(gt_label=[0, -100, 2][i % 3]),
    'last -100': lambda i: dict(gt_label=-100 * (i == 7)),
    'four grades': lambda i: dict(gt_label=i % 4),
    'from 1': lambda i: dict(gt_label=1 + i % 3),
    'several': lambda i: dict(gt_label=[[0, 2], [], [1]][i % 3]),
    'tasks': lambda i: dict(gt_label=dict(a=i % 3, b=i % 2) if i % 4 else dict(a=1)),
    'none': lambda i: {},
}
LOSSES = {
    'sigmoid': lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], (y if y.ndim == 1 else y[:, 1]).float()),
    'l1': lambda x, y: F.l1_loss(x, y.view_as(x).float()),
    'ranks': lambda x, y: x.gather(1, y).square().mean(),
    'ignore -1': lambda x, y: F.cross_entropy(x, y, ignore_index=-1),
    'ignore 255': lambda x, y: F.cross_entropy(x, y, ignore_index=255),
    'ordinal': lambda x, y: F.binary_cross_entropy_with_logits(x, 1 - (F.one_hot(y, 4) if y.ndim == 1 else y).float().cumsum(1)[:, :3]),
    'soft': lambda x, y: F.cross_entropy(x, y),
}  # fmt: skip


@DATASETS.register_module()
class Labelled(CustomDataset):
    def __init__(self, labels, **arguments):
        self.labels = labels
        super().__init__(**arguments)

    def get_data_info(self, idx):
        return dict(img_path=super().get_data_info(idx)['img_path'], **LABELS[self.labels](idx))


@MODELS.register_module()
class OwnLoss(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, scores, targets, **_):
        return LOSSES[self.name](scores, targets)


@MODELS.register_module()
class OwnHead(LinearClsHead):
    """Its labels count from 1, and it can do without any."""

    def loss(self, feats, data_samples):
        if 'gt_label' not in data_samples[0]:
            return dict(loss=self(feats).square().mean())
        return dict(
            loss=self.loss_module(self(feats), torch.cat([s.gt_label for s in data_samples]) - 1)
        )


def head(outputs, loss=None, kind='LinearClsHead'):
    own = dict(loss=dict(type='OwnLoss', name=loss)) if loss else {}
    return dict(type=kind, num_classes=outputs, in_channels=32, init_cfg=None, **own)


TASKS = dict(type='MultiTaskHead', task_heads=dict(a=head(3), b=head(2)))
SETUPS = {  # labels, head, the preprocessor's num_classes, and whether stock can mix them
    'one logit': ('two classes', head(1, 'sigmoid'), 2, True),
    'regression on gt_label': ('ages', head(1, 'l1'), 1000, False),
    'regression on a float': ('float ages', head(1, 'l1'), 1, False),
    'regression with three outputs': ('three numbers', head(3, 'l1'), None, True),
    'whole numbers as gt_score': ('three ranks', head(3, 'ranks'), None, False),
    'soft labels': ('soft', head(3), 3, True),
    'ignore_index -1': ('some -1', head(3, 'ignore -1'), 3, False),
    'ignore_index 255': ('some 255', head(3, 'ignore 255'), 3, False),
    "torch's ignore_index": ('some -100', head(3), 3, False),
    'ordinal': ('four grades', head(3, 'ordinal'), 4, True),
    'a head that shifts them': ('from 1', head(3, kind='OwnHead'), 3, False),
    'multi-label': ('several', head(3, kind='MultiLabelLinearClsHead'), 3, True),
    'multi-task': ('tasks', TASKS, None, True),
    'no label': ('none', head(3, kind='OwnHead'), 3, True),
}


def config(data, tmp_path, labels, model_head, num_classes, mixup=False):
    changes = dict(NO_VALIDATION, samples=(8, 2))
    cfg = flower_config(data, tmp_path, [dict(type='Resize', scale=32)], **changes)
    cfg.train_dataloader.dataset.update(type='Labelled', labels=labels)
    cfg.model.head, cfg.data_preprocessor.num_classes = model_head, num_classes
    cfg.default_hooks = dict(checkpoint=None)
    if labels == 'tasks':
        cfg.train_dataloader.dataset.pipeline[-1] = dict(type='PackMultiTaskInputs', multi_task_fields=['gt_label'])  # fmt: skip
    if mixup:
        cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=1.0))
    return cfg


def first_loss(cfg, **options):
    class Note(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.loss = float(outputs['loss'].detach())

    build(cfg, note := Note(), **options).train()
    return note.loss


@pytest.mark.parametrize(
    'name, mixup', [(name, mixup) for name, one in SETUPS.items() for mixup in {False, one[3]}]
)
def test_the_first_loss_is_stocks(data, tmp_path, name, mixup):
    cfg, drawn, draw = config(data, tmp_path, *SETUPS[name][:3], mixup), [], module.draw_mix
    with mock.patch.object(module, 'draw_mix', lambda *a: drawn.append(draw(*a)) or drawn[0]):
        ours = first_loss(cfg)
    assert bool(drawn) == (mixup and name not in ('multi-task', 'no label'))
    with contextlib.ExitStack() as stack:
        for mix, _ in drawn:  # stock is given our draws
            order, real = torch.from_numpy(mix.partner), torch.randperm
            stack.enter_context(mock.patch('numpy.random.beta', return_value=float(mix.weight[0])))
            stack.enter_context(mock.patch('torch.randperm', lambda n, **k: real(n, **k) if k else order))  # noqa: B023  # fmt: skip
        assert ours == pytest.approx(first_loss(cfg, stock_runner=True), rel=1e-5)


@pytest.mark.parametrize(
    'labels, mixup', [('from 1', False), ('some -1', True), ('float ages', True)]
)
def test_a_label_that_must_be_a_class_index_and_is_not_is_named(data, tmp_path, labels, mixup):
    cfg = config(data, tmp_path, labels, head(3, 'soft' if mixup else None), 3, mixup)
    with pytest.raises((IndexError, RuntimeError)):
        first_loss(cfg, stock_runner=True)
    with pytest.raises(UsageError, match=r'\.jpg\) has label .*allows 0 to 2'):
        first_loss(cfg)


@pytest.mark.parametrize('loss, typed, used', [(None, 7, 3), ('soft', 1000, 3), ('soft', None, 3), ('soft', 7, 7), ('soft', 10, 10)])  # fmt: skip
def test_the_head_replaces_only_a_num_classes_that_cannot_be_meant(
    data, tmp_path, loss, typed, used
):
    cfg = offload(config(data, tmp_path, 'two classes', head(3, loss), typed))
    assert cfg.data_preprocessor.num_classes == used


def test_a_small_bases_num_classes_is_replaced_unless_the_config_keeps_it(data, tmp_path):
    cfg = config(data, tmp_path, 'two classes', head(3, 'soft'), 10)
    cfg.dataset_type = 'CIFAR10'
    assert offload(cfg).data_preprocessor.num_classes == 3
    cfg.data_preprocessor.check_labels = False
    assert offload(cfg).data_preprocessor.num_classes == 10


@pytest.mark.parametrize('phase, mixup, status', [('train', True, 1), ('val', False, 0)])
def test_doctor_fails_only_the_labels_that_the_run_fails(
    data, tmp_path, capsys, phase, mixup, status
):
    cfg = flower_config(data, tmp_path, samples=(8, 8))
    cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=1.0)) if mixup else None
    cfg[f'{phase}_dataloader'].dataset.update(type='Labelled', labels='last -100' if mixup else 'some -1')  # fmt: skip
    cfg.dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py'), '--scan']) == status
    assert f'of {phase} have labels outside 0 to 4' in ' '.join(capsys.readouterr().out.split())
    with pytest.raises(UsageError, match='has label -100') if status else contextlib.nullcontext():
        build(cfg).train()


@pytest.mark.parametrize(
    'name', ['regression on gt_label', 'ignore_index 255', "torch's ignore_index"]
)
def test_doctor_passes_them_too(data, tmp_path, name):
    config(data, tmp_path, *SETUPS[name][:3]).dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py'), '--scan']) == 0
