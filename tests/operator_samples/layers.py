"""Recipes for the layers of neural networks, for products, and for signal processing."""

import numpy as np
from onnx import TensorProto as Type

from tests.operator_samples.recipes import between, booleans, floats, integers, maybe, one_of, recipe

X, IMAGE = floats(2, 3, 4), floats(2, 4, 7, 8)
BYTES = integers(0, 256, 2, 4, 7, 8, dtype=np.uint8)

recipe("MatMul", one_of(X, floats(4), floats(5, 1, 3, 4)), one_of(floats(4, 6), floats(4), floats(2, 4, 6)))
GEMM = {"alpha": maybe(2), "beta": maybe(3, 0), "broadcast": maybe(1)}
recipe("Gemm", floats(2, 3), floats(3, 4), one_of(floats(2, 4), floats(4), floats(2, 1), floats(), None), **GEMM)
recipe("Gemm", floats(3, 3), floats(3, 3), floats(3, 3), transA=maybe(1), transB=maybe(1))
recipe("Det", one_of(floats(2, 3, 3), floats(4, 4)))
recipe("GroupedMatMul", floats(5, 4), floats(2, 4, 4), integers(0, 2, 5, 1), bias=maybe(floats(2, 4)), transB=maybe(1))
recipe("Einsum", X, equation=one_of("ijk->kj", "...k->...", "kji", "i...->...i", " i j k -> ", "bAa", "k...a"))
recipe("Einsum", floats(2, 3, 3), equation=one_of("bii->bi", "...ii", "...ii->...i"))
MATRIX_PRODUCTS = one_of("...ij,...jk->...ik", "bij,bjk->bik", "...ij,...jk", "bij,bjk", "bij,cjk->ikcb")
recipe("Einsum", one_of(X, floats(1, 3, 4)), one_of(floats(2, 4, 5), floats(1, 4, 5)), equation=MATRIX_PRODUCTS)
recipe("Einsum", floats(2, 3), floats(3, 4), floats(4), equation="ij,jk,k->i")
recipe("Einsum", floats(), floats(3), equation=",i->i")

LEFT, RIGHT = integers(0, 256, 2, 3, 4, dtype=np.uint8), integers(0, 128, 4, 5, dtype=np.uint8)
ZERO, ZEROS = np.uint8(9), np.uint8([1, 2, 3, 4, 5])
recipe("MatMulInteger", LEFT, RIGHT, a_zero_point=maybe(ZERO, np.uint8([1, 2, 3])), b_zero_point=maybe(ZERO, ZEROS))
QUANTIZED = {
    "a_scale": 0.013,
    "a_zero_point": np.uint8(99),
    "y_zero_point": np.uint8(120),
    "y_scale": one_of(0.11, 1e-3),
}
recipe("QLinearMatMul", LEFT, b=RIGHT, b_scale=0.07, b_zero_point=ZERO, **QUANTIZED)
recipe("QLinearMatMul", LEFT, b=RIGHT, b_scale=between(0.01, 0.1, 5), b_zero_point=ZEROS, **QUANTIZED)
ROWS = {"a_scale": between(0.01, 0.02, 2, 3, 1), "a_zero_point": integers(90, 99, 2, 3, 1, dtype=np.uint8)}
recipe("QLinearMatMul", LEFT, b=RIGHT, b_scale=0.07, b_zero_point=ZERO, **QUANTIZED | ROWS)

STEPS = {"strides": maybe([2, 3], [1, 2]), "dilations": maybe([2, 1])}
for padding in ({"pads": maybe([1, 0, 2, 1], [1, 1, 1, 1])}, {"auto_pad": one_of("SAME_UPPER", "SAME_LOWER", "VALID")}):
    window = {"kernel_shape": maybe([3, 2]), **STEPS, **padding}
    recipe("Conv", IMAGE, floats(6, 4, 3, 2), B=maybe(floats(6)), **window)
    recipe("Conv", IMAGE, floats(6, 2, 3, 2), group=2, **window)
    recipe("Conv", IMAGE, floats(4, 1, 3, 2), group=4, **window)
    recipe("ConvTranspose", IMAGE, floats(4, 3, 3, 2), B=maybe(floats(3)), **window)
    recipe("ConvTranspose", IMAGE, floats(4, 3, 3, 3), group=2, strides=[2, 2], output_padding=maybe([1, 0]), **padding)
    kernels, zeros = integers(0, 128, 5, 4, 3, 2, dtype=np.uint8), maybe(ZERO, ZEROS)
    recipe("ConvInteger", BYTES, kernels, x_zero_point=maybe(ZERO), w_zero_point=zeros, group=maybe(1), **window)
    quantized = {"x_scale": 0.013, "x_zero_point": np.uint8(120), "y_scale": 0.31, "y_zero_point": np.uint8(120)}
    quantized |= {"w_scale": one_of(0.07, between(0.01, 0.1, 5)), "B": maybe(integers(-999, 999, 5, dtype=np.int32))}
    recipe("QLinearConv", BYTES, w=kernels, w_zero_point=ZERO, group=maybe(1), **quantized, **window)
    window |= {"kernel_shape": [3, 2], "ceil_mode": maybe(1)}
    recipe("AveragePool", IMAGE, count_include_pad=maybe(1), **window)
    recipe("MaxPool", one_of(IMAGE, IMAGE.round()), storage_order=maybe(1), **window)
    recipe("LpPool", IMAGE, p=maybe(1, 3), **window)
recipe("ConvTranspose", IMAGE, floats(4, 3, 1, 2), strides=[2, 3], auto_pad="SAME_UPPER")
recipe("ConvTranspose", IMAGE, floats(4, 3, 3, 3), strides=[2, 2], output_shape=one_of([14, 16], [15, 17], [12, 15]))
for data, widths in ((floats(2, 4, 7), [3]), (floats(2, 4, 5, 6, 7), [3, 1, 2])):
    recipe("Conv ConvTranspose", data, floats(4, 4, *widths), strides=maybe([2] * len(widths)))
    recipe("AveragePool LpPool MaxPool", data, kernel_shape=widths, strides=widths, storage_order=maybe(1))
FOUR_AXES = floats(1, 2, 3, 3, 3, 4)
recipe("AveragePool LpPool MaxPool", FOUR_AXES, kernel_shape=[2, 1, 2, 2])
recipe("Conv ConvTranspose", FOUR_AXES, floats(2, 2, 2, 1, 2, 2))
recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool", FOUR_AXES)
recipe(
    "MaxUnpool", floats(1, 1, 1, 1, 1, 2), np.int64([[[[[[0, 3]]]]]]), kernel_shape=[1, 1, 1, 2], strides=[1, 1, 1, 2]
)
recipe("GlobalAveragePool GlobalMaxPool", one_of(IMAGE, X, floats(2, 3, 4, 5, 6)))
recipe("GlobalLpPool", one_of(IMAGE, X), p=maybe(1, 3))
POOLED, INDICES = floats(1, 2, 2, 2), np.int64([0, 2, 5, 7, 9, 11, 12, 15]).reshape(1, 2, 2, 2)
UNPOOLING = {"strides": maybe([2, 2]), "output_shape": maybe([1, 2, 5, 5]), "pads": maybe([0, 0, 0, 0])}
recipe("MaxUnpool", POOLED, INDICES, kernel_shape=[2, 2], **UNPOOLING)
recipe("MaxUnpool", POOLED, INDICES, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1])
recipe("DeformConv", IMAGE, floats(6, 4, 3, 2), floats(2, 12, 5, 7), B=maybe(floats(6)), mask=maybe(floats(2, 6, 5, 7)))
DEFORMED = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1], "kernel_shape": [3, 2]}
recipe("DeformConv", IMAGE, floats(6, 2, 3, 2), floats(2, 24, 3, 3), group=2, offset_group=2, **DEFORMED)
STATE = {"bias": maybe(floats(3)), "past_state": maybe(floats(2, 3, 4)), "activation": maybe("silu", "swish", "none")}
recipe("CausalConvWithState", floats(2, 3, 6), floats(3, 1, 5), dilation=maybe(1), **STATE)

EPSILON = maybe(0.5)
STATISTICS = floats(4), floats(4), floats(4), between(0.5, 2, 4)
NORMALIZED = one_of(IMAGE, floats(3, 4))
recipe("BatchNormalization", NORMALIZED, *STATISTICS, epsilon=EPSILON, momentum=maybe(0.7), is_test=maybe(1), outputs=1)
recipe("BatchNormalization", X, *(between(0.5, 2, 3, 4) for _ in range(4)), spatial=0, outputs=1)
recipe("BatchNormalization", IMAGE, *STATISTICS, epsilon=EPSILON, momentum=maybe(0.7), training_mode=1, outputs=3)
recipe("BatchNormalization", IMAGE, *STATISTICS, momentum=maybe(0.7), outputs=5)
recipe("InstanceNormalization", one_of(IMAGE, floats(2, 4, 5)), floats(4), floats(4), epsilon=EPSILON)
recipe("GroupNormalization", IMAGE, floats(2), floats(2), num_groups=2, epsilon=EPSILON, versions=[18])
recipe("GroupNormalization", IMAGE, floats(4), floats(4), num_groups=2, epsilon=EPSILON, stash_type=one_of(1, 11))
recipe("LayerNormalization", X, floats(4), B=maybe(floats(4)), epsilon=EPSILON, stash_type=maybe(1))
recipe("LayerNormalization RMSNormalization", X, one_of(floats(3, 4), floats(4)), axis=one_of(1, -2, 0))
recipe("RMSNormalization", X, floats(4), epsilon=EPSILON, stash_type=maybe(1, 11))
recipe("LpNormalization", one_of(X, X * 0), axis=maybe(0, 1), p=maybe(1))
recipe("LRN", floats(2, 6, 4, 5), size=one_of(3, 5, 1), alpha=maybe(0.5), beta=maybe(0.4), bias=maybe(2))
recipe("LRN", one_of(IMAGE, X, floats(2, 3, 2, 2, 2)), size=one_of(3, 2), alpha=0.5)
recipe("MeanVarianceNormalization", IMAGE, axes=maybe([2, 3], [1], [0, 1, 2, 3]), epsilon=maybe(0.5))
LOSS = {"reduction": maybe("none", "sum", "mean"), "ignore_index": maybe(1)}
for scores, labels in ((floats(5, 3), np.int64([0, 1, 2, 1, 0])), (X, integers(0, 3, 2, 4))):
    recipe("NegativeLogLikelihoodLoss", scores, labels, weight=maybe(between(1, 2, 3)), **LOSS)
    recipe("SoftmaxCrossEntropyLoss", scores, labels, weights=maybe(between(1, 2, 3)), **LOSS)


def recurrent(op, gates, activations):
    """5 steps, a batch of 4, 6 features and 3 hidden units."""
    for count, direction in ((1, maybe("forward", "reverse")), (2, "bidirectional")):
        weights = floats(count, 3 * gates, 6) / 3, floats(count, 3 * gates, 3) / 3
        common = {"hidden_size": 3, "direction": direction, "B": maybe(floats(count, 6 * gates))}
        common |= {"sequence_lens": maybe(np.int32([5, 2, 0, 3]), np.int32([3, 1, 2, 3])), "clip": maybe(0.5)}
        common |= {"linear_before_reset": maybe(1), "input_forget": maybe(1), "P": maybe(floats(count, 9))}
        states = {name: maybe(floats(count, 4, 3)) for name in ("initial_h", "initial_c")}
        recipe(op, floats(5, 4, 6), *weights, output_sequence=maybe(1), layout=maybe(0), **common, **states)
        states = {name: maybe(floats(4, count, 3)) for name in ("initial_h", "initial_c")}
        recipe(op, floats(4, 5, 6), *weights, layout=1, **common, **states)
        for names, alphas, betas in activations:
            functions = {"activations": names * count, "activation_alpha": alphas and alphas * count}
            functions["activation_beta"] = betas and betas * count
            recipe(op, floats(5, 4, 6), *weights, outputs=2, **common, **functions)


PLAIN_ACTIVATIONS = ("Relu", "Softsign", "Softplus", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "ThresholdedRelu")
recurrent("RNN", 1, [([name], None, None) for name in PLAIN_ACTIVATIONS] + [(["Affine"], [0.5], [0.1])])
recurrent("GRU", 3, [(["HardSigmoid", "ScaledTanh"], [0.3, 0.8], [0.4, 1.5]), (["Sigmoid", "Elu"], [0.7], None)])
recurrent(
    "LSTM",
    4,
    [(["HardSigmoid", "Tanh", "Softsign"], None, None), (["Sigmoid", "LeakyRelu", "Affine"], [0.2, 0.5], [0.3])],
)
for alphas in (None, [0.3]):
    mixed = {"direction": "bidirectional", "activations": ["Tanh", "LeakyRelu"], "activation_alpha": alphas}
    recipe("RNN", floats(5, 4, 6), floats(2, 3, 6), floats(2, 3, 3) / 3, hidden_size=3, **mixed)
recipe(
    "GRU",
    floats(5, 4, 6),
    floats(1, 9, 6),
    floats(1, 9, 3),
    hidden_size=3,
    activations=one_of(["Sigmoid", "ThresholdedRelu"], ["sigmoid", "ScaledTanh"], ["HardSigmoid", "Elu"]),
)

SCORES = {"scale": maybe(0.7), "softcap": maybe(1.5), "is_causal": maybe(1), "softmax_precision": maybe(Type.FLOAT)}
QUERY, KEY, VALUE = floats(2, 6, 4, 8), floats(2, 3, 5, 8), floats(2, 3, 5, 7)
MASKS = maybe(floats(4, 5), booleans(2, 1, 4, 5) | (np.arange(5) == 0), floats(2, 6, 4, 5))
recipe("Attention", QUERY, KEY, VALUE, attn_mask=MASKS, outputs=1, **SCORES)
recipe("Attention", floats(2, 4, 48), floats(2, 5, 24), floats(2, 5, 21), q_num_heads=6, kv_num_heads=3, outputs=1)
PAST = {"past_key": floats(2, 3, 9, 8), "past_value": floats(2, 3, 9, 7), "attn_mask": maybe(floats(4, 14))}
recipe("Attention", QUERY, KEY, VALUE, qk_matmul_output_mode=maybe(1, 2, 3), outputs=one_of(4, 3), **PAST, **SCORES)
recipe(
    "Attention",
    QUERY,
    KEY,
    VALUE,
    attn_mask=one_of(floats(4, 3), floats(5), floats(1, 5), floats(2, 1, 1, 5), floats(6, 4, 5)),
    outputs=1,
    versions=range(24, 100),
)
recipe("Attention", QUERY, KEY, VALUE, nonpad_kv_seqlen=[5, 4], is_causal=maybe(1), outputs=1)
recipe("Attention", QUERY, KEY, VALUE, left_window_size=one_of(1, -1), right_window_size=one_of(0, 2), outputs=1)
ROTATION = {"interleaved": maybe(1), "position_ids": integers(0, 9, 2, 5)}
recipe("RotaryEmbedding", KEY, floats(9, 4), floats(9, 4), **ROTATION)
recipe("RotaryEmbedding", floats(2, 5, 24), floats(9, 2), floats(9, 2), num_heads=3, rotary_embedding_dim=4, **ROTATION)
recipe("RotaryEmbedding", KEY, floats(2, 5, 4), floats(2, 5, 4), interleaved=maybe(1))
DECAY, RATE = one_of(-between(0, 1, 2, 5, 3), -between(0, 1, 2, 5, 12)), between(0, 1, 2, 5, 3)
for rule, gates in {"linear": {}, "gated": {"decay": DECAY}, "delta": {"beta": RATE}}.items():
    heads = {"q_num_heads": 3, "kv_num_heads": 3, "v_num_heads": maybe(3), "past_state": maybe(floats(2, 3, 4, 6))}
    data = floats(2, 5, 12), floats(2, 5, 12) / 4, floats(2, 5, 18)
    recipe("LinearAttention", *data, update_rule=rule, scale=maybe(0.7), chunk_size=maybe(2), **heads, **gates)

SIGNAL = one_of(floats(3, 6, 5, 1), floats(3, 8, 4, 2))
recipe("DFT", SIGNAL, dft_length=maybe(4, 9), axis=maybe(1, 2, -2), inverse=maybe(1))
recipe("DFT", floats(3, 6, 5, 1), dft_length=maybe(4, 9), axis=maybe(1, 2), onesided=1)
recipe("DFT", floats(3, 5, 2), dft_length=maybe(8, 9), axis=1, onesided=1, inverse=1)
recipe("STFT", floats(3, 20, 1), frame_step=3, window=floats(8), frame_length=maybe(8), onesided=maybe(0))
recipe("STFT", one_of(floats(3, 20, 1), floats(3, 20, 2)), frame_step=4, frame_length=one_of(6, 5), onesided=0)
WINDOW = {"periodic": maybe(0), "output_datatype": maybe(Type.DOUBLE), "alpha": maybe(0.6), "beta": maybe(0.4)}
recipe("BlackmanWindow HammingWindow HannWindow", size=one_of(8, 5), **WINDOW)
MEL = {"num_mel_bins": 4, "dft_length": one_of(32, 50), "sample_rate": 8000, "lower_edge_hertz": one_of(0.0, 300.0)}
recipe("MelWeightMatrix", upper_edge_hertz=3500.0, output_datatype=maybe(Type.DOUBLE), **MEL)
