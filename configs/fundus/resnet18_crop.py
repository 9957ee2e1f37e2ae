# Classifies fundus photographs by the region round the optic disc, which the UNet of unet.py finds.
# data_root holds images/, train.txt and val.txt; each line of a list is a file name and a class.
_base_ = ['mmpretrain::_base_/models/resnet18.py', 'mmpretrain::_base_/default_runtime.py']
custom_imports = dict(imports=['mmgpuaug'])
runner_type = 'GpuAugRunner'

classes = ['normal', 'glaucoma']
model = dict(head=dict(num_classes=len(classes), topk=(1,)))
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)

crop = dict(
    type='CropBySeg',
    model=dict(type='SmallUNet'),
    checkpoint='work_dirs/unet/iter_300.pth',
    resize_shape=(128, 192),
    std=255,
    margin=0.35,
    square=True,
)
train_pipeline = [
    dict(type='LoadImageFromFile'),
    crop,
    dict(type='RandomResizedCrop', scale=224, crop_ratio_range=(0.7, 1.0), backend='pillow'),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    crop,
    dict(type='Resize', scale=224, backend='pillow'),
    dict(type='PackInputs'),
]
dataset = dict(
    type='ImageListDataset', data_root='data/fundus', data_prefix='images', classes=classes
)
train_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(**dataset, ann_file='train.txt', pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(**dataset, ann_file='val.txt', pipeline=test_pipeline),
)
del dataset
val_evaluator = test_evaluator = dict(type='Accuracy', topk=1)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.001, weight_decay=0.05))
param_scheduler = dict(type='CosineAnnealingLR')
train_cfg = dict(by_epoch=True, max_epochs=30, val_interval=1)
val_cfg = test_cfg = dict()
