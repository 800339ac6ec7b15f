"""Families of operators, for inference and for rules."""

import onnx_ir as ir


def _family(names: str) -> tuple[str, ...]:
    return tuple(names.split())


UNARY = _family(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
"""One input, and each element of the result depends on the same element of it."""

COMPARISONS = _family("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS + _family(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
"""Element by element, with all inputs broadcast against each other."""

COMMUTATIVE = _family("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
"""Max and Min are not: which of two zeros they give depends on the order."""

VIEWS = _family("Flatten Reshape Squeeze Unsqueeze")
"""The elements of the first input, in the same order."""

REDUCTIONS = _family(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)

POOLS = _family("AveragePool LpPool MaxPool")

RANDOM = _family("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
RANDOM += tuple(f"com.microsoft.{op}" for op in _family("BiasDropout BitmaskBiasDropout BitmaskDropout Sampling"))

FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
