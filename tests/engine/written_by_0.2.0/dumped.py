custom_imports = dict(imports=[
    'mmgpuaug',
    'mmgpuaug.demo',
])
data_preprocessor = dict(
    mean=[
        128,
        128,
        128,
    ], num_classes=5, std=[
        64,
        64,
        64,
    ], to_rgb=True)
default_scope = 'mmpretrain'
log_level = 'ERROR'
model = dict(
    backbone=dict(type='DemoBackbone'),
    head=dict(in_channels=32, num_classes=5, type='LinearClsHead'),
    neck=dict(type='GlobalAveragePooling'),
    train_cfg=dict(augments=dict(alpha=0.8, type='Mixup')),
    type='ImageClassifier')
optim_wrapper = dict(optimizer=dict(lr=0.05, type='SGD'))
randomness = dict(seed=0)
runner_type = 'GpuAugRunner'
train_cfg = dict(by_epoch=True, max_epochs=1)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        data_root='flowers/train',
        indices=[
            0,
            50,
            100,
            150,
            200,
            250,
            300,
            350,
        ],
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(pad_val=114, size=(
                96,
                80,
            ), type='Letterbox'),
            dict(
                cache='boxes.npz',
                checkpoint='unet.pth',
                margin=4,
                model=dict(depth=2, type='SmallUNet', width=4),
                resize_shape=(
                    32,
                    32,
                ),
                std=255,
                type='CropBySeg'),
            dict(scale=32, type='RandomResizedCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackInputs'),
        ],
        type='CustomDataset'),
    num_workers=0,
    sampler=dict(shuffle=True, type='DefaultSampler'))
val_cfg = dict()
val_dataloader = dict(
    batch_size=4,
    dataset=dict(
        data_root='flowers/val',
        indices=[
            0,
            38,
            76,
            114,
        ],
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(pad_val=114, size=(
                96,
                80,
            ), type='Letterbox'),
            dict(
                cache='boxes.npz',
                checkpoint='unet.pth',
                margin=4,
                model=dict(depth=2, type='SmallUNet', width=4),
                resize_shape=(
                    32,
                    32,
                ),
                std=255,
                type='CropBySeg'),
            dict(scale=32, type='Resize'),
            dict(type='PackInputs'),
        ],
        type='CustomDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = dict(type='Accuracy')
work_dir = 'work'
