"""Pointwise colour transforms. Their tables repeat the stock arithmetic, rounding included."""

from __future__ import annotations

import numpy as np
from mmcv import transforms as mmcv_stock
from mmpretrain.datasets import transforms as stock

from ..kernels.base import GREY_WEIGHTS, NUDGE
from ..structures import ColourKind, Pixel, Plan
from .base import EightBit, between, chosen, twin, unsupported_filter
from .magnitude import Operation

LEVELS = np.arange(256, dtype=np.uint8)
SWAP = ((0, 0, 1, 0.5), (0, 1, 0, 0.5), (1, 0, 0, 0.5))  # between BGR and RGB


def _brightness(plan: Plan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    plan.table(index, LEVELS * factor.astype(np.float32)[:, None, None])


def _contrast(plan: Plan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    plan.adjust(index, ColourKind.CONTRAST, factor, pillow)


def _saturation(plan: Plan, index: np.ndarray, factor: np.ndarray, pillow: bool) -> None:
    grey = np.array([*GREY_WEIGHTS[pillow], 0]) / 65536
    matrix = grey + factor[:, None, None] * (np.eye(3, 4) - grey)
    matrix[..., 3] = NUDGE if pillow else 0.5  # Pillow truncates, and OpenCV rounds
    plan.mix_channels(index, matrix)


def _hue(plan: Plan, index: np.ndarray, turn: np.ndarray, pillow: bool) -> None:
    plan.adjust(index, ColourKind.HUE, np.trunc(turn * 255), pillow)


@twin
class Invert(EightBit, stock.Invert):
    """Replace each value by 255 minus it.

    It takes the arguments of mmpretrain's ``Invert``.

    Example:
        >>> step = Invert(prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[255, 155, 55]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.table(chosen(plan, index, self.prob), 255 - LEVELS)


@twin
class AutoContrast(EightBit, stock.AutoContrast):
    """Stretch each channel so that it spans 0 to 255.

    It takes the arguments of mmpretrain's ``AutoContrast``.

    Example:
        >>> step = AutoContrast(prob=1.0)
        >>> step(dict(img=np.uint8([[10, 27, 95]])))['img'].tolist()
        [[0, 51, 255]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.adjust(chosen(plan, index, self.prob), ColourKind.AUTOCONTRAST)


@twin
class Equalize(EightBit, stock.Equalize):
    """Flatten each channel's histogram.

    It takes the arguments of mmpretrain's ``Equalize``.

    Example:
        >>> step = Equalize(prob=1.0)
        >>> step(dict(img=np.uint8([[10, 20]] * 255)))['img'][0].tolist()
        [0, 255]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        plan.adjust(chosen(plan, index, self.prob), ColourKind.EQUALIZE)


@twin
class Solarize(EightBit, Operation, stock.Solarize):
    """Invert the values from ``thr`` up.

    It takes the arguments of mmpretrain's ``Solarize``.

    Example:
        >>> step = Solarize(thr=150, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 100, 55]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, threshold = self.draw(plan, index, self.thr)
        plan.table(index, np.where(threshold[:, None, None] > LEVELS, LEVELS, 255 - LEVELS))


@twin
class SolarizeAdd(EightBit, Operation, stock.SolarizeAdd):
    """Add ``magnitude`` to the values below ``thr``.

    It takes the arguments of mmpretrain's ``SolarizeAdd``.

    Example:
        >>> step = SolarizeAdd(magnitude=9, thr=150, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[9, 109, 200]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, added = self.draw(plan, index, self.magnitude)
        plan.table(index, LEVELS + added[:, None, None] * (float(self.thr) > LEVELS))


@twin
class Posterize(EightBit, Operation, stock.Posterize):
    """Keep the top ``bits`` bits of each value.

    It takes the arguments of mmpretrain's ``Posterize``.

    Example:
        >>> step = Posterize(bits=2, prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 64, 192]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, bits = self.draw(plan, index, self.bits)
        kept = (0xFF00 >> np.ceil(bits).astype(np.int64).clip(0, 8)).astype(np.uint8)
        plan.table(index, LEVELS & kept[:, None, None])


@twin
class Brightness(EightBit, Operation, stock.Brightness):
    """Multiply each value by ``1 + magnitude``.

    It takes the arguments of mmpretrain's ``Brightness``.

    Example:
        >>> step = Brightness(magnitude=0.5, prob=1.0, random_negative_prob=0.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 150, 255]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _brightness(plan, index, 1 + magnitude, pillow=False)


@twin
class Contrast(EightBit, Operation, stock.Contrast):
    """Multiply each value's distance from the mean grey by ``1 + magnitude``.

    It takes the arguments of mmpretrain's ``Contrast``.

    Example:
        >>> step = Contrast(magnitude=0.5, prob=1.0, random_negative_prob=1.0)
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[50, 100, 150]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _contrast(plan, index, 1 + magnitude, pillow=False)


@twin
class ColorTransform(EightBit, Operation, stock.ColorTransform):
    """Multiply the saturation by ``1 + magnitude``.

    It takes the arguments of mmpretrain's ``ColorTransform``.

    Example:
        >>> step = ColorTransform(magnitude=1.0, prob=1.0, random_negative_prob=1.0)
        >>> step(dict(img=np.uint8([[[0, 100, 201]]])))['img'].tolist()
        [[[119, 119, 119]]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        index, magnitude = self.draw(plan, index, self.magnitude)
        _saturation(plan, index, 1 + magnitude, pillow=False)


@twin
class ColorJitter(EightBit, stock.ColorJitter):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    It takes the arguments of mmpretrain's ``ColorJitter``.

    Example:
        >>> step = ColorJitter(brightness=(0.5, 0.5))
        >>> step(dict(img=np.uint8([[0, 100, 200]])))['img'].tolist()
        [[0, 50, 100]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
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
class Lighting(EightBit, stock.Lighting):
    """Add one random colour, drawn along the dataset's principal components, to every pixel.

    It takes the arguments of mmpretrain's ``Lighting``.

    Example:
        >>> step = Lighting([1.0] * 3, np.eye(3).tolist(), alphastd=0.0, to_rgb=False)
        >>> step(dict(img=np.uint8([[[0, 100, 201]]])))['img'].tolist()
        [[[0, 100, 201]]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if self.to_rgb:  # stock never turns the channels back
            plan.mix_channels(index, SWAP)
        alpha = plan.rng.normal(0, self.alphastd, (len(index), len(self.eigval)))
        shift = (alpha * self.eigval) @ self.eigvec.T
        if plan.channels == 1:
            shift = shift.mean(axis=1, keepdims=True)
        whole = np.floor(shift.clip(-255, 255)).astype(np.int16)
        plan.table(index, LEVELS + whole[..., None])


@twin
class RandomGrayscale(EightBit, mmcv_stock.RandomGrayscale):
    """With probability ``prob``, replace the channels by their weighted mean.

    It takes the arguments of mmcv's ``RandomGrayscale``.

    Example:
        >>> step = RandomGrayscale(prob=1.0, keep_channels=True)
        >>> step(dict(img=np.uint8([[[0, 100, 201]]])))['img'].tolist()
        [[[100, 100, 100]]]
    """

    def plan(self, plan: Plan, index: np.ndarray) -> None:
        if plan.channels == 3:
            weights = np.divide(self.channel_weights, sum(self.channel_weights))
            plan.grey(chosen(plan, index, self.prob), weights)
            if self.narrows:
                plan.narrow(index)

    @property
    def narrows(self) -> bool:
        return not self.keep_channels and self.prob > 0

    def _pixel_after(self, pixel: Pixel, alone: bool) -> Pixel | None:
        after = pixel._replace(channels=1) if self.narrows else pixel
        return after if pixel.is_plain and (alone or after == pixel) else None

    def obstacle(self) -> str | None:
        if self.narrows and self.prob < 1:
            return 'without keep_channels=True, the images of a batch differ in their channels'
        return "color_format='hsv' has no device kernel" if self.color_format == 'hsv' else None
