"""Optimizing many models at once, in worker processes or on a cluster."""
