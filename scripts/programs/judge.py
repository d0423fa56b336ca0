"""What it takes for two runs of a program to agree. A run is a list of steps, and a step has arrays by name."""

import numpy as np

_CLOSENESS, _LEAST = 1e-3, 2e-6  # of a tensor's greatest element; and for one that holds only rounding
_DRIFT = 3  # how many times the effect of a precise Tanh is still rounding


def _outline(steps):
    return [(step.get("error"), {name: (x.shape, x.dtype) for name, x in _arrays(step)}) for step in steps]


def _arrays(step):
    return ((name, x) for name, x in step.items() if isinstance(x, np.ndarray))


def _distance(left, right):
    """Infinite unless NaN and infinity are in the same places."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0, np.abs(left - right))
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0)


def _allowance(x):
    return _CLOSENESS * np.abs(x[np.isfinite(x)]).max(initial=0) + _LEAST if x.dtype.kind == "f" else 0


def _apart(fused, plain):
    """The step and the name of each tensor that differs."""
    for number, (ours, theirs) in enumerate(zip(fused, plain)):
        yield from ((number, name) for name, x in _arrays(theirs) if _distance(ours[name], x) > _allowance(x))


def difference(fused, plain):
    """The first, in words; empty if there is none."""
    if _outline(fused) != _outline(plain):
        endings = [f"{len(run)} steps, {run[-1].get('error', 'no error')}" for run in (fused, plain)]
        message = " ".join((fused[-1].get("message") or plain[-1].get("message", "")).split())[:300]
        return f"it ends after {endings[0]}; unfused, after {endings[1]}: {message}"
    for number, name in _apart(fused, plain):
        ours, theirs = fused[number][name], plain[number][name]
        return f"after step {number + 1}, {name} is up to {_distance(ours, theirs):.3g} from {theirs.ravel()[:3]}..."
    return ""


def arbitrate(fused, plain, precise):
    """The status of two runs that differ, by `precise`: the unfused run with Tanh, Exp and their kin in float64.

    MindSpore has most other ops only in float32, so in a program that magnifies rounding, all three runs drift apart.
    """
    if not _outline(fused) == _outline(plain) == _outline(precise):
        return "differs"
    steps = {number for number, _ in _apart(fused, plain)}
    errors = [(_error(fused[n], precise[n]), _error(plain[n], precise[n])) for n in steps]
    if all(ours < theirs for ours, theirs in errors):
        return "unfused is wrong"
    return "rounding decides" if all(ours < _DRIFT * theirs for ours, theirs in errors) else "differs"


def _error(step, precise):
    """Of the worst tensor, in allowances."""
    return max(_distance(step[name], x) / (_allowance(x) or _LEAST) for name, x in _arrays(precise))
