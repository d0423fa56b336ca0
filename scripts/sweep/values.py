"""The sweep's inputs, and what it takes for two results to agree."""

import numpy as np
from cases import SHAPES

INPUT_SETS = ("ordinary", "edge")
_TOLERANCES = {"float16": 2e-2, "bfloat16": 6e-2, "float64": 1e-9, "complex128": 1e-9}


def inputs(dtype, shapes, kind):
    """x, y, z, m and i. In a matrix of edge values, each value of x meets each of y."""
    random = np.random.default_rng(INPUT_SETS.index(kind))
    dtype = np.dtype("float32" if dtype == "bfloat16" else dtype)
    x, y, z = (_ordinary(random, SHAPES[shapes][which], dtype) for which in (0, 1, 1))
    if kind == "edge" and dtype.kind != "b":
        edges = _edges(dtype)
        if shapes == "matrix":
            x[: len(edges)], y[:, : len(edges)], z[:, : len(edges)] = edges[:, None], edges, edges
        else:
            for array in (x, y, z):
                chosen = random.random(array.shape) < 4 / max(array.size, 8)
                array[chosen] = random.choice(edges, chosen.sum())
    z[z == 0] = 3
    if dtype.kind == "i":
        z[z == -1] = -2  # unfused MindSpore dies of the least integer over -1
    return x, y, z, np.asarray(random.random(x.shape) < 0.5), np.array([3, 0, 18, 3, 7], np.int32)


def _ordinary(random, shape, dtype):
    if dtype.kind == "b":
        return np.array(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.array(random.integers(-9 if dtype.kind == "i" else 0, 10, shape), dtype)
    real, imaginary = random.standard_normal((2, *shape))
    return np.array(real + 1j * imaginary if dtype.kind == "c" else real, dtype)


def _edges(dtype):
    if dtype.kind in "iu":
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        return np.array([0, 1, 2, 7, most, most - 1, most // 2 + 1, *[least, least + 1, -1, -7] * (least < 0)], dtype)
    limits = np.finfo(dtype)
    common = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 300, -100]
    return np.array(
        [*common, np.nan, np.inf, -np.inf, limits.max, -limits.max, limits.tiny * 4, limits.max**0.6], dtype
    )


def disagreement(found, expected, dtype):
    """Where two lists of arrays differ, in words; empty if they agree. NaN and infinity must be in the same places."""
    if [(one.shape, one.dtype) for one in found] != [(one.shape, one.dtype) for one in expected]:
        return "the shapes or types differ"
    for position, (got, wanted) in enumerate(zip(found, expected)):
        same = got == wanted
        if got.dtype.kind in "fc":
            tolerance = max(_TOLERANCES.get(name, 1e-4) for name in (dtype, got.dtype.name))
            sizes = np.abs(wanted[np.isfinite(wanted)].astype(np.complex128))
            usual = float(np.clip(np.median(sizes), 0.1, 1e3)) if sizes.size else 1.0  # sums cancel to less than this
            wide = (one.astype(np.result_type(one.dtype, np.float64)) for one in (got, wanted))
            same = np.isclose(*wide, tolerance, tolerance * usual, equal_nan=True)
        if not np.all(same):
            places = np.argwhere(~np.atleast_1d(same))
            pairs = {
                f"{np.atleast_1d(got)[(*p,)]} for {np.atleast_1d(wanted)[(*p,)]}": p.tolist() for p in places[:200]
            }
            shown = ", ".join(f"{pair} at {place}" for pair, place in list(pairs.items())[:4])
            return f"output {position} differs in {len(places)} of {got.size}: {shown}"
    return ""
