"""Matrix products."""

import math

from kbuild.description.builder import Builder
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.fractal import FRACTAL_NZ, from_fractal, to_fractal

# With `pack_b`, the right matrix arrives in panels of this many columns, by `target_info.feature`.
_PANEL_WIDTHS = {"neon": 12, "sse": 12, "avx": 24, "avx2": 24, "avx512": 48}


@rule(
    "MatMul",
    "BatchMatMul",
    reads="transpose_a transpose_b transpose_x1 transpose_x2 pack_b",
    ignores="left_format right_format dst_type",
)
def _matmul(call: Call) -> Tensor:
    b, written = call.b, call.op.inputs
    has_bias = len(written) in (3, 5)
    matrices = []
    for position, name in enumerate(("transpose_a", "transpose_b")):
        x = call.tensor(position)
        x = from_fractal(b, x) if written[position].format == FRACTAL_NZ else x
        is_turned = call.integer(
            name, 2 + has_bias + position, call.flag(f"transpose_x{position + 1}")
        )  # Ascend's name
        matrices.append(b.swap_last_axes(x) if is_turned else x)
    left, right = matrices
    if call.flag("pack_b"):
        width = _PANEL_WIDTHS.get(str(call.translation.target_info.get("feature")), 24)
        right = _unpack(b, call.tensor(1), right.shape, width)
    product = b.matmul(left, right)
    if has_bias:
        bias = call.tensor(2)
        tail = [0] * (len(bias.shape) - 1) + [max(0, product.shape[-1] - bias.shape[-1])]
        padded = written[1].format == FRACTAL_NZ
        product = b.apply("Add", product, b.pad(bias, [0] * len(tail), tail) if padded else bias)
    return to_fractal(b, product, call.shape) if call.op.outputs[0].format == FRACTAL_NZ else product


def _unpack(b: Builder, packed: Tensor, shape: Shape, width: int) -> Tensor:
    rows, (panels, rest) = math.prod(shape[:-1]), divmod(shape[-1], width)
    flat, boundary = b.reshape(packed, (packed.size,)), panels * rows * width
    whole = b.transpose(b.reshape(b.take(flat, 0, range(boundary)), (panels, rows, width)), (1, 0, 2))
    last = b.reshape(b.take(flat, 0, range(boundary, flat.size)), (rows, rest))
    return b.reshape(b.concat([b.reshape(whole, (rows, panels * width)), last], 1), shape)


@rule("MatMulExt")
def _matmul_as_numpy(call: Call) -> Tensor:
    b, (left, right) = call.b, call.tensors(2)
    right = b.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    if len(right.shape) == 2 or len(left.shape) == 1:  # one long product is quicker than a batch of short ones
        left = b.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
    return b.reshape(b.matmul(left, right), call.shape)


@rule("Dense", ignores="has_bias")
def _dense(call: Call) -> Tensor:
    b, (x, weights, *bias) = call.b, call.tensors(min(max(len(call.op.inputs), 2), 3))
    if len(weights.shape) != 2:
        raise UnsupportedOpError("is defined only for a matrix of weights")
    product = b.matmul(b.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), b.swap_last_axes(weights))
    return b.reshape(b.apply("Add", product, *bias) if bias else product, call.shape)
