"""Builds a graph from primitives, inferring and checking every shape and type on the way."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kbuild.description import sizes
from kbuild.description.dtypes import BOOL, COMPLEX_OF, FLOAT32, INT64, PART_OF, DType, Number, convert, promote
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import ARITHMETIC, COMPARISONS, FLOAT_TESTS, Op, Shape, Tensor
from kbuild.description.sizes import Condition, UnknownSizeError, is_known

MAX_TENSOR_BYTES = 1 << 48  # all that a process can address

Operand = Tensor | Number


class Span(NamedTuple):
    """Positions next to one another, where their start or their number is unknown."""

    start: int
    length: int


Pick = range | Span | None  # the positions to keep along an axis; None keeps all of them


def _aligned(left: Shape, right: Shape) -> list[tuple[int, int]]:
    return list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))[::-1]


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """Of shapes as a description writes them."""
    result = shapes[0]
    for shape in shapes:
        if shape != result:
            pairs = _aligned(result, shape)
            if any(left != right and abs(left) != 1 and abs(right) != 1 for left, right in pairs):
                raise InvalidOpError(f"shapes {list(result)} and {list(shape)} do not broadcast")
            # A 1 gives way to anything, and an unknown extent to anything but a 1.
            result = tuple(right if abs(left) == 1 and right != 1 else left for left, right in pairs)
    return result


def every(extent: int) -> Pick:
    return range(extent) if is_known(extent) else None


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidOpError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with one axis replaced by these."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


class Builder:
    def __init__(self, first_id: int = 0) -> None:
        self.ops: list[Op] = []
        self.producers: dict[int, Op] = {}  # by the id of the result
        self.origin = 0
        self.conditions: dict[Condition, None] = {}
        self.limits: list[tuple[int, int]] = []  # the conditions that one size be at most another
        self._ids = itertools.count(first_id)

    def can_equal(self, left: int, right: int, broadcasts: bool = False) -> bool:
        """Where that depends on the call, it becomes a condition of the graph."""
        if left == right or (broadcasts and 1 in (left, right)):
            return True
        if not is_known(left, right):
            if sizes.spelled_out(left) == sizes.spelled_out(right):
                return True
            self.conditions[Condition(left, right, broadcasts)] = None
        return not is_known(left, right)

    def can_fit(self, size: int, room: int) -> bool:
        """Whether it is at most that. Where this depends on the call, it becomes a condition."""
        if sizes.surely_at_least(room, size) or sizes.surely_at_least(size, room + 1):
            return sizes.surely_at_least(room, size)
        self.limits.append((size, room))
        return self.can_equal(sizes.smaller(size, room), size)

    def can_match(self, left: Shape, right: Shape) -> bool:
        return left == right or (len(left) == len(right) and all(map(self.can_equal, left, right)))

    def _joint_shape(self, shapes: Sequence[Shape]) -> Shape:
        result = shapes[0]
        for shape in shapes:
            if shape != result:
                pairs = _aligned(result, shape)
                if not all(self.can_equal(*pair, broadcasts=True) for pair in pairs):
                    raise InvalidOpError(f"shapes {list(result)} and {list(shape)} do not broadcast")
                result = tuple(itertools.starmap(sizes.broadcast, pairs))
        return result

    def tensor(self, shape: Shape, dtype: DType, value: tuple[Number, ...] | None = None) -> Tensor:
        size = math.prod(filter(None, shape))
        if isinstance(size, sizes.Size):
            shape = tuple(map(sizes.as_extent, shape))
            size = math.prod(filter(None, shape))
        if isinstance(size, sizes.Size):
            if not all(self.can_fit(1, total) for total in sorted(sizes.sums_in(size), key=str)):
                raise UnknownSizeError
            if len(size.terms) > 1:  # as after joining or padding along an axis of -1
                raise UnknownSizeError
            (size,) = size.terms.values()
        if size * dtype.size > MAX_TENSOR_BYTES:
            raise InvalidOpError(f"a tensor of shape {list(shape)} is larger than the limit of 2^48 bytes")
        return Tensor(next(self._ids), shape or (1,), dtype, value)

    def add(self, name: str, inputs: Iterable[Tensor], shape: Shape, dtype: DType, **attrs: Any) -> Tensor:
        output = self.tensor(shape, dtype)
        self.append(Op(name, tuple(inputs), output, attrs, self.origin))
        return output

    def append(self, op: Op) -> None:
        self.ops.append(op)
        self.producers[op.output.id] = op

    def constant(self, values: Sequence[Number], dtype: DType, shape: Shape = (1,)) -> Tensor:
        if dtype.kind == "c":
            part = PART_OF[dtype]
            return self.complex(self.constant(values, part, shape), self.constant([0], part))
        if len(values) == 1 and isinstance(values[0], sizes.Size):
            return self.cast(self.tensor(shape, INT64, tuple(values)), dtype)
        try:
            return self.tensor(shape, dtype, tuple(convert(value, dtype) for value in values))
        except (OverflowError, ValueError):
            raise InvalidOpError(f"a constant is out of range for {dtype}") from None

    def full(self, shape: Shape, value: Number, dtype: DType) -> Tensor:
        return self.broadcast(self.constant([value], dtype), shape)

    def iota(self, shape: Shape, axis: int, dtype: DType) -> Tensor:
        """Each element's position along `axis`, in a shape that broadcasts to `shape`."""
        positions = self.add("Iota", (), (shape[axis],), dtype)
        return self.reshape(positions, with_extent((1,) * len(shape), axis, shape[axis]))

    # Element by element

    def apply(self, name: str, *operands: Operand) -> Tensor:
        """An elementwise primitive. Tensors are promoted to one type, which plain numbers take too."""
        assert name not in ("Select", "Cast"), f"its operands differ in type, so use `{name.lower()}`"
        inputs = self._unify(operands)
        if inputs[0].dtype.kind == "c" or (inputs[0].dtype == BOOL and name in ARITHMETIC):
            raise UnsupportedOpError(f"is not defined on {inputs[0].dtype}")
        dtype = BOOL if name in COMPARISONS or name in FLOAT_TESTS else inputs[0].dtype
        return self.elementwise(name, inputs, dtype)

    def elementwise(self, name: str, inputs: Sequence[Tensor], dtype: DType) -> Tensor:
        """On operands that already have the right types."""
        return self.add(name, inputs, self._joint_shape([tensor.shape for tensor in inputs]), dtype)

    def select(self, condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
        left, right = self._unify((if_true, if_false))
        if left.dtype.kind == "c":
            return self.complex(*(self.select(condition, *pair) for pair in zip(self.parts(left), self.parts(right))))
        shape = self._joint_shape([condition.shape, left.shape, right.shape])
        return self.add("Select", (self.cast(condition, BOOL), left, right), shape, left.dtype)

    def _unify(self, operands: Sequence[Operand]) -> list[Tensor]:
        dtype = promote([operand.dtype for operand in operands if isinstance(operand, Tensor)])
        return [self.cast(x, dtype) if isinstance(x, Tensor) else self.constant([x], dtype) for x in operands]

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        if dtype.kind == "c":
            return self.complex(*(self.cast(part, PART_OF[dtype]) for part in self.parts(x)))
        if x.dtype.kind == "c":
            return self.cast(self.parts(x)[0], dtype)
        return self.add("Cast", (x,), x.shape, dtype)

    def widen(self, x: Tensor) -> Tensor:
        """A 16-bit float as float32; anything else as it is."""
        return self.cast(x, FLOAT32) if x.dtype.kind == "f" and x.dtype.size == 2 else x

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        parts = self._unify((real, imaginary))
        if parts[0].dtype not in COMPLEX_OF:
            raise InvalidOpError(f"no complex type has parts of {parts[0].dtype}")
        return self.add("Complex", parts, self._joint_shape([real.shape, imaginary.shape]), COMPLEX_OF[parts[0].dtype])

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype.kind != "c":
            return x, self.full(x.shape, 0, x.dtype)
        part = PART_OF[x.dtype]
        return self.add("CReal", (x,), x.shape, part), self.add("CImag", (x,), x.shape, part)

    # Moving data

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == (shape or (1,)):
            return x
        if not self.can_equal(x.size, math.prod(shape)):
            raise InvalidOpError(f"{list(x.shape)} has {x.size} elements, but {list(shape)} has {math.prod(shape)}")
        return self.add("Reshape", (x,), shape, x.dtype)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        if not self.can_match(self._joint_shape([x.shape, shape]), shape):
            raise InvalidOpError(f"{list(x.shape)} does not broadcast to {list(shape)}")
        return self.add("BroadcastTo", (x,), shape, x.dtype)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        rank = len(x.shape)
        order = tuple(normal_axis(axis, rank) for axis in perm)
        if sorted(order) != list(range(rank)):
            raise InvalidOpError(f"{list(perm)} is not a permutation of {rank} axes")
        return self.add("Transpose", (x,), tuple(x.shape[axis] for axis in order), x.dtype, perm=order)

    def swap_last_axes(self, x: Tensor) -> Tensor:
        return self.transpose(x, [*range(len(x.shape) - 2), -1, -2])

    def slice(self, x: Tensor, picks: Sequence[Pick]) -> Tensor:
        if len(picks) != len(x.shape):
            raise InvalidOpError(f"{len(picks)} axes are sliced, but {list(x.shape)} has {len(x.shape)}")
        begin, steps, shape = zip(*map(self._picked, picks, x.shape))
        return self.add("Slice", (x,), shape, x.dtype, begin=begin, steps=steps)

    def _picked(self, pick: Pick, extent: int) -> tuple[int, int, int]:
        """The start, the step and the count."""
        if isinstance(pick, Span):
            return pick.start, 1, pick.length
        if pick and not (0 <= pick[0] < extent and 0 <= pick[-1] < extent):
            raise InvalidOpError(f"positions {pick[0]} to {pick[-1]} are outside an axis of {extent}")
        step = pick.step if pick and len(pick) > 1 else 1
        return pick[0] if pick else 0, step, extent if pick is None else len(pick)

    def take(self, x: Tensor, axis: int, pick: range) -> Tensor:
        return self.slice(x, [pick if position == axis else None for position in range(len(x.shape))])

    def windows(self, x: Tensor, counts: Sequence[int], sizes: Shape, strides: Shape, dilations: Shape) -> Tensor:
        """So many positions of a window, which all lie inside the image."""
        shape = (x.shape[0], *counts, *sizes, x.shape[3])
        return self.add("Windows", (x,), shape, x.dtype, strides=strides, dilations=dilations)

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        first = pieces[0].shape
        axis = normal_axis(axis, len(first))
        for piece in pieces:
            if len(piece.shape) != len(first) or not self.can_match(
                with_extent(piece.shape, axis), with_extent(first, axis)
            ):
                raise InvalidOpError(f"{list(first)} and {list(piece.shape)} cannot be joined along axis {axis}")
        inputs = [self.reshape(x, with_extent(first, axis, x.shape[axis])) for x in self._unify(pieces)]
        shape = with_extent(first, axis, sum(piece.shape[axis] for piece in pieces))
        return self.add("Concat", inputs, shape, inputs[0].dtype, axis=axis)

    def pad(self, x: Tensor, head: Sequence[int], tail: Sequence[int], value: Number = 0) -> Tensor:
        if not len(head) == len(tail) == len(x.shape) or min(*head, *tail) < 0:
            raise InvalidOpError(f"{list(x.shape)} cannot be padded by {list(head)} and {list(tail)}")
        if not any(head) and not any(tail):
            return x
        shape = tuple(map(sum, zip(head, x.shape, tail)))
        return self.add("Pad", (x, self.constant([value], x.dtype)), shape, x.dtype, head=tuple(head))

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        axis = normal_axis(axis, len(x.shape))
        shape = with_extent(x.shape, axis, *indices.shape)
        return self.add("Gather", (x, as_indices(indices)), shape, x.dtype, axis=axis)

    # Combining elements. These return 16-bit floats widened.

    def scatter_add(self, base: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        base, updates = self._summands(base, updates)
        return self.add("ScatterAdd", (base, as_indices(indices), updates), base.shape, base.dtype)

    def reduce(self, name: str, x: Tensor, axes: Iterable[int]) -> Tensor:
        """Keeps the reduced axes, as 1."""
        axes = tuple(sorted({normal_axis(axis, len(x.shape)) for axis in axes}))
        if not axes:
            return self.widen(x)
        if name == "ReduceSum" and x.dtype.kind == "c":
            return self.complex(*(self.reduce(name, part, axes) for part in self.parts(x)))
        if x.dtype == BOOL:
            name = {"ReduceSum": "ReduceMax", "ReduceProd": "ReduceMin"}.get(name, name)
        else:
            (x,) = self._summands(x)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        return self.add(name, (x,), shape, x.dtype, axes=axes)

    def scan(self, name: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
        (x,) = self._summands(x)
        axis = normal_axis(axis, len(x.shape))
        return self.add(name, (x,), x.shape, x.dtype, axis=axis, exclusive=exclusive, reverse=reverse)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if min(len(a.shape), len(b.shape)) < 2 or not self.can_equal(a.shape[-1], b.shape[-2]):
            raise InvalidOpError(f"matrices {list(a.shape)} and {list(b.shape)} cannot be multiplied")
        batch = self._joint_shape([a.shape[:-2], b.shape[:-2]])
        depth = a.shape[-1] if is_known(a.shape[-1]) else b.shape[-2]
        a, b = self.reshape(a, (*a.shape[:-1], depth)), self.reshape(b, (*b.shape[:-2], depth, b.shape[-1]))
        a, b = (self.reshape(x, (1,) * (len(batch) + 2 - len(x.shape)) + x.shape) for x in self._summands(a, b))
        return self.add("MatMul", (a, b), (*batch, a.shape[-2], b.shape[-1]), a.dtype)

    def _summands(self, *operands: Tensor) -> list[Tensor]:
        tensors = self._unify(operands)
        if tensors[0].dtype.kind in "bc":
            raise UnsupportedOpError(f"is not defined on {tensors[0].dtype}")
        return [self.widen(tensor) for tensor in tensors]


def as_indices(x: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        raise InvalidOpError(f"indices must be integers, not {x.dtype}")
    return x
