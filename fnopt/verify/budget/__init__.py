"""Judging a lossy result: how closely it agrees with the original on real inputs, and how much faster it runs."""
