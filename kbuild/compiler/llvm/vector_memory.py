"""Moves vectors to and from memory.

A run of `count` elements that is shorter than its vector lies in it as two halves that overlap. So nothing past the
run is touched, and every lane holds a real element. If the count is known only at run time, the run lies in the first
lanes, and the others are masked.
"""

from collections.abc import Sequence

from kbuild.compiler.llvm.builder import Value, bits_of
from kbuild.compiler.llvm.index_math import Index, least, times
from kbuild.description.sizes import Size, is_known, only_atom

LANE_BYTES = 16  # shuffles are cheap only within this much of a register
_NEAR = 4  # up to this stride, one wide load and a shuffle beat a load for each lane
_PAGE, _APART = 4096, 512


def positions(count: int, lanes: int) -> list[int]:
    """The element that each lane holds. `count` is more than half of `lanes`."""
    return [lane if 2 * lane < lanes else lane + count - lanes for lane in range(lanes)]


def held_positions(count: Index, lanes: int) -> Sequence[Index]:
    """As `positions`. With a count that is known only at run time, the lanes past the run hold its last element."""
    return (
        [least(lane, last) for last in [count - 1] for lane in range(lanes)]
        if isinstance(count, Value)
        else positions(count, lanes)
    )


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask. `count` may be negative, or over `lanes`, within 32 bits."""
    return count.code.vector(range(lanes), "i32") < count.convert("trunc", "i32").splat(lanes)


def first_holders(count: int, lanes: int) -> list[bool]:
    """Whether each lane is the first that holds its element."""
    return [2 * lane < lanes or 2 * position >= lanes for lane, position in enumerate(positions(count, lanes))]


def extend(x: Value, lanes: int, filler: float) -> Value:
    if lanes == x.lanes:
        return x
    if x.lanes == 1:
        return x.code.emit(f"insertelement {x.code.constant(filler, x.element, lanes)}, {x}, i32 0", x.element, lanes)
    return x.shuffle([min(lane, x.lanes) for lane in range(lanes)], x.like(filler))


def ramp(first: Value, step: int, element: str, count: Index, lanes: int) -> Value:
    held = range(lanes) if isinstance(count, Value) else positions(count, lanes)
    if isinstance(step, Size):
        steps = first.code.vector(held, element) * step
    else:
        steps = first.code.vector([position * step for position in held], element)
    return first.convert("trunc", element).splat(lanes) + steps


def load(pointer: Value, element: str, stride: int, count: Index, lanes: int) -> Value:
    code, half = pointer.code, lanes // 2
    if lanes == 1 or (stride == 1 and count == lanes):
        return code.load(pointer, element, lanes)
    if only_atom(stride, "differs"):  # 0 if the call broadcasts this operand, and else 1
        moves, first_only = code.constant(stride, "i64").equals(1), code.load(pointer, element).splat(lanes)
        return code.when(moves, lambda: [load(pointer, element, 1, count, lanes)], [first_only])[0]
    if isinstance(count, Value) and stride == 1:
        return _load_first(pointer, element, count, lanes)
    if isinstance(count, Value) or not is_known(stride) or abs(stride) > _NEAR:
        places = (code.offset(pointer, times(position, stride), element) for position in held_positions(count, lanes))
        return code.pack([code.load(place, element) for place in places], lanes)
    if stride == 1:
        low, high = (code.load(code.offset(pointer, start, element), element, half) for start in (0, count - half))
        return low.shuffle(range(lanes), high)
    first, length = min(0, (count - 1) * stride), (count - 1) * abs(stride) + 1
    wide = 1 << (length - 1).bit_length()
    span, held = load(code.offset(pointer, first, element), element, 1, length, wide), positions(length, wide)
    return span.shuffle([held.index(position * stride - first) for position in positions(count, lanes)])


def _load_first(pointer: Value, element: str, count: Value, lanes: int) -> Value:
    code, zeros = pointer.code, pointer.code.constant(0, element, lanes)

    def masked() -> list[Value]:
        operands = [pointer, code.constant(1, "i32"), first_lanes(count, lanes), zeros]
        return [code.call(f"llvm.masked.load.{zeros.mangled}.p0", operands, element, lanes)]

    if code.target.has_fast_masks:
        return masked()[0]
    whole = code.when(count >= lanes, lambda: [code.load(pointer, element, lanes)], [zeros])
    return code.when(count < lanes, masked, whole)[0]


def _store_first(pointer: Value, x: Value, count: Value) -> None:
    code = pointer.code

    def masked() -> None:
        code.call(
            f"llvm.masked.store.{x.mangled}.p0",
            [x, pointer, code.constant(1, "i32"), first_lanes(count, x.lanes)],
            "void",
        )

    if code.target.has_fast_masks:
        masked()
    else:
        code.only_if(count < x.lanes, masked, lambda: store(pointer, x, 1, x.lanes))


def load_turned(corner: Value, element: str, stride: int, width: int) -> list[Value]:
    """Of `width` rows that lie `stride` apart, the first `LANE_BYTES` of columns, each in a vector.

    Each register gets pieces of rows side by side, and rounds of interleaving turn every square over.
    """
    code, side = corner.code, 8 * LANE_BYTES // bits_of(element)
    registers = []
    for first in range(side):
        pieces = [code.load(code.offset(corner, n * stride, element), element, side) for n in range(first, width, side)]
        while len(pieces) > 1:
            pieces = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(pieces[::2], pieces[1::2])]
        registers.append(pieces[0])
    half = side // 2
    masks = [
        [square + start + lane // 2 + lane % 2 * width for square in range(0, width, side) for lane in range(side)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        registers = [a.shuffle(mask, b) for a, b in zip(registers[:half], registers[half:]) for mask in masks]
    return registers


def prefetch(pointer: Value) -> None:
    """Into the second level of the cache. The address need not be valid."""
    code = pointer.code
    code.call("llvm.prefetch.p0", [pointer, *(code.constant(number, "i32") for number in (0, 2, 1))], "void")


def store(pointer: Value, x: Value, stride: int, count: Index) -> None:
    code, half = pointer.code, x.lanes // 2
    if isinstance(count, Value) and stride == 1:
        _store_first(pointer, x, count)
    elif isinstance(count, Value):  # backwards, so that the last element's own lane is written after the masked ones
        for lane, place in reversed(list(enumerate(held_positions(count, x.lanes)))):
            code.store(code.offset(pointer, times(place, stride), x.element), x.lane(lane))
    elif stride == 1 and count == x.lanes:
        # A core merges stores only if they come in order, and LLVM keeps the order only of volatile ones.
        each = min(x.lanes, 8 * code.target.vector_bytes // bits_of(x.element))
        for start in range(0, x.lanes, each):
            piece = x if each == x.lanes else x.shuffle(range(start, start + each))
            code.lines.append(f"store volatile {piece}, {code.offset(pointer, start, x.element)}, align 1")
    elif stride == 1:
        code.store(pointer, x.shuffle(range(half)))
        code.store(code.offset(pointer, count - half, x.element), x.shuffle(range(half, x.lanes)))
    else:
        for position, lane in {position: lane for lane, position in enumerate(positions(count, x.lanes))}.items():
            code.store(code.offset(pointer, position * stride, x.element), x.lane(lane))


def stream(pointer: Value, x: Value, others: Sequence[Value], is_wanted: int = 1) -> None:
    """Stores past the cache where the address allows it. `others` are where the same loop has just done so."""
    code, address = pointer.code, pointer.convert("ptrtoint", "i64")
    allowed = (address & 15).equals(16 * (1 - is_wanted))
    for other in others:
        # Two such streams at about the same place in their pages take up to ten times as long on AMD's cores.
        distance = address - other.convert("ptrtoint", "i64")
        allowed &= (distance - _APART & _PAGE - 1) <= _PAGE - 2 * _APART
    code.only_if(
        allowed,
        lambda: code.lines.append(f"store {x}, {pointer}, align 16, !nontemporal !{{i32 1}}"),
        lambda: code.store(pointer, x),
    )
