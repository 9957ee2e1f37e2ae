"""A user's own datasets, samplers and loaders find what they find in stock."""

import copy
import re

import mmcv
import numpy as np
import pytest
import torch
from mmengine.dataset import Compose, RepeatDataset, default_collate
from mmengine.registry import DATA_SAMPLERS, DATASETS, FUNCTIONS, TRANSFORMS
from mmpretrain.datasets import CustomDataset, PackInputs
from torch.utils.data import BatchSampler, DataLoader

from mmgpuaug.engine.offload import offload_with_report

from ..support import bright_crop, build, log_of
from .test_hooks import TWO_EPOCHS, as_in_stock, config
from .test_runner import INVERT, RESIZE, assert_same_inputs


@DATASETS.register_module()
class Reworks(CustomDataset):
    """Does something with what its pipeline returns."""

    def __init__(self, how, **arguments):
        self.how = how
        super().__init__(**arguments)

    def prepare_data(self, idx):
        sample = super().prepare_data(idx)
        if self.how == 'two crops' or (self.how == 'one sample' and idx == 11):
            both = torch.cat([sample['inputs'], super().prepare_data(0)['inputs']], dim=2)
            sample['inputs'] = both[..., 16:48]
        elif self.how == 'a choice':
            sample = [sample, super().prepare_data(0)][idx % 2]
        elif self.how == 'a copy':
            sample = copy.deepcopy(sample)
        elif self.how == 'more keys':
            sample['data_samples'].set_gt_label(idx % 3)
            sample['weight'] = idx
        elif self.how == 'a new dict':
            sample = dict(sample, weight=idx)
        return sample


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('how', ['two crops', 'one sample', 'a choice', 'a copy'])
def test_a_dataset_that_works_on_its_pipelines_result(data, tmp_path, how, workers):
    cfg, reads = config(data, tmp_path, workers=workers, **TWO_EPOCHS), how in ('two crops', 'one sample')  # fmt: skip
    cfg.train_dataloader.dataset.update(type='Reworks', how=how)
    runner, _ = as_in_stock(cfg, packed=not reads)
    assert len(re.findall('the dataset +workers +it reads the pixels', log_of(runner))) == reads


@pytest.mark.parametrize('wrapped', [False, True])
def test_offload_leaves_such_a_dataset_its_pipeline(data, tmp_path, wrapped):
    cfg = config(data, tmp_path)
    own = dict(cfg.train_dataloader.dataset, type='Reworks', how='two crops')
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=[own]) if wrapped else own
    result, rows = offload_with_report(cfg)
    assert result.train_dataloader.dataset == cfg.train_dataloader.dataset
    assert rows[0].why.startswith('Reworks may read its samples')
    assert result.test_dataloader.dataset.pipeline[-1].type == 'PackRawInputs'


@DATASETS.register_module()
class SeedsItself(CustomDataset):
    def __getitem__(self, index):
        np.random.seed(index)
        return super().__getitem__(index)


@pytest.mark.parametrize('workers', [0, 1])
def test_a_dataset_that_seeds_each_sample_gets_stocks_crops(data, tmp_path, workers):
    steps = [dict(type='RandomResizedCrop', scale=32), dict(type='RandomFlip', prob=0.5)]
    cfg = config(data, tmp_path, steps, workers=workers, samples=(8, 4), **TWO_EPOCHS)
    cfg.train_dataloader.dataset.type = 'SeedsItself'
    _, watch = as_in_stock(cfg)
    assert len(torch.cat(watch.inputs(True)).unique(dim=0)) == 8


@pytest.mark.parametrize('how', ['more keys', 'a new dict'])
def test_a_dataset_may_add_to_its_pipelines_result(data, tmp_path, how):
    def check(_, batch):
        assert batch['weight'].tolist() == [sample.sample_idx for sample in batch['data_samples']]

    cfg = config(data, tmp_path, workers=1)
    cfg.train_dataloader.dataset.update(type='Reworks', how=how)
    as_in_stock(cfg, packed=how == 'more keys', before_train_iter=check)


@DATA_SAMPLERS.register_module()
class Backwards(torch.utils.data.Sampler):
    def __init__(self, dataset, seed):
        self.length = len(dataset)

    def __iter__(self):
        return iter(np.arange(self.length)[::-1])

    def __len__(self):
        return self.length


@DATA_SAMPLERS.register_module()
class Growing(BatchSampler):
    def __iter__(self):
        indices = list(self.sampler)
        return iter([tuple(indices[:2]), tuple(indices[2:7]), tuple(indices[7:])])


@FUNCTIONS.register_module()
def mirroring_collate(samples):
    return default_collate([{**one, 'inputs': one['inputs'].flip(2)} for one in samples])


@FUNCTIONS.register_module()
def marking_worker_init(worker_id):
    torch.utils.data.get_worker_info().dataset.pipeline.transforms.insert(
        -1, mmcv.RandomFlip(prob=1.0)
    )


@DATASETS.register_module()
class Together(torch.utils.data.Subset):
    """A wrapper that fetches a batch at once, through `__getitems__`."""

    def __init__(self, dataset):
        super().__init__(DATASETS.build(dataset), range(1, 14))


@DATASETS.register_module()
class OwnLoop(torch.utils.data.Dataset):
    """Keeps its steps in a list, and in no Compose."""

    def __init__(self, pipeline, **arguments):
        self.files, self.steps = CustomDataset(**arguments), [TRANSFORMS.build(s) for s in pipeline]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return Compose(self.steps)(self.files.get_data_info(index))


@DATASETS.register_module()
class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, pipeline, **arguments):
        self.files, self.pipeline = CustomDataset(**arguments), Compose(pipeline)

    def __len__(self):
        return len(self.files)

    def __iter__(self):
        return (self.pipeline(self.files.get_data_info(i)) for i in range(len(self)))


@pytest.mark.parametrize(
    'changes',
    [
        dict(sampler=dict(type='Backwards', _delete_=True), drop_last=True, batch_size=6),
        dict(batch_sampler=dict(type='Growing', drop_last=False)),
        dict(collate_fn=dict(type='mirroring_collate')),
        dict(collate_fn=dict(type='pseudo_collate')),
        dict(worker_init_fn=dict(type='marking_worker_init')),
        dict(num_batch_per_epoch=1),
        dict(dataset=dict(type='OwnLoop')),
        dict(dataset=dict(type='Streamed'), sampler=None),
        'Together',
        'RepeatDataset',
    ],
    ids=str,
)
def test_a_users_own_parts_of_the_dataloader(data, tmp_path, changes):
    cfg = config(data, tmp_path, workers=1)
    if isinstance(changes, str):
        times = dict(times=2) if changes == 'RepeatDataset' else {}
        cfg.train_dataloader.dataset = dict(
            type=changes, dataset=cfg.train_dataloader.dataset, **times
        )
    else:
        cfg.merge_from_dict(dict(train_dataloader=changes))
    runner, _ = as_in_stock(cfg, packed='mirroring' not in str(changes))
    ours, theirs = runner.train_dataloader, build(cfg, stock_runner=True).train_dataloader
    assert isinstance(ours, DataLoader)
    for name in ('batch_size', 'drop_last', 'num_workers', 'sampler', 'batch_sampler'):
        a, b = getattr(ours, name), getattr(theirs, name)
        assert a == b if isinstance(b, int | None) else type(a) is type(b)
    assert len(ours) == len(theirs)


@DATASETS.register_module()
class Hiding(OwnLoop):
    """Keeps its steps under a name of its own, and works on the sample between and after them."""

    def __init__(self, how, pipeline, **arguments):
        super().__init__(pipeline, **arguments)
        self.how = how
        if how == 'a dataset':
            self.steps = RepeatDataset(CustomDataset(pipeline=pipeline, **arguments), times=1)
        elif how == 'a dict':
            self.steps = dict(weak=Compose(pipeline))
        elif how == 'a subclass':
            self.steps = type('OwnCompose', (Compose,), {})(pipeline)

    def __getitem__(self, index):
        sample = self._sample(index, self.files.get_data_info(index))
        sample['data_samples'].set_gt_label(sample['data_samples'].img_shape[1] % 5)
        if index < 4:  # the first batch
            return {k: v.flip(-1) if torch.is_tensor(v) else v for k, v in sample.items()}
        return sample

    def _sample(self, index, results):
        if self.how == 'a dataset':
            return self.steps[index]
        if self.how in ('a dict', 'a subclass'):
            return (self.steps['weak'] if self.how == 'a dict' else self.steps)(results)
        for step in self.steps[:] if self.how == 'a slice' else copy.deepcopy(self.steps):
            if isinstance(step, mmcv.Resize):
                step.scale = (24, 24)
            if isinstance(step, PackInputs):
                results['img'][:8] = 0
            results = step(results)
        return results


@pytest.mark.parametrize('how', ['a dataset', 'a dict', 'a subclass', 'a loop', 'a slice'])
def test_a_dataset_that_hides_its_steps_finds_stocks_sample(data, tmp_path, how):
    cfg = config(data, tmp_path, [RESIZE, INVERT], samples=(8, 4))
    cfg.train_dataloader.update(batch_size=4, sampler=dict(type='DefaultSampler', shuffle=False))
    cfg.train_dataloader.dataset.update(type='Hiding', how=how)
    runner, _ = as_in_stock(cfg, packed=None)
    waited = re.search('Invert +workers +the dataset needs its result', log_of(runner))
    assert bool(waited) == (how != 'a slice')


@pytest.mark.parametrize('workers', [0, 1])
def test_the_dataset_by_hand_and_in_a_dataloader_of_the_users(data, tmp_path, workers):
    runner = build(config(data, tmp_path, [bright_crop(), INVERT, RESIZE]))
    runner.train_dataloader.sampler.shuffle = False
    dataset, preprocessor = runner.train_dataloader.dataset, runner.model.data_preprocessor
    own = DataLoader(dataset, 8, num_workers=workers, collate_fn=default_collate)
    assert dataset[0]['inputs'].shape == (3, 32, 32)
    assert_same_inputs(
        *([preprocessor(b)['inputs'] for b in one] for one in (own, runner.train_dataloader))
    )
