# Segments the optic disc inside the crop round what the UNet of ../unet.py finds. Train that first.
_base_ = 'disc.py'

# The disc fills a quarter of the crop, so it needs no Dice loss.
model = dict(decode_head=dict(loss_decode=[dict(type='CrossEntropyLoss')]))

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
    dict(type='LoadAnnotations'),
    # The coarse network is best on the images that it was trained on, so its crops are jittered.
    dict(type='RandomResize', scale=(144, 144), ratio_range=(0.9, 1.1), interpolation='area'),
    dict(type='RandomCrop', crop_size=(128, 128)),
    dict(type='BinarizeLabels'),
    dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
    dict(type='PhotoMetricDistortion', hue_delta=5),
    dict(type='PackSegInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    crop,
    dict(type='Resize', scale=(144, 144), interpolation='area'),
    dict(type='LoadAnnotations'),
    dict(type='BinarizeLabels'),
    dict(type='PackSegInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
