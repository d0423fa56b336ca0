"""What the tracer knows of each thing that an eager program can call: whether it can wait, and what it changes."""

from __future__ import annotations

import enum
import re
import weakref
from collections.abc import Mapping
from typing import Any


class Role(enum.Enum):
    PURE = "gives new tensors, and changes nothing"
    UPDATE = "may write the parameters that it is given"
    IN_PLACE = "writes its first operand, and has a form that does not"
    DROPOUT = "draws from a generator whose state the tracer keeps"
    GRADIENT = "marks where a gradient starts or ends, or asks about that"
    SETTING = "changes how later ops run"
    # These are never recorded.
    READ = "gives a copy of a tensor's value"
    ALONE = "runs at once, and changes no operand"
    UNKNOWN = "runs at once, and may touch anything"


RECORDED = (Role.PURE, Role.UPDATE, Role.IN_PLACE, Role.DROPOUT)
_ARITHMETIC = {
    "+": "Add AddScalar add add_ __add__ __iadd__",
    "-": "Sub SubScalar sub sub_ __sub__ __isub__",
    "*": "Mul Muls mul mul_ __mul__ __imul__",
    "/": "Div Divs RealDiv div div_ __truediv__ __itruediv__",
}
SYMBOLS = {name: symbol for symbol, names in _ARITHMETIC.items() for name in names.split()}
_WITH_PURE_FORM = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "masked_fill_"}
_WITH_PURE_FORM |= {"add_", "sub_", "mul_", "div_", "exp_", "log_", "sigmoid_"}
_READS = re.compile(r"_item|_tolist|__repr__|__str__|is_contiguous|_need_contiguous|stride|storage_offset|hooks")
_LOOKS = re.compile(r"asnumpy|get_bytes|__getstate__|_?data_ptr|allclose|is_pinned|is_shared|_has_auto_grad")
_NOT_OPS = re.compile(
    r"__i(?!nvert)\w+__|__setstate__|_[a-z]\w+|\w*[a-z]_|assign_value_cpp|data_sync|offload\w*|pin_memory|set_\w+|"
    r"\w*storage|to_dlpack|wait_pipeline|move_to|register_hook|flush_from_cache|init_data|\w+_index_info"
)
_RANDOM = re.compile(r".*(Rand|Uniform|Bernoulli|Multinomial|Dropout|Poisson|Sampler$|Generator|Empty).*|Normal\w+")
_OUTWARD = re.compile(r".*(Hook|Custom|Summary|Dump|Print|Comm|Dist[A-Z]|AllReduce|AllGather|InsertGradientOf|NPU).*")
_ON_KINDS = {"typeof", "hastype", "DType", "Shape", "Rank", "Size", "IsShapeUnKnown", "IsDimUnKnown"}
# The positions of operands that are tensors, and decide a result's shape. Their values are part of the trace.
_SIZE_OPERANDS = {
    (0,): "FillV2 Ones Zeros",
    (1,): "BroadcastTo DynamicBroadcastTo MirrorPad OneHot PadV3 Reshape ResizeBicubic Tile TopK Transpose",
    (2,): "Gather LinSpace ScatterNd UnsortedSegmentSum",
    (0, 1, 2): "Range",
    (1, 2, 3): "Slice StridedSlice",
}
_SIZE_POSITIONS = {name: positions for positions, names in _SIZE_OPERANDS.items() for name in names.split()}


class Callee:
    """Equal callees are one object, so a trace compares them by identity."""

    def __init__(self, name: str, role: Role, text: str, is_method: bool) -> None:
        self.name, self.role, self.text, self.is_method = name, role, text, is_method
        self.symbol, self.size_positions = SYMBOLS.get(name), _SIZE_POSITIONS.get(name, ())
        self.reads_only_kinds = name in _ON_KINDS

    def __repr__(self) -> str:
        return self.text


_known: weakref.WeakValueDictionary[str, Callee] = weakref.WeakValueDictionary()


def callee(name: str, role: Role, text: str = "", is_method: bool = False) -> Callee:
    """`text` says all that decides what it computes, in the same words in every run."""
    return _known.get(text or name) or _known.setdefault(text or name, Callee(name, role, text or name, is_method))


def of_method(name: str) -> Callee:
    """Of a tensor."""
    if name in _WITH_PURE_FORM:
        role = Role.IN_PLACE
    else:
        roles = ((_READS, Role.READ), (_LOOKS, Role.ALONE), (_NOT_OPS, Role.UNKNOWN))
        role = next((role for pattern, role in roles if pattern.fullmatch(name)), Role.PURE)
    return callee(name, Role.ALONE if name == "new_empty" else role, f"Tensor.{name}", is_method=True)


def of_function(kind: type) -> Callee:
    """Of one of MindSpore's classes for an op that has no attributes, such as `AddFunctional_`."""
    name = re.sub(r"^_Pyboost|(Functional_|Prim)$", "", kind.__name__)
    return callee(name, Role.UNKNOWN if name.endswith("_") else _role_of(name, {}), kind.__name__)


def of_primitive(name: str, kind: type, attributes: Mapping[str, Any]) -> Callee:
    role = _role_of(name, attributes)
    if name == "Dropout" and kind.__module__.startswith("mindspore."):
        return callee(name, Role.DROPOUT, f"Dropout({attributes['keep_prob']!r})")
    if role in RECORDED and kind.__module__.startswith("mindspore.") and all(map(_is_plain, attributes.values())):
        return callee(name, role, f"{kind.__module__}.{kind.__qualname__}:{name}{sorted(attributes.items())}")
    role = Role.ALONE if role in (Role.PURE, Role.ALONE) else Role.UNKNOWN
    return callee(name, role, f"{name}, which {role.value}")


def _role_of(name: str, attributes: Mapping[str, Any]) -> Role:
    if name.startswith("Inplace") or _OUTWARD.fullmatch(name) or attributes.get("side_effect_io"):
        return Role.UNKNOWN
    if _RANDOM.fullmatch(name) or attributes.get("side_effect_hidden") or "seed" in attributes:
        return Role.ALONE
    return Role.UPDATE if attributes.get("side_effect_mem") else Role.PURE


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all of it."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str)) or type(value).__module__.endswith(".typing")
