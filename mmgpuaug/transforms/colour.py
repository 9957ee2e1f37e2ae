"""Pointwise colour transforms. Their tables repeat the stock arithmetic, rounding included."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..kernels.base import GREY_WEIGHTS, NUDGE
from ..structures import ColourKind
from .base import BatchPlan, DeviceTransform, between, chosen, twin, unsupported_filter
from .magnitude import Operation

LEVELS = np.arange(256, dtype=np.uint8)


def _brightness(plan: BatchPlan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    plan.table(index, LEVELS * factor.astype(np.float32)[:, None, None])


def _contrast(plan: BatchPlan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    plan.adjust(index, ColourKind.CONTRAST, factor, pillow)


def _saturation(plan: BatchPlan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    grey = np.array([*GREY_WEIGHTS[pillow], 0]) / 65536
    matrix = grey + factor[:, None, None] * (np.eye(3, 4) - grey)
    matrix[..., 3] = NUDGE if pillow else 0.5  # Pillow truncates, and OpenCV rounds
    plan.mix_channels(index, matrix)


def _hue(plan: BatchPlan, index: np.ndarray, turn: np.ndarray, pillow: bool) -> None:
    plan.adjust(index, ColourKind.HUE, np.trunc(turn * 255), pillow)


@twin
class Invert(DeviceTransform, stock.Invert):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        plan.table(chosen(plan, index, self.prob), 255 - LEVELS)


@twin
class AutoContrast(DeviceTransform, stock.AutoContrast):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        plan.adjust(chosen(plan, index, self.prob), ColourKind.AUTOCONTRAST)


@twin
class Equalize(DeviceTransform, stock.Equalize):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        plan.adjust(chosen(plan, index, self.prob), ColourKind.EQUALIZE)


@twin
class Solarize(Operation, stock.Solarize):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, threshold = self.draw(plan, index, self.thr)
        plan.table(index, np.where(threshold[:, None, None] > LEVELS, LEVELS, 255 - LEVELS))


@twin
class SolarizeAdd(Operation, stock.SolarizeAdd):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, added = self.draw(plan, index, self.magnitude)
        plan.table(index, LEVELS + added[:, None, None] * (float(self.thr) > LEVELS))


@twin
class Posterize(Operation, stock.Posterize):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, bits = self.draw(plan, index, self.bits)
        kept = (0xFF00 >> np.ceil(bits).astype(np.int64).clip(0, 8)).astype(np.uint8)
        plan.table(index, LEVELS & kept[:, None, None])


@twin
class Brightness(Operation, stock.Brightness):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _brightness(plan, index, 1 + magnitude, pillow=False)


@twin
class Contrast(Operation, stock.Contrast):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _contrast(plan, index, 1 + magnitude, pillow=False)


@twin
class ColorTransform(Operation, stock.ColorTransform):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _saturation(plan, index, 1 + magnitude, pillow=False)


@twin
class ColorJitter(DeviceTransform, stock.ColorJitter):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        steps = zip((_brightness, _contrast, _saturation, _hue), ranges, strict=True)
        used = [(step, span) for step, span in steps if span is not None]
        orders = plan.rng.random((len(used), len(index))).argsort(axis=0)
        for turn in orders:
            for number, (step, span) in plan.branches(enumerate(used)):
                now = index[turn == number]
                step(plan, now, between(plan.rng, span, len(now)), self.backend == 'pillow')

    def obstacle(self) -> str | None:
        return unsupported_filter('bilinear', self.backend)


@twin
class Lighting(DeviceTransform, stock.Lighting):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        if self.to_rgb:  # stock never turns the channels back
            plan.mix_channels(index, [[0, 0, 1, 0.5], [0, 1, 0, 0.5], [1, 0, 0, 0.5]])
        alpha = plan.rng.normal(0, self.alphastd, (len(index), len(self.eigval)))
        shift = (alpha * self.eigval) @ self.eigvec.T
        if plan.channels == 1:
            shift = shift.mean(axis=1, keepdims=True)
        whole = np.floor(shift.clip(-255, 255)).astype(np.int16)
        plan.table(index, LEVELS + whole[..., None])


@twin
class RandomGrayscale(DeviceTransform, mmcv_stock.RandomGrayscale):
    def plan(self, plan: BatchPlan, index: np.ndarray) -> None:
        if plan.channels == 3:
            weights = np.divide(self.channel_weights, sum(self.channel_weights))
            plan.mix_channels(chosen(plan, index, self.prob), [*weights, NUDGE])
            if self.narrows:
                plan.narrow(index)

    @property
    def narrows(self) -> bool:
        return not self.keep_channels and self.prob > 0

    def obstacle(self) -> str | None:
        if self.narrows and self.prob < 1:
            return 'without keep_channels=True, the images of a batch differ in their channels'
        return "color_format='hsv' has no device kernel" if self.color_format == 'hsv' else None
