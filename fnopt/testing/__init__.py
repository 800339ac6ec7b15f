"""Tests and assertions for the authors of plugins. docs/testing.md describes them. They need pytest."""

from fnopt.testing.assertions import assert_becomes, assert_unchanged, model_text
from fnopt.testing.contract import CacheContract
from fnopt.testing.suite import conformance

__all__ = ["CacheContract", "assert_becomes", "assert_unchanged", "conformance", "model_text"]
