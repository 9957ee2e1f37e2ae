"""Checks that a config's loaders give stock's samples from the same seeds; see docs/verify.md.

This is OpenMMLab's side of it: how stock makes a sample. ``mmgpuaug.verification`` compares the
two, and serves plain PyTorch as well.
"""

from .loaders import verify

__all__ = ['verify']
