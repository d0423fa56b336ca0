"""Ascend's FRACTAL_NZ layout, which stores a matrix [M, N] as [N / n, M / m, m, n] with zeros as padding."""

from kbuild.description.builder import Builder
from kbuild.description.errors import InvalidOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call

FRACTAL_NZ = "FRACTAL_NZ"


def _blocks(fractal: Shape) -> Shape:
    if len(fractal) < 4:
        raise InvalidOpError(f"has the shape {list(fractal)}, which cannot be in {FRACTAL_NZ}")
    return fractal[-4:]


def from_fractal(b: Builder, x: Tensor) -> Tensor:
    """The padded matrix."""
    across, down, height, width = _blocks(x.shape)
    blocked = b.transpose(x, [*range(len(x.shape) - 4), -3, -2, -4, -1])
    return b.reshape(blocked, (*x.shape[:-4], down * height, across * width))


def to_fractal(b: Builder, x: Tensor, fractal: Shape) -> Tensor:
    across, down, height, width = _blocks(fractal)
    x = b.reshape(x, (1,) * (2 - len(x.shape)) + x.shape)
    *batch, rows, columns = x.shape
    x = b.pad(x, [0] * len(x.shape), [0] * len(batch) + [down * height - rows, across * width - columns])
    blocked = b.reshape(x, (*batch, down, height, across, width))
    return b.transpose(blocked, [*range(len(batch)), -2, -4, -3, -1])


def operands(call: Call, count: int) -> list[Tensor]:
    """The operands, ready to broadcast against one another."""
    tensors = call.tensors(count)
    formats = [written.format for written in call.op.inputs]
    if FRACTAL_NZ not in formats:
        return tensors
    fractal = tensors[formats.index(FRACTAL_NZ)].shape
    return [x if f == FRACTAL_NZ else _broadcastable(call.b, x, fractal) for x, f in zip(tensors, formats)]


def _broadcastable(b: Builder, x: Tensor, fractal: Shape) -> Tensor:
    """A plain operand of an elementwise op whose other operand is in FRACTAL_NZ."""
    if x.size == 1 or len(x.shape) == len(fractal):
        return x
    across, down, height, width = _blocks(fractal)
    rows, columns = (1, *x.shape)[-2:]
    if rows == 1:
        down = height = 1
    if columns == 1:
        across = width = 1
    return to_fractal(b, x, (across, down, height, width))
