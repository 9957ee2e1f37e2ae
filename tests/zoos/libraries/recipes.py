"""The stock recipes with small models and small images, and the two lines."""

from mmengine import Config

from benchmarks.zoo_recipes import zoo_recipe
from mmgpuaug.compat import openmmlab
from mmgpuaug.preprocessor.building import nested_steps

TWO_LINES = dict(custom_imports=dict(imports=['mmgpuaug']), runner_type='GpuAugRunner')
_SIZES = ('scale', 'img_scale', 'size', 'crop_size', 'border', 'random_size_range')


def _shrink(config):
    """Makes every size an eighth, and a multiple of 32."""
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if key in _SIZES and isinstance(value, tuple):
            config[key] = tuple(int(side / 256) * 32 or side // 10 for side in value)
        elif isinstance(value, dict | list):
            _shrink(value)


def small(name, folder, work_dir, workers=0, **changes):
    """Two epochs of two batches, or four iterations, each half followed by a validation."""
    cfg = zoo_recipe(name, folder)
    for key in ('model', 'custom_hooks', 'train_dataloader', 'val_dataloader', 'test_dataloader'):
        _shrink(cfg.get(key, ()))
        if key.endswith('dataloader'):
            cfg[key].update(num_workers=workers, persistent_workers=bool(workers))
    cfg.update(TWO_LINES, work_dir=str(work_dir), randomness=dict(seed=1), param_scheduler=None)
    cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr = 4, 1e-4
    if name == 'ADE20K':
        cfg.train_cfg.update(max_iters=4, val_interval=2)
        cfg.default_hooks.checkpoint.interval = 2
    else:
        cfg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=2, val_interval=1)
        cfg.default_hooks.checkpoint.interval = 1
        limits = dict(score_thr=0.0, max_per_img=5)
        cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg).update(limits)
    if name == 'Mask R-CNN':
        for rpn in (cfg.model.train_cfg.rpn_proposal, cfg.model.test_cfg.rpn):
            rpn.update(nms_pre=50, max_per_img=20)
    if name == 'YOLOX':
        cfg.custom_hooks[0].num_last_epochs = 0
        cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(64, 96), interval=1)
    if name == 'RTMDet':
        cfg.custom_hooks[1].switch_epoch = 1
    cfg.merge_from_dict(changes)
    return cfg


def fundus_unet(images, maps, work_dir):
    """mmseg's UNet recipe for retinal vessels, narrow, on the optic discs."""
    path = 'unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py'
    cfg = Config.fromfile(openmmlab.stock_folder('configs', 'mmseg') / path)
    for phase in ('train', 'val', 'test'):
        loader = cfg[f'{phase}_dataloader']
        loader.update(num_workers=0, persistent_workers=False)
        dataset = loader.dataset.get('dataset', loader.dataset)
        dataset.update(data_root=None, img_suffix='.jpg', seg_map_suffix='.png')
        dataset.data_prefix = dict(img_path=str(images), seg_map_path=str(maps))
        dataset.indices = [0, 1, 2, 3] if phase == 'train' else [4]
        for step in nested_steps(dataset.pipeline):
            step.update({'scale': (96, 64)} if 'scale' in step else {})
    model = {
        'backbone.base_channels': 4,
        'decode_head': dict(in_channels=4, channels=4),
        'auxiliary_head': dict(in_channels=8, channels=4),
    }
    cfg.merge_from_dict({f'model.{key}': value for key, value in model.items()})
    cfg.val_evaluator.iou_metrics = cfg.test_evaluator.iou_metrics = ['mIoU']
    cfg.train_cfg.update(max_iters=8, val_interval=8)
    cfg.default_hooks.checkpoint.interval = 4
    cfg.update(TWO_LINES, work_dir=str(work_dir), randomness=dict(seed=1))
    return cfg
