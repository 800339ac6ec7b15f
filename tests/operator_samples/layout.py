"""Recipes for the operators that move, select, resample or generate elements."""

import numpy as np
import onnx
from onnx import TensorProto as Type

from tests.operator_samples.recipes import NOTHING, between, booleans, floats, integers, maybe, one_of, recipe

X, IMAGE = floats(2, 3, 4), floats(2, 3, 10, 7)
FROM_11 = range(11, 100)

recipe("Identity Size", one_of(X, floats()))
recipe("NonZero", one_of(X.round(), floats(5).round()))
recipe("Shape", X, start=maybe(1, -1, -9), end=maybe(-1, 9, 0))
recipe("Reshape", X, shape=one_of([0, -1], [4, 0, 2], [-1], [2, 12]), allowzero=maybe(0))
recipe("Reshape", floats(0, 3), shape=[3, 0], allowzero=1)
recipe("Flatten", X, axis=maybe(0, 2, 3))
recipe("Flatten", X, axis=-1, versions=FROM_11)
recipe("Squeeze", floats(1, 3, 1), axes=maybe([0], [-1], [2, 0]))
recipe("Unsqueeze", X, axes=one_of([0], [-1], [4, 1]))
recipe("Transpose", X, perm=maybe([1, 2, 0]))
recipe("Concat", X, floats(2, 5, 4), maybe(floats(2, 1, 4)), axis=one_of(1, -2))
recipe("Split", floats(4, 6), axis=maybe(1, -1), outputs=2, versions=range(18))
recipe("Split", floats(5, 3), axis=maybe(0), split=one_of([2, 3], [0, 5]), outputs=2)
recipe("Split", floats(5, 6), axis=maybe(1), num_outputs=3, outputs=3)
recipe("Slice", X, starts=one_of([1, 0], [-9, -2]), ends=one_of([9, -1], [1, 2**63 - 1]), axes=maybe([2, 1], [-1, 0]))
recipe("Slice", X, starts=one_of([-1], [9], [-9], [0]), ends=one_of([-9], [0], [9]), axes=[2], steps=one_of([-2], [3]))
recipe("Expand", floats(3, 1), shape=one_of([2, 1, 4], [1], [3, 0], np.int64([])))
recipe("Tile", X, repeats=one_of([2, 1, 3], [1, 0, 1]))
recipe("Tile", X, tiles=2.0, axis=1.0)
recipe("Trilu", X, k=maybe(1, -1, 9), upper=maybe(0))
recipe("EyeLike", floats(3, 4), k=maybe(1, -1, 9), dtype=maybe(Type.INT64))
recipe("DepthToSpace", floats(3, 8, 5, 6), blocksize=2, mode=maybe("CRD", "DCR"))
recipe("SpaceToDepth", floats(3, 5, 4, 6), blocksize=2, mode=maybe("CRD", "DCR"))
recipe("ReverseSequence", floats(4, 3, 2), sequence_lens=np.int64([4, 1, 0]))
recipe("ReverseSequence", floats(3, 4, 2), sequence_lens=np.int64([4, 1, 2]), batch_axis=0, time_axis=1)
recipe("CenterCropPad", X, shape=one_of([5, 2], [1, 7]), axes=one_of([0, 2], [-1, 1]))
recipe("CenterCropPad", X, shape=[3, 2, 9])

MODES = maybe("constant", "reflect", "edge")
recipe("Pad", X, paddings=[0, 1, 2, 0, 2, 1], mode=MODES, value=maybe(2))
recipe("Pad", X, pads=one_of([0, 1, 2, 0, 2, 1], [0, 1, -1, 0, -1, 1]), mode=MODES)
recipe("Pad", X, pads=[1, 0, 2, 0, -2, 1], value=maybe(2), constant_value=maybe(2.0))
recipe("Pad", X, pads=[0, 4, 0, 0, 0, 9], mode=one_of("reflect", "edge"))
recipe("Pad", X, pads=[1, 2, 0, 1], axes=one_of([2, 1], [-1, -2]), mode=MODES)
recipe("Pad", X, pads=one_of([0, 1, 2, 0, 2, 1], [0, 4, 9, 0, 0, 5]), mode="wrap", versions=range(19, 100))

PLACES = np.int64([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]])
REDUCTION = maybe("none", "add", "mul")
recipe("Gather", X, one_of(np.int64([[1, 0, -1]]), np.array(1)), axis=maybe(1, -1))
recipe("GatherElements", X, PLACES, axis=maybe(1, -1))
recipe("GatherND", X, one_of(np.int64([[1, 2], [0, -1]]), np.int64([[[1]], [[0]]])), batch_dims=maybe(1))
recipe("Scatter ScatterElements", X, PLACES, floats(2, 2, 2), axis=one_of(2, -1), reduction=REDUCTION)
recipe("ScatterElements", X, PLACES * 0, floats(2, 2, 2), reduction=one_of("add", "max", "min"), versions=range(18, 99))
recipe("ScatterND", X, np.int64([[1, 2], [0, -1]]), floats(2, 4), reduction=REDUCTION)
recipe("ScatterND", X, np.int64([[1], [1]]), X + 1, reduction=one_of("mul", "max", "min"), versions=range(18, 99))
CACHE = floats(2, 5, 6, 4)
recipe("TensorScatter", CACHE, floats(2, 5, 3, 4), write_indices=maybe([1, 3]), mode=maybe("linear"))
recipe("TensorScatter", CACHE, floats(2, 3, 6, 4), write_indices=[4, 1], mode="circular", axis=1)
recipe("Compress", X, one_of(np.array([False, True]), booleans(3)), axis=maybe(1, -1))
recipe("OneHot", np.int64([[0, 2, 7], [-1, 1, -9]]), depth=one_of(4, [4]), values=[2.0, 5.0], axis=maybe(0, 1, -2))
recipe("Unique", np.float32([[2, 1, 2, 0], [1, 1, 1, 3], [2, 1, 2, 0]]), axis=maybe(0, -1), sorted=maybe(0))
recipe("Unique", np.float32([3, 1, 2, 1, 3, 0]), sorted=one_of(0, 1), outputs=one_of(2, 3, 4))
recipe("Col2Im", floats(2, 12, 12), image_shape=[4, 6], block_shape=[2, 3])
recipe(
    "Col2Im",
    floats(2, 12, 9),
    image_shape=[4, 6],
    block_shape=[2, 3],
    strides=[1, 2],
    dilations=[2, 1],
    pads=[1] * 2 + [0] * 2,
)

recipe("Range", start=one_of(1.0, 9.0), limit=5.5, delta=one_of(0.7, -2.0), stash_type=maybe(1))
recipe("Range", start=one_of(1, 9), limit=5, delta=one_of(3, -2))
recipe("ConstantOfShape", input=one_of([2, 3], [0], np.int64([])), value=maybe(np.int32([7]), np.array([True])))
SPARSE = onnx.helper.make_sparse_tensor(*map(onnx.numpy_helper.from_array, (floats(2), np.int64([1, 4]))), [2, 3])
CONSTANTS = {"value": X, "sparse_value": SPARSE, "value_float": 1.5, "value_floats": [1.5], "value_int": 2}
for name, value in (CONSTANTS | {"value_ints": [2], "value_string": "a", "value_strings": ["a", "é"]}).items():
    recipe("Constant", **{name: value})

SCALES = one_of([1, 1, 2.0, 3], [1, 1, 0.7, 0.6], [1, 1, 1.7, 0.3], [1, 1, 0.1, 1.5], [1, 1, 0.9, 1.1])
SIZES = one_of([2, 3, 7, 12], [2, 3, 1, 3], [2, 3, 20, 7])
TRANSFORMS = maybe("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
NEAREST = {"nearest_mode": maybe("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")}
CUBIC = {"mode": "cubic", "cubic_coeff_a": maybe(-0.5), "exclude_outside": maybe(1), "antialias": maybe(1)}
recipe("Upsample", IMAGE, height_scale=2, width_scale=3, mode=maybe("bilinear"))
recipe("Upsample", IMAGE, scales=one_of([1, 1, 2.0, 3], [1, 1, 1.7, 1.3]), mode=maybe("linear"))
recipe("Resize", IMAGE, scales=SCALES, mode=maybe("linear"), versions=[10])
for method in (NEAREST, {"mode": "linear", "antialias": maybe(1)}, CUBIC):
    common = {"roi": NOTHING, "coordinate_transformation_mode": TRANSFORMS, **method}
    recipe("Resize", IMAGE, scales=SCALES, **common)
    recipe("Resize", IMAGE, scales=NOTHING, sizes=SIZES, **common)
    common = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": maybe(9), **method}
    regions = one_of([0, 0, 0.25, 0.125, 1, 1, 0.75, 0.875], [0, 0, -0.25, 0.5, 1, 1, 0.75, 1.375])
    recipe("Resize", IMAGE, roi=regions, scales=NOTHING, sizes=SIZES, **common)
    recipe("Resize", IMAGE, roi=regions, scales=SCALES, **common)
    common = {"coordinate_transformation_mode": "half_pixel_symmetric", **method}
    recipe("Resize", IMAGE, scales=SCALES, versions=range(19, 100), **common)
    policies = one_of("stretch", "not_larger", "not_smaller")
    recipe("Resize", IMAGE, sizes=[5, 9], axes=one_of([2, 3], [3, 2]), keep_aspect_ratio_policy=policies, **method)
recipe("Resize", IMAGE, scales=[0.7, 2], axes=one_of([3, 2], [-2, -1]), mode=maybe("linear"))
recipe("Resize", floats(2, 3, 4, 5, 6), roi=NOTHING, scales=[1, 1, 2, 0.7, 1.5], mode=maybe("linear"))
for data, scales in (
    (IMAGE, [1, 2, 1.5, 1]),
    (IMAGE, [2, 1, 1, 2.0]),
    (floats(6), [1.5]),
    (X, [1, 2, 2.0]),
    (floats(3, 4), [2, 1.5]),
):
    recipe("Resize", data, roi=NOTHING, scales=scales, mode=one_of("nearest", "linear"))
    recipe("Resize", data, roi=NOTHING, scales=scales, mode="cubic", antialias=maybe(1))
recipe("Resize", IMAGE, roi=NOTHING, scales=[1, 1, 1.05, 1.1], mode="linear")
recipe("Resize", floats(2, 3, 10), roi=NOTHING, scales=one_of([1, 1, 0.7], [2, 1.5, 1]), mode=maybe("linear"))
recipe(
    "Resize", IMAGE, roi=NOTHING, scales=SCALES, coordinate_transformation_mode="tf_half_pixel_for_nn", versions=[11]
)

SAMPLING = {"align_corners": maybe(1), "padding_mode": maybe("zeros", "border", "reflection")}
GRID = between(-1.6, 1.6, 2, 4, 5, 2)
recipe("GridSample", IMAGE, GRID, mode=maybe("bilinear", "nearest", "bicubic"), versions=[16], **SAMPLING)
recipe("GridSample", IMAGE, GRID, mode=maybe("linear", "nearest", "cubic"), versions=range(20, 100), **SAMPLING)
VOLUME, VOLUME_GRID = floats(2, 5, 4, 4, 6), between(-1.6, 1.6, 2, 1, 4, 1, 3)
recipe("GridSample", VOLUME, VOLUME_GRID, mode=maybe("nearest", "cubic"), versions=range(20, 100), **SAMPLING)
recipe("AffineGrid", floats(4, 2, 3), size=one_of([4, 3, 5, 6], [4, 3, 1, 2]), align_corners=maybe(1))
recipe("AffineGrid", floats(2, 3, 4), size=[2, 1, 3, 4, 5], align_corners=maybe(1))

REGIONS = np.float32([[0, 0, 6, 9], [1.5, 2.25, 4, 5], [3, 3, 3.25, 3.25], [-2, 4, 9, 14], [1, 1, 5, 2]])
recipe(
    "RoiAlign",
    IMAGE,
    REGIONS,
    np.int64([0, 0, 1, 1, 0]),
    mode=maybe("avg", "max"),
    output_height=maybe(2),
    output_width=maybe(3),
    sampling_ratio=maybe(2),
    spatial_scale=maybe(0.5),
    coordinate_transformation_mode=maybe("output_half_pixel"),
)
recipe("MaxRoiPool", IMAGE, np.insert(REGIONS, 0, [0, 0, 1, 1, 0], 1), pooled_shape=[2, 3], spatial_scale=maybe(0.5))
recipe(
    "NonMaxSuppression",
    between(0, 1, 2, 9, 4),
    between(0, 1, 2, 3, 9),
    max_output_boxes_per_class=maybe([4], [99], [2]),
    iou_threshold=maybe([0.2]),
    score_threshold=maybe([0.4]),
    center_point_box=maybe(1),
)
recipe("Pack", integers(0, 4, 2, 8, dtype=np.uint8), bits=2, axis=maybe(0), output_type=maybe(Type.UINT8))
recipe("Unpack", integers(0, 256, 2, 2, dtype=np.uint8), count=8, bits=2, axis=maybe(0))
