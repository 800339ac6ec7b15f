"""A recipe gives an operator's operands by their names in the schema, and so serves every version that has them."""

import functools
import itertools
import math
import random
import zlib
from collections import defaultdict

import numpy as np
import onnx

from tests.operator_samples.sample import Sample

DOMAINS = ("", "ai.onnx.ml")
NOTHING = np.float32([])
"""An input that is left out where the version allows that, and is an empty tensor elsewhere."""
_RECIPES = defaultdict(list)
_Type, _Option = onnx.defs.OpSchema.AttrType, onnx.defs.OpSchema.FormalParameterOption
_drawn = defaultdict(itertools.count)


class OneOf(tuple):
    """The values to try for an operand. None leaves it out."""


def one_of(*choices):
    return OneOf(choices)


def maybe(*choices):
    return OneOf((None, *choices))


def recipe(ops, *data, versions=range(100), outputs=None, **operands):
    """`data` are the leading inputs. Each of `operands` is an attribute or an input, whichever the version has.

    Without `outputs`, both the least and the most that the schema allows are tried.
    """
    for op in ops.split():
        _RECIPES[op].append((data, versions, outputs, operands))


def _generator(shape):
    return np.random.default_rng([next(_drawn[shape]), *shape])


def floats(*shape):
    return np.asarray(_generator(shape).normal(0, 1.5, shape), np.float32)


def between(low, high, *shape):
    return np.asarray(_generator(shape).uniform(low, high, shape), np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return np.asarray(_generator(shape).integers(low, high, shape), dtype)


def booleans(*shape):
    return integers(0, 2, *shape, dtype=bool)


def strings(*items):
    return np.array(items, object)


@functools.cache
def schemas():
    """Each version of each operator. A deprecated one marks where the operator ends, but for GroupNormalization 18."""
    found = (schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain in DOMAINS)
    usable = (schema for schema in found if not schema.deprecated or schema.name == "GroupNormalization")
    return sorted(usable, key=lambda schema: (schema.name, schema.since_version))


@functools.cache
def samples(most=4):
    """For each recipe and version: every choice at least once, and further combinations until there are `most`."""
    return [sample for schema in schemas() for each in _RECIPES[schema.name] for sample in _expand(schema, most, *each)]


def _expand(schema, most, data, versions, outputs, operands):
    known = {*schema.attributes, *(formal.name for formal in schema.inputs)}
    choices = {name: _choices(value) for name, value in operands.items()}
    lacks_one = any(all(v is not None for v in values) for name, values in choices.items() if name not in known)
    if schema.since_version not in versions or lacks_one or len(data) > schema.max_input:
        return
    choices = {name: values for name, values in choices.items() if name in known}
    counts = _choices(outputs) if outputs else sorted({max(schema.min_output, 1), len(schema.outputs)})
    columns = [counts, *map(_choices, data), *choices.values()]
    seed = zlib.crc32(f"{schema.name} {schema.since_version} {list(choices)}".encode())
    for count, *values in _combinations(columns, most, random.Random(seed)):
        given = {name: v for name, v in zip(choices, values[len(data) :], strict=True) if v is not None}
        if count <= schema.max_output and (sample := _sample(schema, values[: len(data)], given, count)):
            yield sample


def _choices(value):
    return value if isinstance(value, OneOf) else (value,)


def _combinations(columns, most, rng):
    count = max(most, *map(len, columns))
    if math.prod(map(len, columns)) <= count:
        return itertools.product(*columns)
    # The first row has each operand's first choice. The others have the remaining choices in random company.
    shuffled = ([column[0], *rng.sample((list(column) * count)[1:count], count - 1)] for column in columns)
    return zip(*shuffled, strict=True)


def _sample(schema, data, given, output_count):
    """None if this version demands an operand that the recipe does not have."""
    declared, rest = schema.attributes, schema.inputs[len(data) :]
    attributes = {name: _attribute(value, declared[name].type) for name, value in given.items() if name in declared}
    inputs = [*data, *(None if formal.name in declared else _tensor(given.get(formal.name), formal) for formal in rest)]
    if "consumed_inputs" in declared:
        attributes["consumed_inputs"] = [0] * len(data)
    if any(attribute.required and name not in attributes for name, attribute in declared.items()):
        return None
    if any(v is None and formal.option == _Option.Single for formal, v in zip(schema.inputs, inputs, strict=False)):
        return None
    while inputs and inputs[-1] is None:
        inputs.pop()
    return Sample(schema, tuple(inputs), attributes, output_count, len(data))


def _attribute(value, kind):
    if kind == _Type.TENSOR:
        return onnx.numpy_helper.from_array(np.asarray(value))
    if kind == _Type.GRAPH:
        return onnx.parser.parse_graph(value)
    if kind in (_Type.FLOAT, _Type.FLOATS):
        return np.asarray(value, float).tolist()
    if kind == _Type.STRING and isinstance(value, int):  # the first Cast names its type
        return onnx.TensorProto.DataType.Name(value)
    return np.asarray(value).item() if kind == _Type.INT else value


def _tensor(value, formal):
    if value is None or (value is NOTHING and formal.option == _Option.Optional):
        return None
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == float and not isinstance(value, np.ndarray) else array
