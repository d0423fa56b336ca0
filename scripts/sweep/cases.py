"""The calls that the sweep makes, as source text.

A call sees the tensors `x`, `y` and `z` of the swept type (`z` holds no zero), the mask `m` of `x`'s shape, and the
five indices `i`. Text before `=>` sets its cell up; `;` separates statements.
"""

from typing import NamedTuple


class Case(NamedTuple):
    code: str
    dtype: str
    shapes: str
    gradient: bool = False

    def __str__(self):
        return f"{'gradient of ' * self.gradient}{self.code} [{self.dtype}, {self.shapes}]"


# The shape of x, and that of y and z.
SHAPES = {
    "matrix": ((21, 19), (21, 19)),
    "broadcast": ((3, 1, 33), (5, 1)),
    "scalar": ((), ()),
    "by scalar": ((1, 17), ()),
    "empty": ((0, 3), (1, 3)),
    "rank 7": ((2, 1, 3, 1, 2, 3, 5), (2, 1, 2, 1, 1, 5)),
    "large": ((301, 1027), (301, 1027)),
    "image": ((2, 4, 7, 9), (2, 4, 7, 9)),
}
FLOATS = ("float32", "float16", "float64")
INTEGERS = ("int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64")
COMPLEX = ("complex64", "complex128")


def _calls(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(" | ")]


def _each(pattern, names):
    return [pattern.format(name) for name in names.split()]


FUNCTIONS = _each(
    "ops.{}(x)",
    """exp log sqrt rsqrt reciprocal tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc expm1 log1p
    log2 log10 exp2 floor ceil round trunc frac isnan isinf isfinite nan_to_num sigmoid relu6 gelu fast_gelu silu elu
    selu mish softplus softsign hardswish hardsigmoid hardtanh hardshrink softshrink
    leaky_relu logsigmoid tanhshrink""",
) + _calls("""
    ops.gelu(x, "tanh") | ops.Softplus()(x) | ops.atan2(x, y) | ops.xlogy(x, y) | ops.xdivy(x, y) | ops.hypot(x, y)
    ops.logaddexp(x, y) | ops.lerp(x, y, 0.3) | ops.DivNoNan()(x, y) | ops.MulNoNan()(x, y) | ops.isclose(x, y) | x ** y
    x ** 2 | x ** 3 | x ** 0.5 | x ** -1 | x ** -0.5 | x ** 0 | 2 ** x | x ** 2.5 | x / y | 1 / x | x / 3 | x // y
    x % y | ops.fmod(x, y) | ops.copysign(x, y) | 1 / (x * -0.0) | 1 / ops.maximum(x, y) | 1 / ops.minimum(x, y)
    1 / ops.relu(x) | 1 / ops.round(x) | 1 / ops.sign(x) | 1 / ops.floor(x) | 1 / (x % z) | 1 / ops.abs(x) | 1 / -x
    x * 1e30 + 1e-30
""")
ARITHMETIC = _calls("""
    x + y | x - y | x * y | x / z | x // z | x % z | -x | ops.abs(x) | ops.sign(x) | ops.square(x) | ops.relu(x)
    ops.RealDiv()(x, z) | ops.Div()(x, z) | ops.Mod()(x, z) | ops.div(x, z, rounding_mode="trunc") | x * 3 + 7 | x // 3
    x % 5 | ops.maximum(x, y) | ops.minimum(x, y) | ops.clamp(x, 1, 3) | ops.select(m, x, x * x)
    ops.where(x > y, x, y) | x == y | x != y | x < y | x <= y | x > y | x >= y | ops.addn([x, x * x, x])
    ops.SquaredDifference()(x, y) | ops.ones_like(x) + ops.zeros_like(x) * y | ops.masked_fill(x + x, m, 2)
""")
WHOLE = _calls("""
    x ** (z % 5) | ops.pow(x % 4, z % 7 - 3) | ops.bitwise_and(x, y) + x | ops.bitwise_xor(x, y) * y
    x + 9007199254740993
""")
LOGIC = _calls("""
    ops.logical_and(x, y) | ops.logical_or(x, y) | ops.logical_xor(x, y) | ops.logical_not(x) | x * y | x + y | x == y
    x != y | x < y | ops.select(m, x, y) | ops.logical_and(x, y).any(1) | ops.logical_or(x, y).all(0) | (x * y).sum()
    ops.maximum(x, y) | ops.logical_not(x).T
""")
OF_COMPLEX = _calls("""
    x + y | x - y | x * y | x / z | ops.abs(x) | -x * y | ops.real(x * y) + ops.imag(x) | ops.conj(x) * y | ops.exp(x)
    x * 2 + 1 | (x * y).sum(1) | x == y | ops.square(x) | ops.Complex()(ops.real(x), ops.imag(y)) * z | (x + y).T
""")
CASTS = _each("x.astype(ms.{})", " ".join((*FLOATS, *INTEGERS, "bool_", "bfloat16", "complex64")))
REDUCTIONS = _calls("""
    (x * y).sum() | (x + y).sum(0) | (x * y).sum(-1, keepdims=True) + x | (x - y).mean() | (x * y).mean(0) | x.max() * 2
    ops.amax(x + y, 0) | ops.amin(x * y, -1) | x - ops.amax(x, -1, True) | ops.amin(y, 0) + 1 | ops.amax(y, -1) + 1
    ops.prod(x + y, 0) | ops.argmax(x + y, -1) | ops.Argmin(0)(x - y) | ops.max(x * y, 0) | ops.cumsum(x * y, 0) + 1
    (x > y).any(-1) | (x > y).all() | ops.count_nonzero(x * y) | x.sum(0).sum() + y.sum() | (x * y).sum((0, -1))
""")
STATISTICS = _calls("""
    ops.softmax(x * y) | ops.softmax(x, 0) | ops.log_softmax(x + y) | ops.logsumexp(x, -1) | ops.var(x, 0) | ops.std(x)
    ops.norm(x + y) | ops.L2Normalize(-1)(x) | ops.cosine_similarity(x, y) | ops.clip_by_global_norm((x, y), 1.0)
    nn.ClipByNorm()(x, ops.ones((1,), x.dtype)) | ops.mse_loss(x, y) | ops.l1_loss(x, y) | ops.smooth_l1_loss(x, y)
    ops.huber_loss(x, y) | ops.kl_div(x, ops.abs(y)) | ops.binary_cross_entropy(ops.sigmoid(x), m.astype(x.dtype))
    ops.SigmoidCrossEntropyWithLogits()(x, m.astype(x.dtype))
    ops.SoftmaxCrossEntropyWithLogits()(x, ops.softmax(y))[0] | ops.cross_entropy(x[:5], i)
    ops.cross_entropy(x[:5], i, label_smoothing=0.1) | ops.nll_loss(x[:5] * 2, i) | ops.SquareSumAll()(x, y)[0]
    ops.binary_cross_entropy_with_logits(x, ops.sigmoid(y), y[0].abs(), y[1].abs()) | ops.chunk(x * y, 4, 1)[3]
    ops.scatter_nd(ms.Tensor([[1], [0], [1]]), x[:3], (2, 19)) | ops.Pad(((1, 0), (2, 3)))(x * y) | mint.chunk(x, 3)[1]
    nn.BCEWithLogitsLoss()(x, ops.sigmoid(y)) | nn.BCEWithLogitsLoss("sum")(x, m.astype(x.dtype))
    x.clamp(-0.5) | x.clamp(max=0.25) | x.masked_fill(m, -1e9) | ops.elu(x * y) | ops.min(x * y, 1, True)[0]
    ops.glu(x[:, 1:]) | ops.bias_add(x, y[0]) | ops.addcmul(x, y, z, z[0, :1])
""")
LAYOUT = _calls("""
    (x * y).T + 1 | x.T * y.T | (x + y).reshape(-1) * 2 | (x * 2).reshape(19, 21) + y.T | (x + 1)[2:9, ::3] * 2
    (x * y)[::-1, -2:3:-2] + 1 | (x + y)[3] * y[:, 4:5] | (x + y)[..., None, 2] - 1
    ops.slice(x * y, (1, 2), (5, -1)) + 1 | ops.tile(x[:1] * 2, (21, 1)) + y | ops.tile(x + 1, (2, 1, 3)) * 2
    ops.broadcast_to(x[0] * 2, (4, 21, 19)) + y | ops.cat((x * 2, y + 1), 1) * 3 | ops.stack((x + 1, y), 1) * 2
    ops.split(x * y, 7)[1] + 1 | ops.flip(x + y, (1,)) * 2 | ops.gather(x * y, i, 0) + 1 | ops.gather(x + 1, i, 1) * 2
    ops.gather_nd(x * y, ops.stack((i, i), 1)) + 1 | ops.unsorted_segment_sum(x[:5] * 2, i, 19) + 1
    ops.tensor_scatter_add(x * 2, i[:, None], y[:5]) + 1 | ops.one_hot(i, 19).astype(x.dtype) * x[:5]
    ops.pad(x * y, (1, 2, 0, 3)) + 1 | ops.squeeze(x[:1] * 2) + y | ops.expand_dims(x + 1, 1) * y | ops.tril(x * y) + 1
    ops.repeat_interleave(x * 2, 2, 0) + 1 | ops.outer(x[:, 0], y[0]) + 1
    (x * y).reshape(3, 7, 19).transpose(2, 0, 1).sum(1) | ops.matmul(x, y.T) + 1 | ops.MatMul(True, False)(x * 2, y) - 1
    ops.MatMul(False, True)(x, y).sum(0) | ops.bmm(x.reshape(3, 7, 19), y.reshape(3, 19, 7)) * 2
    ops.matmul(x, y[0]) + 1 | ops.BatchMatMul(False, True)(x.reshape(3, 1, 7, 19), y.reshape(1, 7, 3, 19)) + 1
""")
LAYERS = [
    f"self.layer = nn.{layer} => self.layer(x * y) + x.mean()"
    for layer in _calls("""
        Dense(9, 5, activation="relu") | LayerNorm((9,)) | LayerNorm((7, 9), 2, 2) | BatchNorm2d(4) | GroupNorm(2, 4)
        BatchNorm2d(4).set_train() | Conv2d(4, 5, 3, has_bias=True) | Conv2d(4, 6, (2, 3), 2, "valid") | PReLU(4)
        Conv2d(4, 4, 3, 1, "pad", 2, 2) | Conv2d(4, 4, 3, group=4) | Conv2d(4, 8, 1, group=2)
        Conv2dTranspose(4, 3, 2, 2) | AvgPool2d(2, 2) | MaxPool2d(3, 2) | Flatten() | Softmax(1) | LogSoftmax(2)
        AvgPool2d(3, 2, "pad", 1) | AvgPool2d(3, 1, "pad", 1, count_include_pad=False)
        AvgPool2d(3, 2, "same") | MaxPool2d(2, 2, "same") | Conv2dTranspose(4, 4, 3, 2, "pad", 1) | Conv2d(4, 4, 3, 2)
        BatchNorm2d(4, momentum=0.7, affine=False).set_train() | AdaptiveAvgPool2d(1) | Conv2d(4, 8, 3, 2, group=4)
        Softmin() | GELU(False) | CELU() | PixelShuffle(2) | ZeroPad2d(1) | Threshold(0.1, 2.0)
    """)
] + _calls("""
    self.layer = nn.MultiheadAttention(9, 3) => self.layer(x[0], y[0], y[1])[0]
    self.layer = nn.LSTM(9, 5) => self.layer(x[0] * y[0])[0] | self.layer = nn.GRU(9, 4) => self.layer(x[0] * y[0])[0]
    self.layer = nn.LSTM(9, 3, 2, False, True, bidirectional=True) => ops.cat(self.layer(x[1] * y[0])[1])
    self.layer = nn.LSTM(9, 9) => self.layer(x[0], (y[0, :1], y[1, :1]))[1][1]
    self.layer = nn.BatchNorm1d(9).set_train() => self.layer(x[0, 0] * y[0, 0])
    self.layer = nn.BatchNorm2d(4, 0.1).set_train() => self.layer(x[:1, :, :1, :1] * y[:1, :, :1, :1])
    self.layer = nn.LayerNorm((9,), epsilon=0.1) => self.layer(x * y * 0.2)
    self.layer = ops.Dropout(0.7, 3, 5) => self.layer(x * y)[0]
    self.layer = ops.Dropout(1.0, 1) => self.layer(x * y)[0]
    ops.interpolate(x * y, (14, 18), mode="bilinear")
    ops.interpolate(x * y, (5, 20), mode="bilinear", align_corners=True)
    ops.interpolate(x * y, (3, 4), mode="bilinear") | ops.ResizeBilinearV2()(x * y, (10, 6))
    ops.ResizeNearestNeighbor((10, 13))(x * y) | ops.ResizeNearestNeighbor((4, 20), True)(x * y)
    ops.ResizeNearestNeighbor((15, 4), False, True)(x * y)
    ops.interpolate(x * y, (21, 11)) | ops.interpolate(x * y, (3, 30), mode="nearest-exact")
    ops.ResizeNearestNeighborV2(True)(x * y, (12, 5)) | ops.matmul(x, y[0, 0].T)
    ops.matmul(x[0, 0, 0], y.swapaxes(2, 3))
    ops.matmul(x, y[:1, :1].swapaxes(2, 3)) | ops.split(x * y, [2, 7], -1)[1] | ops.flip(x * y, (0, -1))
    ops.dense(x * y, y[0, 0]) | ops.dense(x[0, 0, 0], y[0, 0], y[1, 0, :, 0]) | ms.mint.flatten(x * y, 1, 2)
    ops.pad(x * y, (1, -2, 0, 3, -1, 1), value=2.0) | ops.triu(x * y, 1) + ops.tril(y, -2) | (x == 0) * y + (x < 0.1)
    h = x * y; h += x; h *= y; h -= 1; h /= 2; h += 2; h *= 3; h -= x; h /= z; h
    h = (x + y).reshape(-1, 9); k = h * 2; h += k; h *= 0.5; h + k
    self.layer = nn.GRUCell(9, 9) => self.layer(x[0, 0], y[0, 0])
    self.layer = nn.LSTMCell(9, 9) => self.layer(x[0, 0], (y[0, 0], y[0, 1]))[0]
    self.layer = nn.RNN(9, 4) => self.layer(x[0])[0] | self.layer = nn.Embedding(19, 9) => self.layer(i) * x[0, 0, :5]
""")
# Each has the parameters p and q, of x's shape, and they are compared afterwards too.
UPDATES = [
    "self.p, self.q = parameter(), parameter() => " + update.replace("P", "self.p").replace("Q", "self.q")
    for update in _calls("""
        ops.assign(P, x * y) | ops.assign(P, x + y) * 2 | ops.assign_add(P, x * y) | ops.assign_add(P, x) * y + 1
        ops.assign_sub(P, x * y) + Q | ops.assign(P, x * y); P + 1 | old = P * 2; ops.assign(P, x + y); old + P
        ops.assign_add(P, x); ops.assign_add(P, y); P * z | ops.assign(P, Q + x); ops.assign(Q, P * y); P - Q
        a = P + 1; b = Q * 2; ops.assign(P, b); ops.assign(Q, a); a * b | ops.assign(P, P * P + P); x + y
        ops.assign_add(P, P); P * x | ops.assign(P, x * 2); (P * y).sum() | s = (P * x).sum(); ops.assign(P, P + s); s
        ops.assign(P, P.T.reshape(P.shape) + x); y * 2 | ops.assign(P, ops.flip(P, (0,)) + 1); ops.assign(Q, P); x + 1
        r = ops.assign(P, x * y); ops.assign(Q, r + 1); r | ops.assign(P, x + 1); ops.assign(Q, x + 1); P * Q
        ops.assign(P, P - P.sum(0)); P.sum(1) | P * P + x * x | P += x * y; Q *= P; Q + 1
    """)
]
OPTIMIZERS = [
    f"self.p = parameter(); self.step = nn.{optimizer} => self.step((x * y,)); x + 1"
    for optimizer in _each("{}([self.p])", "Adam AdamWeightDecay Adagrad Adadelta AdaMax RMSProp FTRL Rprop ASGD")
    + _calls("""
        Adam([self.p], use_nesterov=True) | Adam([self.p], use_amsgrad=True, weight_decay=0.1) | Lamb([self.p], 0.01)
        SGD([self.p], 0.1, 0.9, weight_decay=0.1) | Momentum([self.p], 0.1, 0.9, loss_scale=8.0) | AdaFactor([self.p])
        Momentum([self.p], 0.1, 0.9, use_nesterov=True) | SGD([self.p], 0.1) | SGD([self.p], 0.1, 0.9, 0.2)
        SGD([self.p], 0.1, 0.9, nesterov=True) | RMSProp([self.p], momentum=0.5, centered=True)
        FTRL([self.p], 0.5, 0.1, l1=0.5, l2=0.25) | RMSProp([self.p], 0.1, 0.5, 0.5, 0.25)
        Adadelta([self.p], 0.5, 0.5, 0.25)
        Adagrad([self.p], 0.0, 0.1) | Adagrad([self.p], 0.5, 0.1, False) | AdaMax([self.p], 0.1, 0.5, 0.25, 0.125)
    """)
]
# Where MindSpore's expanders and simplifications change the formula.
TRAPS = _calls("""
    ops.maximum(ops.round(x), ops.round(y)) | ops.minimum(ops.round(x), ops.round(y)) | ops.log(ops.Softplus()(x * 8))
    nn.SoftmaxCrossEntropyWithLogits(True, "mean")(x * 3, m.astype(ms.int32).sum(1))
    ops.SigmoidCrossEntropyWithLogits()(x * 9, y)
    ops.L2Normalize(1)(x) | ops.prelu(x, y[0]) | ops.tensor_scatter_update(x, ms.Tensor([[2], [0]]), y[:2])
    ops.SoftmaxCrossEntropyWithLogits()(x * 200, ops.softmax(y))[0] | x + -x
    ops.log(ops.exp(x.abs() * 60)) | ops.exp(x.abs() + 90) * ops.exp(x * 0 - 80)
    ops.sqrt(x) * ops.sqrt(y) | ops.logical_not(x > y).astype(x.dtype) * x
    ops.binary_cross_entropy_with_logits(x * 20, m.astype(x.dtype), reduction="none") | x / z / z
    ops.LayerNorm(1, 1, 0.1)(x * 0.01, y[0], y[1])[0] | ops.gather(x, ops.tile(i, (21, 1)), 1, 1) * 2
    ops.gather_elements(x, 1, ops.tile(i, (21, 1))) * 2 | ops.unstack(x * y, 1)[3] + 1
""")


def _product(codes, dtypes, shapes=("matrix",), gradient=False):
    return [Case(code, dtype, shape, gradient) for shape in shapes for dtype in dtypes for code in codes]


def all_cases():
    single, odd = FLOATS[:1], ("broadcast", "scalar", "by scalar", "empty", "rank 7", "large")
    every_type = (*FLOATS, *INTEGERS)
    return [
        *_product(UPDATES, single),
        *_product(FUNCTIONS, FLOATS),
        *_product(ARITHMETIC, (*every_type, "bfloat16")),
        *_product(WHOLE, INTEGERS),
        *_product(LOGIC, ["bool"]),
        *_product(OF_COMPLEX, COMPLEX),
        *_product(CASTS, (*every_type, "bool", "complex64")),
        *_product(REDUCTIONS, (*FLOATS, "int32", "int8")),
        *_product(STATISTICS, FLOATS[:2]),
        *_product(LAYOUT, ("float32", "float16", "int32")),
        *_product(LAYERS, single, ["image"]),
        *_product(OPTIMIZERS, single),
        *_product(TRAPS, single),
        *_product(TRAPS, single, gradient=True),
        *_product([*ARITHMETIC[::2], *FUNCTIONS[::9], *REDUCTIONS], single, odd),
        *_product(UPDATES[::2], ("float16", "int32")),
        *_product(UPDATES, single, ["large"]),
        *_product([*FUNCTIONS, *ARITHMETIC, *REDUCTIONS, *STATISTICS, *LAYOUT], single, gradient=True),
        *_product(ARITHMETIC[:22], single, ("broadcast", "by scalar"), gradient=True),
        *_product([*FUNCTIONS[::4], *STATISTICS[::4]], FLOATS[1:], gradient=True),
        *_product(LAYERS, single, ["image"], gradient=True),
    ]


def quick_cases():
    """Some of each kind, in few graphs."""
    single = FLOATS[:1]
    return [
        *_product(UPDATES[:12], single),
        *_product([*FUNCTIONS[:7], *FUNCTIONS[-9:], *ARITHMETIC[::2], *REDUCTIONS[::2], *LAYOUT[::3]], single),
        *_product([*ARITHMETIC[:8], *CASTS[::3]], ("float16", "int32")),
        *_product(OF_COMPLEX[:5], COMPLEX[:1]),
        *_product([*ARITHMETIC[:3], *REDUCTIONS[:3]], single, ("broadcast", "empty", "large")),
        *_product([*FUNCTIONS[:6], *STATISTICS[:3]], single, gradient=True),
        *_product(TRAPS[:12], single),
        *_product(TRAPS[:4], single, gradient=True),
    ]
