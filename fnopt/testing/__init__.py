"""Tests and assertions for the authors of plugins. docs/testing.md describes them. They need pytest."""

from fnopt.testing.assertions import assert_becomes, assert_unchanged, model_text
from fnopt.testing.suite import conformance

__all__ = ["assert_becomes", "assert_unchanged", "conformance", "model_text"]
