"""The expressions in a nest's body. A term is a node's element at each point of the nest."""

from collections.abc import Hashable, Sequence
from typing import Self

from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nodes import Buffer
from kbuild.description.dtypes import DType, Number

_NOWHERE = Access(0, ())


def dims_of(strides: Sequence[int]) -> int:
    return sum(1 << dim for dim, stride in enumerate(strides) if stride)


class Term:
    __slots__ = ("access", "dims", "dtype", "operands")

    def __init__(self, dtype: DType, operands: Sequence["Term"] = (), access: Access = _NOWHERE) -> None:
        self.dtype = dtype
        self.operands = operands
        self.access = access
        self.dims: int = dims_of(access.strides)  # a bit for each dimension that it varies along
        for operand in operands:
            self.dims |= operand.dims

    @property
    def key(self) -> Hashable:
        """What tells it from another term with the same type, operands, access and buffer."""
        return type(self).__name__


class Constant(Term):
    __slots__ = ("value",)

    def __init__(self, dtype: DType, value: Number) -> None:
        super().__init__(dtype)
        self.value = value

    @property
    def key(self) -> str:
        return repr(self.value)


class Iota(Term):
    """The position that its access leads to."""

    __slots__ = ()


class Apply(Term):
    """An elementwise primitive."""

    __slots__ = ("op",)

    def __init__(self, dtype: DType, operands: Sequence[Term], op: str) -> None:
        super().__init__(dtype, operands)
        self.op = op

    @property
    def key(self) -> str:
        return self.op


class Read(Term):
    """An element of a buffer."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, access: Access, operands: Sequence[Term] = ()) -> None:
        super().__init__(buffer.dtype, operands, access)
        self.buffer = buffer

    def moved(self, buffer: Buffer, access: Access, operands: Sequence[Term]) -> Self:
        return type(self)(buffer, access, operands)


class Load(Read):
    """The element that its access leads to."""

    __slots__ = ()


class Lookup(Read):
    """The element that lies its operand times `stride` past its access. An operand outside `limit` gives 0."""

    __slots__ = ("limit", "stride")

    def __init__(self, buffer: Buffer, access: Access, operands: Sequence[Term], stride: int, limit: int) -> None:
        super().__init__(buffer, access, operands)
        self.stride, self.limit = stride, limit

    @property
    def key(self) -> Hashable:
        return "Lookup", self.stride, self.limit

    def moved(self, buffer: Buffer, access: Access, operands: Sequence[Term]) -> Self:
        return type(self)(buffer, access, operands, self.stride, self.limit)
