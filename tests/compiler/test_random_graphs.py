"""Random graphs give the reference's results, whatever the vector width and the schedule."""

import pytest

from kbuild.compiler.cpu.schedules import NAMES
from tests.support.native import HOST, assert_right, runnable
from tests.support.random_graphs import random_description


def check_seeds(seeds, most_elements, cpu=HOST, schedule=None):
    verified = 0
    for seed in seeds:
        print("seed", seed)
        verified += assert_right(random_description(seed, most_elements), cpu, schedule).status == "verified"
    assert verified >= 0.8 * len(seeds)  # the rest are too ill-conditioned to compare


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_small_graphs(first):
    check_seeds(range(first, first + 100), 2000)


@pytest.mark.parametrize("first", (1000, 1050))
def test_graphs_large_enough_for_tiles_and_threads(first):
    check_seeds(range(first, first + 50), 400_000)


@pytest.mark.parametrize("schedule", NAMES)
def test_each_schedule_where_it_fits(schedule):
    check_seeds(range(2000, 2030), 100_000, schedule=schedule)


def test_128_bit_vectors_without_fma_or_float16_instructions():
    check_seeds(range(3000, 3080), 60_000, runnable("x86-64-v2"))


def test_512_bit_vectors():
    # The loops are those for AVX-512. Where the host lacks it, LLVM splits each vector.
    check_seeds(range(4000, 4080), 60_000, HOST._replace(features=(*HOST.features, "avx512bw")))
