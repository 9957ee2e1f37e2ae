# Multi-label classification of PASCAL VOC 2007, with one epoch of warm-up.
custom_imports: {imports: [mmgpuaug]}
runner_type: GpuAugRunner
default_scope: mmpretrain

model:
  type: ImageClassifier
  backbone:
    type: ResNet
    depth: 50
    init_cfg: {type: Pretrained, checkpoint: 'torchvision://resnet50'}
  neck: {type: GlobalAveragePooling}
  head:
    type: MultiLabelLinearClsHead
    num_classes: 20
    in_channels: 2048
    loss: {type: CrossEntropyLoss, use_sigmoid: true}

data_preprocessor:
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
  to_rgb: true
  to_onehot: true
  num_classes: 20

train_dataloader:
  batch_size: 16
  num_workers: 4
  sampler: {type: DefaultSampler, shuffle: true}
  dataset:
    type: VOC
    data_root: data/VOC2007
    split: trainval
    pipeline:
      - {type: LoadImageFromFile}
      - {type: RandomResizedCrop, scale: 448, crop_ratio_range: [0.7, 1.0]}
      - {type: RandomFlip, prob: 0.5}
      - {type: ColorJitter, brightness: 0.2, contrast: 0.2, saturation: 0.2}
      - {type: PackInputs}
val_dataloader: &val_dataloader
  batch_size: 16
  num_workers: 4
  sampler: {type: DefaultSampler, shuffle: false}
  dataset:
    type: VOC
    data_root: data/VOC2007
    split: test
    pipeline:
      - {type: LoadImageFromFile}
      - {type: Resize, scale: 448}
      - {type: PackInputs, meta_keys: [sample_idx, img_path, ori_shape, gt_label_difficult]}
test_dataloader: *val_dataloader
val_evaluator: &val_evaluator
  - {type: VOCMultiLabelMetric}
  - {type: VOCAveragePrecision}
test_evaluator: *val_evaluator

optim_wrapper:
  optimizer: {type: SGD, lr: 0.002, momentum: 0.9, weight_decay: 0.0001}
param_scheduler:
  - {type: LinearLR, start_factor: 0.001, begin: 0, end: 1, convert_to_iter_based: true}
  - {type: CosineAnnealingLR, begin: 1, end: 20}
train_cfg: {by_epoch: true, max_epochs: 20, val_interval: 1}
val_cfg: {}
test_cfg: {}
