# Trains a small UNet to find the optic disc. The masks follow the images through every step.
# data_root holds images/NAME.jpg and masks/NAME.png; the first 14 train and the next 6 validate.
custom_imports = dict(imports=['mmgpuaug'])
runner_type = 'GpuAugRunner'
default_scope = 'mmpretrain'
gpuaug = dict(channels_last=True)

model = dict(type='BinarySegmentor', network=dict(type='SmallUNet'))
data_preprocessor = dict(type='GpuDataPreprocessor', mean=[0] * 3, std=[255] * 3, to_rgb=True)

train_pipeline = [
    # A border, so that the random crop shrinks the disc as often as it enlarges it.
    dict(type='CropWindow', size=(600, 400), anchor=(0.5, 0.5), relative=True, align='center'),
    dict(
        type='RandomResizedCrop',
        scale=(128, 192),
        crop_ratio_range=(0.65, 1.0),
        aspect_ratio_range=(1.35, 1.65),
        backend='pillow',
    ),
    dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
    dict(
        type='Rotate',
        magnitude_range=(0, 25),
        magnitude_std='inf',
        pad_val=(0, 0, 0),
        interpolation='bilinear',
    ),
    dict(type='ColorJitter', brightness=0.4, contrast=0.3, saturation=0.5, hue=0.03),
    dict(type='PackInputs', algorithm_keys=['gt_seg_map']),
]
val_pipeline = [
    dict(type='Resize', scale=(192, 128), backend='pillow'),
    dict(type='PackInputs', algorithm_keys=['gt_seg_map']),
]
dataset = dict(type='ImageMaskDataset', data_root='data/fundus', size=(536, 356))
train_dataloader = dict(
    batch_size=7,
    num_workers=0,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(**dataset, indices=list(range(14)), pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=6,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(**dataset, indices=list(range(14, 20)), pipeline=val_pipeline),
)
del dataset
val_evaluator = dict(type='MaskIoU')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.01))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=30),
]
train_cfg = dict(by_epoch=False, max_iters=300, val_interval=300)
val_cfg = dict()
default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=300),
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
