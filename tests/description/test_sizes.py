"""Arithmetic on unknown sizes agrees with that on their values."""

import operator
import random

import pytest

from kbuild.description import sizes
from kbuild.description.sizes import UnknownSizeError, substituted, unknown_extent

N, M = unknown_extent(0, 0, 1, 100), unknown_extent(0, 1, 0, 100)
OPERATIONS = {
    operator.add: operator.add,
    operator.mul: operator.mul,
    (lambda a, b: a // (b + 1)): lambda a, b: a // (b + 1),
    (lambda a, b: -(-a // (b + 1))): lambda a, b: -(-a // (b + 1)),
    sizes.smaller: min,
    sizes.larger: max,
    sizes.differs: operator.ne,
}


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_have_the_values_of_their_arithmetic(seed):
    chance = random.Random(seed)
    for _ in range(100):
        n, m = chance.randint(1, 40), chance.randint(0, 40)
        values = {sizes.only_atom(N, "extent"): n, sizes.only_atom(M, "extent"): m}
        pool = [(N, n), (M, m), *((k, k) for k in (0, 1, 3, 8))]
        for _ in range(5):
            (a, x), (b, y), (on_sizes, on_ints) = *chance.choices(pool, k=2), chance.choice(list(OPERATIONS.items()))
            pool.append((on_sizes(a, b), on_ints(x, y)))
            assert substituted(pool[-1][0], values) == pool[-1][1], pool[-1]
            assert x >= y or not sizes.surely_at_least(a, b), (a, b)
            if b != 0:
                whole, rest = sizes.split(a, b)
                assert whole * b + rest == a


def test_unknowns_that_cancel_leave_an_int():
    assert type(6 * N * M // (M * N * 2)) is int and 6 * N * M // (M * N * 2) == 3
    assert (64 * N) % 16 == 0 and N + M - N == M and sizes.common_divisor(6 * N * M, 4 * N) == 2 * N


@pytest.mark.parametrize("use", [range, float, lambda n: n < 5, lambda n: n > M, lambda n: n / 2, lambda n: [0] * n])
def test_what_needs_the_value_raises(use):
    with pytest.raises(UnknownSizeError):
        use(N)


def test_a_comparison_that_holds_in_every_call_is_answered():
    assert 4 * N >= 4 and N * M + N > M and not N < 1
