"""How far a model may go. Each limit is far above what real models need, and docs/files.md states them."""

MOST_NESTED_GRAPHS = 30
"""Counted through calls. Protobuf reads 100 levels of messages, of which each graph takes three."""
MOST_NESTED_CALLS = 64
MOST_CALLED_NODES = 1_000_000
"""Calls that nest can describe exponentially many nodes."""

MOST_FOLDED_BYTES = 256 << 20
"""For one fold to read and produce on the spot, and for all together to produce.

What only moves or scales the model's own weights is put off until it is written, and does not count.
"""

MOST_FEED_BYTES = 1 << 30
"""For one set of generated inputs."""
MOST_ACTIVATION_BYTES = 4 << 30
"""For any tensor that generated inputs lead to."""
MOST_SESSION_BYTES = 600_000_000
"""A verification runs a result with no more weights than this as one session too, which holds them all in memory."""
MOST_LOOP_RUNS, MOST_LOOP_GROWTH_BYTES = 20_000, 128 << 20
"""In a verification."""
