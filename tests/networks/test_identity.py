"""No change of a network gives its old boxes, and a network is found where people keep it."""

import functools
import importlib
import sys
from unittest import mock

import pytest
import torch
import torchvision
from mmengine.registry import MODELS
from torch import nn

from mmgpuaug import log
from mmgpuaug.cli import main
from mmgpuaug.networks import CropByDet, CropBySeg, box_cache, factories, migration, network
from mmgpuaug.networks.box_cache import BoxCache

from ..support import flower_config
from .test_box_cache import box, key
from .test_model_crops import RESIZE, scene

HIDDEN = dict(channel=0)  # what no hash of a network can see


class Channel(nn.Module):
    def __init__(self, c, kept):
        super().__init__()
        self._c = dict(private=c, dict=dict(c=c), tensor=torch.tensor(c), hidden=None)[kept]

    def forward(self, images):
        c = HIDDEN['channel'] if self._c is None else self._c
        return images[:, int(c['c'] if isinstance(c, dict) else c)] - 128


def two_colours(k):
    image = scene(size=(64, 64))
    image[8:16, k : 20 + k, 2], image[40:44, k : 30 + k, 0] = 255, 255
    return image


def new_run(model, path, images=range(12), first_release=False):
    """The crops' heights, and how many were found anew, in what acts as a new process."""
    network._networks.clear()
    box_cache._caches.clear()
    crop = CropBySeg(model, resize_shape=64, margin=0, cache=path)
    if first_release:  # its keys, with no owner
        vars(crop).update(_key=migration._network_keys(crop)[migration.Release.FIRST], _owner=bytes(8))  # fmt: skip
    heights = {crop(dict(img=two_colours(k)))['img'].shape[0] for k in images}
    crop.store.save()
    return heights, crop.counts['predicted']


@pytest.mark.parametrize('kept', ['private', 'dict', 'tensor'])
@pytest.mark.parametrize('form', ['config', 'module'])
def test_another_argument_gives_new_boxes(tmp_path, kept, form):
    def go(c):
        model = Channel(c, kept) if form == 'module' else dict(type=f'{__name__}:Channel', c=c, kept=kept)  # fmt: skip
        return new_run(model, tmp_path / 'b.npz')

    with mock.patch.object(log, 'warn') as warn:
        assert [go(0), go(2), go(0), go(2)] == [({8}, 12), ({4}, 12), ({8}, 0), ({4}, 0)]
    assert not warn.called  # the keys told them apart, and not the check


def test_a_detectors_private_setting_is_in_the_key():
    def key_of(proposals):
        torch.manual_seed(0)
        make = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
        return CropByDet(make(weights_backbone=None, rpn_post_nms_top_n_test=proposals))._key

    assert key_of(10) == key_of(10) != key_of(100)


@pytest.mark.parametrize('first_release', [False, True])
def test_a_change_that_no_key_shows_is_caught_by_the_check(tmp_path, monkeypatch, first_release):
    model, path = dict(type=f'{__name__}:Channel', c=0, kept='hidden'), tmp_path / 'b.npz'
    assert new_run(model, path, first_release=first_release) == ({8}, 12)
    assert new_run(model, path, range(2)) == ({8}, 0)
    monkeypatch.setitem(HIDDEN, 'channel', 2)
    with mock.patch.object(log, 'warn') as warn:
        assert new_run(model, path, range(9)) == ({4}, 9)
    assert 'no longer gives the boxes' in warn.call_args[0][0]
    assert new_run(model, path) == ({4}, 3)  # the rest of the old boxes do not come back


def test_the_check_costs_eight_images(tmp_path):
    model = dict(type=f'{__name__}:Channel', c=0, kept='private')
    new_run(model, tmp_path / 'b.npz')
    with mock.patch.object(CropBySeg, 'predict', autospec=True, side_effect=CropBySeg.predict) as predict:  # fmt: skip
        assert new_run(model, tmp_path / 'b.npz') == ({8}, 0) and predict.call_count == 8


def test_an_edit_of_a_helper_in_another_file_or_of_live_weights_is_in_the_key(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for name, level in (('a', 1), ('a', 1), ('a', 200)):
        (tmp_path / 'helper_of_net.py').write_text(f'def shift(x):\n    return x - {level}\n')
        (tmp_path / f'{name}_net.py').write_text('import torch\nfrom helper_of_net import shift\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return shift(x)\n')  # fmt: skip
        with mock.patch.dict(sys.modules):
            importlib.invalidate_caches()
            importlib.import_module('linecache').clearcache()
            network._networks.clear()
            keys.append(CropBySeg(f'{name}_net:Net')._key)
    assert keys[0] == keys[1] != keys[2]
    layer = nn.Conv2d(3, 1, 1)
    before = CropBySeg(layer)
    before.load()
    nn.init.zeros_(layer.weight)
    assert CropBySeg(layer)._key != before._key


def test_the_boxes_of_older_networks_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(box_cache, 'MAX_ENTRIES', 20)
    for owner, numbers in ((b'older no', range(20)), (b'newer no', range(20, 35))):
        cache = BoxCache(tmp_path / 'b.npz')
        for number in numbers:
            cache.put(key(number), box(number), owner=owner)
        cache.save()
    cache = BoxCache(tmp_path / 'b.npz')
    assert [n for n in range(35) if cache.get(key(n))] == list(range(15, 35))


LEGACY = """
import torch
from mmengine.registry import MODELS

@MODELS.register_module()
class LegacyNet(torch.nn.Conv2d):
    pass

def factory():
    return LegacyNet(3, 1, 1)
"""


@pytest.mark.parametrize('model', ['legacy.py:factory', 'legacy:factory'])
@pytest.mark.parametrize('imported', [True, False])
@pytest.mark.parametrize('folder', ['project', 'elsewhere'])
def test_a_file_runs_once_and_is_found_beside_the_config(data, tmp_path, monkeypatch, model, imported, folder):  # fmt: skip
    project = tmp_path / 'project'
    for name in ('project', 'elsewhere'):
        (tmp_path / name).mkdir()
    (project / 'legacy.py').write_text(LEGACY)
    torch.save(nn.Conv2d(3, 1, 1).state_dict(), project / 'w.pth')
    steps = [dict(type='CropBySeg', model=model, checkpoint='w.pth', resize_shape=8), RESIZE]
    cfg = flower_config(data, tmp_path / 'work', steps, samples=(2, 2))
    cfg.custom_imports.imports += ['legacy'] * imported
    cfg.dump(project / 'config.json')
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setattr(sys, 'path', list(sys.path))
    importlib.invalidate_caches()
    try:
        assert main(['train', str(project / 'config.json')]) == 0
        assert importlib.import_module('legacy').factory is factories.resolve(f'{project}/legacy.py:factory')  # fmt: skip
    finally:
        sys.modules.pop('legacy', None)
        MODELS.module_dict.pop('LegacyNet', None)
        network._networks.clear()


def pick(images, c):
    return images[:, c]


class Picker:
    def __init__(self, c):
        self.c = c

    def pick(self, images):
        return images[:, self.c]


class Scriptable(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.c = c

    def forward(self, images):
        return images[:, self.c]


def hooked(c):
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, __, images: images[:, c])
    return layer


@pytest.mark.parametrize(
    'make',
    [
        lambda c: network.Function(functools.partial(pick, c=c)),
        lambda c: network.Function(Picker(c).pick),
        lambda c: network.Function(lambda images, *, c=c: images[:, c]),
        hooked,
        lambda c: torch.jit.script(Scriptable(c)),
        lambda c: torch.jit.trace(Scriptable(c), torch.zeros(1, 3, 2, 2)),
    ],
    ids=['partial', 'method', 'keyword', 'hook', 'scripted', 'traced'],
)
def test_a_setting_counts_wherever_it_is_kept(make):
    assert CropBySeg(make(0))._key == CropBySeg(make(0))._key != CropBySeg(make(2))._key


def with_an_empty_cell():
    def forward(images):
        return images[:, 0] if len(images) else never

    return network.Function(forward)
    never = None


def holding(name, value):
    layer = Scriptable(0)
    layer.register_buffer(name, value) if name == 'buffer' else setattr(layer, name, value)
    return layer


@pytest.mark.parametrize(
    'make',
    [
        with_an_empty_cell,
        lambda: holding('buffer', torch.eye(2).to_sparse()),
        lambda: holding('template', torch.empty(2, device='meta')),
        lambda: holding('unused', nn.LazyConv2d(1, 1)),
    ],
    ids=['closure', 'sparse', 'meta', 'lazy'],
)
def test_an_unusual_network_has_a_key_too(make):
    assert (
        CropBySeg(make(), resize_shape=64, margin=0)(dict(img=two_colours(0)))['img'].shape[0] == 8
    )
