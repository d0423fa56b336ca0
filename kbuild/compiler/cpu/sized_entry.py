"""The entry points of a kernel whose sizes are known only when it is called.

They check the sizes, pick the program that suits them, and work out its plan. From there it runs as a static one does.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu import entry_points, plan, syscalls
from kbuild.compiler.cpu.elf import Image
from kbuild.compiler.cpu.emit_module import LAUNCH_TICKS, Program
from kbuild.compiler.cpu.link import link
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value, count
from kbuild.compiler.llvm.sized_code import SizedCode
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.plan_memory import ALIGNMENT, STACK_BYTES
from kbuild.description import Graph
from kbuild.description.sizes import Condition, extents_in, is_known

_MOST_SHAPES_SHOWN = 12
_QUICK_TO_COMPILE = "noinline optnone"


class Case(NamedTuple):
    """A program, and what a call must meet for it to run."""

    program: Program
    conditions: Sequence[Condition]


def code_for(graph: Graph, target: Target) -> SizedCode:
    """Every function has `%arguments`: the callbacks, the tensors, and then the sizes."""
    tensors = len(graph.inputs) + len(graph.outputs)
    return SizedCode(target, lambda code, *place: code.load(_extent_address(code, tensors, *place), "i64"))


def _extent_address(code: Code, tensors: int, argument: int, axis: int) -> Value:
    sizes = code.load(code.offset(Value(code, "%arguments", "ptr"), 1 + tensors, "ptr"), "ptr")
    own = code.load(code.offset(sizes, argument, "ptr"), "ptr")
    return code.offset(own, 1 + axis, "i64")  # an offset, the shape, the strides


def write_entries(code: SizedCode, name: str, graph: Graph, cases: Sequence[Case]) -> None:
    """A second case takes every sound call that the first does not. Without one, such a call's results are empty."""
    code.lines += ["declare hidden void @follow(ptr, ptr)", "declare hidden void @print_number(i64)"]
    code.function("void @sized(ptr %arguments)", lambda: _check_and_run(code, name, graph, cases))
    code.function("void @second(ptr %tensors, ptr %sizes)", lambda: _without_callbacks(code, graph))
    code.function("i32 @shapes(ptr %arguments)", lambda: _fill_in_shapes(code, graph), None, _QUICK_TO_COMPILE)


def sized_image(name: str, ir: str, target: Target) -> Image:
    common = entry_points.plan_follower(target._replace(fast_math=False))
    start, head = len(common.code), plan.packed(plan.Header(0, 0, 0, 0, 0, 0), [])
    placed = {symbol: place.start for symbol, place in common.functions.items()}
    own = link(codegen.object_code(ir, target), start + len(head), placed=placed)
    symbols = {name: "second", f"{name}_sized": "sized", f"{name}_shapes": "shapes"}
    exports = {symbol: own.functions[function] for symbol, function in symbols.items()}
    return Image(target.arch, common.code + head + own.code, exports, entry_points.runtime_table(exports, start))


def _without_callbacks(code: Code, graph: Graph) -> None:
    """MindSpore's convention."""
    tensors = len(graph.inputs) + len(graph.outputs)
    arguments = code.stack(f"[{tensors + 2} x ptr]")

    def copy(position: Index, _: list[Value]) -> None:
        tensor = code.load(code.offset(Value(code, "%tensors", "ptr"), position, "ptr"), "ptr")
        code.store(code.offset(arguments, position + 1, "ptr"), tensor)

    code.store(arguments, Value(code, "null", "ptr"))
    count(code, 0, tensors, 1, copy)
    code.store(code.offset(arguments, 1 + tensors, "ptr"), Value(code, "%sizes", "ptr"))
    code.invoke("@sized", [arguments])


def _fill_in_shapes(code: SizedCode, graph: Graph) -> Value:
    """Gives 1 if the inputs fit one another."""
    inputs, tensors = len(graph.inputs), len(graph.inputs) + len(graph.outputs)
    for position, (declared, source) in enumerate(graph.outputs, inputs):
        for axis, extent in enumerate(declared.shape):
            if not is_known(extent):
                value = code.constant(source.shape[axis] if source else 1, "i64")
                code.store(_extent_address(code, tensors, position, axis), value)
    of_inputs = [
        x for x in graph.conditions if all(y.operands[0] < inputs for y in extents_in(x.left) | extents_in(x.right))
    ]
    return (~code.broken(of_inputs)).convert("zext", "i32")


def _check_and_run(code: SizedCode, name: str, graph: Graph, cases: Sequence[Case]) -> None:
    """Only the first case's test is on the way of a usual call."""

    def others() -> None:
        code.only_if(code.broken(graph.conditions), lambda: _refuse(code, name, graph), run_second)

    def run_second() -> None:
        for case in cases[1:]:
            _by_plan(code, case.program)

    code.only_if(code.broken(cases[0].conditions), lambda: _aside(code, others), lambda: _run(code, cases[0].program))


def _aside(code: Code, body: Callable[[], None]) -> None:
    """In a function of its own, for code whose speed does not count."""
    name = code.fresh("@aside")
    code.function(f"void {name}(ptr %arguments)", body, attributes=_QUICK_TO_COMPILE)
    code.invoke(name, [Value(code, "%arguments", "ptr")])


def _refuse(code: Code, name: str, graph: Graph) -> None:
    parts: list[str | Value] = [f"kbuild: error: the kernel {name} was given sizes that do not fit one another:"]
    for tensor in graph.inputs[:_MOST_SHAPES_SHOWN]:
        for axis, extent in enumerate(tensor.shape):
            parts += [", " if axis else " [", str(extent) if is_known(extent) else as_value(code, extent)]
        parts.append("]")
    for kind, run in itertools.groupby([*parts, "\n"], type):
        if kind is str:
            syscalls.print_error(code, "".join(map(str, run)))
        else:
            code.invoke("@print_number", [x for x in run if isinstance(x, Value)])
    syscalls.exit_with_failure(code)


def _run(code: Code, program: Program) -> None:
    """A small call skips the plan, which would take longer than its steps."""
    arguments, needed = Value(code, "%arguments", "ptr"), program.shared_bytes + program.private_bytes

    def directly() -> None:
        shared = code.stack(f"[{STACK_BYTES} x i8]", ALIGNMENT) if needed != 0 else arguments
        private, alone = code.offset(shared, program.shared_bytes, "i8"), [code.constant(n, "i64") for n in (0, 1)]
        for step in program.steps:
            code.invoke(f"@{step.name}", [arguments, shared, private, *alone, Value(code, "null", "ptr")])

    is_small = (as_value(code, program.shared_ticks) < LAUNCH_TICKS) & (as_value(code, needed) <= STACK_BYTES)
    code.only_if(is_small, directly, lambda: _aside(code, lambda: _by_plan(code, program)))


def _by_plan(code: Code, program: Program) -> None:
    table = code.stack(f"[{plan.size_of(len(program.steps))} x i8]")
    sizes = (program.shared_bytes, program.private_bytes)
    words: list[Index] = [*plan.Header(0, *sizes, program.threads, program.worthwhile_threads, len(program.steps))]
    for step in program.steps:
        distance = Value(code, f"@{step.name}", "ptr").convert("ptrtoint", "i64") - table.convert("ptrtoint", "i64")
        words += [distance, step.threads, step.pieces, 0]
    for position, word in enumerate(words):
        code.store(code.offset(table, position, "i64"), as_value(code, word))
    code.invoke("@follow", [table, Value(code, "%arguments", "ptr")])
