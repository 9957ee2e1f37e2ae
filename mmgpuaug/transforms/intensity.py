"""The two steps that medical and satellite recipes use to bring out contrast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UsageError, require_choice
from ..lazy import LazyImage, ops
from ..plan import Pixel, Plan, Rescale
from ..plan.pixel import ITEM_SIZES
from ..plan.stages import MOST_TILES
from .base import OpStep, op_step, width_height


@op_step
class ScaleIntensity(OpStep):
    """Map a window of values linearly onto the range ``to``. Give a window or percentiles.

    Args:
        window: The (low, high) of every image, or a list of those with one for each channel.
        percentiles: Two numbers from 0 to 100. Each image's window is then ``np.percentile`` of
            its finite values. If the two are equal, all of that image becomes ``to[0]``.
        to: What low and high become. The default suits a recipe's ``mean`` and ``std``.
        clip: Whether values outside the window stop at the ends of ``to``.
        per_channel: Whether each channel has percentiles of its own.
        dtype: ``'uint8'``, ``'uint16'`` or ``'float32'``. By default it is float32, but a uint8
            image stays so if ``to`` is (0, 255) and ``clip`` is on.

    Example:
        >>> step = ScaleIntensity(window=(1000, 3000), to=(0, 1))
        >>> step(dict(img=np.uint16([[0, 1500, 4000]])))['img'].tolist()
        [[0.0, 0.25, 1.0]]
    """

    def __init__(
        self,
        window: Sequence[float] | Sequence[Sequence[float]] | None = None,
        percentiles: Sequence[float] | None = None,
        to: Sequence[float] = (0, 255),
        clip: bool = True,
        per_channel: bool = False,
        dtype: str | None = None,
    ) -> None:
        if (window is None) == (percentiles is None):
            raise UsageError(
                'ScaleIntensity takes either window=(low, high) or percentiles=(low, high).'
            )
        require_choice('ScaleIntensity: dtype', dtype, (None, *ITEM_SIZES))
        ends = _pairs('to', to, rising=False)
        if window is not None:
            _pairs('window', window, several=True)
        elif not 0 <= _pairs('percentiles', percentiles).min() <= np.max(percentiles) <= 100:  # type: ignore[arg-type]
            raise UsageError(f'ScaleIntensity: percentiles={percentiles!r} must be from 0 to 100.')
        if dtype in ('uint8', 'uint16') and (Pixel(dtype).saturated(ends) != np.rint(ends)).any():
            raise UsageError(f'ScaleIntensity: {dtype} cannot hold to={to!r}. Change one of them.')
        self.window, self.percentiles, self.to = window, percentiles, to
        self.clip, self.per_channel, self.dtype = clip, per_channel, dtype

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        ranked, pixel = self.window is None, self._result(image.pixel)
        window = np.array(self.percentiles if ranked else self.window).reshape(-1, 2).tolist()
        if len(window) not in (1, pixel.channels):
            raise UsageError(
                f'ScaleIntensity has {len(window)} windows, and gets {image.pixel}. Give one, or '
                'one for each channel.'
            )
        per_channel = self.per_channel and ranked
        settings = tuple(map(tuple, window)), tuple(self.to), pixel.dtype, self.clip, ranked
        return image.then(rescale, (*settings, per_channel)).but(pixel=pixel)

    def _result(self, pixel: Pixel) -> Pixel:
        stays = pixel.dtype == 'uint8' and tuple(self.to) == (0, 255) and self.clip
        return pixel._replace(dtype=self.dtype or ('uint8' if stays else 'float32'))


def rescale(plan: Plan, index: np.ndarray, window: tuple, *settings: Any) -> None:
    op = Rescale(np.isin(np.arange(len(plan)), index), list(map(list, window)), *settings)
    if op.dtype == plan.pixel.dtype:
        plan.add(op)
    else:
        plan.convert(index, op, plan.pixel._replace(dtype=op.dtype))
    plan.is_deep = True


def _pairs(name: str, value: Any, rising: bool = True, several: bool = False) -> np.ndarray:
    try:
        pairs = np.atleast_2d(np.array(value, dtype=np.float32))
    except (TypeError, ValueError):
        pairs = np.zeros((0, 0), np.float32)
    shaped = pairs.shape[1:] == (2,) and (len(pairs) == 1 or (several and len(pairs)))
    if not (shaped and np.isfinite(pairs).all() and (not rising or (np.diff(pairs) > 0).all())):
        order = ', the lower first' * rising
        raise UsageError(f'ScaleIntensity: {name}={value!r} must be two finite numbers{order}.')
    return pairs


@op_step
class CLAHE(OpStep):
    """Contrast-limited adaptive histogram equalisation, as ``cv2.createCLAHE`` does it.

    It equalises a uint8 or uint16 grey image, or the lightness (Lab's L) of a uint8 BGR one.

    Args:
        clip_limit: How many times the mean a bin of a tile's histogram may hold; 0 for no limit.
            The default is OpenCV's. Fundus and X-ray recipes mostly use 2 to 4.
        tile_grid_size: The number of tiles across and down, or one number for both.
        per_channel: Equalise each channel as a grey image, however many there are.
        prob: The chance that an image gets it.

    Example:
        >>> step = CLAHE(clip_limit=0, tile_grid_size=1)
        >>> step(dict(img=np.uint8([[10, 11, 12, 13, 14]])))['img'].tolist()
        [[51, 102, 153, 204, 255]]
    """

    def __init__(
        self,
        clip_limit: float = 40.0,
        tile_grid_size: int | Sequence[int] = (8, 8),
        per_channel: bool = False,
        prob: float = 1.0,
    ) -> None:
        if not isinstance(clip_limit, int | float) or not 0 <= clip_limit < np.inf:
            raise UsageError(f'CLAHE: clip_limit={clip_limit!r} must be one number, 0 or more.')
        if not isinstance(prob, int | float) or not 0 <= prob <= 1:
            raise UsageError(f'CLAHE: prob={prob!r} must be from 0 to 1.')
        self.tile_grid_size = width_height('CLAHE: tile_grid_size', tile_grid_size)
        if max(self.tile_grid_size) > MOST_TILES:
            raise UsageError(
                f'CLAHE: tile_grid_size={tile_grid_size!r} counts tiles, not pixels, and the most '
                f'is {MOST_TILES} a side.'
            )
        self.clip_limit, self.per_channel, self.prob = clip_limit, per_channel, prob

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.prob < 1

    def add_ops(self, image: LazyImage, results: dict) -> LazyImage:
        pixel, lightness = image.pixel, image.pixel.channels > 1 and not self.per_channel
        if pixel.dtype == 'float32':
            raise UsageError(
                'CLAHE counts whole levels, and gets float32 images. Put it before the step that '
                "makes them so, or after ScaleIntensity(..., to=(0, 65535), dtype='uint16')."
            )
        if lightness and not pixel.is_plain:
            raise UsageError(
                f'CLAHE knows the lightness only of uint8 BGR, and gets {pixel}. Set '
                'per_channel=True.'
            )
        if self.prob < 1 and np.random.rand() >= self.prob:
            return image
        return image.then(ops.clahe, (self.clip_limit, self.tile_grid_size[::-1], lightness))
