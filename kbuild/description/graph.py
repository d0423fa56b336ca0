"""The frozen, typed graph that a description stands for.

Every op in it is a primitive: pure, with one output, and with operands already cast to the type that it computes in.

| primitives | operands | attributes |
|---|---|---|
| `ELEMENTWISE` | broadcast as in NumPy; all of one type, but for `Select`'s condition and `Cast` | |
| `Reshape`, `BroadcastTo` | x | |
| `Transpose` | x | `perm` |
| `Slice` | x, of the output's rank | `begin`, `steps` (may be negative); the counts are the output's shape |
| `Windows` | x [N, H, W, C]; the output is [N, OH, OW, KH, KW, C] | `strides`, `dilations`, each (h, w) |
| `Concat` | any number | `axis` |
| `Pad` | x, a value of shape [1] | `head`; the tails follow from the output's shape |
| `Iota` | none: 0, 1, 2... along the output's only axis | |
| `Gather` | x, integer indices; an index below 0 or past the end gives 0 | `axis` |
| `ScatterAdd` | base [R, C], indices [N], updates [N, C]; an index below 0 or past the end is dropped | |
| `REDUCTIONS` | x; the output keeps reduced axes as 1. NaN wins in a maximum or a minimum | `axes`, sorted |
| `CumSum`, `CumProd` | x | `axis`, `exclusive`, `reverse` |
| `MatMul` | a [..., M, K], b [..., K, N] of one rank; leading axes broadcast | |

Complex types reach only `Complex`, `CReal`, `CImag` and the ops that move data. Reductions, scans, `ScatterAdd`
and `MatMul` never see a 16-bit float: they compute in float32, and a `Cast` follows.

No primitive fails. A rule that must refuse an index works that out with other primitives, into the graph's `status`.

An extent may be a product of unknown sizes, and the value of an int64 constant may be any size.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.description.dtypes import DType, Number
from kbuild.description.sizes import Condition, is_known

Shape = tuple[int, ...]
UNKNOWN = -1  # as a description writes an extent that is known only at the call. In a graph, that is a `sizes.Size`
# The permutations from [N, C, H, W] to [N, H, W, C], and back.
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

# Defined on floats only.
TRANSCENDENTAL = frozenset({
    "Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Erfc", "Sin", "Cos", "Tan", "Asin", "ACos", "Atan", "Atan2",
    "Sinh", "Cosh", "Asinh", "Acosh", "Atanh",
})  # fmt: skip
ROUNDING = frozenset({"Floor", "Ceil", "Trunc", "Round"})
FLOAT_TESTS = frozenset({"IsNan", "IsInf", "IsFinite", "IsMinusZero"})
# On floats and integers. `Div` truncates integers. `FloorMod` sees only integers, and `FloorDiv` no 16-bit float.
ARITHMETIC = frozenset({
    "Add", "Sub", "Mul", "Div", "FloorDiv", "Mod", "FloorMod", "Pow", "Maximum", "Minimum", "Abs", "Neg", "Sign",
})  # fmt: skip
COMPARISONS = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"})
# Defined on booleans and, bit by bit, on integers.
BITWISE = frozenset({"And", "Or", "Xor", "Not"})
ELEMENTWISE = frozenset({"Sqrt", "Select", "Cast", "Complex", "CReal", "CImag"}).union(
    TRANSCENDENTAL, ROUNDING, FLOAT_TESTS, ARITHMETIC, COMPARISONS, BITWISE
)
# On booleans, `ReduceMax` is "any" and `ReduceMin` is "all".
REDUCTIONS = frozenset({"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"})


def same_layout(left: Shape, right: Shape) -> bool:
    """Axes of 1 move no element, and descriptions add and drop them freely."""
    return left == right or [n for n in left if n != 1] == [n for n in right if n != 1]


def as_written(shape: Shape) -> Shape:
    return tuple(extent if is_known(extent) else UNKNOWN for extent in shape)


class Tensor(NamedTuple):
    id: int  # unique in its graph
    shape: Shape
    dtype: DType
    value: tuple[Number, ...] | None = None  # a constant's elements in row-major order, exact in `dtype`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Op(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    attrs: Mapping[str, Any]
    origin: int  # the index in `op_desc` of the op that this one is, or is a part of


class Output(NamedTuple):
    declared: Tensor  # the buffer that the caller passes
    source: Tensor | None  # of the same size and type; None for a result that nothing reads, such as most of `Assign`'s


class Check(NamedTuple):
    is_wrong: Tensor  # of booleans: the call fails if any is true
    cause: str


class Graph(NamedTuple):
    inputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]  # each after the ops that it reads
    outputs: tuple[Output, ...]
    # What is left in an input, by its position. Every op reads inputs as they were before the call.
    writes: Mapping[int, Tensor]
    assign_results: frozenset[int] = frozenset()  # the positions of the outputs that are an `Assign`'s result
    # The positions of the inputs that MindSpore has cleared for an atomic sum or a flag. No other input shares one.
    accumulators: frozenset[int] = frozenset()
    conditions: tuple[Condition, ...] = ()  # what the ops need of the unknown extents, the outputs' included

    # An int32 of shape [1]: 0, or the number, from 1, of the first of `checks` that this call has failed. None if
    # there are none. A call that fails leaves its inputs as they were, and its outputs mean nothing.
    status: Tensor | None = None
    checks: tuple[Check, ...] = ()

    @property
    def results(self) -> list[Tensor]:
        """What a call leaves in its outputs and in its inputs."""
        return [*(source for _, source in self.outputs if source), *self.writes.values()]

    def with_status_output(self) -> "Graph":
        """The status as one more output, which is how the compiler and the reference come to work it out."""
        if not self.status:
            return self
        return self._replace(outputs=(*self.outputs, Output(self.status, self.status)), status=None)

    def with_check_outputs(self) -> "Graph":
        """For a GPU. There the first thread to fail a check ends the program, so no input need stay as it was."""
        if not self.status:
            return self
        guards = {op.output.id: op for op in self.ops if op.name == "Select"}
        writes = {position: guards[x.id].inputs[2] if x.id in guards else x for position, x in self.writes.items()}
        outputs = (*self.outputs, *(Output(check.is_wrong, check.is_wrong) for check in self.checks))
        return self._replace(outputs=outputs, writes=writes, status=None)

    def without_assign_results(self) -> "Graph":
        """AKG never fills an `Assign`'s result, and on the GPU it is the same memory as the assigned input."""
        outputs = (x._replace(source=None) if n in self.assign_results else x for n, x in enumerate(self.outputs))
        return self._replace(outputs=tuple(outputs))
