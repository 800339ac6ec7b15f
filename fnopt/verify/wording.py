"""The sentences in which a verification reports differences."""

from __future__ import annotations

import math

import numpy as np

from fnopt.verify.rounding import ExplainedDifference
from fnopt.verify.tolerance import Difference


def differs(name: str, difference: Difference) -> str:
    """Describe a difference in an output, or in an inner value whose label begins with "the"."""
    if not name:
        return difference.description
    return (
        f"there is a difference in {name}: {difference.description}"
        if name.startswith("the ")
        else f"{name!r} differs: {difference.description}"
    )


def beyond_rounding(difference: Difference, effect: float) -> str:
    if not math.isfinite(difference.relative) or not math.isfinite(effect):
        return "rounding alone does not do that"
    if effect >= difference.relative:
        return "rounding alone does not move the same elements as far"
    return f"it differs by {percent(difference.relative)}, and rounding alone moves it by only {percent(effect)}"


def explained_by_rounding(entry: ExplainedDifference, inputs: str, *, is_extreme: bool) -> str:
    """Say how the outputs differ, and how far rounding alone moves them."""
    difference, noise = entry.difference, entry.noise
    where = f"the results agree on {inputs}, except on extreme values, where" if is_extreme else f"on {inputs},"
    if not entry.name:
        return f"{where} the result can fail. The original fails too when its rounding changes, and every step agrees"
    if difference.is_of_shape:
        seen = f"the size of {entry.name!r} differs by up to {percent(difference.relative)}: {difference.description}"
    else:
        seen = f"the outputs differ by up to {percent(difference.relative)}"
    moved = "changes its size" if noise.is_of_shape else "moves this model's outputs"
    steps = "" if difference.is_slight else ", and every step agrees"
    return f"{where} {seen}. Rounding alone {moved} by {percent(noise.relative)}{steps}"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "an amount that is not finite"
    return np.format_float_positional(share * 100, 2, fractional=False, trim="-") + "%"
