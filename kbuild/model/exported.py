"""Reads a graph as one list of ops, whose shapes are in terms of its inputs' unknown extents.

Calls are inlined, and what the graph works out from shapes is worked out here.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.description import canonical, sizes
from kbuild.description.errors import DescriptionError, InvalidOpError, UnsupportedOpError
from kbuild.description.graph import UNKNOWN, Shape
from kbuild.description.translate import Translation
from kbuild.model import dataflow, mindir
from kbuild.model.describing import describe
from kbuild.model.errors import ModelError
from kbuild.model.functors import FUNCTORS
from kbuild.model.in_place import without_writes_into_results
from kbuild.model.operands import SIGNATURES, SIGNATURES_FOR_ANY_SIZES, WRITTEN_OPERANDS
from kbuild.model.ordering import Ordering
from kbuild.model.scalars import ON_SCALARS, ON_SHAPES, Undecided
from kbuild.model.schema import Kind
from kbuild.model.shapes import numbers_in, told_by_operands
from kbuild.model.spelling import drawing, spelled
from kbuild.model.values import Closure, Literal, Op, Pack, Result, Storage, Tensor, Token, Value, leaves, new_value

_DEEPEST_CALL, _LIKELY_BATCH, _LIKELY_LENGTH = 100, 1, 64
_AS_TENSORS, _FROM_TENSORS = ("ScalarToTensor", "TupleToTensor"), ("TensorToScalar", "TensorToTuple")


class Exported(NamedTuple):
    inputs: dict[str, Storage]
    ops: list[Op]
    result: Value
    hints: dict[str, int]  # a likely value for each unknown size
    limits: list[tuple[int, int]]  # the first of each is at most the second


class _EqualSizesError(Exception):
    """Two sizes meet, so the inputs must be read again with one for both."""


def read_exported(
    model: Any, dims: Mapping[str, int], parameters: list[Storage], given_shapes: Sequence[Shape] = ()
) -> Exported:
    """`dims` fixes unknown extents, by `input.axis`. `given_shapes` stand for those that the inputs declare.

    Raises `ModelError`.
    """
    names = [str(x.name).rpartition(":")[2] for x in model.graph.input]
    kinds = [mindir.input_type(x, allows_unknown=True) for x in model.graph.input]
    types = [kind for kind in kinds if isinstance(kind, mindir.TensorType)]
    if len(types) < len(kinds) or len(set(names)) < len(names):
        raise ModelError("has an input that is not a tensor, or two of one name")
    if any(kind.shape == mindir.UNKNOWN_RANK for kind in types):
        raise ModelError("has an input of unknown rank")
    axes = [f"{name}.{axis}" for name, x in zip(names, types) for axis, n in enumerate(x.shape) if n == UNKNOWN]
    if strangers := [
        key for key, value in dims.items() if key.partition(".")[0] in names and (key not in axes or value < 1)
    ]:
        raise ModelError(
            f"cannot take --dim {strangers[0]}: its unknown sizes are {', '.join(axes) or 'none'}, each at least 1"
        )
    shapes = [_symbolic(kind.shape, position, name, dims) for position, (name, kind) in enumerate(zip(names, types))]
    shapes = list(given_shapes or shapes)
    while True:
        inputs = {name: Storage(mindir.TensorType(x, kind.dtype)) for name, x, kind in zip(names, shapes, types)}
        try:
            return _Reader(model, inputs, parameters).exported()
        except _EqualSizesError as meeting:
            atom, size = meeting.args
            shapes = [tuple(sizes.substituted(extent, {atom: size}) for extent in shape) for shape in shapes]


def needed(ops: Sequence[Op], outputs: Collection[Value]) -> list[Op]:
    """Those that lead to an output or a write. A refused one has no spelling, and counts by all that it uses."""
    wanted, kept = set(outputs), []
    for op in reversed(ops):
        if op.writes or not wanted.isdisjoint((*leaves(op.result), *(op.spelling.results if op.spelling else ()))):
            kept.append(op)
            wanted.update(op.spelling.reads() if op.spelling else op.uses())
    return kept[::-1]


def accepted(exported: Exported) -> list[Op]:
    """The ops that matter, each with a refusal if it cannot be in a kernel."""
    ops = needed(exported.ops, list(leaves(exported.result)))
    used = {*leaves(exported.result), *(x for op in ops for x in (op.spelling.reads() if op.spelling else op.uses()))}
    for op in ops:
        if not op.refusal and any(x in used for x in leaves(op.result) if x not in op.spelling.results):
            op.refusal = "has a result that is read"
    return ops


def ranges_of(exported: Exported) -> dict[str, list[int | None]]:
    """For each size its least and its greatest value, by the limits that are about it alone."""
    ranges: dict[str, list[Any]] = {name: [1, None] for name in exported.hints}
    for smaller, larger in exported.limits:
        terms = dict(sizes.terms_of(sizes.spelled_out(larger - smaller)))
        spare = terms.pop((), 0)
        for atoms, factor in terms.items() if len(terms) == 1 else ():
            if (known := ranges.get("*".join(atom.text for atom in atoms))) and factor > 0:
                known[0] = max(known[0], -(spare // factor))
            elif known:
                known[1] = min(known[1] or spare, spare // -factor)
    return ranges


def _symbolic(shape: Shape, position: int, name: str, dims: Mapping[str, int]) -> Shape:
    def extent(axis: int) -> int:
        hint = _LIKELY_LENGTH if axis else _LIKELY_BATCH
        return dims.get(f"{name}.{axis}") or sizes.unknown_extent(position, axis, 1, hint)

    return tuple(extent(axis) if n == UNKNOWN else n for axis, n in enumerate(shape))


def _equate(left: int, right: int) -> None:
    """The later input's extent gives way. Does nothing unless one is a bare extent."""
    pairs = ((sizes.only_atom(one, "extent"), other) for one, other in ((left, right), (right, left)))
    usable = [(atom, other) for atom, other in pairs if atom and atom not in sizes.extents_in(other)]
    if usable := [
        (atom, other) for atom, other in usable if all(x.operands < atom.operands for x in sizes.extents_in(other))
    ]:
        raise _EqualSizesError(*usable[0])


class _Reader:
    def __init__(self, model: Any, inputs: dict[str, Storage], parameters: list[Storage]) -> None:
        self._graphs, self._inputs = (model.graph, *model.functions), inputs
        self._primitives, self._shared = dataflow.primitives_of(model), dataflow.constants_of(model)
        writers = {name for name, attributes in self._primitives.values() if attributes.get("side_effect_mem")}
        self._views = writers if all(name.endswith("View") for name in writers) else set()  # copies would do as well
        self._shared |= zip((x.name for x in model.graph.parameter), parameters)
        extents = (extent for x in inputs.values() for extent in x.type.shape)
        self._hints = {atom.text: atom.hint for extent in extents for atom in sorted(sizes.extents_in(extent))}
        self._ordering, self._calls = Ordering(), itertools.count()
        self._ops: list[Op] = []
        self._limits: list[tuple[int, int]] = []
        self._numbers: dict[Value, Literal] = {}  # for the tensors that were made of sizes
        self._inferred: dict[str, tuple[str, list[Shape]]] = {}

    def exported(self) -> Exported:
        result, _ = self._call(Closure(0, []), list(self._inputs.values()), [], 0)
        self._ordering.order_uses(self._ops)
        result = without_writes_into_results(self._ops, result, self._ordering.precedes)
        for op in self._ops:
            op.spelling = None if op.refusal else spelled(op, _SIGNATURES)  # its operands may have been renamed
        return Exported(self._inputs, self._ops, result, self._hints, self._limits)

    def _call(self, callee: Value, arguments: list[Value], waits_for: list[str], depth: int) -> tuple[Value, str]:
        """Gives the result, and its name in the ordering."""
        while isinstance(callee, Closure) and not isinstance(callee.function, int):
            arguments, callee = callee.arguments + arguments, callee.function
        if not isinstance(callee, Closure) or not isinstance(callee.function, int) or depth > _DEEPEST_CALL:
            raise ModelError("has a loop or a branch on a tensor, or an index that MindSpore works out as it runs")
        graph, arguments, prefix = self._graphs[callee.function], callee.arguments + arguments, f"{next(self._calls)}:"
        if len(graph.input) != len(arguments) or len(self._ops) > mindir.MAX_NODES:
            raise ModelError("is damaged, or has too many ops")
        values = dict(zip((x.name for x in graph.input), arguments))
        for name in values:
            self._ordering.add(prefix + name, waits_for, None)

        def value_of(name: str) -> Value:
            if not (value := values.get(name) or self._shared.get(name)):
                raise ModelError(f"uses {name[:80]!r} where it is not defined")
            return value

        for node in (node for node in graph.node if node.op_type != "Constant"):
            name, attributes = self._primitives.get(node.op_type, ("", {}))
            is_view = name in self._views
            name, attributes = (name.removesuffix("View"), {}) if is_view else (name, attributes)
            names = [*node.input] if name else [str(node.op_type).removeprefix("REF::"), *node.input]
            operands, earlier = list(map(value_of, names)), [prefix + x for x in names]
            operands = [x for x in operands if not (is_view and isinstance(x, Token))]
            if not name:
                values[node.name], last = self._call(operands[0], operands[1:], earlier, depth + 1)
                self._ordering.add(prefix + node.name, [last], None)
            elif value := self._structure(name, attributes, operands, node):
                values[node.name] = value
                self._ordering.add(prefix + node.name, earlier, None)
            else:
                op = Op(name, attributes, operands, node, f"{graph.name}:%{len(self._ops)}")
                values[node.name] = self._add(op, prefix + node.name, earlier)
        return value_of(graph.output[0].name), prefix + graph.output[0].name

    def _structure(self, name: str, attributes: dict[str, Any], operands: list[Value], node: Any) -> Value | None:
        """The value of a node that needs no kernel."""
        literals = [x.value for x in operands if isinstance(x, Literal)]
        if name in ON_SHAPES and operands and isinstance(operands[0], Tensor):
            return Literal(ON_SHAPES[name](operands[0].type.shape), None)
        if name == "ShapeCalc":
            return _calculated(attributes, [self._numbers.get(x, x) for x in operands])
        if name in _FROM_TENSORS and operands[0] in self._numbers:
            return self._numbers[operands[0]]
        if name == "Switch" and literals and len(operands) == 3:
            return operands[1] if self._decided(literals[0], operands[1], operands[2], node) else operands[2]
        if name in dataflow.SEQUENCES:
            is_list = name != "MakeTuple" or any(x.name == "shape" and x.type == Kind.LIST for x in node.attribute)
            if len(literals) < len(operands):
                return Pack(operands, is_list)
            return Literal(literals if is_list else tuple(literals), None)
        if name in ON_SCALARS and len(literals) == len(operands):
            try:
                return Literal(ON_SCALARS[name](*literals), None)
            except (UnsupportedOpError, TypeError, ArithmeticError, LookupError):
                raise ModelError(f"needs a size's value for {name}, at {node.domain}; --dim gives it") from None
        return dataflow.structure(name, operands, mindir.OPAQUE)

    def _decided(self, condition: Any, if_true: Value, if_false: Value, node: Any) -> bool:
        """Where one branch only raises, the model takes just the sizes that lead to the other."""
        if not isinstance(condition, Undecided):
            return bool(condition)
        if self._raises(if_true) and condition.ordered:
            condition = ON_SCALARS["BoolNot"](condition)._replace(is_negated=True)
        if not self._raises(if_true if condition.is_negated else if_false):
            raise ModelError(f"branches on a size, at {node.domain}; --dim gives it")
        for left, right in condition.equal:
            _equate(left, right)
            raise ModelError(f"demands that {left} be {right}, at {node.domain}; --dim gives such sizes")
        self._limits += condition.ordered
        return not condition.is_negated

    def _raises(self, branch: Value) -> bool:
        while isinstance(branch, Closure) and not isinstance(branch.function, int):
            branch = branch.function
        is_graph = isinstance(branch, Closure) and isinstance(branch.function, int)
        nodes = self._graphs[branch.function].node if is_graph else ()  # type: ignore[union-attr,index]
        return any(self._primitives.get(node.op_type, ("",))[0] == "raise" for node in nodes)

    def _add(self, op: Op, name: str, waits_for: list[str]) -> Value:
        kinds = (mindir.type_of(x, allows_unknown=True) for x in op.message.attribute if x.name == "shape")
        op.result = new_value(next(kinds, mindir.OPAQUE), op)
        op.operands = [self._numbers.get(x, x) if _takes_sizes(op, n) else x for n, x in enumerate(op.operands)]
        if op.name in _AS_TENSORS and isinstance(op.operands[0], Literal):
            self._numbers[op.result] = op.operands[0]
        self._ops.append(op)
        self._ordering.add(name, waits_for, op)
        try:
            value = dataflow.with_effects(op)
        except ModelError as error:
            value, op.refusal = op.result, str(error).partition(op.name)[2].lstrip(", ") or "has no rule"
        op.refusal = op.refusal or self._sized(op)
        for result in leaves(op.result) if op.refusal else ():  # so that the ops after it can be looked at too
            if isinstance(result, Result):
                result.type = result.type._replace(shape=_guessed(result.type.shape, op))
        if op.name.startswith("Inplace") and isinstance(value, Storage):
            assignment = Op("Assign", {}, [value, op.result], op.message, op.identity, writes=op.writes)
            assignment.result, op.writes = Result(value.type, assignment), []
            self._ops.append(assignment)
            self._ordering.add(name, [name], assignment)
        return value

    def _sized(self, op: Op) -> str:
        """Fills in the shapes of its results. Gives why it is refused, if it is."""
        results = [x for x in leaves(op.result) if isinstance(x, Result)]
        if op.name not in _SIGNATURES:
            return "has no rule"
        try:
            for result, shape in zip(results, told_by_operands(op, [x.type.shape for x in results])):
                result.type = result.type._replace(shape=tuple(map(sizes.as_extent, shape)))
        except (InvalidOpError, UnsupportedOpError, IndexError, TypeError) as error:
            return str(error)
        writes, op.writes = op.writes, [x for x in op.writes if not op.name.startswith("Inplace")]
        op.spelling, op.writes = spelled(op, _SIGNATURES), writes
        if not op.spelling:
            return "has operands that its rule does not know"
        op.spelling = drawing(op.spelling) if op.name == "Dropout" else op.spelling
        document = describe([op], op.spelling.results, (), self._hints).document
        key = canonical.digest(document)
        if key not in self._inferred:
            self._inferred[key] = self._translated(document, op.spelling.name)
        refusal, shapes = self._inferred[key]
        if op.name in WRITTEN_OPERANDS:
            shapes = [x.type.shape for x in op.writes]
        for result, shape in zip(results, () if refusal else shapes):
            result.type = result.type._replace(shape=shape[: len(result.type.shape)])
        return refusal

    def _translated(self, document: dict[str, Any], name: str) -> tuple[str, list[Shape]]:
        try:
            translation = Translation.of(document)
            translation.run(is_fragment=True)
        except DescriptionError as error:
            return error.cause, []
        for condition in translation.builder.conditions:
            if not sizes.only_atom(condition.left, "min"):
                _equate(condition.left, condition.right)
        self._limits += translation.builder.limits
        shapes = [translation.tensors[x["tensor_name"]].shape for x in document["op_desc"][-1]["output_desc"]]
        return translation.unsupported.partition(f"{name}' ")[2] or translation.unsupported, shapes


_SIGNATURES = SIGNATURES | SIGNATURES_FOR_ANY_SIZES


def _calculated(attributes: dict[str, Any], operands: list[Value]) -> Literal:
    def given(x: Value, is_shape: bool) -> Any:
        if isinstance(x, Pack):
            return [given(item, is_shape) for item in x.items]
        if isinstance(x, Literal):
            return () if is_shape and not isinstance(x.value, tuple | list) else x.value
        return x.type.shape if is_shape and isinstance(x, Tensor) else numbers_in(x)

    name = str(attributes.get("functor")).removeprefix("ShapeCalc_")
    try:
        return Literal(FUNCTORS[name](*map(given, operands, attributes["only_depend_shape"])), None)
    except (LookupError, TypeError, InvalidOpError, UnsupportedOpError):
        raise ModelError(f"has a gradient that works out shapes by {name[:80]}, which kbuild does not know") from None


def _takes_sizes(op: Op, position: int) -> bool:
    return position > 0 and op.name in ("Reshape", "BroadcastTo", "Tile", "StridedSlice", "Slice", "Conv2DTranspose")


def _guessed(shape: Shape, op: Op) -> Shape:
    first: Sequence[int] = next((x.type.shape for x in op.uses() if isinstance(x, Tensor)), ())
    return tuple(own if n in (UNKNOWN, -2) else n for n, own in zip(shape, itertools.chain(first, itertools.repeat(1))))
