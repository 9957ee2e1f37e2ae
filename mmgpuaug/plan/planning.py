"""What a DeviceTransform may consult while it plans. A finished Plan has none of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Planning:
    """The batch as a step finds it.

    Attributes:
        samples: For each image, its data sample or results dict.
        target_keys: The kinds of mask and shape that follow the images.
        history: The steps that came before, or None if one of them was random.
        pixels: The batch's ``Execution``, for a step that must see it.
        add_step: Plans any one step, stock's too, for some images of a Plan.
    """

    rng: np.random.Generator
    samples: Sequence[Any] = ()
    target_keys: Sequence[str] = ()
    history: tuple | None = ()
    training: bool = True
    pixels: Any = None
    add_step: Callable[[Any, Any, np.ndarray], None] = lambda step, *where: step.plan(*where)
