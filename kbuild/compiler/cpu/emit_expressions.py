"""Emits the terms of a nest, each in the outermost loop that it can be in."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.terms import Term, dims_of
from kbuild.compiler.llvm import conversions, elementwise, vector_memory
from kbuild.compiler.llvm.builder import Lines, Value
from kbuild.compiler.llvm.index_math import Index, as_value, plus, times
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import is_known, surely_at_least

T = TypeVar("T")
_POINTERS_IN_REGISTERS = 10


class Lanes(NamedTuple):
    """Vectors run along `dim`. Their `width` lanes hold `used` elements."""

    dim: int
    width: int
    used: Index


_SCALAR = Lanes(0, 1, 1)


class _Scope(NamedTuple):
    lines: Lines
    indices: Mapping[int, Index]  # the dimensions that it fixes
    dims: int
    known: dict[Any, Any]
    hoists: bool = False


def _is_early(store: Store) -> bool:
    return store.buffer.is_scratch and not store.reduction


class Evaluator:
    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.code = frame.code
        self.lanes = _SCALAR
        self._nest = nest
        self._early: dict[Term, list[Store]] = {}
        for store in filter(_is_early, nest.stores):
            self._early.setdefault(store.term, []).append(store)
        self._frame = frame
        # With more pointers than registers, finding one where it is used is cheaper than spilling it, also for LLVM.
        buffers = [buffer for buffer in dict.fromkeys(nest.buffers) if not buffer.is_scratch]
        self._pointers = {buffer: frame.pointer(buffer) for buffer in buffers[:_POINTERS_IN_REGISTERS]}
        self._scopes = [_Scope(self.code.lines, {}, 0, {})]

    def at(
        self, indices: Mapping[int, Index], body: Callable[[], T], lanes: Lanes | None = None, hoists: bool = False
    ) -> T:
        """Runs `body` with these dimensions fixed. `lanes` comes with the index of its dimension.

        With `hoists` the indices are numbers, so they keep no term inside the loops around them.
        """
        outer_lanes, self.lanes = self.lanes, lanes or self.lanes
        self._scopes.append(_Scope(self.code.lines, indices, sum(1 << dim for dim in indices), {}, hoists))
        result = body()
        self._scopes.pop()
        self.lanes = outer_lanes
        return result

    def provide(self, term: Term, value: Value) -> None:
        """Gives a term its value here, in place of the code that would compute it."""
        self._scope_of(term.dims).known[term] = value

    def _scope_of(self, dims: int) -> _Scope:
        for scope in self._scopes[::-1]:
            if scope.dims & dims:
                return scope
        return self._scopes[0]

    def _once(self, key: Any, dims: int, compute: Callable[[], T]) -> T:
        scope = self._scope_of(dims)
        if key not in scope.known:
            place = self._scope_of(dims & ~scope.dims) if scope.hoists else scope
            inner, self.code.lines = self.code.lines, place.lines
            scope.known[key] = compute()
            self.code.lines = inner
        result: T = scope.known[key]
        return result

    def _position(self, strides: tuple[int, ...]) -> Index:
        dims = dims_of(strides)
        if not dims:
            return 0

        def add_innermost() -> Index:
            indices = self._scope_of(dims).indices
            position = self._position(tuple(0 if dim in indices else s for dim, s in enumerate(strides)))
            for dim, index in indices.items():
                if dim < len(strides):
                    position = plus(position, times(index, strides[dim]))
            return position

        return self._once(strides, dims, add_innermost)

    def address(self, buffer: Buffer, access: Access) -> Value:
        element = conversions.stored_element(buffer.dtype)
        pointer = self._pointers.get(buffer) or self._frame.pointer(buffer)
        return self.code.offset(
            self.code.offset(pointer, self._position(access.strides), element), access.offset, element
        )

    def values(self) -> Iterator[tuple[Store, Value]]:
        """What each store takes at the current point. Stores into the workspace come as soon as they can, to free a
        register. The others come after every load, since they may write into an input."""
        for term in self._nest.terms:  # operands first, so that a long chain is no deep recursion
            if not isinstance(term, terms.Constant):
                self._value(term)
            for store in self._early.get(term, ()):
                yield store, self.vector(term)
        yield from [(store, self.vector(store.term)) for store in self._nest.stores if not _is_early(store)]

    def vector(self, term: Term) -> Value:
        """The term in every lane, also if it is the same in all of them."""
        width = self.lanes.width
        if isinstance(term, terms.Constant):
            return conversions.constant(self.code, term.value, term.dtype, width)
        value = self._value(term)
        return value if value.lanes == width else self._once((term, width), term.dims, lambda: value.splat(width))

    def index(self, dim: int) -> Index:
        return self._scope_of(1 << dim).indices[dim]

    def load(self, buffer: Buffer, access: Access, width: int) -> Value:
        stride, used = (access.strides[self.lanes.dim], self.lanes.used) if width > 1 else (1, 1)
        element = conversions.stored_element(buffer.dtype)
        return conversions.from_stored(
            vector_memory.load(self.address(buffer, access), element, stride, used, width), buffer.dtype
        )

    def store(
        self, buffer: Buffer, access: Access, value: Value, streams: list[Value] | None = None, bypasses: int = 1
    ) -> None:
        """With `streams`, the store joins them, and bypasses the cache in each call in which `bypasses` is 1."""
        stride, used = (access.strides[self.lanes.dim], self.lanes.used) if value.lanes > 1 else (1, 1)
        address, value = self.address(buffer, access), conversions.to_stored(value)
        if streams is not None and used == value.lanes and value.lanes * buffer.dtype.size >= 16:
            vector_memory.stream(address, value, streams, bypasses)
            streams.append(address)
        else:
            vector_memory.store(address, value, stride, used)

    def _value(self, term: Term) -> Value:
        return self._once(term, term.dims, lambda: self._compute(term))

    def _compute(self, term: Term) -> Value:
        lanes = self.lanes if term.dims >> self.lanes.dim & 1 else _SCALAR
        if isinstance(term, terms.Apply):
            operands = [self._value(x) if lanes is _SCALAR else self.vector(x) for x in term.operands]
            last = term.operands[-1]
            known = last.value if isinstance(last, terms.Constant) and is_known(last.value) else None
            return elementwise.apply(term.op, operands, last.dtype, term.dtype, known)
        if isinstance(term, terms.Constant):
            return conversions.constant(self.code, term.value, term.dtype)
        stride = term.access.strides[lanes.dim]
        if isinstance(term, terms.Iota):
            first = as_value(self.code, plus(self._position(term.access.strides), term.access.offset))
            return vector_memory.ramp(first, stride, conversions.stored_element(term.dtype), lanes.used, lanes.width)
        assert isinstance(term, terms.Read)
        if isinstance(term, terms.Lookup):
            found = self._look_up(term, self.address(term.buffer, term.access), stride, lanes)
            return conversions.from_stored(found, term.dtype)
        return self.load(term.buffer, term.access, lanes.width)

    def _look_up(self, term: terms.Lookup, base: Value, stride: int, lanes: Lanes) -> Value:
        """An index out of range reads index 0 instead, and gives 0."""
        code, element, (indices,) = self.code, conversions.stored_element(term.dtype), term.operands

        def checked() -> tuple[Value, Value]:
            index = conversions.cast(self._value(indices), indices.dtype, INT64)
            inside = index.compare("ult", term.limit)
            return inside, inside.select(index, 0) * term.stride

        inside, shift = self._once((term, "index"), indices.dims, checked)

        def load() -> list[Value]:
            if shift.lanes == 1:
                return [vector_memory.load(code.offset(base, shift, element), element, stride, lanes.used, lanes.width)]
            held = enumerate(vector_memory.held_positions(lanes.used, lanes.width))
            pointers = (code.offset(base, plus(shift.lane(lane), times(n, stride)), element) for lane, n in held)
            return [code.pack([code.load(pointer, element) for pointer in pointers], lanes.width)]

        if surely_at_least(term.limit, 1):
            return inside.select(load()[0], 0)
        (found,) = code.when(as_value(code, term.limit) > 0, load, [code.constant(0, element, lanes.width)])
        return inside.select(found, 0)
