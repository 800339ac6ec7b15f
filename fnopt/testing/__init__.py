"""Tests and assertions for the authors of plugins. docs/testing.md describes them. They need pytest."""

from fnopt.testing.assertions import assert_becomes, assert_unchanged, model_text
from fnopt.testing.contract import CacheContract
from fnopt.testing.runtime_contract import RuntimeContract
from fnopt.testing.suite import conformance

__all__ = ["CacheContract", "RuntimeContract", "assert_becomes", "assert_unchanged", "conformance", "model_text"]
