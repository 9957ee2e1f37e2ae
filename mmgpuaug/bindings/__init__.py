"""Binds our own steps and networks to OpenMMLab: its registries, models and data samples."""

from . import models, steps  # noqa: F401
from .ordinary import BuiltSteps, RunInPreprocessor

__all__ = ['BuiltSteps', 'RunInPreprocessor']
