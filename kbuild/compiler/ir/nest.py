"""A loop nest: stores and reductions over one space, with every view folded into the address of a load."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.ir import nodes
from kbuild.compiler.ir.layout import Access, Layout, SplitNeededError, dense_strides
from kbuild.compiler.ir.nodes import Buffer, Node
from kbuild.compiler.ir.terms import Apply, Constant, Iota, Load, Lookup, Read, Term
from kbuild.compiler.ir.weights import computed_size, weight_of
from kbuild.description.dtypes import BOOL
from kbuild.description.sizes import hint, is_known, surely_at_least


class Sink(NamedTuple):
    """A node's elements on their way into a buffer."""

    node: Node
    buffer: Buffer
    layout: Layout
    reduction: str = ""
    in_place: bool = False


class Store(NamedTuple):
    term: Term
    buffer: Buffer
    access: Access
    reduction: str = ""


class Nest:
    """All of its reductions are over the same dimensions."""

    def __init__(self, extents: Sequence[int], terms: list[Term], stores: list[Store], in_place: bool = False) -> None:
        self.extents = extents
        self.terms = terms
        self.stores = stores
        self.in_place = in_place  # then no point may be computed twice
        self.size = math.prod(extents)
        self.loads = [term for term in terms if isinstance(term, Read)]
        self.reductions = [store for store in stores if store.reduction]
        into = self.reductions[0].access.strides if self.reductions else [1] * len(extents)
        self.kept = [dim for dim, stride in enumerate(into) if stride]
        self.reduced = [dim for dim, stride in enumerate(into) if not stride]

    @property
    def buffers(self) -> list[Buffer]:
        return [term.buffer for term in self.loads] + [store.buffer for store in self.stores]

    @property
    def may_be_empty(self) -> bool:
        """Such a nest serves only the unusual calls of a kernel of unknown sizes, so its code is kept short."""
        return not surely_at_least(self.size, 1)

    @functools.cached_property
    def likely(self) -> "Nest":
        """The same with a guess in the place of each unknown size, for a schedule to judge speed by."""
        if is_known(self.size, *(stride for term in self.loads for stride in term.access.strides)):
            return self
        return self.moved([hint(extent) for extent in self.extents], lambda buffer, access: (buffer, access.likely))

    def weight(self, dim: int) -> int:
        """Roughly, the instructions for one vector along `dim`."""
        varying = (term for term in self.terms if term.dims >> dim & 1)
        return len(self.stores) + sum(weight_of(t.op, t.dtype) if isinstance(t, Apply) else 1 for t in varying)

    @property
    def element_size(self) -> int:
        """Of the widest type that it computes in. Booleans are as wide as what they meet."""
        return max((computed_size(term.dtype) for term in self.terms if term.dtype != BOOL), default=1)

    def moved(self, extents: Sequence[int], move: Callable[[Buffer, Access], tuple[Buffer, Access]]) -> "Nest":
        """The same body over other loops. `move` gives each buffer and access their replacements."""
        terms: dict[Term, Term] = {}
        for term in self.terms:
            operands = [terms[x] for x in term.operands]
            if isinstance(term, Read):
                terms[term] = term.moved(*move(term.buffer, term.access), operands)
            elif isinstance(term, Iota):  # it counts the elements of a buffer that is never made
                terms[term] = Iota(term.dtype, (), move(Buffer(term.dtype, self.size), term.access)[1])
            else:
                terms[term] = Apply(term.dtype, operands, term.op) if isinstance(term, Apply) else term
        stores = [Store(terms[x.term], *move(x.buffer, x.access), x.reduction) for x in self.stores]
        return Nest(extents, list(terms.values()), stores, self.in_place)


class NotAffineError(Exception):
    """These nodes cannot be addressed from the nest's loops. They need loops of their own."""

    def __init__(self, culprits: list[Node]) -> None:
        self.culprits = culprits


def build_nest(sinks: Sequence[Sink], buffer_of: Callable[[Node], Buffer | None]) -> Nest:
    """Starts from one flat loop, and splits it only as far as the addresses need.

    `buffer_of` says where a node has already been stored, if anywhere.
    """
    extents = [sinks[0].node.size]
    while True:
        try:
            return _Builder(extents, buffer_of).nest(sinks)
        except SplitNeededError as split:
            extents[split.dim : split.dim + 1] = extents[split.dim] // split.inner, split.inner


class _Builder:
    def __init__(self, extents: list[int], buffer_of: Callable[[Node], Buffer | None]) -> None:
        self._extents = extents
        self._buffer_of = buffer_of
        self._known: dict[tuple[Node, Access], Term] = {}
        self._terms: list[Term] = []
        self._culprits: list[Node] = []

    def nest(self, sinks: Sequence[Sink]) -> Nest:
        in_order = Access(0, tuple(dense_strides(self._extents)))
        accesses = [self._follow(sink.node, sink.layout, in_order) for sink in sinks]
        stores = [
            Store(self._term(sink.node, in_order), sink.buffer, access, sink.reduction)
            for sink, access in zip(sinks, accesses)
        ]
        if self._culprits:
            raise NotAffineError(self._culprits)
        return Nest(self._extents, self._terms, stores, any(sink.in_place for sink in sinks))

    def _follow(self, node: Node, layout: Layout, access: Access) -> Access:
        followed = layout.follow(access, self._extents)
        if followed is None:
            self._culprits.append(node)
        return followed or Access(0, (0,) * len(self._extents))

    def _term(self, node: Node, access: Access) -> Term:
        if node.size == 1:
            access = Access(0, (0,) * len(self._extents))
        term = self._known.get((node, access))
        if term is not None:
            return term
        buffer = self._buffer_of(node)
        if buffer:
            term = Load(buffer, access)
        elif isinstance(node, nodes.View):
            term = self._known[node, access] = self._term(node.operands[0], self._follow(node, node.layout, access))
            return term
        elif isinstance(node, nodes.Lookup):
            indices, table = self._term(node.operands[0], access), self._buffer_of(node.operands[1])
            assert table
            term = Lookup(table, self._follow(node, node.base, access), [indices], node.stride, node.limit)
        elif isinstance(node, nodes.Apply):
            operands = []
            for operand in node.operands:  # a comprehension would double the depth of the recursion
                operands.append(self._term(operand, access))
            term = Apply(node.dtype, operands, node.op)
        else:
            term = (
                Constant(node.dtype, node.value) if isinstance(node, nodes.Constant) else Iota(node.dtype, (), access)
            )
        self._known[node, access] = term
        self._terms.append(term)
        return term
