"""The opset changes that need no conversion, as every node that was valid before keeps its meaning.

They allow more types, negative axes or more ranks, add optional operands whose defaults keep the old behaviour, or only
mend the text. In four of them the text changes where ONNX Runtime follows the later one in both: ConvTranspose 11
(the side that gets an odd padding), OneHot 11 (negative indices), the pools in 22 (a last window that starts in the
padding), and Cast 24 (infinity, when saturating to a float8 type that has none).
"""

from fnopt.edits.opset.table import means_the_same

means_the_same(6, "Gemm")
means_the_same(7, "AveragePool")
means_the_same(8, "Max MaxPool Mean Min Sum")
means_the_same(9, "Cast Constant Flatten Gemm Greater Less MatMul PRelu")
means_the_same(10, "AveragePool MaxPool")
means_the_same(11, "ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace Equal Flatten")
means_the_same(11, "Gather Gemm Hardmax If LogSoftmax Loop LpPool MaxPool MaxUnpool NonMaxSuppression OneHot ReduceL1")
means_the_same(11, "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
means_the_same(11, "ReduceSumSquare Scan Slice Softmax Split Squeeze TopK Unsqueeze")
means_the_same(12, "ArgMax ArgMin Clip Constant GatherND Max MaxPool Min Pow ReduceMax ReduceMin")
means_the_same(13, "Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace DequantizeLinear Div Dropout")
means_the_same(13, "Equal Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN")
means_the_same(13, "Less Log Loop MatMul Max Mean Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow")
means_the_same(13, "QuantizeLinear Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean")
means_the_same(13, "ReduceMin ReduceProd ReduceSumSquare Relu Reshape ScatterElements ScatterND Shape Sigmoid Sign")
means_the_same(13, "Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh Tile Transpose")
means_the_same(14, "Add CumSum Div GRU Identity LSTM Mul RNN Relu Reshape Sub")
means_the_same(15, "BatchNormalization Pow Shape")
means_the_same(16, "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where")
means_the_same(18, "LpPool OptionalGetElement OptionalHasElement Pad Resize ScatterElements ScatterND")
means_the_same(19, "AveragePool Cast CastLike Constant DequantizeLinear Equal Identity If Loop Pad QuantizeLinear")
means_the_same(19, "Reshape Resize Scan Shape Size")
means_the_same(20, "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin")
means_the_same(21, "Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad QLinearMatMul")
means_the_same(21, "QuantizeLinear Reshape Scan Shape Size Squeeze Transpose Unsqueeze")
means_the_same(22, "Acos Acosh Asin Asinh Atan Atanh AveragePool Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det")
means_the_same(22, "Dropout Elu EyeLike GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid")
means_the_same(22, "HardSwish InstanceNormalization LSTM LpNormalization LpPool MaxPool MaxRoiPool MaxUnpool Mish")
means_the_same(22, "Multinomial NegativeLogLikelihoodLoss RNN RandomNormal RandomNormalLike RandomUniform")
means_the_same(22, "RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan ThresholdedRelu")
means_the_same(23, "Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad")
means_the_same(23, "Reshape Scan Shape Size Squeeze Transpose Unsqueeze")
means_the_same(24, "Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad")
means_the_same(24, "QuantizeLinear Reshape Scan Shape Size SplitToSequence Squeeze TopK Transpose Unsqueeze")
means_the_same(25, "Attention Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad")
means_the_same(25, "QuantizeLinear Reshape Scan Shape Size Squeeze Transpose Unsqueeze")
means_the_same(27, "Range")
means_the_same(28, "BitShift Cast Celu Compress DepthToSpace DequantizeLinear Einsum Mod OneHot Optional")
means_the_same(28, "OptionalGetElement OptionalHasElement QuantizeLinear ReverseSequence SpaceToDepth Unique")
means_the_same(29, "CausalConvWithState GatherND Gemm LinearAttention MeanVarianceNormalization ScatterElements")
means_the_same(29, "ScatterND")
