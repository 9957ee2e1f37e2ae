"""``CropBySeg`` as a step of a torchvision ``Compose``."""

import os
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mmgpuaug
from mmgpuaug import CropBySeg, UsageError
from mmgpuaug.networks.box_cache import BoxCache
from mmgpuaug.plain.spawning import starting_workers
from mmgpuaug.tuning import ranks

BOXES = [(8 + 4 * number, 4, 32 + 4 * number, 24 + 4 * (number % 3)) for number in range(6)]


class Red(nn.Module):
    """Finds what is red, so it needs the channels in order. It runs in one process only."""

    def __init__(self):
        super().__init__()
        self._calls, self._home = [], os.getpid()

    def forward(self, images):
        assert os.getpid() == self._home
        self._calls.append(len(images))
        return images[:, :1] - 127.0


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp('patches')
    (root / 'a').mkdir()
    for number, (left, top, right, bottom) in enumerate(BOXES):
        pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), np.uint8)
        pixels[..., 0] = 0
        pixels[top:bottom, left:right, 0] = 255
        Image.fromarray(pixels).save(root / 'a' / f'{number}.png')
    return root


def crop(model, **options):
    return CropBySeg(model, resize_shape=(48, 64), margin=0, **options)


def expected(root, after):
    images = (Image.open(root / 'a' / f'{n}.png').crop(box) for n, box in enumerate(BOXES))
    return torch.stack([after(image) for image in images])


def epoch(loader):
    return torch.cat([images for images, _ in loader])


@pytest.mark.parametrize(('version', 'workers'), [(v1, 0), (v2, 2)])
def test_the_network_runs_once_for_each_image_and_only_here(root, version, workers, capsys):
    network, after = Red(), [version.CenterCrop(18), version.PILToTensor()]
    dataset = ImageFolder(root, version.Compose([crop(network, chunk_size=8), *after]))
    loader = mmgpuaug.DataLoader(dataset, 3, num_workers=workers)
    wanted = expected(root, version.Compose(after))
    assert torch.equal(epoch(loader), wanted) and network._calls == [3, 3]
    assert 'training process' in str(loader) and not loader.findings.warnings.first
    assert torch.equal(epoch(loader), wanted) and network._calls == [3, 3]
    assert 'training process' not in str(loader) and loader.num_workers == workers
    loader.verify(images=3)
    assert 'PASS' in capsys.readouterr().out


def test_draws_after_the_pause_are_the_datasets_own(root, capsys):
    steps = [crop(Red, cache=False), v2.RandomResizedCrop(16), v2.ColorJitter(0.5), v1.ToTensor()]
    mmgpuaug.DataLoader(ImageFolder(root, v2.Compose(steps)), 3, num_workers=1).verify(images=3)
    assert '6 of 6' in capsys.readouterr().out


def test_outside_our_loader_it_is_an_ordinary_transform(root):
    image = Image.open(root / 'a' / '1.png')
    step, wanted = crop(Red), image.crop(BOXES[1])
    assert type(step(image)) is Image.Image and step(image).tobytes() == wanted.tobytes()
    assert torch.equal(step(v1.PILToTensor()(image)), v1.PILToTensor()(wanted))
    assert type(step(v2.ToImage()(image))) is tv_tensors.Image
    assert ImageFolder(root, v1.Compose([step]))[1][0].tobytes() == wanted.tobytes()


def test_ranks_learn_one_anothers_boxes_from_the_cache_file(root, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, 'world_size', lambda: 2)
    networks, shares, loaders = [Red(), Red()], [[0, 1, 2], [3, 4, 5]], []
    after = [v2.CenterCrop(18), v2.PILToTensor()]
    for network, share in zip(networks, shares, strict=True):
        step = crop(network, cache=tmp_path / 'boxes.npz')
        step.store = BoxCache(tmp_path / 'boxes.npz')  # as each process has its own
        loaders.append(
            mmgpuaug.DataLoader(ImageFolder(root, v2.Compose([step, *after])), 3, sampler=share)
        )
    for loader in loaders:
        epoch(loader)
    shares[1][:] = shares[0]
    iter(loaders[0])
    assert torch.equal(epoch(loaders[1]), expected(root, v2.Compose(after))[:3])
    assert [sum(network._calls) for network in networks] == [3, 3]


def test_what_it_cannot_do_is_refused_with_the_mend(root):
    image, step = Image.open(root / 'a' / '1.png'), crop(Red)
    late = ImageFolder(
        root, v1.Compose([v1.ToTensor(), step, v1.CenterCrop(8), v1.Normalize(0, 1)])
    )
    for fetch in (lambda: late[0], lambda: next(iter(mmgpuaug.DataLoader(late, 2)))):
        with pytest.raises(UsageError, match='Put it before ToTensor'):
            fetch()
    with pytest.raises(UsageError, match='does not move masks or boxes'):
        v2.Compose([step])(image, tv_tensors.Mask(torch.zeros(48, 64)))
    cold = ImageFolder(root, crop(Red, cache=False))
    with pytest.raises(Exception, match=r'Use mmgpuaug\.DataLoader'):
        next(iter(torch.utils.data.DataLoader(cold, num_workers=1)))
    blind = [crop(Red, mean=999, on_empty='error'), v1.ToTensor()]
    with pytest.raises(UsageError, match=r'found nothing in .*0\.png'):
        next(iter(mmgpuaug.DataLoader(ImageFolder(root, v1.Compose(blind)))))


def test_a_spawned_worker_gets_no_network_and_a_spawned_rank_gets_it(root):
    step = crop(Red(), cache=False)
    mmgpuaug.DataLoader(ImageFolder(root, v2.Compose([step, v2.PILToTensor()]))).prepare()
    assert b'_calls' in bytes(ForkingPickler.dumps(step))
    with starting_workers():
        sent = bytes(ForkingPickler.dumps(step))
    assert b'_calls' not in sent and type(ForkingPickler.loads(sent)) is CropBySeg


def test_a_stack_of_other_views_travels_with_a_paused_sample(root):
    cropped = v1.Compose([crop(Red()), v1.CenterCrop(18), v1.PILToTensor()])
    whole = v1.Compose([v1.CenterCrop(9), v1.PILToTensor()])

    def views(image):
        return cropped(image), torch.stack([whole(image)] * 2)

    views.steps = cropped  # where the loader finds it
    dataset = ImageFolder(root, views)
    loader = mmgpuaug.DataLoader(dataset, 6, num_workers=1)
    (((_, stacks), _),) = loader
    assert torch.equal(stacks, torch.stack([views[1] for views, _ in dataset]))
    assert not loader.findings.warnings.first
