# Segments the optic disc with a small UNet of mmseg's, which sees the whole photograph.
# data_root holds images/NAME.jpg and masks/NAME.png; the first 14 train and the next 6 validate.
custom_imports = dict(imports=['mmgpuaug'])
runner_type = 'GpuAugRunner'
default_scope = 'mmseg'

model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor', mean=[128] * 3, std=[64] * 3, bgr_to_rgb=True, size_divisor=16
    ),
    # Exposure varies much between photographs, which BatchNorm cannot learn from batches of two.
    backbone=dict(type='UNet', base_channels=8, norm_cfg=dict(type='IN', affine=True)),
    decode_head=dict(
        type='FCNHead',
        in_channels=8,
        channels=8,
        num_convs=0,
        concat_input=False,
        dropout_ratio=0,
        num_classes=2,
        # The disc is 2% of the image. With cross-entropy alone, so short a run never predicts it.
        loss_decode=[
            dict(type='CrossEntropyLoss'),
            dict(type='DiceLoss', use_sigmoid=False, ignore_index=0),
        ],
    ),
    test_cfg=dict(mode='whole'),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='Resize', scale=(192, 128), interpolation='area'),
    dict(type='BinarizeLabels'),
    dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
    dict(type='PhotoMetricDistortion', hue_delta=5),
    dict(type='PackSegInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(192, 128), interpolation='area'),
    dict(type='LoadAnnotations'),
    dict(type='BinarizeLabels'),
    dict(type='PackSegInputs'),
]
dataset = dict(
    type='BaseSegDataset',
    data_root='data/fundus',
    data_prefix=dict(img_path='images', seg_map_path='masks'),
    metainfo=dict(classes=('background', 'disc'), palette=[[0, 0, 0], [0, 255, 0]]),
)
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(**dataset, indices=list(range(14)), pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(**dataset, indices=list(range(14, 20)), pipeline=test_pipeline),
)
del dataset
val_evaluator = test_evaluator = dict(type='IoUMetric')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.01))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=30),
]
train_cfg = dict(by_epoch=False, max_iters=300, val_interval=300)
val_cfg = test_cfg = dict()
default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=300),
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
visualizer = dict(type='SegLocalVisualizer', name='visualizer')
randomness = dict(seed=0)
