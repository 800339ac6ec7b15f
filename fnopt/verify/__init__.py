"""Checking that two models give the same results, and finding where they part."""
