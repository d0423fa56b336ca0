"""Hard inputs for the math functions, their true results, and errors in units in the last place."""

import math
from typing import NamedTuple

import mpmath
import numpy as np

from tests.support.math_kernels import arity

_IN_DOUBLES = {"Mod": np.fmod, "Erf": np.vectorize(math.erf), "Erfc": np.vectorize(math.erfc)}
# Where an algorithm changes its formula, or a result overflows, underflows or is zero.
_SEAMS = (
    *(0.5, 0.625, 1, 2, 3, 4, 6, 11, 20, 28, 40, 2.0**-60, 2.0**23, 2.0**60, 1e-8, 10.05, 27.2),
    *(math.sqrt(2), math.sqrt(0.5), math.sqrt(2) - 1, 1 - math.sqrt(0.5), math.pi / 4, math.pi / 2, math.pi),
    *(math.log(2) * n for n in (0.25, 0.5, 1.5, 126, 127.5, 128, 129, 149, 150, 1022, 1023.5, 1024, 1025, 1074, 1075)),
)
# The float and the double that are closest to a multiple of pi/2.
_NEAR_RIGHT_ANGLES = (16367173 * 2.0**72, 6381956970095103 * 2.0**797)


def _with_both_signs(values, dtype):
    values = np.array(values).astype(dtype)
    return np.concatenate([values, -values])


@np.errstate(all="ignore")
def special_inputs(name, dtype):
    info = np.finfo(dtype)
    last_odd = 2.0 ** (info.nmant + 1) - 1
    ends = [0, info.smallest_subnormal, info.tiny - info.smallest_subnormal, info.tiny, info.max, math.inf, math.nan]
    if arity(name) == 2:
        values = _with_both_signs([*ends, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, last_odd, 2.0**70], dtype)
        return [grid.ravel() for grid in np.meshgrid(values, values)]
    values = _with_both_signs([*ends, *_SEAMS, *_NEAR_RIGHT_ANGLES], dtype)
    return [np.concatenate([values, np.nextafter(values, math.inf), np.nextafter(values, -math.inf)])]


@np.errstate(all="ignore")
def random_inputs(name, dtype, count, seed=0):
    """Equal shares of any bit pattern, of everyday sizes, and of numbers near the seams."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)

    def signs():
        return random.choice([-1, 1], count)

    def mixed(*kinds):
        return np.choose(random.integers(len(kinds), size=count), [kind.astype(dtype) for kind in kinds])

    def operand():
        return mixed(
            np.frombuffer(random.bytes(count * info.bits // 8), dtype),
            random.uniform(-1, 1, count),
            random.normal(0, 3, count),
            signs() * 2 ** random.uniform(-30, 30, count),
            random.uniform(-1, 1, count) * random.choice([30, 110, 750], count),
            signs() * random.choice(_SEAMS, count) * (1 + signs() * 2 ** random.uniform(-info.nmant, -2, count)),
            np.rint(2 ** random.uniform(0, 30, count)) * (math.pi / 2),
        )

    x = operand()
    if arity(name) == 1:
        return [x]
    if name == "Pow":  # exponents that reach every finite result
        reaching = random.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, count) / np.log2(abs(x))
        return [x, mixed(operand(), reaching, np.rint(reaching), random.integers(-9, 10, count))]
    return [x, mixed(operand(), x * random.normal(0, 1, count), x / np.rint(2 ** random.uniform(0, 60, count)))]


class Truth(NamedTuple):
    """True results, as `nearest + excess * ulp`."""

    nearest: np.ndarray
    excess: np.ndarray
    ulp: np.ndarray


def _ulp(size):
    return np.spacing(np.minimum(size, np.nextafter(np.finfo(size.dtype).max, 0))).astype(np.float64)


@np.errstate(all="ignore")
def truth(name, operands):
    """The C library's doubles for floats, special values and the exact `Mod`; otherwise mpmath."""
    dtype = operands[0].dtype
    wide = (_IN_DOUBLES.get(name) or getattr(np, name.lower()))(*(x.astype(np.float64) for x in operands))
    nearest = wide.astype(dtype)
    excess = (wide - nearest) / _ulp(abs(nearest))
    if dtype == np.float64 and name != "Mod":
        function = mpmath.power if name == "Pow" else getattr(mpmath, name.lower())
        ordinary = np.all([np.isfinite(x) & (x != 0) for x in (wide, *operands)], axis=0)
        ulp = _ulp(abs(nearest))
        with mpmath.workprec(100):
            for k in np.flatnonzero(ordinary):
                excess[k] = (function(*(mpmath.mpf(float(x[k])) for x in operands)) - float(nearest[k])) / float(ulp[k])
    return Truth(nearest, excess, _ulp(abs(nearest)))


@np.errstate(all="ignore")
def errors(results, true):
    """In ulps. A wrong sign, even of zero, is infinitely wrong; so is any mistake about NaN or infinity."""
    distance = abs((results.astype(np.float64) - true.nearest) / true.ulp - true.excess)
    distance[np.isnan(distance) | (np.signbit(results) != np.signbit(true.nearest))] = math.inf
    distance[np.isinf(results) & (results == true.nearest) | np.isnan(results) & np.isnan(true.nearest)] = 0
    return distance
