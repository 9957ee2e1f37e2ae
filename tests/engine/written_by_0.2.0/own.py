"""A user's code. The keys of recipes.npz, here and in written_by_0.1.0, hash this file: keep it as it is.

Each release validated two photographs with each of its RECIPES, followed by a Resize.
"""

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS, TRANSFORMS
from mmengine.structures import PixelData

from mmgpuaug import DeviceTransform
from mmgpuaug.demo.networks import DemoUNet


class Reddest(torch.nn.Module):
    def forward(self, images):
        red = images[:, :1] - images[:, 1:2]
        return red - red.flatten(1).quantile(0.8, dim=1)[:, None, None, None]


class Finder(Reddest):
    def forward(self, images):
        boxes = []
        for mask in super().forward(images)[:, 0] > 0:
            y, x = mask.nonzero().float().mean(dim=0).tolist()
            boxes.append(dict(boxes=torch.tensor([[x - 6, y - 6, x + 6, y + 6]]), scores=torch.ones(1)))
        return boxes


class Wider(DemoUNet):
    def forward(self, images):
        return super().forward(images) + 0.001


@MODELS.register_module(force=True)
class OwnSegmentor(BaseModel):
    def forward(self, inputs, data_samples, mode):
        logits = Reddest()(torch.stack(inputs).float())
        for sample, one in zip(data_samples, logits):
            sample.seg_logits = PixelData(data=torch.cat([-one, one]))
        return data_samples


@TRANSFORMS.register_module(force=True)
class OwnGamma(DeviceTransform):
    random = False

    def __init__(self, gamma):
        self.gamma = gamma

    def plan(self, plan, index):
        plan.table(index, 255 * (np.arange(256) / 255) ** self.gamma)


@TRANSFORMS.register_module(force=True)
class OwnSignedGamma(OwnGamma):
    def signature(self):
        return f'second try: {super().signature()}'


@TRANSFORMS.register_module(force=True)
class OwnMirror:
    def __call__(self, results):
        results['img'] = results['img'][:, ::-1].copy()
        return results


@TRANSFORMS.register_module(force=True)
class OwnLabel:
    def __call__(self, results):
        results['gt_label'] = 0
        return results


def negated(logits):
    return -logits


def step(kind, **arguments):
    return dict(type=kind, **arguments)


def crop(kind='CropBySeg', model='own.py:Reddest', **arguments):
    return step(kind, model=model, resize_shape=(32, 32), cache='recipes.npz', **arguments)


def unet(kind):
    return crop(model=step(kind, width=4, depth=2), checkpoint='unet.pth', std=255)


SMALL, PAD = step('Resize', scale=(96, 80)), step('Pad', size_divisor=64, pad_val=7)
MASK = crop('MaskBySeg', feather=3)
FIRST = {
    'nothing before': [crop()],
    'a resize': [SMALL, crop()],
    'stock steps': [
        step('ResizeEdge', scale=90, backend='pillow'),
        step('CenterCrop', crop_size=(100, 96), auto_pad=True),
        PAD,
        step('EfficientNetCenterCrop', crop_size=64),
        crop(),
    ],
    'a letterbox': [step('RotateToPortrait'), step('Letterbox', size=80, pad_val=114), crop()],
    'a fill of three': [step('Letterbox', size=80, pad_val=(1, 2.4, 3), position='top'), crop()],
    'a fill past 255': [step('Letterbox', size=80, pad_val=300), crop()],
    'a window': [step('CropWindow', size=(200, 150), anchor=(-9, 40), pad_val=0.6), crop()],
    'a Compose': [step('Compose', transforms=[SMALL, PAD]), crop()],
    'in a Compose': [SMALL, step('Compose', transforms=[step('RotateToPortrait'), crop()])],
    'in a RandomApply': [PAD, step('RandomApply', transforms=[crop()], prob=1.0)],
    'a DeviceTransform': [SMALL, step('OwnGamma', gamma=3), crop()],
    'its own signature': [step('OwnSignedGamma', gamma=0.5), crop()],
    'a pixel step': [step('OwnMirror'), SMALL, crop()],
    'a pixel step last': [PAD, step('OwnMirror'), crop()],
    'a label step': [step('OwnLabel'), step('Resize', scale=70), crop()],
    'a label step last': [step('Resize', scale=60), step('OwnLabel'), crop()],
    'no kernel': [SMALL, step('Resize', scale=50, interpolation='hamming', backend='pillow'), PAD, crop()],
    'two crops': [crop(margin=0.5, square=True), crop(keep='all')],
    'a detector': [SMALL, crop('CropByDet', 'own.py:Finder')],
    'a DemoUNet': [unet('DemoUNet')],
    'a subclass': [unet('own.py:Wider')],
}
SECOND = {
    **FIRST,
    'a SmallUNet': [unet('SmallUNet')],
    'a config': [crop(model='segmentor.py')],
    'an adapter': [crop(adapter='own.py:negated', threshold=0.6)],
    'intensity': [SMALL, step('CLAHE', clip_limit=2), step('ScaleIntensity', window=(9, 200)), crop()],
    'torchvision': [
        step('ToPIL', to_rgb=True),
        step('torchvision/Resize', size=72),
        step('torchvision/CenterCrop', size=64),
        step('ToNumpy', to_bgr=True),
        crop(),
    ],
    'a mask beside it': [step('Resize', scale=90), MASK, crop()],
    'a mask before it': [MASK, SMALL, crop()],
}
RECIPES = {'0.1.0': FIRST, '0.2.0': SECOND}
# What the dataset's pipeline has, and what the preprocessor's has.
EXPLICIT = {
    'explicit': ([], [step('Resize', scale=84), step('OwnGamma', gamma=2), crop()]),
    'explicit, in two parts': ([step('Resize', scale=88)], [PAD, crop()]),
}
