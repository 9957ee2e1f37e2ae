_base_ = 'mmpretrain::swin_transformer/swin-tiny_16xb64_in1k.py'
custom_imports = dict(imports=['mmgpuaug'])
runner_type = 'GpuAugRunner'
