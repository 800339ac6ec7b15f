"""What a verification found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class OutputQuality:
    """How well one output agrees with the original's."""

    kind: str
    floor: float
    mean: float
    """The mean score of all the rows that count. It is 1 for equal results."""
    spread: float | None
    """Half the width of the mean's 95% confidence interval. It is None if there was only one input."""


@dataclass(frozen=True)
class Quality:
    """How well a model agrees with the original on some inputs."""

    outputs: dict[str, OutputQuality]
    inputs: int

    @property
    def holds(self) -> bool:
        """True if every output's mean reaches its floor."""
        return all(each.mean >= each.floor for each in self.outputs.values())


@dataclass
class Verification:
    outcome: Literal["verified", "mismatch", "not_verifiable"]
    reason: str
    """What was seen, and for the last two what would mend it."""
    inputs_compared: int = 0
    tensor: str | None = None
    """The first that differs."""
    max_difference: float | None = None
    """In that tensor, if only its numbers differ."""
    inputs_path: str | None = None
    """An .npz file with the inputs on which it differs."""
    stage: str | None = None
    """In a sequence of passes, the first stage after which the results differ."""
    rules: list[str] = field(default_factory=list)
    """The rules of the pass without which it does not differ."""
    seconds: float = 0
    cached: bool = False
    """Whether an earlier job came to it."""
    session: Literal["ran", "loaded", "refused"] | None = None
    """What ONNX Runtime did with the result as one session. It may refuse only what it refuses in the original too."""
    nodes_unreached: int = 0
    """How many of the result's nodes are in branches or loops that no input led into."""
    output_difference: float | None = None
    """How far an output differs, relative to its norm, where rounding was shown to explain that."""
    rounding_difference: float | None = None
    """How far rounding alone moves the same output."""
    feed: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """Those inputs."""

    def to_dict(self) -> dict[str, Any]:
        """In the types that JSON has."""
        return {name: value for name, value in vars(self).items() if name != "feed"}
