"""Differences that have been traced to MindSpore, where splitting the kernel cannot show it."""

import re

# A pattern for "FLAGS: CASE: STATUS DETAIL", and the cause.
_KNOWN = (
    (r"empty\]: differs", "unfused, a reduction of no elements is uninitialised memory"),
    (r"edge inputs: output \d differs in 2 of 399: nan for -?inf at \[10, 1\];", "unfused, NaN / 0 is minus infinity"),
    (r"cosine_similarity.*edge inputs.*nan for -inf", "unfused, NaN / 0 is minus infinity"),
    (r"(//|%|trunc|Mod|pow|\*\*).*int64, .*edge inputs", "unfused, 64-bit integers are rounded through float64"),
    (
        r"(%|[mM]od).*float.*edge inputs: output 0 differs in 1 of",
        "a quotient past 2^53 leaves no digits of a remainder",
    ),
    (r"/ z \[complex.*edge inputs", "MindSpore expands complex division to a formula that overflows"),
    (r"\[::-1, -2:3:-2\]", "unfused, this slice is not reversed; kbuild's is NumPy's"),
    (r"complex.*raises .*CReal", "MindSpore raises as it expands complex128, or a complex constant"),
    (r"float16.*differs ordinary inputs: the shapes or types differ", "MindSpore's graph drops a cast back to float16"),
    (r"(sigmoid|mish|mean)\(.*float64.*ordinary inputs", "MindSpore does a step of it in float32"),
    (r"(bmm|[mM]at[mM]ul).*edge inputs", "whether a sum overflows depends on its order"),
    (r"ops.(log_softmax|softplus|fast_gelu).*edge inputs", "MindSpore expands it to another formula"),
)


def known_cause(flags, case, finding):
    return next((cause for pattern, cause in _KNOWN if re.search(pattern, f"{flags}: {case}: {finding}")), None)
