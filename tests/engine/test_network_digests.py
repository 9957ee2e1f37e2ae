"""A checkpoint knows the weights of its crop networks."""

import pytest
import torch
from mmpretrain import ImageClassificationInferencer

from mmgpuaug.cli import main
from mmgpuaug.errors import UsageError
from mmgpuaug.networks.network import FrozenNetwork

from ..support import BrightNet, bright_crop, build, flower_config, log_of, photo_paths

RESIZE = dict(type='Resize', scale=32)


def test_other_weights_stop_a_test_a_resume_predict_and_the_inferencer(data, tmp_path, capsys):
    def config(file, **rest):
        steps = [bright_crop(checkpoint=str(tmp_path / file)), RESIZE]
        return flower_config(data, tmp_path, steps, steps, samples=(4, 2), **rest)

    torch.save(BrightNet(100).state_dict(), tmp_path / 'net.pth')
    torch.save(dict(epoch=3, state_dict=BrightNet(100).state_dict()), tmp_path / 'moved.pth')
    build(config('net.pth')).train()
    trained = str(tmp_path / 'epoch_1.pth')
    (old,) = torch.load(trained, weights_only=True)['meta']['mmgpuaug']['networks']

    torch.save(BrightNet(101).state_dict(), tmp_path / 'net.pth')
    new = FrozenNetwork(BrightNet(101), None).digest
    words = f"CropBySeg's network .*net.pth have the digest {new}; .*net.pth had {old['digest']}"
    for phase in ('val', 'test', 'train'):
        with pytest.raises(UsageError, match=words):
            getattr(build(config('net.pth', load_from=trained, resume=True)), phase)()
    runner = build(config('net.pth', load_from=trained))
    runner._test_dataloader = runner.build_dataloader(runner.cfg.test_dataloader)  # torch's own
    with pytest.raises(UsageError, match=words):
        runner.test()
    config('net.pth').dump(tmp_path / 'config.py')
    out = tmp_path / 'out.csv'
    predict = ['predict', tmp_path / 'config.py', trained, *photo_paths(data, 1), '-o', out]
    assert main(list(map(str, predict))) == 1 and not out.exists()
    assert old['digest'] in capsys.readouterr().err
    assert main([*map(str, predict), '--cfg-options', 'gpuaug.match_networks=False']) == 0
    with pytest.raises(UsageError, match=words):
        ImageClassificationInferencer(config('net.pth'), pretrained=trained)
    for cfg in (config('moved.pth'), config('net.pth', gpuaug=dict(match_networks=False))):
        ImageClassificationInferencer(cfg, pretrained=trained)

    longer = {'load_from': trained, 'train_cfg.max_epochs': 2}
    for file, resume, digest in (('moved.pth', True, old['digest']), ('net.pth', False, new)):
        (runner := build(config(file, resume=resume, **longer))).train()
        assert 'metainfo from the resumed checkpoint is different' not in log_of(runner)
        stored = torch.load(tmp_path / 'epoch_2.pth', weights_only=True)['meta']['mmgpuaug']
        assert [one['digest'] for one in stored['networks']] == [digest]


def test_a_network_that_is_only_added_is_no_conflict(data, tmp_path):
    cfg = flower_config(data, tmp_path, [bright_crop(), RESIZE], [RESIZE], samples=(4, 2))
    build(cfg).train()
    mask = dict(bright_crop(), type='MaskBySeg', model=dict(type='BrightNet', level=5))
    cfg.test_dataloader.dataset.pipeline[1:1] = [mask]
    cfg.load_from = str(tmp_path / 'epoch_1.pth')
    assert 'accuracy/top1' in build(cfg).test()


def test_the_digest_is_of_the_weights_in_any_form(tmp_path):
    def forms(seed):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2)).eval()
        torch.jit.script(net).save(tmp_path / 'script.pt')
        torch.jit.freeze(torch.jit.script(net)).save(tmp_path / 'frozen.pt')
        files = (str(tmp_path / name) for name in ('script.pt', 'frozen.pt'))
        return [FrozenNetwork(one, None).digest for one in (net, torch.nn.Sequential(net), *files)]

    first, again, other = forms(0), forms(0), forms(1)
    assert first == again and len(set(first[:3])) == 1 and set(first).isdisjoint(other)
    # Checkpoints hold digests, so the same weights must have this one in every release.
    assert FrozenNetwork(BrightNet(), None).digest == 'f4d497dc032a16ac'
