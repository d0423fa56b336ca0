"""Moves vectors to and from memory. Only the first `count` lanes exist there, and nothing past them is touched."""

from kbuild.backends.native.ir import Value

_NEAR = 4  # up to this stride, one wide load and a shuffle beat a load for each lane


def resize(x: Value, lanes: int, filler: float = 0) -> Value:
    if lanes == x.lanes:
        return x
    if lanes < x.lanes:
        return x.shuffle(range(lanes))
    if x.lanes == 1:
        return x.code.emit(f"insertelement {x.code.constant(filler, x.element, lanes)}, {x}, i32 0", x.element, lanes)
    return x.shuffle([min(lane, x.lanes) for lane in range(lanes)], x.like(filler))


def ramp(first: Value, step: int, element: str, lanes: int) -> Value:
    return first.convert("trunc", element).splat(lanes) + first.code.vector([n * step for n in range(lanes)], element)


def load(pointer: Value, element: str, stride: int, count: int, lanes: int) -> Value:
    code = pointer.code
    if stride == 1 or count == 1:
        return resize(code.load(pointer, element, count), lanes)
    if abs(stride) > _NEAR:
        return code.pack([code.load(code.offset(pointer, n * stride, element), element) for n in range(count)], lanes)
    first = min(0, (count - 1) * stride)
    span = code.load(code.offset(pointer, first, element), element, (count - 1) * abs(stride) + 1)
    return span.shuffle([min(lane, count - 1) * stride - first for lane in range(lanes)])


def store(pointer: Value, x: Value, stride: int, count: int) -> None:
    code = pointer.code
    if stride == 1:
        code.store(pointer, resize(x, count))
    else:
        for lane in range(count):
            code.store(code.offset(pointer, lane * stride, x.element), x.lane(lane))


def stream(pointer: Value, x: Value) -> None:
    """Stores past the cache where the address allows it."""
    code = pointer.code
    aligned = (pointer.convert("ptrtoint", "i64") & 15).equals(0)
    code.only_if(
        aligned,
        lambda: code.lines.append(f"store {x}, {pointer}, align 16, !nontemporal !{{i32 1}}"),
        lambda: code.store(pointer, x),
    )
