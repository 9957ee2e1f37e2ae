"""CropByDet."""

import pytest
import torch
import torchvision

from ..support import photos, python
from .test_model_crops import Fixed, scene, window

DETECTIONS = dict(
    boxes=torch.tensor([[8, 8, 24, 24], [9, 9, 26, 26], [40, 30, 50, 60], [0, 0, 64, 64.0]]),
    scores=torch.tensor([0.9, 0.8, 0.7, 0.1]),
    labels=torch.tensor([1, 1, 2, 1]),
)


@pytest.mark.parametrize(
    'options, expected',
    [
        (dict(), [24, 16, 72, 48]),
        (dict(keep='union'), [24, 16, 150, 120]),
        (dict(keep='union', class_id=1), [24, 16, 72, 48]),  # the NMS drops the second box
        (dict(keep='union', class_id=1, iou_thr=0.9), [24, 16, 78, 52]),
        (dict(keep='union', max_candidates=2), [24, 16, 72, 48]),
        (dict(class_id=2), [120, 60, 150, 120]),
        (dict(score_thr=0.95), [0, 0, 192, 128]),
    ],
)
def test_detections(backend, options, expected):
    def on(images):
        return {key: value.to(images.device) for key, value in DETECTIONS.items()}

    for make in (lambda x: [on(x)], lambda x: tuple(value[None] for value in on(x).values())):
        assert (
            window(scene(), backend, type='CropByDet', model=Fixed(make), margin=0, **options)
            == expected
        )


def test_a_torchvision_detector(data):
    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        num_classes=3, weights_backbone=None
    )
    image = photos(data, 1)[0][:200, :200]
    with torch.no_grad():
        best = detector.eval()([torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1) / 255])[
            0
        ]
    found = window(
        image, type='CropByDet', model=detector, resize_shape=200, score_thr=0.0, margin=0
    )
    tied = best['boxes'][best['scores'] == best['scores'][0]]
    assert (tied - torch.tensor(found)).abs().amax(dim=1).min() <= 1 and found != [0, 0, 200, 200]


@pytest.mark.slow
def test_100000_candidates_stay_within_32_mib():
    """The bound is a limit on the process, so an N x N overlap matrix, at 40 GB, would fail."""
    script = """
import resource, psutil, torch, numpy as np
from mmgpuaug.networks import CropByDet
from tests.networks.test_model_crops import Fixed
corners = torch.rand(100_000, 2) * 500
found = dict(boxes=torch.cat([corners, corners + 9], 1), scores=torch.rand(100_000) / 2 + 0.5)
crop = CropByDet(Fixed(lambda x: [found]), keep='union', cache=False)
CropByDet(Fixed(lambda x: [{k: v[:9] for k, v in found.items()}]))(dict(img=np.zeros((99, 99, 3), 'u1')))
limit = psutil.Process().memory_info().data + (32 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
print(crop(dict(img=np.zeros((99, 99, 3), 'u1')))['img_shape'])
"""
    assert python('-c', script).stdout.splitlines()[-1] == '(99, 99)'
