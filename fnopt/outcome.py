"""What a verification found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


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
    rules: list[str] = field(default_factory=list)
    """The rules of the pass without which it does not differ."""
    seconds: float = 0
    cached: bool = False
    """Whether an earlier job came to it."""
    feed: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """Those inputs."""

    def to_dict(self) -> dict[str, Any]:
        """In the types that JSON has."""
        return {name: value for name, value in vars(self).items() if name != "feed"}
