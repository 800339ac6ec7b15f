"""The rule engine: what a rule is, the rewriter through which it edits a graph, and the driver that applies rules."""
