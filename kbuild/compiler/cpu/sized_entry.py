"""The entry points of a kernel whose sizes are known only when it is called.

They check the sizes, pick the program that suits them, and work out its plan. From there it runs as a static one does.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu import entry_points, failures, plan, syscalls
from kbuild.compiler.cpu.elf import Image
from kbuild.compiler.cpu.emit_module import StepCode, header_of, planned_steps
from kbuild.compiler.cpu.link import link_all
from kbuild.compiler.cpu.program import Program
from kbuild.compiler.cpu.scheduling import LAUNCH_TICKS
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value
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
    functions: Sequence[StepCode]
    conditions: Sequence[Condition]


def code_for(graph: Graph, target: Target) -> SizedCode:
    """Every function has `%arguments`: the callbacks, the tensors with any status, and then the sizes."""
    tensors = _tensors(graph.with_status_output())
    return SizedCode(target, lambda code, *place: code.load(_extent_address(code, tensors, *place), "i64"))


def _tensors(graph: Graph) -> int:
    return len(graph.inputs) + len(graph.outputs)


def _extent_address(code: Code, tensors: int, argument: int, axis: int) -> Value:
    sizes = code.load(code.offset(Value(code, "%arguments", "ptr"), 1 + tensors, "ptr"), "ptr")
    own = code.load(code.offset(sizes, argument, "ptr"), "ptr")
    return code.offset(own, 1 + axis, "i64")  # an offset, the shape, the strides


def write_entries(code: SizedCode, name: str, graph: Graph, cases: Sequence[Case]) -> None:
    """A second case takes every sound call that the first does not. Without one, such a call's results are empty."""
    code.lines += [
        f"declare hidden {x}" for x in ("i32 @follow(ptr, ptr)", "void @print_number(i64)", "ptr @raiser(ptr)")
    ]
    messages, given = (
        code.table(list(failures.packed(failures.messages_of(name, graph))), "i8"),
        [Value(code, "%given", "ptr")],
    )
    second = [Value(code, "%tensors", "ptr"), Value(code, "%sizes", "ptr")]

    def define(header: str, body: Callable[[], Value], attributes: str = "") -> None:
        code.function(header, body, None, attributes)

    def run() -> Value:
        return failures.message_at(messages, _check_and_run(code, name, graph, cases))

    if graph.status:
        define("ptr @run(ptr %arguments)", run)
        define("ptr @checked(ptr %given)", lambda: _with_status(code, graph, "@run", "ptr"))
        define("i32 @fill(ptr %arguments)", lambda: _fill_in_shapes(code, graph), _QUICK_TO_COMPILE)
        define("i32 @shapes(ptr %given)", lambda: _with_status(code, graph, "@fill", "i32"), _QUICK_TO_COMPILE)
    else:
        define("ptr @checked(ptr %arguments)", run)
        define("i32 @shapes(ptr %arguments)", lambda: _fill_in_shapes(code, graph), _QUICK_TO_COMPILE)
    define("ptr @second_checked(ptr %tensors, ptr %sizes)", lambda: _without_callbacks(code, graph))
    code.function("void @sized(ptr %given)", lambda: entry_points.raise_failure_of("@checked", given))
    code.function(
        "void @second(ptr %tensors, ptr %sizes)", lambda: entry_points.raise_failure_of("@second_checked", second)
    )


def sized_image(name: str, objects: Sequence[bytes], target: Target) -> Image:
    common = entry_points.plan_follower(target._replace(fast_math=False))
    start, head = len(common.code), plan.packed(plan.Header(0, 0, 0, 0, 0), [])
    placed = {symbol: place.start for symbol, place in common.functions.items()}
    own = link_all(objects, start + len(head), placed)
    symbols = {name: "second", **{f"{name}_{function}": function for function in ("sized", "checked", "shapes")}}
    exports = {symbol: own.functions[function] for symbol, function in symbols.items()}
    return Image(target.arch, common.code + head + own.code, exports, entry_points.runtime_data(exports, start))


def _without_callbacks(code: Code, graph: Graph) -> Value:
    """MindSpore's convention."""
    tensors = _tensors(graph)
    arguments = code.stack(f"[{tensors + 2} x ptr]")
    code.store(arguments, Value(code, "null", "ptr"))
    entry_points.copy_pointers(code.offset(arguments, 1, "ptr"), Value(code, "%tensors", "ptr"), tensors)
    code.store(code.offset(arguments, 1 + tensors, "ptr"), Value(code, "%sizes", "ptr"))
    return code.invoke("@checked", [arguments], "ptr")


def _with_status(code: Code, graph: Graph, function: str, result: str) -> Value:
    """Calls it with a status put in after the caller's tensors."""
    given, end = Value(code, "%given", "ptr"), 1 + _tensors(graph)
    arguments, status = code.stack(f"[{end + 2} x ptr]"), code.stack("i32")
    code.store(status, code.constant(0, "i32"))
    entry_points.copy_pointers(arguments, given, end)
    code.store(code.offset(arguments, end, "ptr"), status)
    code.store(code.offset(arguments, end + 1, "ptr"), code.load(code.offset(given, end, "ptr"), "ptr"))
    return code.invoke(function, [arguments], result)


def _fill_in_shapes(code: SizedCode, graph: Graph) -> Value:
    """Gives 1 if the inputs fit one another."""
    inputs, tensors = len(graph.inputs), _tensors(graph.with_status_output())
    for position, (declared, source) in enumerate(graph.outputs, inputs):
        for axis, extent in enumerate(declared.shape):
            if not is_known(extent):
                value = code.constant(source.shape[axis] if source else 1, "i64")
                code.store(_extent_address(code, tensors, position, axis), value)
    of_inputs = [
        x for x in graph.conditions if all(y.operands[0] < inputs for y in extents_in(x.left) | extents_in(x.right))
    ]
    return (~code.broken(of_inputs)).convert("zext", "i32")


def _either(code: Code, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    result = code.stack("i32")
    code.only_if(condition, lambda: code.store(result, if_true()), lambda: code.store(result, if_false()))
    return code.load(result, "i32")


def _check_and_run(code: SizedCode, name: str, graph: Graph, cases: Sequence[Case]) -> Value:
    """Gives the number of the failure, or 0. Only the first case's test is on the way of a usual call."""

    def others() -> Value:
        return _either(code, code.broken(graph.conditions), lambda: _refuse(code, name, graph), run_second)

    def run_second() -> Value:
        return _by_plan(code, cases[1]) if cases[1:] else code.constant(0, "i32")

    is_unusual = code.broken(cases[0].conditions)
    failure = _either(code, is_unusual, lambda: _aside(code, others), lambda: _run(code, cases[0]))
    if not graph.status:
        return failure
    status = code.load(code.offset(Value(code, "%arguments", "ptr"), 1 + _tensors(graph), "ptr"), "ptr")
    return (failure > 0).select(failure, failures.number_of(code.constant(False, "i1"), code.load(status, "i32")))


def _aside(code: Code, body: Callable[[], Value]) -> Value:
    """In a function of its own, for code whose speed does not count."""
    name = code.fresh("@aside")
    code.function(f"i32 {name}(ptr %arguments)", body, None, _QUICK_TO_COMPILE)
    return code.invoke(name, [Value(code, "%arguments", "ptr")], "i32")


def _refuse(code: Code, name: str, graph: Graph) -> Value:
    """Prints the sizes, which a failure's fixed message cannot hold."""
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
    return code.constant(failures.SIZES_FAILURE, "i32")


def _run(code: Code, case: Case) -> Value:
    """A small call skips the plan, which would take longer than its steps."""
    program, arguments = case.program, Value(code, "%arguments", "ptr")
    needed = program.shared_bytes + program.private_bytes

    def directly() -> Value:
        shared = code.stack(f"[{STACK_BYTES} x i8]", ALIGNMENT) if needed != 0 else arguments
        private, alone = code.offset(shared, program.shared_bytes, "i8"), [code.constant(n, "i64") for n in (0, 1)]
        for step in case.functions:
            code.invoke(f"@{step.function}", [arguments, shared, private, *alone, Value(code, "null", "ptr")])
        return code.constant(0, "i32")

    if any(step.places for step in case.functions):  # only the plan has those
        return _aside(code, lambda: _by_plan(code, case))
    is_small = (as_value(code, program.shared_ticks) < LAUNCH_TICKS) & (as_value(code, needed) <= STACK_BYTES)
    return _either(code, is_small, directly, lambda: _aside(code, lambda: _by_plan(code, case)))


def _by_plan(code: Code, case: Case) -> Value:
    places = [place for x in case.functions for place in x.places]
    table = code.stack(f"[{plan.size_of(len(case.functions), len(places))} x i8]")
    words: list[Index] = [*header_of(case.program)]
    steps = planned_steps(case.program, case.functions)
    for x, step in zip(case.functions, steps):
        distance = Value(code, f"@{x.function}", "ptr").convert("ptrtoint", "i64") - table.convert("ptrtoint", "i64")
        words += [distance, *step[1:]]
    for position, word in enumerate([*words, *places]):
        code.store(code.offset(table, position, "i64"), as_value(code, word))
    return code.invoke("@follow", [table, Value(code, "%arguments", "ptr")], "i32") * failures.MEMORY_FAILURE
