"""No stand-in outlasts its batch, and code that cannot use one gets real pixels."""

import dataclasses
from unittest import mock

import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.dlpack import to_dlpack
from torchvision import tv_tensors
from torchvision.transforms import v2

import mmgpuaug

from .test_loader import FIXED, Custom, Own, assert_same, both, opened


@pytest.mark.parametrize('load', [opened, mmgpuaug.open_image])
@pytest.mark.parametrize(
    ('first', 'kind'), [(v2.CenterCrop(30), Image.Image), (FIXED, tv_tensors.Image)]
)
def test_a_datasets_own_cache_holds_the_results_and_not_their_sources(
    first, kind, load, root, on_device
):
    kept = {}

    def build(image, index):
        if index not in kept:
            kept[index] = first(image)
        return v2.Compose([v2.CenterCrop(9), v2.ToImage()])(kept[index])

    loader = mmgpuaug.DataLoader(Own(root, build, load), 4)
    epochs = [list(loader), list(loader)]
    assert {type(one) for one in kept.values()} == {kind} and on_device() == 16
    assert not any(hasattr(one, 'lazy') for one in kept.values())
    kept.clear()
    assert_same(epochs, [list(torch_data.DataLoader(loader.dataset, 4))] * 2)


@dataclasses.dataclass
class Derived:
    samples: list

    def __post_init__(self):
        self.images = torch.stack([image for image, _ in self.samples])


@pytest.mark.parametrize('collate', [Custom, Derived])
def test_none_reaches_the_loop_inside_an_object_of_the_users(collate, root):
    dataset = Own(root, lambda image, i: (FIXED(image), i))
    ours, theirs = (
        [vars(batch) for batch in kind(dataset, 4, collate_fn=collate)]
        for kind in (mmgpuaug.DataLoader, torch_data.DataLoader)
    )
    assert_same(ours, theirs)


def test_the_table_tells_of_the_batch_and_not_of_an_image_that_is_kept_besides(root):
    class Stream(torch_data.IterableDataset):
        def __iter__(self):
            for path in sorted(root.glob('*/*')):
                image = FIXED(mmgpuaug.open_image(path))
                yield image

    assert {row.runs for row in both(Stream(), 4).rows()} == {'device'}


def by_address(tensor):
    return torch.from_dlpack(to_dlpack(tensor)).clone()


def as_data(tensor):
    other = torch.zeros(1)
    other.data = tensor
    return other + 1


@pytest.mark.parametrize('use', [by_address, as_data])
@pytest.mark.parametrize('in_collate', [False, True])
def test_code_that_cannot_use_one_gets_real_pixels_and_a_warning(use, in_collate, root):
    steps = v2.Compose([FIXED, v2.ToPureTensor()])
    dataset = Own(root, lambda image, i: steps(image) if in_collate else use(steps(image)))
    collate = (lambda images: use(torch.stack(images))) if in_collate else None
    with mock.patch.object(mmgpuaug.log, 'warn') as warn:
        loader = mmgpuaug.DataLoader(dataset, 4, collate_fn=collate)
        assert_same(list(loader), list(torch_data.DataLoader(dataset, 4, collate_fn=collate)))
    again = [call for call in warn.call_args_list if 'fetched again' in call.args[0]]
    assert len(again) == 1


def test_torchscript_sees_the_shape_of_a_stack(root):
    count = torch.jit.CompilationUnit('def count(x):\n    return x.size(0) * x.size(-1)\n').count
    both(Own(root, lambda image, i: FIXED(image)), 4, collate_fn=lambda x: count(torch.stack(x)))


def test_an_attribute_of_the_users_stays_on_an_image_that_is_read(root):
    def build(image, index):
        image.number = index
        return image.getpixel((3, 3)), image.number

    both(Own(root, build), 4)
