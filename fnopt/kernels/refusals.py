"""Attributes that no kernel implements. A node that has one is refused, as ignoring it would give a wrong result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fnopt.errors import listing
from fnopt.kernels.recurrent import ACTIVATIONS
from fnopt.kernels.signature import Signature

_BY_ATTRIBUTE = {
    "aggregate_function": "AVERAGE SUM MIN MAX",
    "approximate": "none tanh",
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "case_change_action": "LOWER UPPER NONE",
    "cast_to": "TO_FLOAT TO_STRING TO_INT64",
    "direction": "forward reverse bidirectional",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "kernel_type": "LINEAR POLY RBF SIGMOID",
    "map_form": "DENSE SPARSE",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "norm": "MAX L1 L2",
    "padding_mode": "zeros border reflection",
    "pixel_format": "RGB BGR Grayscale",
    "post_transform": "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT",
    "reduction": "none sum mean",
    "round_mode": "up down nearest",
}
_BY_OPERATOR = {
    ("BitShift", "direction"): "LEFT RIGHT",
    ("DepthToSpace", "mode"): "DCR CRD",
    ("GridSample", "mode"): "nearest linear cubic bilinear bicubic",
    ("Pad", "mode"): "constant reflect edge wrap",
    ("Resize", "mode"): "nearest linear cubic",
    ("Resize", "coordinate_transformation_mode"): "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners "
    "asymmetric tf_half_pixel_for_nn tf_crop_and_resize",
    ("RoiAlign", "mode"): "avg max",
    ("RoiAlign", "coordinate_transformation_mode"): "half_pixel output_half_pixel",
    ("ScatterElements", "reduction"): "none add mul max min mean",
    ("ScatterND", "reduction"): "none add mul max min mean",
    ("SpaceToDepth", "mode"): "DCR CRD",
    ("TensorScatter", "mode"): "linear circular",
    ("TfIdfVectorizer", "mode"): "TF IDF TFIDF",
    ("Upsample", "mode"): "nearest linear bilinear",
}
_LANGUAGES_WITH_OWN_CASES = ("tr", "az", "lt")


def refusal(known: Signature, attributes: Mapping[str, Any]) -> str | None:
    """Return why no kernel can run this version of an operator with these attributes, or None if one can."""
    if missing := known.required - attributes.keys():
        return f"it lacks the attribute {min(missing)!r}"
    for name, value in attributes.items():
        if name not in known.attributes and not is_hint(name):
            return f"version {known.since} of {known.op} has no attribute {name!r}"
        choices = _BY_OPERATOR.get((known.op, name)) or _BY_ATTRIBUTE.get(name)
        if choices and isinstance(value, str) and value not in choices.split():
            return f"its {name} is {value!r}, which is not one of {listing(choices.split())}"
    if unknown := [name for name in attributes.get("activations", ()) if name.lower() not in ACTIVATIONS]:
        return f"the activation {unknown[0]!r} is not implemented"
    if attributes.get("locale", "").startswith(_LANGUAGES_WITH_OWN_CASES):
        return f"the letter cases of the locale {attributes['locale']!r} are not implemented"
    return None


def is_hint(attribute: str) -> bool:
    """Tell whether an attribute has no effect: an early opset's hint on memory, or a tool's note named `__...`."""
    return attribute == "consumed_inputs" or attribute.startswith("__")
