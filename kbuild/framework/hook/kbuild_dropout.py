"""The state of the generator that MindSpore's Dropout draws from on the CPU, and the seeds that lead to a state.

MindSpore keeps that state where Python cannot reach it. A plan keeps its own, and so does the tracer: one step of a
program may then run by a plan and the next one eagerly, and each goes on where the other stopped.
"""

from __future__ import annotations

import itertools
import os

MODULUS, _MULTIPLIER = 2**31 - 1, 16807  # of C++'s `minstd_rand0`
# MindSpore makes one seed of two by ten rounds of Philox 4x32, under this key.
_WORD, _FACTORS = 1 << 32, (0xD2511F53, 0xCD9E8D57)
_KEYS = [((0x3EC8F720 + n * 0x9E3779B9) % _WORD, (0x02461E29 + n * 0xBB67AE85) % _WORD) for n in range(10)]
_INVERSES = [pow(factor, -1, _WORD) for factor in _FACTORS]


def first_state(first_seed: int, second_seed: int) -> int:
    """Two seeds of 0 ask for a random one."""
    if not (first_seed or second_seed):
        return 1 + int.from_bytes(os.urandom(8), "little") % (MODULUS - 1)
    (b, a), (d, c) = (divmod(seed % _WORD**2, _WORD) for seed in (first_seed, second_seed))
    for key in _KEYS:
        (high0, low0), (high1, low1) = divmod(_FACTORS[0] * a, _WORD), divmod(_FACTORS[1] * c, _WORD)
        a, b, c, d = high1 ^ b ^ key[0], low1, high0 ^ d ^ key[1], low0
    return (b * _WORD + a) % MODULUS or 1


def seeds_for(state: int) -> tuple[int, int]:
    """Two positive int64 seeds whose `first_state` it is. Philox's rounds can be undone."""
    for spare in itertools.count():
        a, b, c, d = state, 0, spare, 0
        for key in reversed(_KEYS):
            old_a, old_c = d * _INVERSES[0] % _WORD, b * _INVERSES[1] % _WORD
            a, b, c, d = old_a, a ^ key[0] ^ _FACTORS[1] * old_c >> 32, old_c, c ^ key[1] ^ _FACTORS[0] * old_a >> 32
        if 0 < max(b, d) < _WORD // 2:
            break
    return b * _WORD + a, d * _WORD + c


def after_draws(state: int, count: int) -> int:
    return state * pow(_MULTIPLIER, count, MODULUS) % MODULUS
