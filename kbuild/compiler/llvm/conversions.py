"""How each type is held in memory and in registers, and conversions between them.

A boolean is a byte in memory and one bit in a register. A 16-bit float is its bits in both: `widen` makes it a float.
"""

import struct
from collections.abc import Iterable

from kbuild.compiler.ir.weights import is_short_float
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.description.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, UINT64, DType, Number


def stored_element(dtype: DType) -> str:
    if dtype.kind == "f" and dtype.size > 2:
        return "float" if dtype.size == 4 else "double"
    return f"i{8 * dtype.size}"


def held_element(dtype: DType) -> str:
    return "i1" if dtype == BOOL else stored_element(dtype)


def held_number(value: Number, dtype: DType) -> Number:
    if dtype == FLOAT16:
        return int.from_bytes(struct.pack("<e", value), "little")
    if dtype == BFLOAT16:
        return int.from_bytes(struct.pack("<f", value)[2:], "little")
    return value


def constant(code: Code, value: Number, dtype: DType, lanes: int = 1) -> Value:
    return code.constant(held_number(value, dtype), held_element(dtype), lanes)


def table(code: Code, values: Iterable[Number], dtype: DType) -> Value:
    return code.table([held_number(value, dtype) for value in values], stored_element(dtype))


def from_stored(x: Value, dtype: DType) -> Value:
    return x.compare("ne", 0) if dtype == BOOL else x


def to_stored(x: Value) -> Value:
    return x.convert("zext", "i8") if x.element == "i1" else x


def widen(x: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (x.convert("zext", "i32") << 16).convert("bitcast", "float")
    if dtype != FLOAT16:
        return x
    if x.code.target.converts_float16:
        return x.convert("bitcast", "half").convert("fpext", "float")
    bits = x.convert("zext", "i32")
    magnitude = (bits & 0x7FFF) << 13
    # Scaling moves the exponent to float's bias, and normalises subnormal numbers on the way.
    finite = (magnitude.convert("bitcast", "float") * 2.0**112).convert("bitcast", "i32")
    unsigned = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, finite)
    return (unsigned | (bits & 0x8000) << 16).convert("bitcast", "float")


def narrow(x: Value, dtype: DType) -> Value:
    """Undoes `widen`, rounding to nearest even."""
    if not is_short_float(dtype):
        return x
    if dtype == FLOAT16 and x.code.target.converts_float16:
        # Without the fence LLVM may narrow an earlier float64 in one step, which only a library does.
        return x.intrinsic("arithmetic.fence").convert("fptrunc", "half").convert("bitcast", "i16")
    bits, is_nan = x.convert("bitcast", "i32"), x.compare("uno", x)
    if dtype == BFLOAT16:
        return is_nan.select(0x7FC0, _shift_rounding(bits, 16)).convert("trunc", "i16")
    size = x.intrinsic("fabs")
    normal = _shift_rounding(size.convert("bitcast", "i32") - (112 << 23), 13)
    subnormal = (size + 0.5).convert("bitcast", "i32") - 0x3F000000  # an ulp of 0.5 is float16's least step
    unsigned = is_nan.select(0x7E00, (size < 2.0**-14).select(subnormal, normal.intrinsic("smin", 0x7C00)))
    return (unsigned | bits >> 16 & 0x8000).convert("trunc", "i16")


def _shift_rounding(bits: Value, count: int) -> Value:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)).binary("lshr", count)


def cast(x: Value, source: DType, target: DType) -> Value:
    if is_short_float(target):
        return narrow(cast(x, source, FLOAT32), target)
    if is_short_float(source):
        x, source = widen(x, source), FLOAT32
    element = held_element(target)
    if target == BOOL:
        return x.compare("une" if x.is_float else "ne", 0)
    if source.kind == "f":
        return (
            x.convert("fpext" if target == FLOAT64 else "fptrunc", element) if target.kind == "f" else _cut(x, target)
        )
    if target.kind == "f":
        if source == BOOL:
            return x.select(constant(x.code, 1, target, x.lanes), 0)
        return x.convert("sitofp" if source.kind == "i" else "uitofp", element)
    return x.convert("trunc" if target.size < source.size else "sext" if source.kind == "i" else "zext", element)


def _cut(x: Value, target: DType) -> Value:
    """A float to an integer, with the results that x86 gives unfused MindSpore when it does not fit."""
    if target == UINT64:
        high = x >= 2.0**63
        low = _cut_signed(high.select(x - 2.0**63, x), 64)
        return high.select(low ^ -(2**63), low)
    return _cut_signed(x, 64 if target.size == 8 or target == UINT32 else 32).convert("trunc", held_element(target))


def _cut_signed(x: Value, bits: int) -> Value:
    fits = x.intrinsic("fabs") < 2.0 ** (bits - 1)
    return fits.select(x.convert("fptosi", f"i{bits}"), -(2 ** (bits - 1)))
