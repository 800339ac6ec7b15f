"""The forms that a group of layers can take, each with its error, its size and the way to write it."""
