"""``loader.verify()`` and ``print(loader)``."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from timm.data import create_transform
from torch.utils.data import IterableDataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mmgpuaug
from mmgpuaug.errors import VerificationError
from mmgpuaug.kernels import Execution
from mmgpuaug.kernels.cpu import CpuKernels
from mmgpuaug.lazy import LazyImage
from mmgpuaug.plain.adapting import Series
from mmgpuaug.plain.pixels import PILLOW
from mmgpuaug.plan.randomness import RandomState

from .test_loader import TO_INPUT, Own

BASIC = [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4), *TO_INPUT]


@pytest.fixture
def loader(root):
    def build(steps=BASIC, sample=None, **options):
        transform = v2.Compose(steps) if isinstance(steps, list) else steps
        dataset = ImageFolder(root, transform) if sample is None else Own(root, sample)
        return mmgpuaug.DataLoader(dataset, **{'batch_size': 4, 'shuffle': True, **options})

    return build


def mixed(samples):
    return v2.MixUp(num_classes=2)(*default_collate(samples))


def with_targets(image, index):
    mask = tv_tensors.Mask(torch.arange(image.height * image.width).view(image.size[::-1]) % 7)
    boxes = tv_tensors.BoundingBoxes([[3, 4, 30, 40]], format='XYXY', canvas_size=mask.shape)
    return v2.Compose(BASIC)(dict(image=image, mask=mask, boxes=boxes, name=str(index)))


SOUND = dict(
    bicubic=dict(steps=[v2.CenterCrop(32), v2.RandomEqualize(1), v2.RandomRotation((5, 9), 3), *TO_INPUT]),
    worker=dict(num_workers=1),
    in_order=dict(shuffle=False, batch_size=3),
    steep=dict(steps=[v1.Resize((24, 24)), v1.RandomSolarize(128, 1), v1.RandomEqualize(1), v1.ToTensor()]),
    timm=dict(steps=create_transform(24, is_training=True, auto_augment='rand-m9', re_prob=0.5)),
    lambdas=dict(steps=[BASIC[0], v2.Lambda(lambda image: image.rotate(9)), *TO_INPUT, torch.flatten]),
    mixup=dict(collate_fn=mixed),
    pil=dict(steps=BASIC[:2], collate_fn=list),
    views=dict(sample=lambda image, _: [v2.Compose(BASIC)(image) for _ in 'ab'], batch_size=2),
    targets=dict(sample=with_targets, collate_fn=tuple),
)  # fmt: skip


@pytest.mark.parametrize('name', SOUND)
def test_a_sound_loader_passes_with_every_sample_compared(loader, capsys, name):
    loader(**SOUND[name]).verify(images=4)
    report = capsys.readouterr().out
    assert 'PASS: every sample is within the bounds' in report and '8 of 8' in report


def test_looking_changes_no_batch_and_no_generator(loader):
    plain, seen = (loader(generator=torch.Generator().manual_seed(3)) for _ in 'ab')
    before = RandomState.now()
    str(seen), seen.verify(images=2)
    np.testing.assert_equal(RandomState.now(), before)
    torch.testing.assert_close(list(seen), list(plain), rtol=0, atol=0)


def test_looking_takes_no_index_from_a_sampler_that_gives_each_once(loader):
    seen = loader(shuffle=None, sampler=(index % 4 for index in range(7)))
    assert 'RandomResizedCrop' in str(seen)
    assert [len(labels) for _, labels in seen] == [4, 3]


def shifted_crop(image, top, left, *size, crop=LazyImage.cropped):
    return crop(image, max(top - 1, 0), left, *size)


def dimmed(execution, *args, finish=Execution.finish, **kwargs):
    return finish(execution, *args, **kwargs) * 0.9


def two_levels_off(kernels, source, op, out, resample=CpuKernels.resample):
    resample(kernels, source, op, out)
    kernels.flush()
    out.data.bitwise_xor_(2)


@pytest.mark.parametrize(
    ('owner', 'name', 'fault', 'step'),
    [
        (type(PILLOW), 'contrast', lambda _, image, factor: image, 'ColorJitter'),
        (LazyImage, 'cropped', shifted_crop, 'RandomResizedCrop'),
        (CpuKernels, 'resample', two_levels_off, 'RandomResizedCrop'),
        (Execution, 'finish', dimmed, 'the end'),
        (
            Series,
            'steps',
            lambda self: [s for s in self.transforms if s is not BASIC[2]],
            'the end',
        ),
    ],
    ids=['adapter', 'op', 'kernel', 'finish', 'walk'],
)
def test_a_fault_of_ours_fails_and_is_located(loader, owner, name, fault, step):
    with (
        mock.patch.object(owner, name, fault),
        pytest.raises(VerificationError, match=f'first depart from stock at {step}'),
    ):
        loader().verify(images=2)


def test_a_step_with_its_own_generator_is_named_and_hides_no_fault(loader, capsys):
    rng = random.Random(0)

    def jitter(image):
        return image.point(lambda level, gain=rng.random(): level * gain)  # noqa: B008

    steps = [BASIC[0], jitter, *BASIC[2:]]
    loader(steps).verify(images=2)
    assert 'jitter, which has a generator or a state of its own' in capsys.readouterr().out
    with (
        mock.patch.object(type(PILLOW), 'contrast', lambda self, image, _: self.invert(image)),
        pytest.raises(VerificationError, match='at ColorJitter'),
    ):
        loader(steps).verify(images=2)


def test_to_compare_nothing_is_to_fail(loader):
    with pytest.raises(VerificationError, match=r'(?s)ZeroDivisionError.*nothing of DataLoader'):
        loader([lambda _: 1 / 0]).verify(images=2)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(np.arange(4))


def test_a_stream_is_not_read_by_looking():
    streamed = mmgpuaug.DataLoader(Stream(), 2)
    assert 'known after the first batch' in str(streamed)
    with pytest.raises(mmgpuaug.UsageError, match='IterableDataset'):
        streamed.verify()


def test_the_table_says_where_each_step_runs_before_and_after_a_pass(loader):
    shown = loader([BASIC[0], v2.Lambda(lambda image: image.rotate(9)), *BASIC[1:]])
    for _ in 'ab':
        rows = {line.split()[1]: line for line in str(shown).splitlines() if line.startswith('transform')}  # fmt: skip
        assert 'Lambda needs its result' in rows['RandomResizedCrop']
        assert 'reads the pixels of 100% of the images' in rows['Lambda']
        assert rows['ColorJitter'].split()[2] == rows['Normalize'].split()[2] == 'device'
        assert 'cache: the image cache takes' in str(shown) and 'gpuaug.cache' not in str(shown)
        list(shown)
