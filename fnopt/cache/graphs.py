"""An optimized model as an entry: its graph, the weights that changed, and references to the source's others."""

from __future__ import annotations

from typing import Any, cast

from fnopt.cache.content import Content
from fnopt.cache.entries import Draft, Entry
from fnopt.model.save import Packed
from fnopt.model.sources import Stored, Transposed
from fnopt.model.stream import Payload

_ALIGNMENT = 64
LEAST_TRANSPOSED_BYTES = 32 << 20
"""Below this total, transposed weights are stored, which is quicker than transposing them on each hit."""


def draft_of(model: Packed, source: Content, report: dict[str, Any]) -> Draft:
    pieces: list[bytes | Payload] = [model.wire]
    rows, end = [], len(model.wire)
    places: dict[int, list[int]] = {}
    may_refer = (
        sum(each.nbytes for each in model.weights if isinstance(each.data, Transposed)) >= LEAST_TRANSPOSED_BYTES
    )
    for weight in model.weights:
        data = weight.data.stored if may_refer and isinstance(weight.data, Transposed) else weight.data
        reference, is_transposed = source.reference(data), data is not weight.data
        if reference is None and id(weight.data) not in places:
            padding = -end % _ALIGNMENT
            places[id(weight.data)] = [end + padding, len(weight), weight.field]
            pieces += (bytes(padding), weight)
            end += padding + len(weight)
        rows.append([reference, is_transposed, places.get(id(weight.data)), weight.dtype, weight.dims, weight.nbytes])
    return Draft({"report": report, "wire": len(model.wire), "weights": rows, "outside": model.outside}, pieces)


def model_in(entry: Entry, source: Content) -> Packed:
    weights = []
    for reference, is_transposed, place, *description in entry.facts["weights"]:
        data = source.resolve(reference) if reference else Stored(entry.body, *place)
        weights.append(Payload(Transposed(cast(Stored, data)) if reference and is_transposed else data, *description))
    return Packed(bytes(entry.body.view(0, entry.facts["wire"])), weights, entry.facts["outside"])
