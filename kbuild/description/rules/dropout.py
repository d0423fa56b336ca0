"""Dropout that draws what MindSpore's CPU op draws on one thread.

Its generator is C++'s `minstd_rand0`. Draw number n is `state * 16807^n mod (2^31 - 1)`, so each element can work out
its own from two short tables of powers.
"""

import functools
import itertools
import math

from kbuild.description.builder import Builder
from kbuild.description.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, convert
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Shape, Tensor
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.state import assign, stands_for_operand
from kbuild.description.sizes import hint, is_known

_MODULUS, _MULTIPLIER = 2**31 - 1, 16807
_LONGEST_TABLE = 1 << 17
_RADIX, _PLACES = 512, 4  # a power whose exponent is unknown is looked up digit by digit


def _times(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """Modulo 2^31 - 1, where the high bits of a product just add to the low ones."""
    product = b.apply("Mul", b.cast(left, UINT64), b.cast(right, UINT64))
    low, high = b.apply("And", b.cast(product, UINT32), _MODULUS), b.cast(b.apply("Div", product, 2**31), UINT32)
    total = b.apply("Add", low, high)
    return b.apply("Minimum", total, b.apply("Sub", total, _MODULUS))


def _powers(b: Builder, first: int, step: int, shape: Shape) -> Tensor:
    """The multiplier to the power of `first + step * n`, for each element's number n."""
    if not is_known(first, step, *shape):
        numbers = b.reshape(b.iota((math.prod(shape),), 0, INT64), shape)
        exponents = b.apply("Add", b.apply("Mul", numbers, step), first)
        digits = (b.apply("And", b.apply("Div", exponents, _RADIX**place), _RADIX - 1) for place in range(_PLACES))
        tables = (_powers(b, 0, _RADIX**place, (_RADIX,)) for place in range(_PLACES))
        return functools.reduce(functools.partial(_times, b), (b.gather(*pair, 0) for pair in zip(tables, digits)))
    start, factor = (pow(_MULTIPLIER, exponent, _MODULUS) for exponent in (first, step))
    powers = itertools.accumulate(range(math.prod(shape) - 1), lambda x, _: x * factor % _MODULUS, initial=start)
    return b.constant(list(powers), UINT32, shape)


@rule("DropoutWithState", reads="keep_prob", ignores="side_effect_hidden")
def _dropout(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Its second operand is the generator's state, which it moves on. It gives the result, the mask and that state."""
    b, (x, state), keep = call.b, call.tensors(2), convert(call.number("keep_prob"), FLOAT32)
    if not 0 < keep <= 1 or state.size != 1:
        raise InvalidOpError("needs a 'keep_prob' above 0 and at most 1, and a state of one element")
    likely = tuple(map(hint, x.shape))
    axis = min(range(len(likely)), key=lambda axis: math.prod(likely[:axis]) + math.prod(likely[axis:]))
    rows, columns = (*x.shape[:axis], *(1,) * (len(x.shape) - axis)), x.shape[axis:]
    if x.dtype not in (FLOAT32, FLOAT64) or not x.size or hint(math.prod(rows) + math.prod(columns)) > _LONGEST_TABLE:
        raise UnsupportedOpError("is defined only on float32 and float64, with no axis that is empty or very long")
    state = b.cast(state, UINT32)
    draws = _times(b, _times(b, state, _powers(b, 0, math.prod(columns), rows)), _powers(b, 1, 1, columns))
    uniform = b.cast(b.apply("Sub", b.cast(draws, INT32), 1), FLOAT32)  # times 2^31, which it may round up to
    mask = b.cast(b.apply("Less", uniform, keep * 2**31 if keep < 1 else math.inf), x.dtype)
    stands_for_operand(call, 2, 1)
    later = assign(call, 1, b.cast(_times(b, state, _powers(b, x.size, 1, (1,))), INT64))
    return b.apply("Mul", b.apply("Mul", mask, x), convert(1 / keep, FLOAT32)), mask, later
