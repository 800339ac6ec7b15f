"""What a verification found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class OutputQuality:
    """How well one output agrees with the original's."""

    kind: str
    floor: float
    mean: float
    """The mean score of all the rows that count. It is 1 for equal results."""
    spread: float | None
    """Half the width of the mean's 95% confidence interval. It is None if there was only one example."""

    @property
    def is_certain(self) -> bool:
        """True if the whole confidence interval lies on one side of the floor."""
        return self.spread is not None and not self.mean - self.spread < self.floor <= self.mean + self.spread

    @property
    def share_used(self) -> float:
        """How much of the allowed loss has been lost. Above 1, the mean is below the floor."""
        return (1 - self.mean) / (1 - self.floor or 1e-300)

    def describe(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.spread is None else f" ± {self.spread:.4f}")


@dataclass(frozen=True)
class Quality:
    """How well a model agrees with the original on some inputs."""

    outputs: dict[str, OutputQuality]
    inputs: int

    @property
    def holds(self) -> bool:
        """True if every output's mean reaches its floor."""
        return all(each.mean >= each.floor for each in self.outputs.values())

    @property
    def is_certain(self) -> bool:
        """False if the inputs were too few to tell whether it holds."""
        outputs = self.outputs.values()
        return all(o.is_certain for o in outputs) or any(o.is_certain and o.mean < o.floor for o in outputs)

    @property
    def worst(self) -> tuple[str, OutputQuality]:
        """The name and quality of the output that has used the largest share of its budget."""
        return max(self.outputs.items(), key=lambda item: item[1].share_used)


@dataclass(frozen=True)
class Estimate:
    """The median of several timings, and half their interquartile range."""

    median: float
    spread: float


@dataclass(frozen=True)
class Performance:
    """The size and speed of the original and of a lossy result."""

    bytes_before: int
    bytes_after: int
    seconds_before: Estimate
    seconds_after: Estimate
    speedup: Estimate


@dataclass(frozen=True)
class TensorDifference:
    """How a tensor that both models compute differs on one input. A figure that has no meaning for it is None."""

    name: str
    op: str
    largest: float | None
    """The largest difference between two finite elements."""
    relative: float | None
    """The norm of the differences, divided by the norm of the original's tensor."""
    problem: str | None
    """How it differs, if that is beyond the default tolerance."""


@dataclass
class Verification:
    outcome: Literal["verified", "within_budget", "mismatch", "not_verifiable"]
    reason: str
    """What was seen, and for the last two outcomes, what would mend it."""
    inputs_compared: int = 0
    tensor: str | None = None
    """The first tensor that differs."""
    max_difference: float | None = None
    """The largest difference in that tensor, if only its numbers differ."""
    inputs_path: str | None = None
    """An .npz file with the inputs on which it differs."""
    stage: str | None = None
    """In a sequence of passes, the first stage after which the results differ."""
    rules: list[str] = field(default_factory=list)
    """The rules without which the results agree."""
    seconds: float = 0
    cached: bool = False
    """True if this is the stored verdict of an earlier job."""
    session: Literal["ran", "loaded", "refused"] | None = None
    """What ONNX Runtime did with the result as one session. It may refuse only what it refuses in the original too."""
    nodes_unreached: int = 0
    """How many of the result's nodes are in branches or loops that no input led into."""
    output_difference: float | None = None
    """How far an output differs, relative to its norm, where rounding was shown to explain that."""
    rounding_difference: float | None = None
    """How far rounding alone moves the same output."""
    quality: Quality | None = None
    """The scores, if the result was judged by a budget."""
    performance: Performance | None = None
    """The sizes and timings, if it was within the budget."""
    tensors: list[TensorDifference] = field(default_factory=list)
    """The tensors that both models compute, in order, if they were asked for."""
    feed: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """The inputs on which the results differ."""

    @property
    def is_conclusive_pass(self) -> bool:
        """True if the result has passed, and there is no doubt that the user should hear of."""
        return self.outcome == "verified" or (
            self.outcome == "within_budget" and bool(self.quality and self.quality.is_certain)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in the types that JSON has."""
        return {name: value for name, value in asdict(replace(self, feed=None)).items() if name != "feed"}

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Verification:
        verification = cls(**plain)
        if quality := plain.get("quality"):
            outputs = {name: OutputQuality(**each) for name, each in quality["outputs"].items()}
            verification.quality = Quality(outputs, quality["inputs"])
        if figures := plain.get("performance"):
            parts: dict[str, Any] = {key: Estimate(**each) for key, each in figures.items() if isinstance(each, dict)}
            verification.performance = Performance(**figures | parts)
        return verification
