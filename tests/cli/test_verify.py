"""`verify` passes what is right, names the step that is wrong, and says what it cannot tell."""

import re
from unittest import mock

import mmcv
import numpy as np
import pytest
from mmengine.registry import DATASETS, TRANSFORMS
from mmpretrain.datasets import CustomDataset
from mmpretrain.datasets import transforms as stock

from mmgpuaug import DeviceTransform, GpuDataPreprocessor, offload
from mmgpuaug.cli import main
from mmgpuaug.kernels import Execution
from mmgpuaug.kernels.cpu import CpuKernels
from mmgpuaug.lazy import ADAPTERS, LazyImage
from mmgpuaug.preprocessor.labels import Labels
from mmgpuaug.targets import kinds

from ..support import LOAD, PACK, bright_crop, flower_config
from ..zoos.support import views_config

CROP, FLIP = dict(type='RandomResizedCrop', scale=32), dict(type='RandomFlip', prob=0.5)
RESIZE, INVERT = dict(type='Resize', scale=32), dict(type='Invert', prob=1.0)
ERASE = dict(type='RandomErasing', erase_prob=1.0, mode='rand')
AUGMENT = dict(type='RandAugment', policies='timm_increasing', num_policies=2, magnitude_level=9)
TARGETS = ['gt_seg_map', 'gt_masks', 'gt_depth_map', 'gt_bboxes', 'gt_bboxes_labels']


@pytest.fixture
def verify(tmp_path, capsys):
    """The command's exit status, and what it has printed."""

    def run(cfg, *flags, phase='train'):
        cfg.dump(tmp_path / 'config.json')
        flags = [*flags, *['--phase', phase] * bool(phase), '-o', str(tmp_path / 'worst.png')]
        capsys.readouterr()
        status = main(['verify', str(tmp_path / 'config.json'), '-n', '4', *flags])
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def no_picture():
    with mock.patch('mmgpuaug.cli.verify.contact_sheet') as drawn:
        yield drawn


@TRANSFORMS.register_module()
class WithTargets:
    """Stripes in the maps, a box in the middle, and one in a corner."""

    def __call__(self, results):
        height, width = results['img_shape']
        stripes = np.add.outer(np.arange(height) // 30, np.arange(width) // 50).astype(np.uint8)
        boxes = np.array([[0.3, 0.3, 0.7, 0.6], [0, 0, 0.02, 0.02]]) * (
            width,
            height,
            width,
            height,
        )
        results.update(gt_bboxes=boxes.astype(np.float32), gt_bboxes_labels=np.array([3, 4]))
        results.update(gt_seg_map=stripes, gt_depth_map=stripes / np.float32(7))
        results['gt_masks'] = np.stack([stripes % 2, stripes % 3 == 0])
        return results


@TRANSFORMS.register_module()
class OwnDice:
    """Draws from a generator that no seed reaches: a shift of the values, or a width."""

    def __init__(self, crops=False):
        self.crops, self.rng = crops, np.random.default_rng()

    def __call__(self, results):
        image, draw = results['img'], int(self.rng.integers(1, 100))
        results['img'] = image[:, draw:] if self.crops else image + np.uint8(draw)
        return results


@TRANSFORMS.register_module()
class DarkensTheBatch(DeviceTransform):
    def plan(self, plan, index):
        plan.table(index, np.arange(256) * plan.rng.uniform(0.3, 1, (len(index), 1, 1)))


@TRANSFORMS.register_module()
class ToUnit:
    def __call__(self, results):
        results['img'] = results['img'] / np.float32(255)
        return results


@DATASETS.register_module()
class OwnDiceDataset(CustomDataset):
    def __getitem__(self, index):
        return super().__getitem__(int(np.random.default_rng().integers(len(self))))


def with_targets(data, tmp_path, steps):
    cfg = flower_config(data, tmp_path, [dict(type='WithTargets'), *steps])
    cfg.train_dataloader.dataset.pipeline[-1] = dict(PACK, algorithm_keys=TARGETS)
    return cfg


def wrong_kernel(name, every=1):
    """While it holds, that kernel is one level off in some of its values."""
    right = getattr(CpuKernels, name)

    def wrong(self, source, op, out):
        right(self, source, op, out)
        self.flush()
        out.data.bitwise_xor_(out.data % every == every - 1)

    return mock.patch.object(CpuKernels, name, wrong)


def upside_down(results):
    results['img'] = results['img'][::-1]


def wrong_adapter(step_class, edit):
    """While it holds, the adapter of that class calls `edit` on its results."""
    adapter = ADAPTERS[step_class][0]
    right = adapter.transform

    def wrong(self, results):
        results = right(self, results)
        edit(results)
        return results

    return mock.patch.object(adapter, 'transform', wrong)


def test_a_sound_config_passes_through_workers_and_caches(data, tmp_path, verify, either_device):
    cfg = flower_config(data, tmp_path / 'work', [CROP, FLIP, AUGMENT], workers=2)
    cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=1.0))
    status, said = verify(cfg, phase=None)
    assert status == 0 and 'PASS' in said and f'On {either_device.type}' in said, said
    for phase in ('train', 'val'):
        assert re.search(rf'{phase} +8 of 8 +0\.\d+ levels.* +equal +equal\n', said)
        assert re.search(f'{phase}: one worker.*the image cache takes', said)
    assert re.search(r'Not compared:\n- train: the batch augments.*\n\n', said)
    assert mmcv.imread(str(tmp_path / 'worst.png')).std() > 30 and not (tmp_path / 'work').exists()


@pytest.mark.usefixtures('no_picture')
class TestRightSamples:
    def test_a_steep_step_answers_for_its_own_error_alone(self, data, tmp_path, verify):
        """A resize that is a fifth of a level off is within its bound, whatever follows it."""
        dark = dict(type='Brightness', magnitude=0.9, prob=1.0, random_negative_prob=1.0)
        steep = dict(dark, magnitude=7, random_negative_prob=0.0)
        with wrong_kernel('resample', every=5):
            status, said = verify(flower_config(data, tmp_path, [dark, CROP, steep]))
        assert status == 0 and re.search(r'train +8 of 8 +0\.[1-4]\d+ levels, bound 0\.5', said), (
            said
        )

    def test_targets_that_stock_leaves_behind(self, data, tmp_path, verify):
        steps = [
            dict(type='RandomCrop', crop_size=120, padding=30),
            dict(type='Rotate', magnitude_range=(5, 40), prob=1.0),
            dict(CROP, scale=(50, 70)),
            FLIP,
        ]
        status, said = verify(with_targets(data, tmp_path, steps))
        assert status == 0 and re.search(r'8 of 8 +\S+ levels[^\n]* equal +- +equal', said), said
        assert 'gt_bboxes, which follows the image through RandomCrop' in said
        assert 'gt_seg_map' not in said

    def test_targets_that_stock_moves(self, data, tmp_path, verify):
        steps = [dict(RESIZE, scale=60), dict(type='CenterCrop', crop_size=40), FLIP, dict(type='Pad', size=(48, 44))]  # fmt: skip
        status, said = verify(with_targets(data, tmp_path, steps))
        assert status == 0 and re.search(r'equal +0\.00\d px', said), said
        assert 'Not compared' not in said

    def test_views(self, data, tmp_path, verify):
        small = [
            dict(CROP, scale=16),
            dict(type='GaussianBlur', magnitude_range=(0.1, 2), prob=0.5),
        ]
        views = dict(type='MultiView', num_views=[2, 1], transforms=[[CROP, FLIP], small])
        status, said = verify(views_config(data, tmp_path, [views]), phase=None)
        assert status == 0 and 'train  8 of 8' in re.sub(' +(?=8 of)', '  ', said), said

    @pytest.mark.parametrize('explicit', [False, True])
    def test_test_time_views(self, data, tmp_path, verify, explicit):
        flips = [dict(FLIP, prob=1.0), dict(FLIP, prob=0.0)]
        steps = [LOAD, RESIZE, dict(type='TestTimeAug', transforms=[flips, [PACK]])]
        cfg = flower_config(data, tmp_path, tta_pipeline=steps)
        if explicit:
            cfg.test_dataloader.dataset.pipeline = steps
            cfg = offload(cfg)
        flags = ['--tta'] * (not explicit)
        status, said = verify(cfg, *flags, phase='test')
        assert status == 0 and re.search('test +8 of 8', said), said
        with mock.patch.object(LazyImage, 'flipped', lambda image, *_: image):
            status, said = verify(cfg, *flags, phase='test')
        assert status == 1 and re.search("at (TestTimeAug's )?RandomFlip", said), said

    def test_the_explicit_form(self, data, tmp_path, verify):
        cfg = offload(flower_config(data, tmp_path, [CROP, FLIP, INVERT], workers=1))
        assert len(cfg.data_preprocessor.pipelines.train) == 3
        status, said = verify(cfg)
        assert status == 0 and re.search('train +8 of 8', said), said
        with wrong_adapter(stock.Invert, upside_down):
            status, said = verify(cfg)
        assert status == 1 and 'depart from stock at Invert' in said, said

    def test_the_configs_own_kernels_and_type_with_albumentations(self, data, tmp_path, verify):
        albu = dict(type='Albu', transforms=[dict(type='RandomBrightnessContrast', p=1.0)])
        options = dict(kernels='reference', output_dtype='bfloat16')
        status, said = verify(flower_config(data, tmp_path, [albu, CROP, FLIP], gpuaug=options))
        assert status == 0 and 'ReferenceKernels' in said and 'PASS: every sample' in said, said

    def test_a_crop_network(self, data, tmp_path, verify):
        status, said = verify(flower_config(data, tmp_path, [bright_crop(), CROP, FLIP], workers=1))
        assert status == 0 and re.search('train +8 of 8', said), said
        assert 'CropBySeg with stock, which has no such step' in said


class TestWrongOnPurpose:
    def test_floats_from_0_to_1(self, data, tmp_path, verify, no_picture):
        """No difference between two of those could reach half of a byte's level."""
        cfg = flower_config(data, tmp_path, [dict(type='ToUnit'), RESIZE])
        assert verify(cfg)[0] == 0
        with wrong_adapter(mmcv.Resize, upside_down):
            status, said = verify(cfg)
        assert status == 1 and 'depart from stock at Resize' in said, said

    def test_a_kernel(self, data, tmp_path, verify):
        rotate = dict(type='Rotate', angle=10, prob=1.0)
        inner = dict(type='RandomApply', transforms=[FLIP, rotate], prob=1.0)
        with wrong_kernel('warp'):
            status, said = verify(flower_config(data, tmp_path, [CROP, inner, INVERT], workers=1))
        assert status == 1 and 'PASS' not in said
        assert "8 of 8 samples first depart from stock at RandomApply's Rotate. In sample" in said
        assert re.search(
            r'differ by (1|0\.9\d+) grey levels on average, and the bound is 0.2', said
        )
        assert mmcv.imread(str(tmp_path / 'worst.png')).std() > 30

    @pytest.mark.parametrize(
        'edit, fault',
        [
            (upside_down, 'the pixels differ'),
            (lambda results: results.update(gt_label=9), 'gt_label is \\[?9'),
            (lambda results: results.update(img_shape=(1, 2)), r'img_shape is \[1, 2\], for \[32, 32'),
        ],
    )  # fmt: skip
    def test_an_adapter(self, data, tmp_path, verify, no_picture, edit, fault):
        with wrong_adapter(stock.Invert, edit):
            status, said = verify(flower_config(data, tmp_path, [CROP, INVERT, FLIP]))
        assert status == 1 and re.search(f'at Invert. In .*jpg.*\n  {fault}', said), said
        ((rows, _), _) = no_picture.call_args
        assert [cell.title for cell in rows[0]] == ['stock\nafter Invert', 'mmgpuaug\nafter Invert', 'difference']  # fmt: skip

    @pytest.mark.parametrize(
        'kind, steps, fault',
        [
            (kinds.Boxes, [RESIZE], 'at Resize.*\n  gt_bboxes is off by 1 pixels'),
            (kinds.SegmentationMap, [CROP], 'at RandomResizedCrop.*\n  gt_seg_map differs in'),
        ],
    )
    def test_a_target(self, data, tmp_path, verify, no_picture, kind, steps, fault):
        right = kind.move
        with mock.patch.object(kind, 'move', lambda *arguments: right(*arguments) + 1):
            status, said = verify(with_targets(data, tmp_path, steps))
        assert status == 1 and re.search(fault, said), said

    @pytest.mark.parametrize('part', ['labels', 'normalisation', 'an error'])
    def test_the_preprocessor(self, data, tmp_path, verify, no_picture, part):
        one_hot, finish = Labels.one_hot, Execution.finish
        wrong, fault = {
            'labels': (
                mock.patch.object(Labels, 'one_hot', lambda *given: one_hot(*given).roll(1, 1)),
                'at the end.*\n  gt_score is',
            ),
            'normalisation': (
                mock.patch.object(Execution, 'finish', lambda self, op, **_: finish(self, op, False)),
                'at the end.*\n  the pixels differ',
            ),
            'an error': (
                mock.patch.object(GpuDataPreprocessor, '_run', side_effect=IndexError('no such')),
                'it raises IndexError: no such',
            ),
        }[part]  # fmt: skip
        cfg = flower_config(data, tmp_path)
        cfg.data_preprocessor.update(to_onehot=True, num_classes=5)
        with wrong:
            status, said = verify(cfg)
        assert status == 1 and re.search(fault, said), said


@pytest.mark.usefixtures('no_picture')
class TestWhatCannotBeCompared:
    @pytest.mark.parametrize(
        'steps, count, gap',
        [
            ([CROP, ERASE], '8 of 8 ', 'the noise of RandomErasing'),
            ([CROP, ERASE, dict(type='Cutout', shape=8, prob=1.0)], '0 of 8, and 8 in part', 'what follows the noise'),
            ([CROP, dict(type='OwnDice'), FLIP], '8 of 8 ', 'OwnDice, which has a generator'),
            ([FLIP, dict(type='OwnDice', crops=True), CROP], r'\d of 8, and \d in part', 'and all that follows it'),
            ([CROP, dict(type='DarkensTheBatch'), FLIP], '8 of 8 ', 'DarkensTheBatch, which draws for'),
        ],
    )  # fmt: skip
    def test_it_is_named_and_hides_no_fault(self, data, tmp_path, verify, steps, count, gap):
        cfg = flower_config(data, tmp_path, [INVERT, *steps])
        status, said = verify(cfg)
        assert status == 0 and re.search(f'(?s)train +{count}.*Not compared:.*{gap}', said), said
        with wrong_adapter(stock.Invert, upside_down):
            status, said = verify(cfg)
        assert status == 1 and '8 of 8 samples first depart from stock at Invert' in said, said

    def test_a_fault_after_a_step_with_its_own_generator_shows(self, data, tmp_path, verify):
        with wrong_adapter(stock.Invert, upside_down):
            status, said = verify(
                flower_config(data, tmp_path, [CROP, dict(type='OwnDice'), INVERT])
            )
        assert status == 1 and 'depart from stock at Invert' in said, said

    def test_a_step_that_stock_cannot_run(self, data, tmp_path, verify):
        cfg = flower_config(data, tmp_path, [CROP, dict(type='ColorTransform', magnitude=0.5, prob=1.0)])  # fmt: skip
        cfg.train_dataloader.dataset.pipeline[0] = dict(LOAD, color_type='grayscale')
        status, said = verify(cfg)
        assert status == 0 and '0 of 8, and 8 in part' in said, said
        assert 'ColorTransform and all that follows it, which stock cannot run (' in said

    @pytest.mark.parametrize('cause', ['missing files', 'the dataset draws'])
    def test_to_compare_nothing_is_to_fail(self, data, tmp_path, verify, cause):
        cfg = flower_config(data, tmp_path, samples=(400, 2))
        if cause == 'missing files':
            (tmp_path / 'list.txt').write_text('a.jpg 0\nb.jpg 1\n')
            cfg.train_dataloader.dataset.update(ann_file=str(tmp_path / 'list.txt'), indices=None)
        else:
            cfg.train_dataloader.dataset.type = 'OwnDiceDataset'
        status, said = verify(cfg, '-n', '1')
        assert status == 1 and 'nothing of train could be compared' in said, said
        assert ('fails in stock too' if cause == 'missing files' else "dataset's own code") in said
