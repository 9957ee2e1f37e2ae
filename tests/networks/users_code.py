"""A user's own crop, written with no thought of this package."""

import contextlib
import os

import numpy as np
import torch
from mmpretrain.registry import TRANSFORMS


class Segmenter:
    built = 0

    def __init__(self):
        Segmenter.built += 1
        self.net = torch.nn.Conv2d(3, 1, 1).eval()
        torch.nn.init.constant_(self.net.weight, 1 / 3)
        torch.nn.init.constant_(self.net.bias, -100.2)

    def __call__(self, image):
        with contextlib.suppress(Exception):  # there may be no card
            self.net.cuda()
        batch = torch.from_numpy(image).permute(2, 0, 1)[None].float().to(self.net.weight.device)
        with torch.no_grad():
            return (self.net(batch)[0, 0] > 0).cpu().numpy()


@TRANSFORMS.register_module()
class MyCrop:
    calls = 0

    def __init__(self, jitter=0):
        self.segmenter, self.jitter = Segmenter(), jitter

    def __call__(self, results):
        MyCrop.calls += 1
        y, x = np.nonzero(self.segmenter(results['img']))
        top, left = int(y.mean()) // 2, int(x.mean()) // 2 + np.random.randint(self.jitter + 1)
        results['img'] = results['img'][top : top + 90, left : left + 100]
        results.update(img_shape=results['img'].shape[:2], corner=(left, top), process=os.getpid())
        return results
