import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmpretrain.datasets import PackInputs
from mmpretrain.models import ClsDataPreprocessor
from mmpretrain.models.losses import CrossEntropyLoss

from mmgpuaug import GpuDataPreprocessor, PackRawInputs, UsageError, log
from mmgpuaug.loader import PackedBatch
from mmgpuaug.plan import Mix
from mmgpuaug.preprocessor import module, moment

from ..support import NORM, batch_of, noise, preprocessor_for, run, set_moment

CROP = [dict(type='RandomResizedCrop', scale=8)]


def augments(*names, **options):
    return dict(augments=[dict(type=name, alpha=1.0) for name in names], **options)


def labelled(n, size=(12, 12)):
    """Image i is flat, of value 20 * i, and has label i."""
    return [dict(img=np.full((*size, 3), 20 * i, np.uint8), gt_label=i) for i in range(n)]


def scores_of(result):
    return torch.stack([sample.gt_score for sample in result['data_samples']]).cpu()


@pytest.mark.parametrize(
    'options, shapes',
    [
        (NORM, [(9, 11, 3)] * 2),
        ({}, [(9, 11, 3)] * 2),
        (
            {**NORM, 'to_rgb': False, 'pad_size_divisor': 8, 'pad_value': -1},
            [(9, 11, 3), (20, 3, 3)],
        ),
        (dict(mean=[33.0], std=[78.0], to_rgb=True), [(9, 11)] * 2),
        (NORM, [(9, 11)] * 2),
    ],
)
def test_with_no_steps_it_is_the_stock_preprocessor(backend, options, shapes):
    samples = [dict(img=noise(*shape, seed=k), gt_label=k) for k, shape in enumerate(shapes)]
    stock = ClsDataPreprocessor(**options)(pseudo_collate([PackInputs()(one) for one in samples]))
    ours = run([], samples, backend, **options)
    torch.testing.assert_close(ours['inputs'].cpu(), stock['inputs'], atol=1e-5, rtol=0)
    assert [one.gt_label.tolist() for one in ours['data_samples']] == [[0], [1]]
    assert all(one.gt_label.device.type == backend[1].type for one in ours['data_samples'])
    assert 'gt_score' not in ours['data_samples'][0]


def test_an_unnamed_batch_is_not_augmented_and_that_is_said_once():
    batch = default_collate([PackInputs()(one) for one in labelled(3)])
    ours = preprocessor_for(CROP, to_onehot=True, num_classes=3, **NORM)
    with mock.patch.object(log, 'warn') as warn:
        results = [ours(copy.deepcopy(batch), True) for _ in range(2)]
    assert torch.equal(results[0]['inputs'], ClsDataPreprocessor(**NORM)(batch)['inputs'])
    assert scores_of(results[0]).dtype == torch.float32 and warn.call_count == 1


@pytest.mark.parametrize('collate', [default_collate, pseudo_collate])
def test_either_collate_function_packs_one_buffer(collate):
    images = [noise(5, 9, 3), noise(30, 2, 3)[::-1]]
    batch = collate([PackRawInputs('train')(dict(img=image)) for image in images])
    packed = pickle.loads(pickle.dumps(batch))['inputs']
    assert isinstance(packed, PackedBatch) and packed.sources.data.shape == (
        5 * 9 * 3 + 30 * 2 * 3,
    )
    assert all(np.array_equal(packed[i].permute(1, 2, 0), images[i]) for i in range(2))


def test_one_hot_targets_are_float_and_fit_the_loss(backend):
    result = run([], labelled(3), backend, to_onehot=True, num_classes=4)
    assert (
        torch.equal(scores_of(result), torch.eye(4)[:3])
        and result['data_samples'][0].num_classes == 4
    )
    assert CrossEntropyLoss()(torch.zeros(3, 4), scores_of(result)) == pytest.approx(np.log(4))


@pytest.mark.parametrize('per_image', [False, True])
@pytest.mark.parametrize('name', ['Mixup', 'CutMix'])
@pytest.mark.parametrize('n', [1, 3, 7])
def test_targets_say_what_the_pixels_hold(backend, n, name, per_image):
    options = dict(num_classes=7, batch_augments=augments(name), mix_per_image=per_image)
    result = run([], labelled(n), backend, seed=n, **options)
    scores = scores_of(result)
    assert (scores >= 0).all() and torch.allclose(scores.sum(dim=1), torch.ones(n))
    assert torch.allclose(
        result['inputs'].mean(dim=(1, 2, 3)).cpu(), scores @ (20 * torch.arange(7.0)), atol=1e-3
    )
    if n == 7:
        shares = {round(share, 5) for share in scores.diagonal().tolist()} - {1}
        assert len(shares) > 1 if per_image else len(shares) == 1


@pytest.mark.parametrize(
    'given', [dict(gt_label=[[0, 2], [1]]), dict(gt_score=[[1, 0, 1], [0, 1, 0]])]
)
def test_multi_labels_mix(backend, given):
    ((key, values),) = given.items()
    samples = [{'img': noise(4, 4, 3), key: value} for value in values]
    mix = Mix(np.array([1, 0]), np.full(2, 0.7), np.zeros((2, 4), int), np.full(2, 0.7))
    with mock.patch.object(module, 'draw_mix', return_value=(mix, None)):
        result = run([], samples, backend, num_classes=3, batch_augments=augments('Mixup'))
    assert torch.allclose(scores_of(result), torch.tensor([[0.7, 0.3, 0.7], [0.3, 0.7, 0.3]]))


def test_a_sample_may_have_no_label_of_many():
    samples = [dict(img=noise(4, 4, 3), gt_label=labels) for labels in ([], [1, 2])]
    assert scores_of(run([], samples, to_onehot=True, num_classes=3)).tolist() == [
        [0, 0, 0],
        [0, 1, 1],
    ]


@pytest.mark.parametrize('one_hot', [False, True])
@pytest.mark.parametrize('label', [5, -1])
def test_a_label_out_of_range_names_its_sample(label, one_hot):
    samples = [
        dict(img=noise(4, 4, 3), gt_label=[0, 1]),
        dict(img=noise(4, 4, 3), gt_label=label, img_path='b.jpg'),
    ]
    with pytest.raises(
        UsageError, match=rf'sample 1 \(b.jpg\) has label {label}, but num_classes=5'
    ):
        run([], samples, to_onehot=one_hot, num_classes=5, check_labels=not one_hot)
    with pytest.raises(UsageError, match=r'Set data_preprocessor\.num_classes'):
        run([], samples, to_onehot=True)


def test_other_batch_augments_run_after_the_finish(backend):
    def reverse(inputs, scores):
        return inputs.flip(0), scores.flip(0)

    options = dict(num_classes=6, output_dtype='float16', channels_last=True)
    result = run([], labelled(6), backend, batch_augments=dict(augments=[reverse]), **options)
    assert result['inputs'][:, 0, 0, 0].tolist() == [100, 80, 60, 40, 20, 0]
    assert result['inputs'].dtype == torch.float16 and scores_of(result).argmax(dim=1).tolist() == [
        5,
        4,
        3,
        2,
        1,
        0,
    ]
    first, again = (
        run([], labelled(6), backend, num_classes=6, batch_augments=augments('ResizeMix'))
        for _ in 'ab'
    )
    assert torch.equal(first['inputs'], again['inputs']) and scores_of(first).diagonal().min() < 1
    assert torch.allclose(
        first['inputs'].mean(dim=(1, 2, 3)).cpu(),
        scores_of(first) @ (20 * torch.arange(6.0)),
        atol=1e-3,
    )
    with pytest.raises(UsageError, match='ResizeMix mixes whole'):
        GpuDataPreprocessor(batch_augments=augments('ResizeMix'), mix_per_image=True)


def test_nothing_is_mixed_outside_training_and_a_config_builds_twice():
    config = augments('Mixup', 'CutMix', probs=[0.5, 0.5])
    for _ in range(2):
        result = preprocessor_for([], num_classes=4, batch_augments=config)(
            batch_of(labelled(4)), False
        )
        assert torch.equal(scores_of(result), torch.eye(4))


def test_it_ignores_autocast_unless_asked_and_records_no_gradient():
    weight = torch.ones(1, requires_grad=True)
    steps = [lambda batch: batch @ torch.eye(12) * weight]
    samples = [noise(12, 12, 3)]
    with torch.autocast('cpu'):
        plain, half = (
            run(steps, samples)['inputs'],
            run([], samples, output_dtype='autocast')['inputs'],
        )
    assert np.array_equal(plain[0].permute(1, 2, 0), samples[0]) and half.dtype == torch.bfloat16
    assert run([], samples, output_dtype='autocast')['inputs'].dtype == torch.float32


def test_a_batch_shares_no_memory_with_a_later_one(backend):
    built, size = preprocessor_for([], backend), 64 if backend[0] == 'triton' else 400
    first = built(batch_of([noise(size, size, 3)]))['inputs'][0, :, 5:]
    kept = first.clone()
    for seed in range(1, 4):
        built(batch_of([noise(size, size, 3, seed=seed)]))
    assert torch.equal(first, kept)


def test_each_part_of_the_key_changes_the_draw():
    images = [noise(30, 30, 3)] * 4

    def draw(seed=1, iteration=0, rank=0, calls=1):
        built = GpuDataPreprocessor(pipelines=dict(train=CROP))
        set_moment(seed, iteration + 7)
        built(batch_of(images))  # earlier iterations leave no trace
        set_moment(seed, iteration)
        np.random.seed(None)
        with mock.patch.object(moment, 'get_rank', return_value=rank):
            return [built(batch_of(images))['inputs'] for _ in range(calls)][-1]

    changes = [
        {},
        dict(seed=2),
        dict(seed=1 + 2**32),
        dict(iteration=1),
        dict(rank=1),
        dict(calls=2),
    ]
    assert len(torch.stack([draw(**change) for change in changes]).unique(dim=0)) == len(changes)
    assert torch.equal(draw(), draw())


def test_a_batch_may_mix_pipelines(backend):
    pipelines = dict(
        a=[dict(type='Resize', scale=4), dict(type='Invert', prob=1.0)],
        b=[dict(type='CenterCrop', crop_size=4)],
    )
    batch = default_collate(
        [PackRawInputs(name)(one) for name, one in zip('aba', labelled(3), strict=True)]
    )
    built = GpuDataPreprocessor(pipelines=pipelines, kernels=backend[0]).to(backend[1])
    assert built(batch)['inputs'].flatten(1).unique(dim=1).tolist() == [[255], [20], [215]]
    with pytest.raises(UsageError, match=r"names the pipeline 'c'.*\['a', 'b'\]"):
        built(batch_of(labelled(1), 'c'))


@pytest.mark.parametrize(
    'image', [np.zeros((4, 4, 3)), np.zeros((4, 4), np.int16), np.zeros((4, 4, 17), np.uint8), None]
)
def test_images_that_the_kernels_do_not_take_are_refused(image):
    with pytest.raises(UsageError, match='uint8, uint16 or float32 with 1 to 16 channels'):
        batch_of([image])
