"""Which steps of a list cannot be planned where they stand, though each has a twin."""

from __future__ import annotations

from collections.abc import Sequence

from ..structures import Pixel
from .base import DeviceTransform, Form


def unfit_steps(
    steps: Sequence[DeviceTransform], pixel: Pixel, alone: bool, start: int = 0
) -> list[int]:
    """The positions of those that do not take the images, up to the next ordinary transform.

    Args:
        pixel: What the step at ``start`` gets.
        alone: Whether every image of the batch goes through these steps.
    """
    unfit = []
    for position, step in enumerate(steps[start:], start):
        if step._hosting:
            break
        if step._pixel_after(pixel, alone) is None:
            unfit.append(position)
        pixel = step._pixel_after(pixel, True) or pixel
    return unfit


def unfit_reason(step: DeviceTransform, pixel: Pixel) -> str:
    """Ends a sentence about one of :func:`unfit_steps`."""
    if step._pixel_after(pixel, True) is None:
        return f'it has no device twin for {pixel}'
    return "it changes the images' type or channels, and other pipelines share their batches"


def out_of_form(steps: Sequence[DeviceTransform], may_end_in_views: bool = True) -> list[int]:
    """The positions of those that do not get an array, and are in no run that gives one back.

    A run goes from ToPIL to ToNumpy. Only the last step may give a list of views.
    """
    wrong, start = [], 0
    while start < len(steps):
        form, stop = steps[start]._form_after(Form.ARRAY), start + 1
        while form is Form.PILLOW and stop < len(steps):
            form, stop = steps[stop]._form_after(form), stop + 1
        if form is Form.ARRAY or (form is Form.VIEWS and stop == len(steps) and may_end_in_views):
            start = stop
        else:
            wrong.append(start)
            start += 1
    return wrong


OUT_OF_FORM = (
    'PIL steps move only as a whole run from ToPIL to ToNumpy, and views only as the last step'
)
