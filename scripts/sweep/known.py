"""Differences that have been traced to MindSpore, where splitting the kernel cannot show it."""

import re

# A pattern for "FLAGS: CASE: STATUS DETAIL", and the cause.
_KNOWN = (
    (r"empty\]: differs", "unfused, a reduction of no elements is uninitialised memory"),
    (r"(//|%|trunc|Mod|pow|\*\*).*int64, .*edge inputs", "unfused, 64-bit integers are rounded through float64"),
    (
        r"(%|[mM]od).*float.*edge inputs: output 0 differs in 1 of",
        "a quotient past 2^53 leaves no digits of a remainder",
    ),
    (r"/ z \[complex.*edge inputs", "MindSpore expands complex division to a formula that overflows"),
    (r"\[::-1, -2:3:-2\]", "unfused, this slice is not reversed; kbuild's is NumPy's"),
    (
        r"^(?!kbuild|plan).*raises (CReal|Fail to parse)",
        "MindSpore cannot fuse complex128, or a complex or bfloat16 constant",
    ),
    (
        r"^(?!kbuild|plan).*float16.*differs ordinary inputs: the shapes or types differ",
        "MindSpore's graph drops a cast back to float16",
    ),
    (
        r"^(?!kbuild|plan).*(sigmoid|silu|softplus|mish|mean)\(.*float64.*ordinary inputs",
        "MindSpore does a step of it in float32",
    ),
    (r"^plan.*((//|%) [yz].? .float64|count_nonzero).*edge inputs", "unfused, only some calls flush subnormal numbers"),
    (
        r"^plan: (gradient of .*[pP]ad|ops.pad.*-2).*edge inputs",
        "unfused, a pad that crops is wrong from its second call on",
    ),
    (r"nn.(RNN|GRU\(|GRUCell|LSTMCell).*ordinary inputs", "unfused, float32 Tanh is up to 1e-4 off"),
    (r"gradient.*MultiheadAttention.*edge inputs: output 0 differs in 1 of", "sums of large terms cancel"),
    (r"gradient.*label_smoothing.*float16.*dies", "MindSpore 2.7.1's optimiser loops for ever, before any fusion"),
    (
        r"(?i)(softplus|mish).*(float64|x \* 8)",
        "unfused, Softplus is rough, and in float32",
    ),
    (r"(?i)(softmax|MultiheadAttention).*edge inputs.*: nan for", "unfused, a NaN does not reach the rest of its row"),
    (
        r"SoftmaxCrossEntropyWithLogits\(True.*edge inputs",
        "unfused, the rows after one that is all -inf are not written",
    ),
    (r"L2Normalize.*float16.*edge inputs", "unfused, the sum of squares overflows float16"),
    (r"SigmoidCross.*edge inputs.*inf for nan", "unfused, an infinite score gives NaN"),
    (r"gelu.*edge inputs.*e\+30?8 for inf", "unfused, the greatest value overflows on the way"),
    (r"mean\(.*int32.*edge inputs", "unfused, a mean of integers is rounded through float32"),
    (r"^(?!kbuild|plan).*(SoftmaxCross.*x \* 200|x.abs\(\))", "MindSpore's own fusion changes the formula"),
    (r"(bmm|[mM]at[mM]ul).*edge inputs", "whether a sum overflows depends on its order"),
    (
        r"^(?!kbuild|plan).*ops.(SoftmaxCross|log_softmax|softplus|fast_gelu).*edge inputs",
        "MindSpore expands it to another formula",
    ),
)


def known_cause(flags, case, finding):
    return next((cause for pattern, cause in _KNOWN if re.search(pattern, f"{flags}: {case}: {finding}")), None)
