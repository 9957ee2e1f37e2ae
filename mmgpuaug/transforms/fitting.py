"""Which steps of a list cannot be planned where they stand, though each has a twin."""

from __future__ import annotations

from collections.abc import Sequence

from ..structures import Pixel
from .base import DeviceTransform, Form


def unfit_steps(
    steps: Sequence[DeviceTransform], pixel: Pixel, alone: bool, start: int = 0
) -> dict[int, str]:
    """By position, why some do not take the images, up to the next ordinary transform.

    Args:
        pixel: What the step at ``start`` gets.
        alone: Whether every image of the batch goes through these steps.
    """
    unfit: dict[int, str] = {}
    for position, step in enumerate(steps[start:], start):
        if step._hosting:
            break
        after = step._pixel_after(pixel, True)
        # A run of PIL steps cannot be planned from its middle.
        in_run = position - 1 in unfit and step._form_after(Form.ARRAY) is None
        if after is None or in_run:
            unfit[position] = f'it has no device twin for {pixel}'
        elif not alone and step._pixel_after(pixel, False) is None:
            unfit[position] = "it changes the images' type, and other pipelines share their batches"
        pixel = after or pixel
    return unfit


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
