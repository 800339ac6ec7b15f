"""Generating inputs for a model: ordinary ones that it accepts, and then probes of its edges."""
