"""erf and erfc."""

from kbuild.backends.native.ir import Value
from kbuild.backends.native.math.constants import ERF, ERF_TAIL, ERFC, EXP2_SHORT
from kbuild.backends.native.math.exponential import beyond_linear, reduce_precisely
from kbuild.backends.native.math.floats import Exponent, at_most, magnitude, polynomial, with_sign_of
from kbuild.backends.native.math.pairs import divide, exact_product, exact_sum, ordered_sum

_ERFC_VANISHES = {"float": 11, "double": 28}


def _erfc_of_size(size: Value) -> Value:
    size = at_most(size, _ERFC_VANISHES[size.element])
    square = exact_product(size, size)
    n, r = reduce_precisely(-square.high, -square.low)
    gaussian = r.high + beyond_linear(r)  # both factors are held less 1, which keeps their roundings small
    factor = polynomial((size / (size + 4)).multiply_add(2, -1), ERFC)
    numerator = ordered_sum(1, gaussian.multiply_add(factor, factor) + gaussian)
    return n.scale(divide(numerator, exact_sum(size + size, size.like(1))).rounded())


def _float_erfc_roughly(size: Value) -> Value:
    """From 1 on, and only good enough to be taken from 1."""
    exponent = polynomial(size - 1, ERF_TAIL)
    n = Exponent.nearest(exponent)
    return n.scale_normal(polynomial(exponent - n.value, EXP2_SHORT, 1))


def erf(x: Value) -> Value:
    size = at_most(magnitude(x), 4 if x.element == "float" else 6)
    near = size.multiply_add(polynomial(size * size, ERF), size)
    far = 1 - (_float_erfc_roughly(size) if x.element == "float" else _erfc_of_size(size))
    return with_sign_of((size < 1).select(near, far), x)


def erfc(x: Value) -> Value:
    tail = _erfc_of_size(magnitude(x))
    return (x < 0).select(2 - tail, tail)
