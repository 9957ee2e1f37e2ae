"""Checks that a config's loaders give stock's samples from the same seeds; see docs/verify.md."""

from .loaders import verify

__all__ = ['verify']
