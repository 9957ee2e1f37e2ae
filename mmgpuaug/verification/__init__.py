"""Compares a loader's samples with stock's from the same seeds, whichever library that is."""
