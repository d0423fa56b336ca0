"""A stage is what a schedule turns into loops: a nest, a routine, or several of them that run tile by tile."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer, Contraction, Operation
from kbuild.compiler.ir.sweeps import Sweep
from kbuild.compiler.ir.terms import Load, Read


@dataclass(frozen=True, eq=False)
class Routine:
    """A product, scan or scatter, which has loops of its own."""

    operation: Operation
    operands: list[Buffer]
    result: Buffer
    epilogue: Nest | None = None  # takes each element of `result`, which then never exists in memory
    right_repeats: bool = False  # in a tile: the right operand may be the one that the last tile had


Part = Nest | Routine


class Overlap(NamedTuple):
    """Tiles for a number of rows that has no good divisor. Neighbours share a few rows, which both compute alike."""

    batches: int
    rows: int  # in each batch
    step: int  # from one tile's first row to the next one's

    @property
    def per_batch(self) -> int:
        return self.rows // self.step

    @property
    def height(self) -> int:
        return self.step + self.rows % self.step

    @property
    def all_rows(self) -> int:
        return self.batches * self.rows


@dataclass(frozen=True, eq=False)
class Tiled:
    """The outermost loops of `body` are cut into `tiles` equal parts. All of the body runs for one part, then the next.

    No tile reads what another writes.
    """

    body: Sequence[Part]
    tiles: int
    local: frozenset[Buffer]  # only the body uses these, so a thread needs room for just one tile of each
    overlap: Overlap | None = None


Stage = Part | Tiled


def body_of(stage: Stage) -> Sequence[Part]:
    return stage.body if isinstance(stage, Tiled) else [stage]


def sweep_of(stage: Stage) -> Sweep | None:
    return stage.operation if isinstance(stage, Routine) and isinstance(stage.operation, Sweep) else None


def nests_of(stage: Stage) -> list[Nest]:
    return [nest for part in body_of(stage) if (nest := part.epilogue if isinstance(part, Routine) else part)]


def reads_of(stage: Stage) -> Iterator[tuple[Buffer, Access | None]]:
    """The access is None where the order is the routine's own, or depends on the data."""
    for part in body_of(stage):
        product = part.result if isinstance(part, Routine) else None
        if isinstance(part, Routine):
            yield from ((buffer, None) for buffer in part.operands)
        for term in (term for nest in nests_of(part) for term in nest.loads):
            if term.buffer is not product:
                yield term.buffer, term.access if isinstance(term, Load) else None


def writes_of(stage: Stage) -> list[Buffer]:
    plain = [part.result for part in body_of(stage) if isinstance(part, Routine) and not part.epilogue]
    return plain + [store.buffer for nest in nests_of(stage) for store in nest.stores]


def buffers_of(stage: Stage) -> set[Buffer]:
    return {*writes_of(stage), *(buffer for buffer, _ in reads_of(stage))}


def points_of(stage: Stage) -> int:
    """How often its innermost loops go round, if they take one element at a time."""
    if isinstance(stage, Tiled):
        return sum(map(points_of, stage.body))
    if isinstance(stage, Nest):
        return stage.size
    return stage.result.size * (stage.operation.a_depth.size if isinstance(stage.operation, Contraction) else 1)


def writes_in_place(stage: Stage) -> bool:
    return isinstance(stage, Nest) and stage.in_place


def signature(stage: Stage) -> Hashable:
    """Equal for stages that do the same to different buffers."""
    numbers: dict[object, int] = {}
    tiles, local = ((stage.tiles, stage.overlap), stage.local) if isinstance(stage, Tiled) else (0, frozenset())
    early = {buffer for buffer in writes_of(stage) if buffer.is_scratch}  # other stores must wait for every load

    def of_buffer(x: Buffer) -> Hashable:
        return (numbers.setdefault(x, len(numbers)), x.dtype.name, x.size, x in early, x in local)

    def of_nest(nest: Nest) -> Hashable:
        place = {term: position for position, term in enumerate(nest.terms)}
        terms = tuple(
            (t.key, t.dtype.name, t.access, isinstance(t, Read) and of_buffer(t.buffer), *map(place.get, t.operands))
            for t in nest.terms
        )
        stores = tuple((place[x.term], of_buffer(x.buffer), x.access, x.reduction) for x in nest.stores)
        return tuple(nest.extents), nest.in_place, terms, stores

    def of_part(x: Part) -> Hashable:
        own = (x.operation, x.right_repeats, *map(of_buffer, (*x.operands, x.result))) if isinstance(x, Routine) else ()
        return own, tuple(map(of_nest, nests_of(x)))

    return tiles, tuple(map(of_part, body_of(stage)))
