"""The changes that a user asks for before the pass runs: input shapes, a choice of outputs, and the opset."""
