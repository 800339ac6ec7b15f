"""Derived sizes as text, such as `2*n+1`, in the names that the model gives to its inputs' dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import onnx_ir as ir

from fnopt.graph.dims import Atom, Dim, Expr, Monomial
from fnopt.graph.nodes import Value

UNKNOWN = "?"
_LONGEST = 60
_FORMATS = {"floor": "({0})//{1}", "quotient": "({0})/({1})", "mod": "({0})%{1}"}


class Speller:
    """Spells sizes. One that depends on data, or that would be very long, is `?`."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._texts: dict[Dim, str] = {}
        for value in inputs:
            declared = value.origin.shape if value.origin else None
            for axis, (dim, noted) in enumerate(zip(value.shape or (), declared or (), strict=False)):
                if isinstance(dim, Expr) and dim.atom:
                    self._texts.setdefault(dim, dim_name(noted) or f"{value.name}[{axis}]")

    def shape(self, value: Value) -> list[int | str] | None:
        return None if value.shape is None else [dim if isinstance(dim, int) else self.size(dim) for dim in value.shape]

    def size(self, dim: Dim, depth: int = 0) -> str:
        if isinstance(dim, int):
            return str(dim)
        if dim not in self._texts:
            if depth > _LONGEST:
                return UNKNOWN
            text = self._atom(dim.atom, depth) if dim.atom else self._polynomial(dim, depth)
            self._texts[dim] = UNKNOWN if UNKNOWN in text or len(text) > _LONGEST else text
        return self._texts[dim]

    def _polynomial(self, dim: Expr, depth: int) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            parts = [self.size(dim.ring.polynomial({(number,): 1}), depth + 1) for number in monomial]
            parts = [f"({part})" if "/" in part and (len(parts) > 1 or factor != 1) else part for part in parts]
            return "+-"[factor < 0] + "*".join(parts if abs(factor) == 1 and parts else [str(abs(factor)), *parts])

        ordered = sorted(dim.terms.items(), key=lambda item: (-len(item[0]), item[0]))
        return "".join(term(*item) for item in ordered).removeprefix("+")

    def _atom(self, atom: Atom, depth: int) -> str:
        if not atom.is_free:
            return self.size(atom.dim, depth + 1)
        if atom.kind in ("size", "element", "large"):
            return UNKNOWN
        texts = [self.size(cast(Dim, operand), depth + 1) for operand in atom.operands]
        if atom.kind in _FORMATS:
            spelled = _FORMATS[atom.kind].format(*texts)
            for text in filter(str.isalnum, texts):
                spelled = spelled.replace(f"({text})", text)
            return spelled
        if atom.kind == "copy" or len(set(texts)) == 1:  # A copied size differs from the wanted one only if that is 0.
            return texts[0]
        return f"{atom.kind}({','.join(dict.fromkeys(texts))})"


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    """Return the name of a declared dimension, or None if it is a number or has no name."""
    return None if isinstance(dim, int) or dim.value in ("", UNKNOWN) else dim.value
