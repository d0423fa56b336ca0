"""erf and erfc."""

from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.math.constants import ERF, ERF_TAIL, ERFC, EXP2_ROUGH
from kbuild.compiler.llvm.math.exponential import beyond_linear, exp2_normal, reduce_precisely
from kbuild.compiler.llvm.math.floats import at_most, magnitude, polynomial, with_sign_of
from kbuild.compiler.llvm.math.pairs import divide, exact_product, exact_sum, ordered_sum

_ERFC_VANISHES = {"float": 11, "double": 28}


def erf(x: Value) -> Value:
    size = at_most(magnitude(x), 6)
    near = size.multiply_add(polynomial(size * size, ERF), size)
    far = 1 - exp2_normal(polynomial(size - 1, ERF_TAIL), EXP2_ROUGH)
    return with_sign_of((size < 1).select(near, far), x)


def erfc(x: Value) -> Value:
    size = at_most(magnitude(x), _ERFC_VANISHES[x.element])
    square = exact_product(size, size)
    n, r = reduce_precisely(-square.high, -square.low)
    gaussian = r.high + beyond_linear(r)  # both factors are held less 1, which keeps their roundings small
    factor = polynomial((size / (size + 4)).multiply_add(2, -1), ERFC)
    numerator = ordered_sum(1, gaussian.multiply_add(factor, factor) + gaussian)
    tail = n.scale(divide(numerator, exact_sum(size + size, size.like(1))).rounded())
    return (x < 0).select(2 - tail, tail)
