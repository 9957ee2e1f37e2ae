"""A transform's input and output, as the results dict that the Walker passes between steps."""

from __future__ import annotations

from typing import Any

from ..lazy import LazyImage, lazy_of, lifted, peek, waiting

# An image alone is under 'img'. Several values, such as an image with v2's masks and boxes, stay in
# their own list or dict under this key, and the images among them wait as stand-ins.
SAMPLE = 'sample'
# It is there if that is a tuple of arguments, as in ``transform(image, target)``.
SPREAD = 'spread'


def results_of(value: Any, spread: bool = False) -> dict:
    if spread:
        return {SAMPLE: value, SPREAD: True}
    if isinstance(value, tuple | list | dict):
        return {SAMPLE: value}
    return {'img': value if lazy_of(value) is None else lifted(value)}


def output_of(results: dict) -> Any:
    """What the library would have returned. An image that waits is a stand-in."""
    if SAMPLE in results:
        return results[SAMPLE]
    image = peek(results, 'img')
    return waiting(image) if type(image) is LazyImage else image


def through(function: Any, value: Any, results: dict) -> dict:
    """The results after ``function`` of ``value``, which is theirs."""
    if SPREAD in results:
        return results_of(function(*value), spread=True)
    return results_of(function(value))
