"""A sample with other element types, or with other sizes. Many of the results are invalid: a runtime must tell."""

from dataclasses import replace

import numpy as np
import onnx

_TYPES = {
    f"tensor({name.lower()})": onnx.helper.tensor_dtype_to_np_dtype(number)
    for name, number in onnx.TensorProto.DataType.items()
    if 0 < number <= onnx.TensorProto.UINT64
}


def with_other_types(sample):
    """For each type variable of the schema, each of NumPy's types that it allows."""
    variables = [sample.formal(index).type_str for index in range(len(sample.inputs))]
    for constraint in sample.schema.type_constraints:
        places = [
            index
            for index, value in enumerate(sample.inputs)
            if variables[index] == constraint.type_param_str and isinstance(value, np.ndarray) and value.dtype != object
        ]
        for dtype in (_TYPES[name] for name in sorted(constraint.allowed_type_strs) if name in _TYPES):
            if places and dtype != sample.inputs[places[0]].dtype:
                inputs = (_converted(v, dtype) if i in places else v for i, v in enumerate(sample.inputs))
                yield replace(sample, inputs=tuple(inputs))


def _converted(array, dtype):
    if dtype.kind == "O":
        return array.astype(str).astype(object)
    if (array.dtype, dtype) == (np.uint8, np.int8):  # without VNNI, ONNX Runtime saturates on more than seven bits
        return np.asarray(array.astype(int) // 2 - 64, dtype)
    if dtype.kind in "iu" and array.dtype.kind == "f":  # away from zero, so that no divisor becomes one
        array = np.nan_to_num(np.sign(array) * np.ceil(np.abs(array))).clip(-100, 100)
    return np.asarray(np.abs(array) if dtype.kind == "u" else array > 0 if dtype.kind == "b" else array).astype(dtype)


def with_other_sizes(sample, unequal=False):
    """All the axes of one size become 0, 1 or longer together. With `unequal`, one axis of the data does so alone."""
    axes = [
        (index, axis, size)
        for index, value in enumerate(sample.inputs)
        if isinstance(value, np.ndarray) and (index < sample.data_count or not _is_setting(value))
        for axis, size in enumerate(value.shape)
    ]
    leading = [each for each in axes if each[0] < sample.data_count and each[2]]
    by_size = {size: [each for each in axes if each[2] == size] for _, _, size in leading if size > 1}
    groups = [[each] for each in leading if by_size.get(each[2]) != [each]] if unequal else by_size.values()
    for group in groups:
        for new in sorted({0, 1, group[0][2] + 3} - {group[0][2]}):
            inputs = list(sample.inputs)
            for index, axis, size in group:
                inputs[index] = inputs[index].take(np.arange(new) % size, axis)
            yield replace(sample, inputs=tuple(inputs))


def _is_setting(array):
    """Lists of axes, sizes and the like keep their length."""
    return array.ndim == 1 and array.dtype == np.int64
