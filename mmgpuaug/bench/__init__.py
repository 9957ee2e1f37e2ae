"""Benchmarks. Every figure is meant as a ratio to another from the same run."""
