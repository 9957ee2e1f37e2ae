"""Classes are numbered by name. The oracle is stock, on a dataset that numbers them rightly."""

import copy
import csv
import random
from types import SimpleNamespace

import pytest
import torch
from mmengine.dataset import RepeatDataset
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, LOOPS, METRICS, MODELS, TRANSFORMS
from mmengine.runner import BaseLoop, ValLoop
from mmpretrain.datasets import BaseDataset, CustomDataset
from mmpretrain.evaluation import Accuracy
from mmpretrain.models import LinearClsHead

from mmgpuaug.cli import main
from mmgpuaug.engine.class_names import Teacher
from mmgpuaug.engine.numbering import ClassNames
from mmgpuaug.errors import UsageError

from ..support import Watch, build, flower_config, log_of

FLOWERS = ['daisy', 'dandelion', 'roses', 'sunflowers', 'tulips']


class Listed(BaseDataset):
    def __init__(self, classes, labels=None, folders=None, key='gt_label', **options):
        self.infos = [{key: one} for one in labels or range(len(classes))]
        if folders:
            self.folder_to_idx = {name: label for label, name in enumerate(folders)}
        super().__init__('', classes=list(classes), **options)

    def load_data_list(self):
        return list(self.infos)


def labels_of(dataset):
    return [dataset.get_data_info(row)['gt_label'] for row in range(len(dataset))]


def teach(taught, dataset, is_sure=True, metric='Accuracy', **model):
    names = ClassNames.of(Listed(taught) if isinstance(taught, str | list) else taught)
    runner = SimpleNamespace(
        model=SimpleNamespace(**model), cfg=dict(val_evaluator=[dict(type=metric)])
    )
    loader = SimpleNamespace(dataset=dataset)
    return Teacher('training', names, is_sure).teach(runner, 'val', loader, always=True)


@pytest.mark.parametrize(
    'taught, given, labels, doubts',
    [
        ('abc', 'abc', [0, 1, 2], 0),
        ('abc', 'ab', [0, 1], 0),
        ('abc', 'abcd', [0, 1, 2, 3], 0),
        ('abc', 'xy', [0, 1], 0),
        ('aba', 'aba', [0, 1, 2], 0),
        ('abac', 'ac', [0, 3], 0),
        ('', 'ab', [0, 1], 0),
        ('abc', 'bc', [1, 2], 0),
        ('abc', 'Ca', [2, 0], 0),
        ('Aab', 'ab', [1, 2], 0),
        (['a', '\u00e9'], ['e\u0301'], [1], 0),
        ('abc', 'axc', [0, 1, 2], 1),
    ],
)
def test_each_label_takes_the_number_of_its_name(taught, given, labels, doubts):
    dataset = Listed(given)
    taught = taught or SimpleNamespace()
    assert len(teach(taught, dataset)[1]) == doubts and labels_of(dataset) == labels
    assert not teach(taught, dataset)[0] and labels_of(dataset) == labels


@pytest.mark.parametrize(
    'taught, given, words',
    [
        ('ac', 'abc', "has the class 'b', and training does not"),
        (['cat', 'dog', 'horse'], ['cat', 'hors'], "Did you mean 'horse'"),
        ('abb', 'ba', 'several of that name'),
    ],
)
def test_classes_that_cannot_be_matched_stop_only_a_score_that_is_surely_wrong(
    taught, given, words
):
    with pytest.raises(UsageError, match=f'{words}.*match_classes=False'):
        teach(taught, Listed(given))
    for options in (dict(is_sure=False), dict(metric='MyPairMetric')):
        dataset = Listed(given)
        assert words in teach(taught, dataset, **options)[1][0]
        assert labels_of(dataset) == list(range(len(given)))
    assert teach(taught, Listed(given), prototype=None) == ([], [])


def test_folders_say_more_than_a_list_of_classes_in_another_order():
    """Stock gives the folder `cat` the label 0 in each of these."""
    trained = Listed(['dog', 'cat'], folders=['cat', 'dog'])
    assert ClassNames.of(trained).shown() == ['cat', 'dog']
    for classes in (['cat', 'dog'], ['dog', 'cat']):
        assert teach(trained, Listed(classes, folders=['cat', 'dog'])) == ([], [])
    assert teach(trained, Listed(['dog', 'cat'])) == ([], [])
    dogs = Listed(['dog'], folders=['dog'])
    assert teach(['dog', 'cat'], dogs, is_sure=False) == ([], [])
    assert teach(trained, dogs)[0] and labels_of(dogs) == [1]


def test_a_checkpoint_of_stocks_gives_its_numbers_if_its_classes_are_sorted():
    teacher = Teacher.of_checkpoint(dict(meta=dict(dataset_meta=dict(classes=('a', 'b', 'c')))))
    dataset = Listed('bc', folders='bc')
    assert teach(teacher.names.classes, dataset, teacher.is_sure)[0] and not teacher.is_sure
    assert labels_of(dataset) == [1, 2]


def test_classes_in_masks_and_boxes_are_only_doubted():
    dataset = Listed('ba', key='instances')
    changes, doubts = teach('ab', dataset, metric='CocoMetric')
    assert not changes and "'b' is number 1 in training and number 0" in doubts[0]
    assert teach('ab', Listed('xb', key='instances'), metric='IoUMetric') == ([], [])


@pytest.mark.parametrize('seed', range(12))
def test_every_sample_keeps_its_class_names(seed):
    draw = random.Random(seed)
    taught = draw.sample('abcdefgh', 8)
    given = [*draw.sample(taught, draw.randint(2, 8)), 'has no sample']
    labels = [draw.sample(range(len(given) - 1), 2) for _ in range(5)] + [[-100]]
    inner = Listed(given, labels, serialize_data=bool(seed % 2))
    dataset = RepeatDataset(inner, 2)
    teach(taught, dataset)
    *found, ignored = labels_of(inner)
    names = [[given[label] for label in some] for some in labels[:-1]]
    assert [[taught[label] for label in some] for some in found] == names and ignored == [-100]
    assert list(dataset.metainfo['classes']) == taught


@LOOPS.register_module()
class EachSiteLoop(BaseLoop):
    """A loop of a user's: it has several loaders, and no `dataloader`."""

    def __init__(self, runner, dataloader, evaluator):
        self._runner = runner
        self.loops = [ValLoop(runner, one, evaluator) for one in dataloader.values()]

    def run(self):
        self.runner.call_hook('before_val')
        for loop in self.loops:
            for batch in loop.dataloader:
                self.runner.model.eval().val_step(batch)


def folders(data, root, names):
    """Two photographs of each class."""
    for name in names:
        (root / name).mkdir(parents=True)
        for path in sorted((data / 'flowers/val' / name).iterdir())[:2]:
            (root / name / path.name).symlink_to(path)
    return dict(data_root=str(root), indices=None)


def named_rightly(samples):
    return [FLOWERS[one.gt_label] for one in samples] == [
        one.img_path.split('/')[-2] for one in samples
    ] and len(samples)


def test_a_missing_class_folder_shifts_no_label(data, tmp_path, capsys):
    cfg, watch = flower_config(data, tmp_path / 'work'), Watch()
    cfg.train_dataloader.dataset.update(folders(data, tmp_path / 'all', FLOWERS))
    fewer = folders(data, tmp_path / 'fewer', FLOWERS[1:])
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        loader.dataset.update(fewer)
    trainer = build(cfg)
    watch.before_run(trainer)  # as a hook it would be code of the user's
    trainer.train()
    assert named_rightly(watch.samples(False))
    assert log_of(trainer).count("'dandelion' is number 1 in train_dataloader and number 0") == 1
    assert list(trainer.val_evaluator.dataset_meta['classes']) == FLOWERS
    cfg.dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py')]) == 0
    assert "note: In val, the class 'dandelion'" in capsys.readouterr().out

    cfg.load_from = str(tmp_path / 'work/epoch_1.pth')
    cfg.test_dataloader.update(num_workers=1, persistent_workers=True)
    tester = build(cfg)
    watch.before_run(tester)
    next(iter(tester.test_dataloader))  # its worker now holds the old labels
    scores = tester.test()
    assert named_rightly(watch.samples(False))
    tester.test_dataloader.close()
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.test_dataloader.dataset.update(type='ImageListDataset', classes=FLOWERS)
    assert scores == build(cfg, stock_runner=True).test()

    resumed, watch = cfg.copy(), Watch()
    resumed.merge_from_dict({'resume': True, 'train_cfg.max_epochs': 2})
    resumed.train_dataloader.dataset.update(fewer)
    resumed.val_dataloader = dict(
        here=cfg.val_dataloader,
        there={**cfg.val_dataloader, 'dataset': cfg.train_dataloader.dataset},
    )
    resumed.val_cfg = dict(type='EachSiteLoop')
    resumed.gpuaug = dict(match_classes=dict(always=True))
    build(resumed, watch).train()
    assert named_rightly(watch.samples(True)) and named_rightly(watch.samples(False))
    stored = torch.load(tmp_path / 'work/epoch_2.pth', weights_only=True)['meta']
    assert stored['mmgpuaug']['class_names']['classes'] == FLOWERS

    resumed.update(test_dataloader=None, test_cfg=None, test_evaluator=None)
    resumed.dump(tmp_path / 'config.py')
    files = [tmp_path / name for name in ('config.py', 'work/epoch_2.pth', 'fewer/roses')]
    assert main(['predict', *map(str, files), '-o', str(tmp_path / 'out.csv')]) == 0
    with open(tmp_path / 'out.csv') as file:
        rows = list(csv.DictReader(file))
    assert [row['class'] for row in rows] == [FLOWERS[int(row['label'])] for row in rows] != []


@TRANSFORMS.register_module()
class NextLabel:
    def __call__(self, results):
        return {**results, 'gt_label': min(results['gt_label'] + 1, 4)}


class NextLabelDataset(CustomDataset):
    def get_data_info(self, row):
        return NextLabel()(super().get_data_info(row))


@MODELS.register_module()
class SubsetHead(LinearClsHead):
    def forward(self, features):
        return super().forward(features)[:, 1:]


@METRICS.register_module()
class SubsetAccuracy(Accuracy):
    def process(self, batch, samples):
        super().process(batch, [{**one, 'pred_score': one['pred_score'][1:]} for one in samples])


@HOOKS.register_module()
class NextLabelHook(Hook):
    def before_test_iter(self, runner, batch_idx, data_batch):
        for sample in data_batch['data_samples']:
            sample.gt_label += 1


def test_labels_that_the_user_may_have_matched_are_never_matched_twice(data, tmp_path):
    cfg = flower_config(data, tmp_path / 'work', samples=(8, 5), val_dataloader=None, val_cfg=None, val_evaluator=None)  # fmt: skip
    cfg.test_dataloader.dataset.update(folders(data, tmp_path / 'fewer', FLOWERS[1:]))
    build(cfg).train()
    cfg.load_from, listed = str(tmp_path / 'work/epoch_1.pth'), tmp_path / 'fewer/list.txt'
    paths = sorted(listed.parent.glob('*/*.jpg'))
    listed.write_text(''.join(f'{path} {FLOWERS.index(path.parent.name)}\n' for path in paths))
    own, steps = 'test_dataloader.dataset', cfg.test_dataloader.dataset.pipeline
    ways = {
        'NextLabel,': {f'{own}.pipeline': [dict(type='NextLabel'), *steps]},
        'NextLabelDataset': {f'{own}.type': NextLabelDataset},
        'SubsetHead': {'model.head.type': 'SubsetHead'},
        'SubsetAccuracy': {'test_evaluator.type': 'SubsetAccuracy'},
        'NextLabelHook': {'custom_hooks': [dict(type='NextLabelHook')]},
        'only 4 of those 5': {'model.head.num_classes': 4},
        'the label 4': {f'{own}.ann_file': 'list.txt', f'{own}.classes': FLOWERS[1:]},
    }
    for words, changes in ways.items():
        changed = copy.deepcopy(cfg)
        changed.merge_from_dict(changes)
        with pytest.raises(UsageError, match=f'{words}.*match_classes=False.*always=True'):
            build(changed).test()

    checkpoint = torch.load(cfg.load_from, weights_only=True)
    del checkpoint['meta']['mmgpuaug']
    torch.save(checkpoint, changed.load_from.replace('epoch_1', 'stock'))
    changed.load_from, watch = changed.load_from.replace('epoch_1', 'stock'), Watch()
    (tester := build(changed, watch)).test()
    assert named_rightly(watch.samples(False)) and 'always=True' in log_of(tester)

    cfg.train_dataloader.dataset.pipeline.insert(0, dict(type='NextLabel'))
    build(cfg).train()
    with pytest.raises(UsageError, match='go through NextLabel,'):
        build(cfg).test()


def test_a_class_that_was_not_learnt_stops_a_run_but_not_fine_tuning(data, tmp_path):
    cfg = flower_config(data, tmp_path / 'work', samples=(8, 5))
    everything = dict(cfg.train_dataloader.dataset)
    cfg.train_dataloader.dataset.update(folders(data, tmp_path / 'fewer', FLOWERS[1:]))
    runner = build(cfg)
    with pytest.raises(UsageError, match="val_dataloader has the class 'daisy', and train_"):
        runner.train()
    assert runner.iter == 0
    cfg.gpuaug = dict(match_classes=False)
    build(cfg).train()

    cfg.update(gpuaug=None, val_dataloader=None, val_cfg=None, val_evaluator=None)
    build(cfg).train()
    cfg.update(load_from=str(tmp_path / 'work/epoch_1.pth'), resume=True)
    cfg.train_dataloader.dataset = everything
    with pytest.raises(UsageError, match=r"'daisy', and the checkpoint does not.*load_from"):
        build(cfg).train()
    cfg.resume, watch = False, Watch()
    tuner = build(cfg, watch)
    tuner.train()
    assert named_rightly(watch.samples(True))
    tuner.test()
    assert named_rightly(watch.samples(False))
