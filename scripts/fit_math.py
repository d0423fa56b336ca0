"""Derives every constant of the native backend's math, and writes kbuild/compiler/llvm/math/constants.py.

Usage: python scripts/fit_math.py
"""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
from mpmath import mpf

mp.mp.prec = 200
OUTPUT = Path(__file__).parents[1] / "kbuild/compiler/llvm/math/constants.py"
PRECISION = {"float": 24, "double": 53}
GRID_POINTS = 400
MOST_EXCHANGES = 20  # a refit can stall once the rounding of an earlier coefficient is all the error that is left
CHUNK_BITS = 24

Function = Callable[[mpf], mpf]


class Fit(NamedTuple):
    """A polynomial P on an interval. `weight` turns P's error into the relative error of the result that uses it."""

    name: str
    meaning: str
    function: Function
    weight: Function
    interval: tuple[float, float]
    terms: dict[str, int]  # by the element type that evaluates it


def of_square(name: str, meaning: str, odd: Function, limit: float, terms: dict[str, int]) -> Fit:
    """For an odd function that is written x + x^3 P(x^2)."""
    return Fit(
        name,
        meaning + " = x + x^3 P(x^2)",
        lambda z: (odd(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / odd(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def exp2(name: str, use: str, terms: dict[str, int]) -> Fit:
    return Fit(name, f"2^x = 1 + x P(x), {use}", lambda x: (2**x - 1) / x, lambda x: abs(x) / 2**x, (-0.5, 0.5), terms)


def erfc_factor(t: mpf) -> mpf:
    x = 4 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


HALF_LN2 = 0.3467  # each interval has room for the rounding of the reduction that leads to it
LOG_RATIO = 0.1716
FITS = [
    Fit("EXP", "exp(x) = 1 + x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2, lambda x: x**2 / mp.exp(x),
        (-HALF_LN2, HALF_LN2), {"float": 5, "double": 10}),
    Fit("EXPM1", "exp(x) - 1 = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2, lambda x: x**2 / abs(mp.expm1(x)),
        (-HALF_LN2, HALF_LN2), {"float": 6, "double": 11}),
    Fit("EXPM1_FAST", "exp(x) - 1 = x + x^2 P(x), for --fast-math",
        lambda x: (mp.expm1(x) - x) / x**2, lambda x: x**2 / abs(mp.expm1(x)),
        (-HALF_LN2, HALF_LN2), {"float": 4}),
    exp2("EXP2_ROUGH", "to a few ulps", {"float": 5, "double": 11}),
    exp2("EXP2_SHORT", "for float results", {"double": 6}),
    Fit("LOG1P", "log(1 + x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2, lambda x: x**2 / abs(mp.log1p(x)),
        (-0.2929, 0.4143), {"float": 9}),
    of_square("ATANH", "atanh(x)", mp.atanh, LOG_RATIO, {"double": 7}),
    Fit("ATANH_TAIL", "atanh(x) = x + x^3 / 3 + x^5 P(x^2)",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2, lambda z: z**2,
        (0, LOG_RATIO**2), {"double": 8}),
    Fit("LOG2_SHORT", "log2((1 + x) / (1 - x)) = x P(x^2), for float results",
        lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2, lambda z: mp.ln2 / 2,
        (0, LOG_RATIO**2), {"double": 5}),
    of_square("TANH", "tanh(x)", mp.tanh, 0.625, {"float": 5, "double": 12}),
    of_square("SINH", "sinh(x)", mp.sinh, HALF_LN2, {"float": 3, "double": 5}),
    Fit("COSH", "cosh(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cosh(mp.sqrt(z)) - 1) / z, lambda z: z,
        (0, HALF_LN2**2), {"float": 3, "double": 5}),
    Fit("ERF", "erf(x) = x + x P(x^2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1), {"float": 7, "double": 13}),
    Fit("ERF_TAIL", "erf(1 + x) = 1 - 2^P(x)",
        lambda x: mp.log(mp.erfc(1 + x), 2), lambda x: mp.ln2 * mp.erfc(1 + x) / mp.erf(1 + x),
        (0, 5), {"float": 7, "double": 17}),
    Fit("ERFC", "erfc(x) = exp(-x^2) (1 + P((x - 4) / (x + 4))) / (1 + 2 x)",
        lambda t: erfc_factor(t) - 1, lambda t: 1 / erfc_factor(t),
        (-1, 0.75), {"float": 12, "double": 23}),
    of_square("SIN", "sin(x)", mp.sin, 0.786, {"float": 3, "double": 6}),
    Fit("COS", "cos(x) = 1 - x^2 / 2 + x^4 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, lambda z: z**2 / mp.cos(mp.sqrt(z)),
        (0, 0.786**2), {"float": 3, "double": 6}),
    of_square("ASIN", "asin(x)", mp.asin, 0.5, {"float": 5, "double": 12}),
    of_square("ATAN", "atan(x)", mp.atan, 1, {"float": 9, "double": 20}),
]  # fmt: skip


class Point(NamedTuple):
    x: mpf
    wanted: mpf
    weight: mpf


def rounded(number: mpf, bits: int) -> float:
    with mp.workprec(bits):
        return float(+number)


def errors_of(coefficients: Sequence[mpf], grid: Sequence[Point]) -> list[mpf]:
    return [(mp.fdot((c, x**k) for k, c in enumerate(coefficients)) - wanted) * weight for x, wanted, weight in grid]


def remez(grid: Sequence[Point], terms: int) -> list[mpf]:
    """The polynomial with the least worst weighted error on the grid, lowest power first."""
    reference = [round((len(grid) - 1) * (k + 0.4) / (terms + 1)) for k in range(terms + 1)]
    tried = []
    for _ in range(MOST_EXCHANGES):
        points = [grid[position] for position in reference]
        rows = [[x**k for k in range(terms)] + [(-1) ** row / weight] for row, (x, _, weight) in enumerate(points)]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([point.wanted for point in points]))
        errors = errors_of(coefficients, grid)
        sizes = [abs(error) for error in errors]
        tried.append((max(sizes), coefficients))
        if max(sizes) <= 1.01 * abs(level):
            break
        large = [position for position, size in enumerate(sizes) if size >= 0.999 * abs(level)]
        runs = itertools.groupby(large, key=[error > 0 for error in errors].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
    return min(tried)[1]


def rounded_fit(grid: Sequence[Point], terms: int, bits: int) -> list[float]:
    """Rounds one coefficient at a time, and lets the later ones make up for it where the interval starts at 0."""
    exact = remez(grid, terms)
    if terms == 1 or grid[0].x < 0:
        return [rounded(coefficient, bits) for coefficient in exact]
    first = rounded(exact[0], bits)
    rest = [Point(x, (wanted - first) / x, weight * x) for x, wanted, weight in grid]
    return [first, *rounded_fit(rest, terms - 1, bits)]


def listed(numbers: Sequence[float], indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(", ".join(map(repr, numbers)) + ",", 120, initial_indent=margin, subsequent_indent=margin)


def polynomial_lines(fit: Fit) -> Iterator[str]:
    low, high = fit.interval
    nodes = [low + (high - low) * mp.sinpi(mpf(2 * k + 1) / (4 * GRID_POINTS)) ** 2 for k in range(GRID_POINTS)]
    grid = [Point(x, fit.function(x), fit.weight(x)) for x in nodes]
    yield f"# {fit.meaning}, with P on [{low:.4g}, {high:.4g}]"
    yield f"{fit.name} = {{"
    for element, terms in fit.terms.items():
        coefficients = rounded_fit(grid, terms, PRECISION[element])
        worst = max(map(abs, errors_of(coefficients, grid)))
        yield f'    "{element}": (  # relative error 2^{float(mp.log(worst, 2)):.1f}'
        yield listed(coefficients, 8)
        yield "    ),"
    yield "}"


def pieces(number: mpf, *widths: int) -> tuple[float, ...]:
    """Numbers with so many significant bits each, whose sum is nearest to `number`."""
    parts: list[float] = []
    for width in widths:
        parts.append(rounded(number - mp.fsum(parts), width))
    return tuple(parts)


def constant_lines() -> Iterator[str]:
    yield "# Sums of pieces. A short piece has an exact product with the integer that it is multiplied by."
    yield f"LN2 = {{'float': {pieces(mp.ln2, 15, 24)}, 'double': {pieces(mp.ln2, 41, 53)}}}"
    yield f"TWO_THIRDS = {pieces(mpf(2) / 3, 53, 53)}"
    for name, widths in (("HALF_PI", ((24, 24), (53, 53))), ("HALF_PI_SHORT", ((30, 53), (30, 30, 30, 53)))):
        yield f"{name} = {{"
        yield from (f"    '{element}': {pieces(mp.pi / 2, *each)}," for element, each in zip(PRECISION, widths))
        yield "}"
    count = 50
    with mp.workprec(CHUNK_BITS * (count + 1)):
        bits = int(mp.ldexp(2 / mp.pi, CHUNK_BITS * count))
    yield f"# The digits of 2 / pi in base 2^{CHUNK_BITS}"
    yield f"DIGIT_BITS = {CHUNK_BITS}"
    yield "TWO_OVER_PI_DIGITS = ("
    yield listed([(bits >> CHUNK_BITS * k) % 2**CHUNK_BITS for k in reversed(range(count))], 4)
    yield ")"


def module_text() -> str:
    header = ['"""Written by scripts/fit_math.py. Polynomials have their lowest power first."""', "# fmt: off"]
    sections = [header, constant_lines(), *map(polynomial_lines, FITS)]
    return "\n\n".join("\n".join(section) for section in sections).replace("'", '"') + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(module_text())
