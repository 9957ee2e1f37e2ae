"""Fits loaders to the machine: their workers, their room in the image cache, and who decodes."""

from .tuner import Tuner

__all__ = ['Tuner']
