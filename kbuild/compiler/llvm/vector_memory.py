"""Moves vectors to and from memory.

A run of `count` elements that is shorter than its vector lies in it as two halves that overlap. So nothing past the
run is touched, and every lane holds a real element.
"""

from collections.abc import Sequence

from kbuild.compiler.llvm.builder import Value, bits_of

LANE_BYTES = 16  # shuffles are cheap only within this much of a register
_NEAR = 4  # up to this stride, one wide load and a shuffle beat a load for each lane
_PAGE, _APART = 4096, 512


def positions(count: int, lanes: int) -> list[int]:
    """The element that each lane holds. `count` is more than half of `lanes`."""
    return [lane if 2 * lane < lanes else lane + count - lanes for lane in range(lanes)]


def first_holders(count: int, lanes: int) -> list[bool]:
    """Whether each lane is the first that holds its element."""
    return [2 * lane < lanes or 2 * position >= lanes for lane, position in enumerate(positions(count, lanes))]


def extend(x: Value, lanes: int, filler: float) -> Value:
    if lanes == x.lanes:
        return x
    if x.lanes == 1:
        return x.code.emit(f"insertelement {x.code.constant(filler, x.element, lanes)}, {x}, i32 0", x.element, lanes)
    return x.shuffle([min(lane, x.lanes) for lane in range(lanes)], x.like(filler))


def ramp(first: Value, step: int, element: str, count: int, lanes: int) -> Value:
    steps = first.code.vector([position * step for position in positions(count, lanes)], element)
    return first.convert("trunc", element).splat(lanes) + steps


def load(pointer: Value, element: str, stride: int, count: int, lanes: int) -> Value:
    code, half = pointer.code, lanes // 2
    if lanes == 1 or (stride == 1 and count == lanes):
        return code.load(pointer, element, lanes)
    if stride == 1:
        low, high = (code.load(code.offset(pointer, start, element), element, half) for start in (0, count - half))
        return low.shuffle(range(lanes), high)
    if abs(stride) > _NEAR:
        places = (code.offset(pointer, position * stride, element) for position in positions(count, lanes))
        return code.pack([code.load(place, element) for place in places], lanes)
    first, length = min(0, (count - 1) * stride), (count - 1) * abs(stride) + 1
    wide = 1 << (length - 1).bit_length()
    span, held = load(code.offset(pointer, first, element), element, 1, length, wide), positions(length, wide)
    return span.shuffle([held.index(position * stride - first) for position in positions(count, lanes)])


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


def store(pointer: Value, x: Value, stride: int, count: int) -> None:
    code, half = pointer.code, x.lanes // 2
    if stride == 1 and count == x.lanes:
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


def stream(pointer: Value, x: Value, others: Sequence[Value]) -> None:
    """Stores past the cache where the address allows it. `others` are where the same loop has just done so."""
    code, address = pointer.code, pointer.convert("ptrtoint", "i64")
    allowed = (address & 15).equals(0)
    for other in others:
        # Two such streams at about the same place in their pages take up to ten times as long on AMD's cores.
        distance = address - other.convert("ptrtoint", "i64")
        allowed &= (distance - _APART & _PAGE - 1) <= _PAGE - 2 * _APART
    code.only_if(
        allowed,
        lambda: code.lines.append(f"store {x}, {pointer}, align 16, !nontemporal !{{i32 1}}"),
        lambda: code.store(pointer, x),
    )
