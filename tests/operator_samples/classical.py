"""Recipes for the operators of ai.onnx.ml."""

import numpy as np

from tests.operator_samples.recipes import between, floats, maybe, one_of, recipe, strings

X, CODES, NAMES = floats(7, 3), np.int64([[1, 2, 9], [4, 1, 2]]), strings("a", "c", "x", "b")
HOLES = np.where(np.eye(7, 3), np.float32(np.nan), X)
TRANSFORM = maybe("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")


def numbers(count):
    return floats(count).tolist()


recipe("ArrayFeatureExtractor", one_of(X, floats(3), floats(2, 4, 3)), one_of(np.int64([2, 0]), np.array(1)))
recipe("Binarizer", X, threshold=maybe(0.5))
recipe("Normalizer", one_of(X, floats(3), X * 0), norm=one_of("MAX", "L1", "L2"))
recipe("Scaler", X, offset=numbers(3), scale=numbers(3))
recipe("Scaler", one_of(X, floats(3)), offset=[0.5], scale=[2])
recipe("Imputer", HOLES, imputed_value_floats=one_of([7], [1, 2, 3]), replaced_value_float=np.nan)
recipe("Imputer", CODES, imputed_value_int64s=one_of([7], [5, 6, 7]), replaced_value_int64=maybe(1))
recipe("FeatureVectorizer", X, floats(7, 2), inputdimensions=one_of([3, 2], [2, 4]))
recipe("OneHotEncoder", CODES, cats_int64s=[1, 2, 4], zeros=maybe(1))
recipe("OneHotEncoder", NAMES, cats_strings=["c", "x", "b", "a"], zeros=maybe(0))
recipe("CastMap", {3: 1.5, 1: -2.5}, cast_to=maybe("TO_INT64", "TO_FLOAT"), map_form=maybe("SPARSE"), max_map=5)
recipe("DictVectorizer", {3: 1.5, 1: -2.5}, int64_vocabulary=[1, 2, 3])
recipe("DictVectorizer", {"c": 1.5, "a": -2.5}, string_vocabulary=["a", "b", "c"])
recipe("ZipMap", one_of(X, floats(3)), classlabels_int64s=[5, 2, 7])
recipe("ZipMap", X, classlabels_strings=["a", "b", "c"])

recipe("CategoryMapper", CODES, cats_int64s=[1, 2], cats_strings=["a", "b"], default_string=maybe("?"))
recipe("CategoryMapper", NAMES, cats_int64s=[1, 2], cats_strings=["a", "b"], default_int64=maybe(7))
recipe("LabelEncoder", CODES, classes_strings=["a", "b", "c"], default_string=maybe("?"))
recipe("LabelEncoder", NAMES, classes_strings=["a", "b", "c"], default_int64=maybe(7))
recipe("LabelEncoder", CODES, keys_int64s=[1, 2], values_strings=["a", "b"], default_string=maybe("?"))
recipe("LabelEncoder", NAMES, keys_strings=["a", "b"], values_floats=[1.5, 2], default_float=maybe(7))
recipe("LabelEncoder", HOLES.round(), keys_floats=[1, np.nan], values_int64s=[3, 4], default_int64=maybe(7))
TABLES = {"keys_tensor": np.int64([1, 2]), "values_tensor": np.float64([3, 4]), "default_tensor": np.float64([7])}
recipe("LabelEncoder", CODES, **TABLES)

recipe("LinearRegressor", X, coefficients=numbers(3), intercepts=maybe([0.5]))
recipe("LinearRegressor", X, coefficients=numbers(6), intercepts=numbers(2), targets=2, post_transform=TRANSFORM)
for rows, labels in (
    (3, {"classlabels_ints": [5, 2, 7]}),
    (2, {"classlabels_strings": ["a", "b"]}),
    (1, {"classlabels_ints": [5, 2]}),
):
    weights = {"coefficients": numbers(3 * rows), "intercepts": numbers(rows)}
    recipe("LinearClassifier", X, multi_class=maybe(1), post_transform=TRANSFORM, **weights, **labels)

KERNELS = {"kernel_type": one_of("RBF", "LINEAR", "POLY", "SIGMOID"), "kernel_params": [0.3, 0.5, 2]}
VECTORS = {"support_vectors": numbers(12), **KERNELS}
recipe("SVMRegressor", X, n_supports=4, coefficients=numbers(4), rho=[0.5], one_class=maybe(1), **VECTORS)
recipe("SVMRegressor", X, coefficients=numbers(3), rho=[0.5], kernel_params=[0, 0, 0], post_transform=maybe("NONE"))
for counts, labels in (([1, 2, 1], {"classlabels_ints": [5, 2, 7]}), ([2, 2], {"classlabels_strings": ["a", "b"]})):
    pairs = len(counts) * (len(counts) - 1) // 2
    machine = {"vectors_per_class": counts, "coefficients": numbers(4 * len(counts) - 4), "rho": numbers(pairs)}
    recipe("SVMClassifier", X, post_transform=TRANSFORM, **machine, **VECTORS, **labels)
    recipe("SVMClassifier", X, prob_a=numbers(pairs), prob_b=numbers(pairs), **machine, **VECTORS, **labels)

# Two trees: the first has two branches and three leaves, and the second has one branch and two leaves.
THRESHOLDS = [0, 1, 0, 0, 0, -1, 0, 0]
TREES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2],
    "nodes_featureids": [0, 1, 0, 0, 0, 2, 0, 0],
    "nodes_truenodeids": [1, 3, 0, 0, 0, 1, 0, 0],
    "nodes_falsenodeids": [2, 4, 0, 0, 0, 2, 0, 0],
    "nodes_modes": one_of(
        *(
            [f"BRANCH_{a}", f"BRANCH_{b}", "LEAF", "LEAF", "LEAF", f"BRANCH_{b}", "LEAF", "LEAF"]
            for a, b in (("LEQ", "LEQ"), ("LT", "GTE"), ("GT", "EQ"), ("LEQ", "NEQ"))
        )
    ),
    "nodes_missing_value_tracks_true": maybe([1, 0, 0, 0, 0, 1, 0, 0]),
    "post_transform": TRANSFORM,
}
ROWS, AGGREGATE = one_of(X, HOLES.round()), maybe("SUM", "AVERAGE", "MIN", "MAX")


def leaves(prefix, targets, weights, base, as_tensors=False):
    lists = {"nodes_values": THRESHOLDS, "nodes_hitrates": [1] * 8, f"{prefix}_weights": weights}
    lists |= {"base_values": base} if base else {}
    if as_tensors:
        lists = {f"{name}_as_tensor": np.float32(values) for name, values in lists.items()}
    places = {f"{prefix}_treeids": [0, 0, 0, 1, 1], f"{prefix}_nodeids": [2, 3, 4, 1, 2], f"{prefix}_ids": targets}
    return TREES | lists | places


for base, as_tensors in ((None, False), ([0.1, 0.2, 0.3], False), ([0.1, 0.2, 0.3], True)):
    trees = leaves("target", [0, 0, 0, 1, 1], numbers(5), base and base[:2], as_tensors)
    recipe("TreeEnsembleRegressor", ROWS, n_targets=2, aggregate_function=AGGREGATE, **trees)
    trees = leaves("class", [0, 1, 2, 1, 0], numbers(5), base, as_tensors)
    recipe("TreeEnsembleClassifier", ROWS, classlabels_strings=["a", "b", "c"], **trees)
recipe(
    "TreeEnsembleRegressor",
    ROWS,
    n_targets=1,
    aggregate_function=AGGREGATE,
    **leaves("target", [0] * 5, numbers(5), [0.1]),
)
for weights in (between(0, 0.5, 5).tolist(), [-1.5, 0.7, 0.2, -0.1, 0.4]):
    for targets, base in (
        ([0] * 5, None),
        ([0] * 5, [0.1]),
        ([0, 1, 1, 0, 1], None),
        ([0] * 5, [0.1, 0.2]),
        ([1] * 5, None),
    ):
        recipe("TreeEnsembleClassifier", ROWS, classlabels_int64s=[0, 1], **leaves("class", targets, weights, base))

FOREST = {
    "tree_roots": [0, 2],
    "nodes_featureids": [0, 1, 2],
    "nodes_splits": np.float32([0, 1, -1]),
    "nodes_hitrates": maybe(np.float32([1, 1, 1])),
    "nodes_trueleafs": [0, 1, 1],
    "nodes_truenodeids": [1, 1, 3],
    "nodes_falseleafs": [1, 1, 1],
    "nodes_falsenodeids": [0, 2, 4],
    "nodes_missing_value_tracks_true": maybe([1, 0, 1]),
    "leaf_targetids": [0, 1, 0, 1, 0],
    "leaf_weights": floats(5),
    "n_targets": 2,
    "aggregate_function": maybe(0, 1, 2, 3),
    "post_transform": maybe(0, 1, 2, 3),
}
recipe("TreeEnsemble", ROWS, nodes_modes=one_of(np.uint8([0, 1, 2]), np.uint8([3, 4, 5])), **FOREST)
recipe(
    "TreeEnsemble",
    one_of(X.round(), HOLES.round()),
    nodes_modes=np.uint8([0, 6, 6]),
    membership_values=np.float32([1, 0, np.nan, -1, np.nan]),
    **FOREST,
)
recipe(
    "LinearRegressor",
    X,
    coefficients=[0.02, 0.03, -0.01],
    intercepts=[0.5],
    post_transform=one_of("PROBIT", "LOGISTIC"),
)
recipe(
    "SVMRegressor",
    X,
    coefficients=[0.02, 0.03, -0.01],
    rho=[0.5],
    kernel_params=[0, 0, 0],
    post_transform=one_of("PROBIT", "LOGISTIC"),
)
recipe(
    "SVMClassifier",
    X,
    coefficients=numbers(9),
    rho=[0.5],
    kernel_params=[0, 0, 0],
    classlabels_ints=[5, 2, 7],
    post_transform=TRANSFORM,
)
recipe("CastMap", {3: 1.5, 1: -2.5}, cast_to="TO_STRING", map_form=maybe("SPARSE"), max_map=5)
