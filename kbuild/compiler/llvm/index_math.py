"""Loop counters and offsets, which are folded here when they are known."""

from collections.abc import Callable, Sequence

from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.description.sizes import smaller

Index = Value | int  # an i64


def as_value(code: Code, index: Index) -> Value:
    return index if isinstance(index, Value) else code.constant(index, "i64")


def plus(left: Index, right: Index) -> Index:
    return right if left == 0 else left if right == 0 else left + right


def times(index: Index, factor: Index) -> Index:
    return index if factor == 1 else 0 if factor == 0 else index * factor


def least(left: Index, right: Index) -> Index:
    if isinstance(left, Value):
        return left.intrinsic("smin", right)
    return right.intrinsic("smin", left) if isinstance(right, Value) else smaller(left, right)


def quotient(number: Value, divisor: Index) -> Value:
    """Of numbers that are not negative. Some x86 cores take a hundred cycles to divide 64 bits by a variable."""
    if isinstance(divisor, int) or number.code.target.arch != "x86_64":
        return number.binary("udiv", divisor)
    wide = number.like(divisor)
    short = number.convert("trunc", "i32").binary("udiv", wide.convert("trunc", "i32").intrinsic("umax", 1))
    is_long = (number | wide).compare("ugt", 2**32 - 1)
    return number.code.when(is_long, lambda: [number.binary("udiv", wide)], [short.convert("zext", "i64")])[0]


def digits(index: Index, radices: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position."""
    found: list[Index] = []
    for radix in reversed(radices[1:]):
        if radix == 1:
            found.append(0)
        else:
            outer = quotient(index, radix) if isinstance(index, Value) else index // radix
            found.append(index - outer * radix)
            index = outer
    return [index, *reversed(found)] if radices else []


def locate(index: Index, layout: Layout) -> Index:
    offset: Index = layout.offset
    for digit, (_, stride) in zip(digits(index, [extent for extent, _ in layout.axes]), layout.axes):
        offset = plus(offset, times(digit, stride))
    return offset


def count(
    code: Code,
    start: Index,
    stop: Index,
    step: int,
    body: Callable[[Index, list[Value]], Sequence[Value] | None],
    carried: Sequence[Value] = (),
) -> list[Value]:
    """Runs `body` over a range that is not empty, handing on the values that it returns."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        return list(body(start, list(carried)) or ())

    def iteration(values: list[Value]) -> tuple[list[Value], Value]:
        following = body(values[0], values[1:]) or ()
        index = values[0].binary("add nsw", step)
        return [index, *following], index < stop

    return code.repeat([as_value(code, start), *carried], iteration)[1:]


def count_if_any(
    code: Code,
    start: Index,
    stop: Index,
    step: int,
    body: Callable[[Index, list[Value]], Sequence[Value] | None],
    carried: Sequence[Value] = (),
) -> list[Value]:
    """As `count`, over a range that may be empty."""
    if isinstance(start, int) and isinstance(stop, int):
        return count(code, start, stop, step, body, carried) if start < stop else list(carried)
    return code.when(as_value(code, start) < stop, lambda: count(code, start, stop, step, body, carried), carried)


def power_of_two_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()
