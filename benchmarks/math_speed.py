"""Times each math function against NumPy's on this CPU, and times its compilation.

Usage: python -m benchmarks.math_speed [FUNCTION...]
"""

import functools
import sys
import time
import timeit
from collections.abc import Callable

import numpy as np

from kbuild.compiler.llvm.math import FUNCTIONS
from tests.support.math_kernels import DTYPES, HOST, arity, full_lanes, kernel, library, loop_text

COUNT = 1 << 14  # stays in the cache, so that arithmetic is what is timed
DOMAINS = {
    **dict.fromkeys(("Log", "Log1p", "Pow"), (0.01, 8)),
    **dict.fromkeys(("Asin", "ACos", "Atanh"), (-1, 1)),
    "Acosh": (1, 8),
}


def least_seconds(action: Callable[[], object], number: int) -> float:
    return min(timeit.repeat(action, timer=time.process_time, number=number, repeat=9)) / number


def compile_ms(function: Callable[..., object], operands: int, element: str) -> float:
    lanes = full_lanes(HOST, element)
    return 1e3 * least_seconds(lambda: library(loop_text(function, operands, element, HOST, lanes), HOST), 1)


def cells(name: str, element: str) -> list[str]:
    out, a, b = np.random.default_rng(0).uniform(*DOMAINS.get(name, (-5, 5)), (3, COUNT)).astype(DTYPES[element])
    ours = functools.partial(kernel(name, element).apply, COUNT, out.ctypes.data, a.ctypes.data, b.ctypes.data)
    own_ns = least_seconds(ours, 20) / COUNT * 1e9
    peer = np.fmod if name == "Mod" else getattr(np, name.lower(), None)
    peer_ns = peer and least_seconds(lambda: peer(*(a, b)[: arity(name)], out=out), 5) / COUNT * 1e9
    added_ms = compile_ms(FUNCTIONS[name], arity(name), element) - compile_ms(lambda x: x, 1, element)
    return [f"{own_ns:.2f}", f"{peer_ns / own_ns:.1f}" if peer_ns else "-", f"{added_ms:.1f}"]


def main() -> None:
    print(f"{HOST.cpu}, NumPy {np.__version__}; compile times are beyond that of a loop that copies\n")
    columns = ("ns an element", "NumPy's time / ours", "compile ms")
    print("| function |", " | ".join(f"{element}: {column}" for element in DTYPES for column in columns), "|")
    print("|---|" + "---:|" * 6)
    for name in sys.argv[1:] or FUNCTIONS:
        print(f"| `{name}` |", " | ".join(cell for element in DTYPES for cell in cells(name, element)), "|", flush=True)


if __name__ == "__main__":
    main()
