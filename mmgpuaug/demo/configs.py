"""The demo's configs. They are written as any user's would be, with stock's steps."""

from __future__ import annotations

from pathlib import Path

from mmengine import Config

from .images import CLASSES

VIEW = (144, 192)  # what the UNet sees
_LOAD = dict(type='LoadImageFromFile')
_FLIP = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])


def _config(
    work_dir: Path, epochs: int, batch_size: int, train: dict, val: dict, **rest: object
) -> Config:
    def loader(dataset: dict, shuffle: bool) -> dict:
        sampler = dict(type='DefaultSampler', shuffle=shuffle)
        return dict(
            batch_size=batch_size,
            num_workers=1,
            persistent_workers=True,
            sampler=sampler,
            dataset=dataset,
        )

    return Config(
        dict(
            custom_imports=dict(imports=['mmgpuaug', 'mmgpuaug.demo']),
            runner_type='GpuAugRunner',
            default_scope='mmpretrain',
            work_dir=str(work_dir),
            experiment_name=work_dir.name,
            randomness=dict(seed=0),
            train_dataloader=loader(train, True),
            val_dataloader=loader(val, False),
            train_cfg=dict(by_epoch=True, max_epochs=epochs, val_interval=epochs),
            val_cfg={},
            optim_wrapper=dict(optimizer=dict(type='AdamW', lr=0.01)),
            param_scheduler=dict(type='CosineAnnealingLR', convert_to_iter_based=True),
            default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=epochs)),
            **rest,
        )
    )


def segmentation(data: Path, work_dir: Path) -> Config:
    """Trains the UNet, with the masks following the images through the augmentation."""

    def dataset(indices: range, steps: list) -> dict:
        masks = dict(type='LoadAnnotations', with_bbox=False, with_label=False, with_seg=True)
        pack = dict(type='PackInputs', algorithm_keys=['gt_seg_map'])
        pipeline = [_LOAD, masks, *steps, pack]
        return dict(
            type='DemoMaskDataset', data_root=str(data), indices=list(indices), pipeline=pipeline
        )

    crop = dict(type='RandomResizedCrop', scale=VIEW, crop_ratio_range=(0.7, 1), backend='pillow')
    train = [crop, _FLIP, dict(type='Rotate', magnitude_range=(0, 20), pad_val=(0, 0, 0))]
    return _config(
        work_dir,
        epochs=10,
        batch_size=8,
        train=dataset(range(96), train),
        val=dataset(range(96, 120), [dict(type='Resize', scale=VIEW[::-1], backend='pillow')]),
        model=dict(type='DemoSegmentor', network=dict(type='DemoUNet')),
        data_preprocessor=dict(
            type='GpuDataPreprocessor', mean=[0] * 3, std=[255] * 3, to_rgb=True
        ),
        val_evaluator=dict(type='DemoMaskIoU'),
    )


def classification(data: Path, work_dir: Path, unet: Path | None) -> Config:
    """Trains the classifier: on the whole image or, given the ``unet``'s weights, on its crops."""
    crop = dict(
        type='CropBySeg',
        model=dict(type='DemoUNet'),
        checkpoint=str(unet),
        resize_shape=VIEW,
        std=255,
        margin=6,
        square=True,
    )
    resize = dict(type='Resize', scale=64, backend='pillow')

    def dataset(part: str, steps: list) -> dict:
        return dict(
            type='ImageListDataset',
            data_root=str(data),
            data_prefix='images',
            ann_file=f'{part}.txt',
            classes=CLASSES,
            pipeline=[_LOAD, *([crop] if unet else []), resize, *steps, dict(type='PackInputs')],
        )

    return _config(
        work_dir,
        epochs=20,
        batch_size=16,
        train=dataset('train', [_FLIP]),
        val=dataset('val', []),
        model=dict(
            type='ImageClassifier',
            backbone=dict(type='DemoBackbone'),
            neck=dict(type='GlobalAveragePooling'),
            head=dict(type='LinearClsHead', num_classes=len(CLASSES), in_channels=32),
        ),
        data_preprocessor=dict(mean=[128] * 3, std=[64] * 3, to_rgb=True),
        val_evaluator=dict(type='Accuracy'),
    )
