"""Limits on a model's size and depth. Each is far above what real models need, and docs/files.md states them."""

MOST_NESTED_GRAPHS = 30
"""This depth includes called functions. Protobuf reads 100 levels of messages, and each graph takes three."""
MOST_NESTED_CALLS = 64
MOST_CALLED_NODES = 1_000_000
"""The nodes after all calls are inlined. Nested calls can describe exponentially many."""

MOST_FOLDED_BYTES = 256 << 20
"""The most bytes that folding one node may read and produce, and that all folds together may produce.

What only moves or scales the model's own weights is put off until it is written, and does not count.
"""

MOST_FEED_BYTES = 1 << 30
"""The largest size of one set of generated inputs."""
MOST_ACTIVATION_BYTES = 4 << 30
"""The largest tensor that a run on generated inputs may produce."""
MOST_SESSION_BYTES = 600_000_000
"""A verification runs a result with no more weights than this as one session too, which holds them all in memory."""
MOST_LOOP_RUNS, MOST_LOOP_GROWTH_BYTES = 20_000, 128 << 20
"""How often a loop may run during a verification, and how much its values may grow."""
