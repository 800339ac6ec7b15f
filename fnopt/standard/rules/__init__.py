"""The rules of the standard pass, a module for each family. They are tried in this order."""

from fnopt.standard.rule import Rule
from fnopt.standard.rules import (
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
    sequences,
    siblings,
    sizes,
    slices,
    softmax,
    transposes,
    views,
)

_FAMILIES = (
    *(redundancy, sizes, folding, control, sequences, casts, views, slices, concats, gathers, broadcasts, pads, clips),
    *(activations, normalization, softmax, rotary, attention, arithmetic, transposes, layers, matmuls, siblings),
)

RULES: tuple[Rule, ...] = tuple(
    member for family in _FAMILIES for member in vars(family).values() if isinstance(member, Rule)
)
