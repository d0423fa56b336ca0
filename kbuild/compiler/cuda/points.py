"""Emits the body of a nest at one point of one thread, or at a few that are next to one another."""

import functools
from collections.abc import Mapping, Sequence

from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.terms import Term
from kbuild.compiler.llvm import conversions, elementwise, vector_memory
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import Index, plus, times
from kbuild.description.dtypes import INT64
from kbuild.description.sizes import is_known

_WIDEST_ACCESS = 16
_MOST_WEIGHT = 480  # of all the lanes; a heavier body is bound by arithmetic, and would only need more registers
_FEW_POINTS = 1 << 14  # too few to fill a GPU, even with one for each thread


def lanes_for(nest: Nest) -> int:
    """How many points along the last dimension a thread takes, so that it moves up to 128 bits at a time."""
    if nest.size < _FEW_POINTS or any(isinstance(term, terms.Lookup) for term in nest.terms):
        return 1
    accesses = [(x.buffer, x.access) for x in nest.loads] + [(x.buffer, x.access) for x in nest.stores]
    moved = [buffer for buffer, access in accesses if access.strides[-1] == 1]
    lanes = min(8, _WIDEST_ACCESS // max((buffer.dtype.size for buffer in moved), default=_WIDEST_ACCESS))
    while lanes > 1 and (nest.extents[-1] % lanes or lanes * nest.weight(len(nest.extents) - 1) > _MOST_WEIGHT):
        lanes //= 2
    return lanes


class Point:
    def __init__(
        self,
        thread: Thread,
        nest: Nest,
        indices: Sequence[Index],
        lanes: int = 1,
        places: Mapping[Buffer, Value] | None = None,
        given: Mapping[Term, Value] | None = None,
    ) -> None:
        """`places` has the address of the one element that it needs of some buffers, and `given` some terms' values."""
        self._thread, self._nest, self._indices, self._lanes, self._places = thread, nest, indices, lanes, places or {}
        self._positions: dict[tuple[int, ...], Index] = {}
        self._values = dict(given or {})

    def values(self) -> list[Value]:
        """What each store takes."""
        for term in self._nest.terms:
            if term not in self._values:
                self._values[term] = self._compute(term)
        return [self._vector(store.term) for store in self._nest.stores]

    def run(self) -> list[Value]:
        """Does the stores, after every load. Gives the value for each reduction."""
        self.values()
        for store in self._nest.stores:
            if not store.reduction:
                self.store(store, self._vector(store.term))
        return [self._vector(store.term) for store in self._nest.reductions]

    def _vector(self, term: Term) -> Value:
        if isinstance(term, terms.Constant):
            return conversions.constant(self._thread.code, term.value, term.dtype, self._lanes)
        return self._values[term].splat(self._lanes)

    def position(self, access: Access) -> Index:
        if access.strides not in self._positions:
            self._positions[access.strides] = functools.reduce(plus, map(times, self._indices, access.strides))
        return plus(self._positions[access.strides], access.offset)

    def _address(self, buffer: Buffer, access: Access, lane: int = 0) -> Value:
        place = self._places.get(buffer)
        return place or self._thread.address(buffer, plus(self.position(access), lane * access.strides[-1]))

    def _is_one_access(self, buffer: Buffer, access: Access) -> bool:
        *outer, last = access.strides
        is_aligned = buffer.values is None and not any(step % self._lanes for step in (access.offset, *outer))
        return last == 1 and is_aligned and buffer not in self._places

    def store(self, store: Store, x: Value) -> None:
        if store.buffer in self._thread.checks:
            self._thread.only_if(x.any(), self._thread.code.trap)
            return
        x = conversions.to_stored(x)
        if x.lanes == 1 or self._is_one_access(store.buffer, store.access):
            self._thread.store(self._address(store.buffer, store.access), x)
        else:
            for lane in range(x.lanes):
                self._thread.store(self._address(store.buffer, store.access, lane), x.lane(lane))

    def load(self, buffer: Buffer, access: Access, lanes: int = 1) -> Value:
        thread, element = self._thread, conversions.stored_element(buffer.dtype)
        if lanes == 1 or self._is_one_access(buffer, access):
            x = thread.load(self._address(buffer, access), element, lanes)
        else:
            x = thread.code.pack([thread.load(self._address(buffer, access, n), element) for n in range(lanes)], lanes)
        return conversions.from_stored(x, buffer.dtype)

    def _compute(self, term: Term) -> Value:
        thread, lanes = self._thread, self._lanes if term.dims >> len(self._nest.extents) - 1 & 1 else 1
        if isinstance(term, terms.Constant):
            return conversions.constant(thread.code, term.value, term.dtype)
        if isinstance(term, terms.Apply):
            operands, last = (
                [self._vector(x) if lanes > 1 else self._values[x] for x in term.operands],
                term.operands[-1],
            )
            known = last.value if isinstance(last, terms.Constant) and is_known(last.value) else None
            return elementwise.apply(term.op, operands, last.dtype, term.dtype, known)
        element = conversions.stored_element(term.dtype)
        if isinstance(term, terms.Iota):
            first = thread.index(self.position(term.access)).convert("sext", "i64")
            return vector_memory.ramp(first, term.access.strides[-1], element, lanes, lanes)
        assert isinstance(term, terms.Read)
        if not isinstance(term, terms.Lookup):
            return self.load(term.buffer, term.access, lanes)
        index = conversions.cast(self._values[term.operands[0]], term.operands[0].dtype, INT64)
        inside, base = index.compare("ult", term.limit), self._address(term.buffer, term.access)
        found = thread.load(thread.code.offset(base, inside.select(index, 0) * term.stride, element), element)
        return conversions.from_stored(inside.select(found, 0), term.dtype)
