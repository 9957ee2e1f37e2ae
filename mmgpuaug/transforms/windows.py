"""Random windows of images, drawn for a whole batch at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..structures import Plan
from .base import between

Windows = tuple[np.ndarray, np.ndarray]  # corners and sizes


def random_corner(plan: Plan, slack: np.ndarray) -> np.ndarray:
    """Uniform whole numbers from 0 to ``slack``, both included."""
    return (plan.rng.random(slack.shape) * (slack + 1)).astype(np.int64)


def draw_windows(
    plan: Plan,
    sizes: np.ndarray,
    attempt: Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray]],
    fallback: Callable[[np.ndarray], Windows],
    max_attempts: int,
    spare: int = 0,
) -> Windows:
    """For each image, the first of its attempts that fits, at a random place.

    Args:
        attempt: Given a generator, the images' heights and widths and a shape, it returns that
            many heights and widths, and which of them it accepts.
        spare: The rows at the bottom, and the columns at the right, that an attempt must leave.
    """
    size, waiting = sizes - spare, np.arange(len(sizes))
    # Most images are served by their first attempt, so the rest are drawn only for the others.
    for attempts in (1, max_attempts - 1)[:max_attempts]:
        height, width = sizes[waiting].T[..., None]
        tried_h, tried_w, fits = attempt(plan.rng, height, width, (len(waiting), attempts))
        fits &= (tried_h > 0) & (tried_h <= height - spare)
        fits &= (tried_w > 0) & (tried_w <= width - spare)
        found = fits.any(axis=1)
        first = fits[found].argmax(axis=1)
        size[waiting[found], 0] = tried_h[found, first]
        size[waiting[found], 1] = tried_w[found, first]
        waiting = waiting[~found]
        if not len(waiting):
            break
    corner = random_corner(plan, sizes - spare - size)
    if len(waiting):
        corner[waiting], size[waiting] = fallback(sizes[waiting])
    return corner, size


def shaped_windows(
    plan: Plan,
    sizes: np.ndarray,
    areas: Sequence[float],
    aspects: Sequence[float],
    max_attempts: int = 10,
    spare: int = 0,
) -> Windows:
    """Inception's: a uniform share of the area, and a ratio of the sides that is log-uniform."""

    def attempt(
        rng: np.random.Generator, height: np.ndarray, width: np.ndarray, shape: tuple
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        area = between(rng, areas, shape) * (height * width)
        aspect = np.exp(between(rng, np.log(aspects), shape))
        return (
            np.rint(np.sqrt(area / aspect)),
            np.rint(np.sqrt(area * aspect)),
            np.ones(shape, bool),
        )

    def central(sizes: np.ndarray) -> Windows:
        height, width = sizes.T
        largest = np.rint(np.column_stack([width / min(aspects), height * max(aspects)]))
        size = largest.astype(np.int64).clip(1, sizes)
        return (sizes - size) // 2, size

    return draw_windows(plan, sizes, attempt, central, max_attempts, spare)
