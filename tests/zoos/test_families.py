"""mmpretrain's own self-supervised configs, with the two added lines and a small model."""

import math

import pytest
from mmengine import Config

from mmgpuaug.compat import openmmlab

from ..support import Watch, build, log_of
from .support import NEED_NO_PIXELS

RESNET = {'backbone': dict(type='ResNet', depth=18, stem_channels=4, base_channels=4), 'neck.in_channels': 32, 'neck.hid_channels': 16}  # fmt: skip
VIT = dict(embed_dims=16, num_layers=2, num_heads=2, feedforward_channels=16)
DECODER = {'neck.embed_dim': 16, 'neck.decoder_embed_dim': 16, 'neck.decoder_depth': 1, 'neck.decoder_num_heads': 2}  # fmt: skip
STAGES = dict(embed_dims=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1])
PREDICTOR = {'head.predictor.hid_channels': 16}
# The other families need a downloaded teacher: BEiT, BEiT v2, CAE, EVA and MILAN.
FAMILIES = {
    'barlowtwins/*300e*': {**RESNET, 'neck.out_channels': 16, 'head.in_channels': 16},
    'byol/*': {**RESNET, **PREDICTOR},
    'densecl/*': {**RESNET, 'queue_len': 8},
    'itpn/itpn-pixel_hivit-base*400e*': {**DECODER, 'backbone.arch': dict(embed_dims=16, depths=[1, 1, 1], num_heads=2), 'neck.fpn_dim': 16, 'neck.fpn_depth': 1},
    'mae/mae_vit-base*300e*': {**DECODER, 'backbone.arch': VIT},
    'maskfeat/*': {'backbone.arch': VIT, 'neck.in_channels': 16},
    'mff/*300e*': {**DECODER, 'backbone.arch': VIT, 'backbone.out_indices': [0, 1]},
    'mixmim/*': {**DECODER, 'backbone.arch': STAGES, 'neck.embed_dim': 64},
    'mocov2/*': {**RESNET, 'queue_len': 8},
    'mocov3/*resnet50*100e*': {**RESNET, **PREDICTOR},
    'simclr/*8xb32*': RESNET,
    'simmim/*8xb256*': {'backbone.arch': STAGES, 'neck.in_channels': 64},
    'simsiam/*100e*': {**RESNET, **PREDICTOR},
    'spark/*resnet50*': {'backbone.depth': 18, 'backbone.stem_channels': 4, 'backbone.base_channels': 4, 'enc_dec_norm_dim': 32, 'neck.feature_dim': 32},
    'swav/*': RESNET,
}  # fmt: skip


def small_config(pattern, data, work_dir):
    cfg = Config.fromfile(min(openmmlab.stock_folder('configs').glob(f'{pattern}.py')))
    if 'backbone.arch' in FAMILIES[pattern]:
        cfg.model.backbone.arch = {}  # a dict cannot be merged into a name
    cfg.merge_from_dict({f'model.{key}': value for key, value in FAMILIES[pattern].items()})
    loader = cfg.train_dataloader
    loader.dataset = dict(type='CustomDataset', data_root=str(data / 'flowers/train'), indices=4, pipeline=loader.dataset.pipeline)  # fmt: skip
    loader.update(batch_size=2, num_workers=int('simclr' in pattern), persistent_workers=False)
    cfg.optim_wrapper.type = 'OptimWrapper'  # the others need a card
    cfg.optim_wrapper.pop('loss_scale', None)
    cfg.train_cfg.max_epochs, cfg.default_hooks.checkpoint, cfg.work_dir = 1, None, str(work_dir)
    cfg.resume = False
    return cfg


@pytest.mark.parametrize('pattern', FAMILIES, ids=lambda pattern: pattern.partition('/')[0])
def test_two_steps_of_training(data, tmp_path, pattern):
    watch = Watch()
    runner = build(small_config(pattern, data, tmp_path), watch)
    runner.train()
    losses = runner.message_hub.get_scalar('train/loss').data[0]
    assert len(losses) == len(watch.batches) == 2 and all(map(math.isfinite, losses))
    assert type(runner.model.data_preprocessor).__name__ == 'GpuSelfSupDataPreprocessor'
    staying = {row.step for row in runner.train_dataloader.rows() if row.runs != 'device'}
    assert staying <= NEED_NO_PIXELS and 'stays stock' not in log_of(runner)
