_base_ = 'mmpretrain::resnet/resnet18_8xb16_cifar10.py'
custom_imports = dict(imports=['mmgpuaug'])
runner_type = 'GpuAugRunner'
