"""The faults that blind_faults.py seeds, with one module for each family.

A fault is a function that takes an Editor and a random.Random, changes the model, and returns a description.
It raises IndexError, as `rng.choice([])` does, if the model has no place for it.
"""
