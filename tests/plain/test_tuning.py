"""The worker guard, the image cache and the choice of a decoder, in a loop of the user's own."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import distributed
from torchvision.datasets import ImageFolder

import mmgpuaug
from mmgpuaug import log
from mmgpuaug.tuning import caching, ranks
from mmgpuaug.tuning.limits import Limits

from ..fake_codec import fake_codec
from ..guards.test_decoder import Machine
from .test_loader import DRAWN, FIXED

ROOMY = Limits(cores=3, memory=8 << 30, shared_memory=1 << 30, descriptors=1000)


@pytest.fixture
def said():
    lines = []
    with mock.patch.object(log, '_write', lambda _, line: lines.append(line)):
        yield lines


@pytest.fixture
def loader(root):
    def build(transform=DRAWN, limits=ROOMY, **options):
        built = mmgpuaug.DataLoader(ImageFolder(root, transform), 4, **options)
        with mock.patch.object(Limits, 'read', return_value=limits):
            built.tuner.settle()
        return built

    return build


def test_auto_takes_the_workers_that_fit_and_sizes_the_ring(loader):
    roomy = loader(num_workers='auto')
    assert roomy.num_workers == 3 and 4 * 24 * 24 * 3 <= roomy.ring.slot_bytes < 1 << 20
    assert loader(num_workers='auto', limits=replace(ROOMY, descriptors=20)).num_workers < 3


def test_a_number_is_kept_with_a_warning(loader, said):
    assert loader(num_workers=5).num_workers == 5
    assert any("Set num_workers 5 -> 3, or num_workers='auto'" in line for line in said)
    assert not any('gpuaug.' in line or 'train_dataloader' in line for line in said)


@pytest.mark.parametrize('workers', [0, 1])
def test_the_second_pass_comes_from_the_cache(loader, said, workers):
    cached = loader(FIXED, num_workers=workers)
    torch.testing.assert_close(list(cached), list(cached), rtol=0, atol=0)
    iter(cached)
    assert [line.split(': ')[2][:4] for line in said if 'were hits' in line] == ['0% o', '100%']
    assert loader(cache=False).choices['cache'] == 'no image cache, since cache is False'


def test_a_folder_serves_the_next_loader(loader, tmp_path):
    first = list(loader(FIXED, cache_dir=tmp_path))
    second = loader(FIXED, cache_dir=tmp_path)
    torch.testing.assert_close(list(second), first, rtol=0, atol=0)
    assert second.cache.use['hits'] == 8


def test_ranks_share_a_cache_and_never_wait_for_one_another(root, monkeypatch):
    """One rank has a loader to itself first, as for validation."""
    monkeypatch.setenv('LOCAL_WORLD_SIZE', '2')
    monkeypatch.setattr(distributed, 'all_gather_object', mock.Mock(side_effect=AssertionError))
    for module in (caching, ranks):
        monkeypatch.setattr(module, 'world_size', lambda: 2)
    dataset = ImageFolder(root, FIXED)
    list(first := mmgpuaug.DataLoader(dataset, 4))
    list(mmgpuaug.DataLoader(torch.utils.data.Subset(dataset, [0, 1]), 4))
    list(second := mmgpuaug.DataLoader(dataset, 4))
    assert (first.cache.use['hits'], second.cache.use['hits']) == (0, 8)
    assert "for the node's 2 ranks" in second.choices['cache']


def test_a_dropped_loader_is_freed_at_once(loader):
    dropped = loader(num_workers=1, persistent_workers=True)
    list(dropped), str(dropped)
    alive = weakref.ref(dropped)
    gc.disable()
    try:
        del dropped
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ('machine', 'shuffle', 'takes_over'),
    [(Machine(), True, True), (Machine(model=0.3), True, False), (Machine(), False, False)],
    ids=['starved', 'fed', 'validation'],
)
def test_auto_gives_the_card_the_jpegs_where_that_is_quicker(
    data, nvimgcodec, machine, shuffle, takes_over
):
    """An epoch has 16 batches, so the measurement spans two, and the third is all the card's."""
    images = torch.utils.data.Subset(ImageFolder(data / 'flowers/train', DRAWN), range(256))
    with fake_codec(), machine.timing(), mock.patch.object(Limits, 'read', return_value=ROOMY):
        auto = mmgpuaug.DataLoader(images, 16, shuffle, num_workers=1, cache=False)
        for _ in range(3 if shuffle else 1):
            list(auto)
        assert auto.routing.decoder.take_tally().files == 256 * takes_over
        assert (
            'cpu decodes' in auto.choices['decode']
        ) == takes_over and auto.routing.trial is None
        auto.routing.decoder.close()


def test_decode_device_needs_no_measurement(loader, nvimgcodec):
    with fake_codec():
        asked = loader(decode='device', num_workers=1)
        list(asked)
        assert asked.routing.decoder.take_tally().files >= 6  # one is a PNG, and one is grey
        asked.verify(images=4)
        asked.routing.decoder.close()
