"""Targets that travel in the head of a batch's buffer."""

import pytest
import torch
from mmengine.structures import BaseDataElement, PixelData

from mmgpuaug.loader import sending
from mmgpuaug.loader.head import Head

from ..fake_cuda import CUDA, fake_cuda
from ..support import PACK, InMemory, noise, our_loader


def batch_with_head():
    samples = [dict(img=noise(9, 7, 3, seed=n), gt_label=n) for n in range(8)]
    (batch,) = our_loader(InMemory(samples, [PACK]), workers=1, has_head=True)
    return batch


def test_one_upload_brings_pixels_and_targets_and_nothing_waits():
    batch = batch_with_head()
    with fake_cuda() as device:
        moved = [one.to(CUDA) for one in batch.on_device(CUDA)['data_samples']]
    assert (device.uploads, device.waits, device.downloads) == (1, 0, 0)
    assert {one.gt_label.device for one in moved} == {CUDA}


def test_the_targets_and_pixels_arrive(either_device):
    batch = batch_with_head()
    labels = [one.gt_label for one in batch.on_device(either_device)['data_samples']]
    assert labels[0].device.type == either_device.type
    assert torch.cat(labels).tolist() == list(range(8))
    assert (batch['inputs'][7].permute(1, 2, 0).numpy() == noise(9, 7, 3, seed=7)).all()


@pytest.mark.parametrize(
    ('least', 'most', 'size'), [(0, 255, 1), (0, 256, 2), (-1, 9, 2), (0, 1 << 15, 4), (-(1 << 31) - 1, 0, 8)]
)  # fmt: skip
def test_a_map_travels_in_the_smallest_type_that_holds_it(least, most, size):
    labels = torch.randint(least, most + 1, (1, 64, 128))[..., ::2]
    labels[0, 0, :2] = torch.tensor([least, most])
    sample = BaseDataElement(map=PixelData(data=labels), none=torch.empty(0, 4), one=torch.tensor(True), metainfo=dict(note=torch.ones(2)))  # fmt: skip
    assert Head([sample]).nbytes == 64 * 64 * size + 64
    sent = sending.loads(sending.dumps(sample)).map.data
    assert torch.equal(sent, labels) and sent.dtype == labels.dtype
