"""MindSpore's fusion flags: how it reads them, and the ones that kbuild adds to the user's."""

from __future__ import annotations

TYPE_CHECKING = False  # every Python that the program starts loads this file, and `typing` is slow to load
if TYPE_CHECKING:
    from collections.abc import Collection

Flags = dict[str, str]  # by name, without the dashes; a switch has an empty value

# The ops that MindSpore hands over as they are. Each has a rule of kbuild's that keeps the unfused op's values.
# An op with a float, bool or string operand cannot be here, because the pass does not send that operand. Nor can one
# with several outputs: whichever of them leaves a cluster, the description names the first.
CLUSTERED_OPS = """
    Abs ACos Acosh AdaptiveAvgPool2D AdaptiveAvgPool2DGrad Add AddN Asin Asinh Atan Atan2 AvgPool AvgPoolGrad
    BatchMatMul BiasAdd BiasAddGrad BroadcastTo Cast Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv2DTranspose Cos
    CumSum Div Equal Erf Exp ExpandDims Expm1 Flatten Floor FloorDiv FloorMod Gather GatherD GatherDGradV2 GatherNd GeLU
    GeLUGrad Greater GreaterEqual HSigmoid HSigmoidGrad HSwish HSwishGrad IsFinite IsInf IsNan Less LessEqual Log Log1p
    LogicalAnd LogicalNot LogicalOr LogSoftmax LogSoftmaxGrad MaskedFill MatMul Maximum MaxPool MaxPoolGrad Minimum Mod
    Mul Neg NotEqual OneHot OnesLike Pow RealDiv Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum ReLU ReLU6
    ReLU6Grad ReluGrad Reshape Round Rsqrt RsqrtGrad Select Sigmoid SigmoidGrad Sign SiLU SiLUGrad Sin Slice Softmax
    Softplus SoftplusGrad Sqrt SqrtGrad Square Squeeze Stack StridedSlice StridedSliceGrad Sub Tanh TanhGrad Tile
    Transpose UnsortedSegmentSum ZerosLike
""".split()  # noqa: SIM905
# An op with several outputs needs MindSpore's expander. These expanders keep the op's formula.
EXPANDED_OPS = ["LayerNorm", "LayerNormGrad"]
# When the pass merges an op with several outputs into a cluster, it keeps the old call for any reader of the whole
# tuple, such as a `Depend`. An optimizer then updates its weight twice. These expanders also drop `vmap`'s axis.
_OPTIMIZERS = """
    Adam AdamApplyOneWithDecayAssign AdamWeightDecay ApplyMomentum LambApplyOptimizerAssign LambApplyWeightAssign
""".split()  # noqa: SIM905
# Of the expanders that are on by default, these change the formula.
_OTHER_FORMULAS = ["GeLU", "GeLUGrad", "MaximumGrad", "MinimumGrad", "Softplus", "SoftplusGrad"]
# On the CPU the pass may also shrink the result of a write to one element, though it is read.
_FAULTY_ON_CPU = {"expand": [*_OPTIMIZERS, *_OTHER_FORMULAS, "AssignAdd"], "cluster": ["Assign"]}
# kbuild cuts a cluster into stages itself. Level 1 drops the passes that change formulas.
_SPLITTERS = ["split.graph_kernel_splitter", "split.shape_ops_splitter"]
# These make each write wait for all the outputs of a kernel that it depends on, in a time that grows with the cube of
# a model's depth. Only a kernel that is split needs that: to wait for one output of a whole kernel is to wait for all.
_FOR_SPLITTERS = ["split.extend_output_for_update_state", "build.extend_output_for_update_state"]
_OPT_LEVEL = "1"
_SIMPLIFIERS = ["highlevelopt1.arithmetic_simplify", "highlevelopt1.transform_op_optimizer"]
# Without this pass, which MindSpore runs only for Ascend, it fails on the first call of any dynamic kernel.
_DYNAMIC_PASS = "postprocess.convert_call_to_prim"


def parse(text: str) -> Flags:
    """As MindSpore does: the first of a repeated flag wins, and `--path` names a JSON file that replaces them all."""
    flags: Flags = {}
    for word in text.split():
        name, _, value = word.removeprefix("--").partition("=")
        flags.setdefault(name, value)
    if "path" not in flags:
        return flags
    import json

    try:
        with open(flags["path"], "rb") as file:
            return {name: _as_text(value) for name, value in json.load(file).items()}
    except (OSError, ValueError, AttributeError):
        return flags  # MindSpore says what is wrong with the file


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def text_of(flags: Flags) -> str:
    return " ".join(f"--{name}={value}" if value else f"--{name}" for name, value in flags.items())


def is_dynamic(flags: Flags) -> bool:
    return flags.get("enable_dynamic_shape_fusion") in ("", "true", "True", "on", "1")


def for_dynamic_kernels(flags: Flags) -> Flags:
    return flags | {"enable_pass": _joined([*_listed(flags, "enable_pass"), _DYNAMIC_PASS])}


def with_mindspores_choice(flags: Flags, is_cpu: bool) -> Flags:
    """The pass's own choice, less what changes results. An op or a level that the user names stays."""
    chosen = ({"opt_level": _OPT_LEVEL} if is_cpu else {}) | flags
    for kind, faulty in (_FAULTY_ON_CPU if is_cpu else {"expand": _OPTIMIZERS}).items():
        unwanted = [name for name in faulty if name not in _listed(flags, f"enable_{kind}_ops")]
        chosen[f"disable_{kind}_ops"] = _joined([*_listed(flags, f"disable_{kind}_ops"), *unwanted])
    return chosen


def takes_whole_clusters(flags: Flags) -> bool:
    """Whether the user's flags leave room for kbuild's. Dynamic kernels take fewer ops."""
    return not is_dynamic(flags) and flags.get("opt_level") != "0" and flags.get("kernel_generator", "AKG") == "AKG"


def asks_for_the_pass(flags: Flags) -> bool:
    """Whether the user's flags say more than which ops to leave out."""
    return bool(flags.keys() - {"disable_cluster_ops", "disable_expand_ops"})


def unwanted_ops(flags: Flags) -> list[str]:
    return [*_listed(flags, "disable_cluster_ops"), *_listed(flags, "disable_expand_ops")]


def disabled_passes(flags: Flags) -> list[str]:
    return _listed(flags, "disable_pass")


def with_whole_clusters(flags: Flags, handed_back: Collection[str] = ()) -> Flags:
    """kbuild's choice, under the user's: an op or a pass that they enable or disable stays so."""
    chosen = {"opt_level": _OPT_LEVEL}
    for kind, ours in (("cluster", CLUSTERED_OPS), ("expand", EXPANDED_OPS)):
        unwanted = [*_listed(flags, f"disable_{kind}_ops"), *handed_back]
        if kind == "expand":  # to disable an op's clustering is to keep it out of kernels
            unwanted += _listed(flags, "disable_cluster_ops")
        wanted = [name for name in (*ours, *_listed(flags, f"enable_{kind}_ops")) if name not in unwanted]
        chosen[f"enable_{kind}_ops_only"] = _joined(wanted) or "None"  # an empty list would bring the defaults back
    passes = _SPLITTERS + _SIMPLIFIERS * (flags.get("opt_level", _OPT_LEVEL) != _OPT_LEVEL)
    passes = [name for name in passes if name not in _listed(flags, "enable_pass")]
    passes += _FOR_SPLITTERS * set(_SPLITTERS).issubset(passes)
    rest = {name: value for name, value in flags.items() if name != "enable_pass"}
    if enabled := [name for name in _listed(flags, "enable_pass") if name not in _SPLITTERS + _SIMPLIFIERS]:
        rest["enable_pass"] = _joined(enabled)
    if disabled := _joined([*disabled_passes(flags), *passes]):
        rest["disable_pass"] = disabled
    return chosen | rest


def _listed(flags: Flags, name: str) -> list[str]:
    return [item for item in flags.get(name, "").split(",") if item]


def _joined(names: list[str]) -> str:
    return ",".join(dict.fromkeys(names))
