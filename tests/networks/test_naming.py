"""The ways of naming a network and its weights."""

import warnings
from fractions import Fraction
from unittest import mock

import pytest
import torch
from mmengine.logging import HistoryBuffer
from torch import nn

from mmgpuaug import UsageError, log
from mmgpuaug.demo.networks import DemoUNet
from mmgpuaug.networks import CropBySeg

from ..support import (
    bright_crop,
    preprocessor_for,
    run,
)
from .test_model_crops import RESIZE, scene, windows


class Traceable(nn.Sequential):
    def __init__(self, level=0):
        super().__init__(nn.Conv2d(3, 1, 1))
        nn.init.constant_(self[0].weight, 1 / 3)
        nn.init.constant_(self[0].bias, -level)


@pytest.mark.parametrize(
    'way',
    [
        'config',
        'module',
        'factory',
        'file',
        'class',
        'wrapped',
        'pt2',
        'pt2-dynamic',
        'script',
        'script-frozen',
        'script-weights',
    ],
)
@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def test_every_way_of_naming_the_network(way, device, tmp_path):
    network, weights, example = (
        Traceable(128).eval(),
        str(tmp_path / 'w.pth'),
        (torch.zeros(2, 3, 64, 64),),
    )
    torch.save(network.state_dict(), weights)
    options = dict(model=f'{__name__}:Traceable', checkpoint=weights)
    if way == 'config':
        options['model'] = dict(type=f'{__name__}:Traceable', level=3)
    elif way == 'module':
        options = dict(model=network)
    elif way == 'file':
        (tmp_path / 'my nets.py').write_text(f'from {__name__} import Traceable as Net')
        options['model'] = f'{tmp_path}/my nets.py:Net'
    elif way == 'class':
        options['model'] = Traceable
    elif way == 'wrapped':
        torch.save(
            dict(epoch=3, state_dict={f'module.{k}': v for k, v in network.state_dict().items()}),
            weights,
        )
    elif way.startswith('pt2'):
        shapes = [{0: torch.export.Dim('n')}] if 'dynamic' in way else None
        options = dict(model=str(tmp_path / 'net.pt2'))
        torch.export.save(
            torch.export.export(network, example, dynamic_shapes=shapes), options['model']
        )
    elif way.startswith('script'):
        options = dict(model=tmp_path / 'net.pt', checkpoint=weights if 'weights' in way else None)
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            traced = torch.jit.trace(Traceable(3) if 'weights' in way else network, example)
            (torch.jit.freeze(traced) if 'frozen' in way else traced).save(options['model'])
    images = [scene((3 * k, 40, 120, 60)) for k in range(3)]
    result = run([bright_crop(margin=0, **options), RESIZE], images, ('auto', device))
    assert windows(result) == [[3 * k, 40, 120, 60] for k in range(3)]


def test_a_network_with_no_weights_given_is_pointed_out(tmp_path):
    torch.save(Traceable().state_dict(), tmp_path / 'w.pth')
    with mock.patch.object(log, 'warn_once') as warn:
        CropBySeg(Traceable, tmp_path / 'w.pth').load()
        CropBySeg(Traceable()).load()
        assert not warn.called
        CropBySeg(lambda: Traceable()).load()
    assert 'Traceable has no checkpoint=' in warn.call_args[0][0]


def test_an_object_that_the_safe_loader_refuses_is_named(tmp_path):
    torch.save(dict(model=Traceable().state_dict(), rate=Fraction(1, 3)), tmp_path / 'w.pth')
    with pytest.raises(UsageError, match=r'It holds a fractions\.Fraction'):
        CropBySeg(Traceable, tmp_path / 'w.pth').load()


def test_mmengines_history_is_read_after_another_loader_has_cleared_the_safe_list(tmp_path):
    state = dict(state_dict=Traceable(7).state_dict(), log=HistoryBuffer([1.0], [1]))
    torch.save(state, tmp_path / 'w.pth')
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()  # onedl-mmengine removes ours when it loads a model
    try:
        assert CropBySeg(Traceable, tmp_path / 'w.pth').network.module[0].bias.item() == -7
    finally:
        torch.serialization.add_safe_globals(allowed)


def test_a_checkpoint_of_another_network_is_refused(tmp_path):
    torch.save(DemoUNet(width=4).state_dict(), tmp_path / 'w.pth')
    for model, message in (('DemoUNet', 'of another shape'), ('BrightNet', 'missing')):
        with pytest.raises(UsageError, match=f'does not fit {model}.*{message}'):
            preprocessor_for(
                [bright_crop(model=dict(type=model), checkpoint=tmp_path / 'w.pth'), RESIZE]
            )


def test_a_checkpoint_from_a_server_goes_through_the_safe_loader(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    (kept := tmp_path / 'hub/checkpoints').mkdir(parents=True)  # so nothing is downloaded
    network = nn.Linear(1, 1)
    torch.save(network.state_dict(), kept / 'weights.pth')
    torch.save(dict(state_dict=network.state_dict(), note=tmp_path), kept / 'object.pth')
    loaded = CropBySeg(nn.Linear(1, 1), 'http://127.0.0.1/weights.pth').network.module
    assert torch.equal(loaded.weight, network.weight)
    with pytest.raises(UsageError, match=r'holds a pathlib.*safe loader refuses'):
        CropBySeg(nn.Linear(1, 1), 'http://127.0.0.1/object.pth').load()
