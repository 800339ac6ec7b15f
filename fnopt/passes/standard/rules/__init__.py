"""The rules of the standard pass, a module for each family. They are tried in this order."""

from fnopt.passes.standard.rules import (
    activations,
    arithmetic,
    attention,
    broadcasts,
    casts,
    clips,
    concats,
    control,
    folding,
    gathers,
    layers,
    matmuls,
    normalization,
    pads,
    redundancy,
    rotary,
    rows,
    sequences,
    shape_arithmetic,
    siblings,
    slices,
    softmax,
    transposes,
    views,
)
from fnopt.rewrite.rule import Rule

_FAMILIES = (
    *(
        redundancy,
        shape_arithmetic,
        folding,
        control,
        sequences,
        casts,
        views,
        slices,
        concats,
        gathers,
        broadcasts,
        pads,
        clips,
    ),
    *(activations, normalization, softmax, rotary, attention, arithmetic, transposes, layers, matmuls, siblings, rows),
)

RULES: tuple[Rule, ...] = tuple(
    member for family in _FAMILIES for member in vars(family).values() if isinstance(member, Rule)
)
