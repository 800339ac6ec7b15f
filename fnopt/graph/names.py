"""Unique names for values and nodes."""

from collections.abc import Iterable


class Names:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str | None]) -> None:
        self._taken = {name: 0 for name in reserved if name}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name
