"""The ops of a graph that kbuild's rules take, and what each of their operands is to a rule.

An op with no signature, here or at its rule, or with other operands than its signature has, is MindSpore's.

| in a signature | the operand |
|---|---|
| `.` | stays an operand |
| `*` | is a tuple of operands |
| `#` | is a number, and becomes an operand of the result's type |
| `=` | is a number, and becomes an operand of the first one's type if that is a float |
| `?` | stays an operand unless it is None |
| a word | becomes the attribute of that name |
| `_` | cannot matter, mostly since the declared result says the same |
| `1` | stays an operand, and None becomes 1 |
"""

from kbuild.description.rules import RULES

_SIGNATURES = {
    ".": """
        Abs ACos Acosh AdaptiveAvgPool2D Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Flatten Floor GeLU
        HSigmoid HSwish Identity IsFinite IsInf IsNan L2Normalize Log Log1p LogicalNot MaxPool Neg OnesLike Reciprocal
        ReLU ReLU6 Rsqrt Sigmoid Sign SiLU Sin Sinh Softplus Softsign Sqrt Square Tan Tanh TensorMove Tril Trunc Unstack
        ZerosLike
    """,
    ". .": """
        Add Assign AssignAdd AssignSub Atan2 BatchMatMulExt BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Conv2D Div
        DropoutGrad Elu EluGrad Equal FillV2 FloorDiv FloorMod GatherNd Greater GreaterEqual HSigmoidGrad HSwishGrad
        InplaceDiv InplaceMul Less LessEqual LogicalAnd LogicalOr LogicalXor LogSoftmax MatMulExt Maximum Minimum Mod
        Mul NotEqual Pow PReLU RealDiv ReLU6Grad ReluGrad RemainderTensorTensor ReverseV2 Round RsqrtGrad SigmoidGrad
        SiLUGrad Softmax SoftplusGrad SqrtGrad SquaredDifference Sub TanhGrad Tile Transpose
    """,
    ". . .": """
        GatherD GeLUGrad InplaceMaskedFillTensor LogSoftmaxGrad MaskedFill MaxPoolGrad PadV3 ScatterNdUpdate
        ScatterUpdate Select Slice TensorScatterUpdate UnsortedSegmentSum
    """,
    ". . . .": """
        Addcmul ApplyAdagrad ApplyAdagradV2 BatchMatMul CumSum Gather GatherDGradV2 InplaceScatterSrc LSTM MatMul
        ReduceSum
    """,
    ". . . . .": "ApplyMomentum AvgPool OneHot StridedSliceGrad",
    ". . . . . .": "SGD",
    ". . . . . . .": "ApplyAdadelta AvgPoolGrad",
    ". . . . . . . .": "ApplyFtrl",
    ". . . . . . . . .": "ApplyAdaMax StridedSlice",
    ". . . . . . . . . .": "Adam",
    ". . . . . . . . . _": "AdamWeightDecay",
    ". . . . _ _ _ . . . _": "LSTMGrad",
    "*": "AddN Stack",
    "* axis": "Concat",
    ". # alpha": "AddScalar InplaceAddsExt InplaceSubScalar SubScalar",
    ". . alpha": "AddExt InplaceAddExt InplaceSubExt SubExt",
    ". . rounding_mode": "DivMod",
    ". #": "Divs InplaceDivs InplaceMuls Muls PowTensorScalar RemainderTensorScalar",
    ". =": "EqScalar LessScalar",
    ". . ?": "Dense",
    "_ _": "Ones Zeros",
    ". _ _": "FlattenExt",
    ". diagonal": "Triu",
    ". num_groups . . eps": "GroupNorm",
    ". . . . . num_groups wants_dx wants_dgamma wants_dbeta": "GroupNormGrad",
    ". . #": "MaskedFillScalar",
    ". _": "AdaptiveAvgPool2DGrad Cast ExpandDims Reshape Squeeze ZerosLikeExt",
    ". . _": """
        Argmax ArgMaxWithValue ArgMinWithValue Conv2DBackpropFilter Conv2DBackpropInput Conv2DTranspose ReduceMax
        ReduceMean ReduceMin Split
    """,
    ". _ axis": "Chunk SplitWithSize",
    ". axis _": "ReduceAll ReduceAny",
    ". axis _ _": "MeanExt SumExt",
    ". . axis": "SoftmaxBackward",
    ". min max": "ClampScalar",
    ". data_format": "BiasAddGrad",
    ". . data_format": "BiasAdd",
    ". keep_prob Seed0 Seed1": "Dropout",
    ". . 1 1 reduction": "BCEWithLogitsLoss",
    ". . . 1 1 reduction": "BinaryCrossEntropyWithLogitsBackward",
    ". _ align_corners half_pixel_centers": """
        ResizeBilinearGrad ResizeBilinearV2 ResizeNearestNeighborV2 ResizeNearestNeighborV2Grad
    """,
    ". _ align_corners _": "ResizeNearestNeighbor ResizeNearestNeighborGrad",  # these heed no `half_pixel_centers`
    ". . . . . is_training epsilon momentum data_format": "BatchNorm",
    ". . . . . _ is_training epsilon data_format": "BatchNormGrad",
    ". . . begin_norm_axis begin_params_axis epsilon": "LayerNorm",
    ". . . . . begin_norm_axis begin_params_axis": "LayerNormGrad",
}
SIGNATURES = {name: signature.split() for signature, names in _SIGNATURES.items() for name in names.split()}
SIGNATURES |= {name: rule.signature.split() for name, rule in RULES.items() if rule.signature}
# What only a graph that is one kernel may have: ops on its sizes, and those whose second result no rule gives.
SIGNATURES_FOR_ANY_SIZES = {
    "BroadcastTo": [".", "_"],
    "MaxPool3DWithArgmax": ["."],
    "MaxPoolWithArgmaxV2": ["."],
    "Range": [".", "_", ".", "_"],
    "ScalarToTensor": [".", "_"],
    "TupleToTensor": [".", "_"],
}
FIRST_RESULT_ONLY = {"MaxPool3DWithArgmax", "MaxPoolWithArgmaxV2"}
ONLY_ON_FLOATS = {"DivMod"}  # MindSpore truncates a quotient of integers through float32
# The ops whose rule has another name.
RULE_NAMES = {
    "AddScalar": "AddExt",
    "BatchMatMulExt": "MatMulExt",
    "Chunk": "Split",
    "Divs": "Div",
    "EqScalar": "Equal",
    "FlattenExt": "Reshape",
    "InplaceAddExt": "AddExt",
    "InplaceAddsExt": "AddExt",
    "InplaceDiv": "Div",
    "InplaceDivs": "Div",
    "InplaceMaskedFillTensor": "MaskedFill",
    "InplaceMul": "Mul",
    "InplaceMuls": "Mul",
    "InplaceSubExt": "SubExt",
    "InplaceSubScalar": "SubExt",
    "LessScalar": "Less",
    "MaskedFillScalar": "MaskedFill",
    "Muls": "Mul",
    "PowTensorScalar": "Pow",
    "RemainderTensorScalar": "FloorMod",
    "RemainderTensorTensor": "FloorMod",
    "ResizeNearestNeighbor": "ResizeNearestNeighborV2",
    "ResizeNearestNeighborGrad": "ResizeNearestNeighborV2Grad",
    "ScalarToTensor": "Cast",
    "SplitWithSize": "Split",
    "SubScalar": "SubExt",
    "TupleToTensor": "Cast",
}

# The positions of the operands that an op writes. Its rule gives their new values as its last results.
WRITTEN_OPERANDS = {
    **dict.fromkeys(("Assign", "AssignAdd", "AssignSub", "ScatterNdUpdate", "ScatterUpdate"), (0,)),
    **dict.fromkeys(("Adam", "AdamWeightDecay", "ApplyAdadelta", "ApplyAdaMax", "ApplyFtrl"), (0, 1, 2)),
    **dict.fromkeys(("ApplyAdagrad", "ApplyAdagradV2", "ApplyMomentum"), (0, 1)),
    "ApplyAdamWithAmsgradV2": (0, 1, 2, 3),
    "SGD": (0, 3, 5),
    # These have no rule. Unlisted, they would seem to write the learning rate too, and so run one at a time.
    "ApplyProximalAdagrad": (0, 1),
    "ApplyRMSProp": (0, 1, 2),
    "ApplyCenteredRMSProp": (0, 1, 2, 3),
}
