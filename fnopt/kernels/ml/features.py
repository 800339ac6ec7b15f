"""Kernels that encode, scale and gather features. A map is a dict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.arithmetic import cast
from fnopt.kernels.ml.scores import as_rows
from fnopt.kernels.table import kernel
from fnopt.model.weights import Array

_LIST_TYPES = {"string": object, "int64": np.int64, "float": np.float32}


def _look_up(x: Array, keys: Iterable[Any], values: Iterable[Any], default: Any, dtype: Any) -> Array:
    table = dict(zip(map(_key, keys), values, strict=True))
    return np.array([table.get(_key(item), default) for item in x.ravel().tolist()], dtype).reshape(x.shape)


def _key(item: Any) -> Any:
    """Return a dict key for a value. NaN needs a stand-in, as it is not equal to itself."""
    return None if item != item else item


@kernel("CategoryMapper")
def map_categories(x: Array, cats_strings: Any, cats_int64s: Any, default_int64: int, default_string: str) -> Array:
    if x.dtype == object:
        return _look_up(x, cats_strings, cats_int64s, default_int64, np.int64)
    return _look_up(x, cats_int64s, cats_strings, default_string, object)


@kernel("LabelEncoder", "since")
def encode_labels(x: Array, since: int, classes_strings: Sequence[str] = (), **attributes: Any) -> Array:
    if since == 1:
        return map_categories(x, classes_strings, range(len(classes_strings)), **attributes)
    (_, keys), (kind, values) = (_column(side, attributes) for side in ("keys", "values"))
    if "default_tensor" in attributes:
        default = _elements(attributes["default_tensor"]).item()
    else:
        default = attributes[f"default_{kind}"]
    return _look_up(x, keys.tolist(), values.tolist(), default, values.dtype)


def _column(side: str, attributes: dict[str, Any]) -> tuple[str, Array]:
    if f"{side}_tensor" in attributes:
        array = _elements(attributes[f"{side}_tensor"])
        return {"O": "string", "f": "float"}.get(array.dtype.kind, "int64"), array
    for kind, dtype in _LIST_TYPES.items():
        if f"{side}_{kind}s" in attributes:
            return kind, np.array(attributes[f"{side}_{kind}s"], dtype)
    raise ValueError(f"it has no {side}")


def _elements(tensor: ir.TensorProtocol) -> Array:
    array = tensor.numpy().ravel()
    return np.array([item.decode() for item in array], object) if tensor.dtype == ir.DataType.STRING else array


@kernel("OneHotEncoder")
def encode_one_hot(x: Array, zeros: int, cats_strings: Any = (), cats_int64s: Any = ()) -> Array:
    categories = cats_strings if x.dtype == object else cats_int64s
    if not categories:
        raise ValueError("it has no categories of its input's type")
    places = _look_up(x if cats_strings else x.astype(np.int64), categories, range(len(categories)), -1, np.int64)
    if not zeros and (places < 0).any():
        raise ValueError(f"the category {x[places < 0].tolist()[0]!r} is unknown")
    return np.asarray(places[..., None] == np.arange(len(categories)), np.float32)


@kernel("CastMap")
def cast_map(x: dict[int, Any], cast_to: str, map_form: str, max_map: int) -> Array:
    target = ir.DataType[cast_to.removeprefix("TO_")]
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    if target == ir.DataType.STRING:
        words = (x.get(key, "0.f") for key in keys)
        return np.array([[word if isinstance(word, str) else f"{word:f}" for word in words]], object)
    return cast(np.array([[str(x.get(key, 0)) for key in keys]], object), target)


@kernel("DictVectorizer")
def vectorize_map(x: dict[Any, Any], string_vocabulary: Any = (), int64_vocabulary: Any = ()) -> Array:
    """Turn a dict into a row of objects. The caller converts them, as a dict does not tell its values' type."""
    absent = "" if isinstance(next(iter(x.values()), 0), str) else 0
    return np.array([[x.get(key, absent) for key in string_vocabulary or int64_vocabulary]], object)


@kernel("ZipMap")
def zip_map(scores: Array, *, classlabels_strings: Any = (), classlabels_int64s: Any = ()) -> tuple[list[Any]]:
    labels = classlabels_strings or classlabels_int64s
    return ([dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()],)


@kernel("FeatureVectorizer")
def join_features(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Concatenate the inputs, each cut or padded with zeros to its declared width."""
    tables = (rows.reshape(len(rows), math.prod(rows.shape[1:])) for rows in map(as_rows, inputs))
    pairs = zip(tables, inputdimensions, strict=True)
    return np.hstack([np.pad(rows, [(0, 0), (0, max(width - rows.shape[1], 0))])[:, :width] for rows, width in pairs])


@kernel("Normalizer")
def normalize_rows(x: Array, norm: str) -> Array:
    rows = as_rows(x)
    if norm == "MAX":
        sizes = rows.max(1, keepdims=True, initial=-np.inf)
    else:
        sizes = np.linalg.norm(rows, 1 if norm == "L1" else 2, 1, keepdims=True)
    return np.asarray(rows / np.where(sizes == 0, 1, sizes)).reshape(x.shape)


@kernel("Scaler")
def rescale(x: Array, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    return np.asarray((x - np.asarray(offset, np.float32)) * np.asarray(scale, np.float32), np.float32)


@kernel("Imputer")
def impute(
    x: Array,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Array:
    is_float = x.dtype.kind == "f"
    missing = replaced_value_float if is_float else replaced_value_int64
    values = np.asarray(imputed_value_floats if is_float else imputed_value_int64s, x.dtype)
    if len(values) not in (1, x.shape[-1]):
        raise ValueError(f"it has {len(values)} values of type {x.dtype} for {x.shape[-1]} features")
    return np.where(np.isnan(x) if math.isnan(missing) else x == missing, values, x)
