"""Normalise, pad and mix, writing each output value once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch

from ...structures import Finish, Mix
from .geometry import by_rows


def finisher(images: list[np.ndarray], op: Finish, mix: Mix, out: torch.Tensor) -> Callable:
    """A function that writes image ``i`` of ``out``."""
    direct = out.numpy() if op.dtype == torch.float32 and not op.channels_last else None
    norms = list(zip(op.gain.tolist(), op.bias.tolist(), strict=True))
    partners, weights, boxes = mix.partner.tolist(), mix.weight.tolist(), mix.box.tolist()

    def blend(own: np.ndarray, other: np.ndarray, weight: float, into: np.ndarray) -> None:
        planes = _planes(own)
        others = planes if other is own else _planes(other)
        for a, b, (gain, bias), plane in zip(planes, others, norms, into, strict=True):
            cv2.addWeighted(a, gain * weight, b, gain * (1 - weight), bias, plane, cv2.CV_32F)

    def padded(image: np.ndarray) -> np.ndarray:
        canvas = np.full(out.shape[1:], op.pad_value, dtype=np.float32)
        blend(image, image, 1.0, canvas[:, : image.shape[0], : image.shape[1]])
        return canvas

    def finish(i: int) -> None:
        own, partner, weight = images[i], images[partners[i]], weights[i]
        y0, x0, y1, x1 = boxes[i]
        into = np.empty(out.shape[1:], dtype=np.float32) if direct is None else direct[i]
        if own.shape[:2] == partner.shape[:2] == op.size:
            blend(own, own if weight == 1 else partner, weight, into)
            if y1 > y0 and x1 > x0:
                patch = partner[y0:y1, x0:x1]
                blend(patch, patch, 1.0, into[:, y0:y1, x0:x1])
        elif partner is own:
            into[...] = padded(own)
        else:
            other = padded(partner)
            into[...] = weight * padded(own) + (1 - weight) * other
            into[:, y0:y1, x0:x1] = other[:, y0:y1, x0:x1]
        if direct is None:
            out[i] = torch.from_numpy(into)

    return finish


def _planes(image: np.ndarray) -> Sequence[np.ndarray]:
    if image.strides[2] < 0:
        return cv2.split(by_rows(image[..., ::-1]))[::-1]
    return cv2.split(by_rows(image))
