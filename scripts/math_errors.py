"""Prints the table of worst errors in docs/math.md.

Usage: python -m scripts.math_errors [--floats N] [--doubles N] [--verbose] [FUNCTION...]
"""

import argparse
import sys

import numpy as np

from kbuild.compiler.cpu.target import NAMED
from kbuild.compiler.llvm.math import FUNCTIONS
from tests.support.math_kernels import DTYPES, HOST, kernel
from tests.support.math_truth import errors, random_inputs, special_inputs, truth

TARGETS = {"FMA": HOST, "no FMA": NAMED["x86-64-v2"]}
BATCH = 100_000


def worst_errors(name: str, element: str, count: int, verbose: bool, fast: bool) -> list[float]:
    worst = dict.fromkeys(TARGETS, (0.0, ""))
    for seed in range(-1, -(-count // BATCH)):
        dtype = DTYPES[element]
        operands = special_inputs(name, dtype) if seed < 0 else random_inputs(name, dtype, min(count, BATCH), seed)
        true = truth(name, operands)
        for label, cpu in TARGETS.items():
            found = errors(kernel(name, element, cpu._replace(fast_math=fast))(*operands), true)
            at = np.argmax(found)
            worst[label] = max(worst[label], (float(found[at]), ", ".join(str(x[at]) for x in operands)))
    if verbose:
        for label, (error, where) in worst.items():
            print(f"{name}({where}), {element}, {label}: {error:.2f}", file=sys.stderr)
    return [error for error, _ in worst.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures the math functions' worst errors, in ulps, on x86-64.")
    parser.add_argument("functions", nargs="*", default=list(FUNCTIONS), metavar="FUNCTION")
    parser.add_argument("--floats", type=int, default=10_000_000, help="random inputs for each float function")
    parser.add_argument("--doubles", type=int, default=200_000, help="random inputs for each double function")
    parser.add_argument("--verbose", action="store_true", help="name the worst inputs")
    parser.add_argument("--fast-math", action="store_true", help="measure its shorter float functions, by name")
    options = parser.parse_args()
    counts = {"float": options.floats} | ({} if options.fast_math else {"double": options.doubles})
    print("| function |", " | ".join(f"{element}, {label}" for element in counts for label in TARGETS), "|")
    print("|---|" + "---:|---:|" * len(counts))
    for name in options.functions:
        row = [
            error for item in counts.items() for error in worst_errors(name, *item, options.verbose, options.fast_math)
        ]
        print(f"| `{name}` |", " | ".join(f"{error:.2f}" for error in row), "|", flush=True)


if __name__ == "__main__":
    main()
