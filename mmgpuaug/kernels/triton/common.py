"""Helpers that the kernels share.

A pixel is four values, of which the first ``C`` are real. Each thread owns whole pixels, so it
works out positions and weights once for all channels.

That is for uint8 with 1, 3 or 4 channels. Any other image is ``DEEP``: ``C`` is 1, and each thread
owns one of a pixel's ``PLANES`` values. All offsets and strides count values.
"""

import triton
import triton.language as tl

# These arguments vary from batch to batch, and must not cause a new compilation.
kernel = triton.jit(do_not_specialize=['tiles', 'programs'])


@triton.jit
def field(row, k):
    """Entry ``k`` of a row, in 32 bits."""
    return tl.load(row + k).to(tl.int32)


@triton.jit
def load_pixel(at, stride, mask, C: tl.constexpr):
    c0 = tl.load(at, mask=mask, other=0).to(tl.float32)
    c1, c2, c3 = c0, c0, c0
    if C > 1:
        c1 = tl.load(at + stride, mask=mask, other=0).to(tl.float32)
        c2 = tl.load(at + 2 * stride, mask=mask, other=0).to(tl.float32)
    if C > 3:
        c3 = tl.load(at + 3 * stride, mask=mask, other=0).to(tl.float32)
    return c0, c1, c2, c3


@triton.jit
def truncate(value):
    return tl.minimum(tl.maximum(value, 0.0), 255.0).to(tl.int32).to(tl.uint8)


@triton.jit
def store_pixel(at, c0, c1, c2, c3, mask, C: tl.constexpr):
    """Clip, truncate and store."""
    tl.store(at, truncate(c0), mask=mask)
    if C > 1:
        tl.store(at + 1, truncate(c1), mask=mask)
        tl.store(at + 2, truncate(c2), mask=mask)
    if C > 3:
        tl.store(at + 3, truncate(c3), mask=mask)


@triton.jit
def store_value(at, value, mask):
    """Store the nearest value of the pointer's type."""
    if at.dtype.element_ty == tl.float32:
        tl.store(at, value, mask=mask)
    else:
        top = 255.0 if at.dtype.element_ty == tl.uint8 else 65535.0
        whole = tl.where(value > 0.0, tl.minimum(value + 0.5, top), 0.0).to(tl.int32)
        tl.store(at, whole.to(at.dtype.element_ty), mask=mask)


@triton.jit
def clamp(position, length):
    return tl.minimum(tl.maximum(position, 0), length - 1)


@triton.jit
def reflect(position, length, repeat_edge):
    """Mirror positions into [0, length); ``repeat_edge`` is 1 to show the last pixel twice."""
    span = 2 * length - 2 + repeat_edge
    folded = tl.where(position < 0, -position - repeat_edge, position)
    folded = folded % tl.maximum(span + repeat_edge, 1)
    return tl.minimum(folded, span - folded)
