"""Judges the elements whose intervals are too wide, as they are after a few products.

An element that is close to the reference is right. For one that is not, the reference is evaluated again with rounding
errors larger than a kernel's. If those move it about as far, rounding decides it; if not, it is wrong.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kbuild.description import Graph, Op, Tensor
from kbuild.description.dtypes import FLOAT64
from kbuild.reference.arrays import Array, carried, carrier_type
from kbuild.reference.elementwise import finished, is_approximated, unrounded
from kbuild.reference.evaluation import Results, compute, walk
from kbuild.reference.structured import PRODUCTS, STRUCTURED, SUMS
from kbuild.verify.compare import Finding, allowance, as_carried, closeness_by_tensor, describe_fault, named
from kbuild.verify.intervals.bounds import Tolerance
from kbuild.verify.intervals.elementwise import ARITHMETIC
from kbuild.verify.intervals.structured import term_count

# Of the likely rounding errors, in each pair of evaluations. The two of a pair err in opposite directions, so that one
# of them tips any comparison that is nearly level.
_EXAGGERATIONS = (2, 4, 4, 8)
_MARGIN = 4  # over the furthest that those evaluations went
_MEAN_SHARE = 1 / 8  # of the allowance. A small error in every element is a fault, though it may be none in a few
_LONGEST_CHAIN = 4096


def judge(
    graph: Graph, inputs: Sequence[Array], actual: Results[Array], findings: list[Finding], tolerance: Tolerance
) -> list[Finding]:
    """The findings, with only those elements still loose that rounding decides."""
    closeness = closeness_by_tensor(graph, tolerance)
    with np.errstate(all="ignore"):
        expected = named(graph, walk(graph, inputs, lambda x: x, compute))
        results = [
            _Result(finding, x, as_carried(got, x), wanted.reshape(x.shape), closeness.get(x.id, tolerance.closeness))
            for finding, (_, x, wanted), (_, _, got) in zip(findings, expected, named(graph, actual), strict=True)
        ]
        evaluations = _noisy_evaluations(graph, inputs, tolerance)
        while any(result.unexplained().any() for result in results) and (noisy := next(evaluations, None)):
            for result, (_, _, moved) in zip(results, named(graph, noisy)):
                result.note(moved)
        return [result.finding() for result in results]


def _distance(a: Array, b: Array) -> Array:
    """0 between equal infinities and between NaNs; infinite between one of them and anything else."""
    if b.dtype.kind not in "fc":
        return np.asarray(np.where(a == b, 0, np.inf))
    apart = np.nan_to_num(np.abs(a - b), copy=False, nan=np.inf, posinf=np.inf)
    return np.asarray(np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart))


class _Result:
    def __init__(self, finding: Finding, tensor: Tensor, got: Array, wanted: Array, closeness: float) -> None:
        self._finding, self._got, self._wanted = finding, got, wanted
        self._missed: Array = np.zeros(1, bool)
        self._noise: Array = np.zeros(1)
        if finding.loose is None:
            return
        self._error, allowed = _distance(got, wanted), allowance(wanted, closeness)
        if tensor.size >= 16 and np.minimum(self._error, allowed).mean() > _MEAN_SHARE * allowed.mean():
            allowed = allowed * _MEAN_SHARE
        self._missed = finding.loose & (self._error > allowed)

    def note(self, moved: Array) -> None:
        if self._missed.any():
            self._noise = np.maximum(self._noise, _distance(moved.reshape(self._wanted.shape), self._wanted))

    def unexplained(self) -> Array:
        if not self._missed.any():
            return self._missed
        # An element that happened to move little is allowed what a typical one of those that missed did.
        noise = np.broadcast_to(self._noise, self._missed.shape)
        typical = np.quantile(noise[self._missed], 0.5, method="higher")
        return np.asarray(self._missed & (self._error > _MARGIN * np.maximum(noise, typical)))

    def finding(self) -> Finding:
        finding, wrong = self._finding, self.unexplained()
        if finding.loose is None:
            return finding
        fault = describe_fault(finding.name, self._got, wrong, self._wanted) if wrong.any() else None
        loose = self._missed if self._missed.any() else None
        return finding._replace(loose=loose, fault=fault, is_finite=bool(np.isfinite(self._wanted).any()))


def _noisy_evaluations(graph: Graph, inputs: Sequence[Array], tolerance: Tolerance) -> Iterator[Results[Array]]:
    for (seed, size), sign in itertools.product(enumerate(_EXAGGERATIONS), (1, -1)):
        step = functools.partial(_noisy, tolerance, np.random.default_rng(seed), sign * size)
        yield walk(graph, inputs, lambda x: x, step)


def _noisy(tolerance: Tolerance, random: np.random.Generator, size: float, op: Op, *operands: Array) -> Array:
    """The op's result, with an error wherever a kernel is free to make one."""
    dtype = op.output.dtype
    if dtype.kind != "f":
        return compute(op, *operands)
    ulp = float(np.finfo(carrier_type(dtype)).eps)
    if op.name in SUMS or op.name in PRODUCTS:
        exact = STRUCTURED[op.name](op, *operands)
        spread = np.abs(exact)
        if op.name in SUMS or op.name == "MatMul":  # partial sums wander as far as the root of the sum of squares
            squares = (np.square(x, dtype=np.float64) if x.dtype.kind == "f" else x for x in operands)
            spread = spread + np.sqrt(STRUCTURED[op.name](op, *squares))
        chain = 2 * tolerance.sums if op.name == "ReduceSum" and dtype != FLOAT64 else _LONGEST_CHAIN
        error = spread * (ulp * (1 + math.sqrt(min(term_count(op) or chain, chain)) / 4))
    elif is_approximated(op):
        exact = unrounded(op, *operands)
        error = (np.abs(exact) * tolerance.functions + tolerance.functions_at_zero) * (ulp / 4)
    elif tolerance.arithmetic and op.name in ARITHMETIC:
        exact = unrounded(op, *operands)
        short = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(dtype.name, ulp)  # it may skip a rounding to these
        error = np.abs(exact) * (short / 2)
    else:
        return compute(op, *operands)
    noisy = exact + np.nan_to_num(error, nan=0, posinf=0) * (size * (2 * random.random(exact.shape, np.float32) - 1))
    return carried(noisy, dtype) if op.name in STRUCTURED else finished(op, noisy)
