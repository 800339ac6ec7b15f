"""An optimized model as an entry: its graph, the weights that changed, and references to those that did not."""

from __future__ import annotations

from typing import Any

from fnopt.cache.content import Content
from fnopt.cache.entries import Draft, Entry
from fnopt.model.save import Packed
from fnopt.model.sources import Stored
from fnopt.model.stream import Payload

_ALIGNMENT = 64


def draft_of(model: Packed, source: Content, report: dict[str, Any]) -> Draft:
    pieces: list[bytes | Payload] = [model.wire]
    rows, end = [], len(model.wire)
    places: dict[int, list[int]] = {}
    for weight in model.weights:
        reference = source.reference(weight.data)
        if reference is None and id(weight.data) not in places:
            padding = -end % _ALIGNMENT
            places[id(weight.data)] = [end + padding, len(weight), weight.field]
            pieces += (bytes(padding), weight)
            end += padding + len(weight)
        rows.append([reference, places.get(id(weight.data)), weight.dtype, weight.dims, weight.nbytes])
    return Draft({"report": report, "wire": len(model.wire), "weights": rows, "outside": model.outside}, pieces)


def model_in(entry: Entry, source: Content) -> Packed:
    weights = [
        Payload(source.resolve(reference) if reference else Stored(entry.body, *place), *description)
        for reference, place, *description in entry.facts["weights"]
    ]
    return Packed(bytes(entry.body.view(0, entry.facts["wire"])), weights, entry.facts["outside"])
