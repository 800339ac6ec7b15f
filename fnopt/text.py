"""Text for a terminal."""

from collections.abc import Iterator, Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot move the cursor or start a new line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> Iterator[str]:
    """Yield the lines of a table. The first `left` columns are aligned left, and the others right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]).rstrip()
