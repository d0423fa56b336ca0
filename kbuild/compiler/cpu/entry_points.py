"""The entry points of a static kernel. They allocate its workspace, run its steps in order, and report a failure.

They are the same for every kernel and follow a plan that lies just after them, so LLVM compiles them only once. A
kernel of unknown sizes makes its plan on each call, and hands it to `plan_follower`.
"""

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

from kbuild.compiler.cpu import failures, plan, syscalls, team
from kbuild.compiler.cpu.elf import SharedData
from kbuild.compiler.cpu.link import Linked, link
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.plan_memory import ALIGNMENT, STACK_BYTES

# A process that has loaded kbuild's runtime has this table. Each word that is set there replaces the caller's callback.
RUNTIME_TABLE = "kbuild_runtime_1"
LAUNCH, ALLOCATE, RELEASE, OBSERVE = CALLBACKS = range(4)
_MOST_THREADS = 2048  # below the first block of any of glibc's heaps


class _Callbacks(NamedTuple):
    """What a calling convention offers."""

    launch: Callable[[Value, Value], object]  # a task, with its data
    allocate: Callable[[Value], Value]
    release: Callable[[Value, Value], object]  # a block, with its size


def runtime_data(exports: Container[str], plan_start: int) -> list[SharedData]:
    table = SharedData(RUNTIME_TABLE, 8 * len(CALLBACKS), plan_start + plan.place_of("runtime"))
    raiser = SharedData(failures.RAISER, 8 * failures.RAISERS, plan_start + plan.place_of("raiser"))
    return [data for data in (table, raiser) if data.name not in exports]


def _common_code(target: Target) -> tuple[Code, Value, Value]:
    """Also the plan that will follow it, and the function of a team's member."""
    code = Code(target)
    code.lines.append("@plan = external hidden constant i64")
    table = Value(code, "@plan", "ptr")
    code.function(
        "ptr @raiser(ptr %message)",
        lambda: failures.raiser_or_exit(code, *_shared(table, "raiser", failures.RAISERS)),
        None,
    )
    return code, table, team.define_member(code)


@functools.cache
def entry_points(target: Target) -> Linked:
    code, table, member = _common_code(target)
    first = [Value(code, "%arguments", "ptr")]
    second = [Value(code, name, "ptr") for name in ("%callbacks", "%threads", "%tensors")]
    conventions = (
        ("first", "checked", first, _first_convention),
        ("second", "second_checked", second, _second_convention),
    )
    for raising, checked, parameters, convention in conventions:
        listed = ", ".join(map(str, parameters))
        code.function(f"ptr @{checked}({listed})", functools.partial(convention, table, member), None)
        code.function(f"void @{raising}({listed})", functools.partial(raise_failure_of, f"@{checked}", parameters))
    code.function("void @direct(ptr %arguments)", lambda: _directly(table))
    code.function("void @direct_with_stack(ptr %arguments)", lambda: _directly_with_stack(table))
    return link(codegen.object_code(code.text(), target), end_symbol="plan")


def raise_failure_of(function: str, parameters: list[Value]) -> None:
    """The body of an entry point that returns nothing, around one that returns a message or null."""
    failures.raise_if_any(parameters[0].code.invoke(function, parameters, "ptr"), len(parameters))


@functools.cache
def plan_follower(target: Target) -> Linked:
    """What all kernels of unknown sizes share. After it lies a plan with no steps, which leads to the runtime.

    `follow` gives 1 if the workspace was refused.
    """
    code, _, member = _common_code(target)

    def follow() -> Value:
        return _with_any_callbacks(Value(code, "%plan", "ptr"), member).convert("zext", "i32")

    code.function("i32 @follow(ptr %plan, ptr %arguments)", follow, None)
    code.function("void @print_number(i64 %number)", lambda: syscalls.print_number(Value(code, "%number", "i64")))
    return link(codegen.object_code(code.text(), target), end_symbol="plan")


def shared_data(reference: Value) -> Value:
    """The address of an image's `SharedData`."""
    code = reference.code
    return code.load(code.offset(reference, code.load(reference, "i64"), "i8"), "ptr")


def _shared(table: Value, field: str, length: int) -> list[Value]:
    """The words that a field of the plan leads to. Null where the runtime has set none, and in an object file."""
    code = table.code

    def read() -> list[Value]:
        words = shared_data(code.offset(table, plan.place_of(field), "i8"))
        return [code.load(code.offset(words, position, "ptr"), "ptr") for position in range(length)]

    return code.when(~plan.read_header(table, field).equals(0), read, [Value(code, "null", "ptr")] * length)


def _from_runtime(table: Value) -> list[Value]:
    return _shared(table, "runtime", len(CALLBACKS))


def _first_convention(table: Value, member: Value) -> Value:
    arguments = Value(table.code, "%arguments", "ptr")
    return _follow_to_message(table, arguments, member, _given_callbacks(arguments))


def copy_pointers(into: Value, source: Value, number: Index) -> None:
    code = into.code

    def copy(position: Index, _: list[Value]) -> None:
        code.store(code.offset(into, position, "ptr"), code.load(code.offset(source, position, "ptr"), "ptr"))

    count(code, 0, number, 1, copy)


def _follow_to_message(table: Value, arguments: Value, member: Value, callbacks: _Callbacks) -> Value:
    """Runs a static kernel. Gives the message of its failure, or null."""
    code, tensors, status = table.code, plan.read_header(table, "tensors"), table.code.stack("i32")
    code.store(status, code.constant(0, "i32"))

    def with_status() -> list[Value]:
        longer = code.emit(f"alloca ptr, {tensors + 2}", "ptr")
        copy_pointers(code.offset(longer, 1, "ptr"), code.offset(arguments, 1, "ptr"), tensors)
        code.store(code.offset(longer, tensors + 1, "ptr"), status)
        return [longer]

    (arguments,) = code.when(tensors > 0, with_status, [arguments])
    is_refused = _follow_plan(table, arguments, member, _from_runtime(table), callbacks)
    messages = code.offset(table, plan.read_header(table, "messages"), "i8")
    return failures.message_at(messages, failures.number_of(is_refused, code.load(status, "i32")))


def _given_callbacks(arguments: Value) -> _Callbacks:
    code = arguments.code

    def callback(position: int) -> str:
        return code.load(code.offset(code.load(arguments, "ptr"), position, "ptr"), "ptr").name

    return _Callbacks(
        launch=lambda task, state: code.invoke(callback(LAUNCH), [task, state, code.constant(0, "i32")], "i32"),
        allocate=lambda size: code.invoke(callback(ALLOCATE), [size], "ptr"),
        release=lambda block, _: code.invoke(callback(RELEASE), [block]),
    )


def _launch_alone(task: Value, state: Value) -> None:
    task.code.invoke(task.name, [task.code.constant(0, "i32"), task.code.constant(1, "i32"), state], "i32")


def _with_any_callbacks(table: Value, member: Value) -> Value:
    """The first convention, in which the callbacks may be null. A profiler knows only the steps of static kernels."""
    code = table.code
    arguments, runtime = Value(code, "%arguments", "ptr"), _from_runtime(Value(code, "@plan", "ptr"))
    runtime[OBSERVE] = Value(code, "null", "ptr")
    given, has_none = _given_callbacks(arguments), code.load(arguments, "ptr").is_null()

    def launch(task: Value, state: Value) -> None:
        code.only_if(has_none, lambda: _launch_alone(task, state), lambda: given.launch(task, state))

    def allocate(size: Value) -> Value:
        mapped = code.when(has_none, lambda: [syscalls.map_pages(size)], [Value(code, "null", "ptr")])
        return code.when(~has_none, lambda: [given.allocate(size)], mapped)[0]

    def release(block: Value, size: Value) -> None:
        code.only_if(has_none, lambda: syscalls.unmap_pages(block, size), lambda: given.release(block, size))

    return _follow_plan(table, arguments, member, runtime, _Callbacks(launch, allocate, release))


def _directly(table: Value) -> None:
    """The first convention, for one step on one thread with no workspace. The plan takes longer than such a step."""
    code = table.code
    step = code.offset(table, plan.read_step(table, code.constant(0, "i64"), "function"), "i8")
    function = _from_runtime(table)[OBSERVE].is_null().select(step, Value(code, "@first", "ptr"))
    code.lines.append(f"tail call void {function.name}(ptr %arguments)")


def _directly_with_stack(table: Value) -> None:
    """As `_directly`, for a step with a small workspace."""
    code = table.code
    arguments, shared = Value(code, "%arguments", "ptr"), code.stack(f"[{STACK_BYTES} x i8]", ALIGNMENT)

    def run() -> None:
        private = code.offset(shared, plan.read_header(table, "shared_bytes"), "i8")
        alone = [code.constant(n, "i64") for n in (0, 1)]
        plan.call_step(table, code.constant(0, "i64"), [arguments, shared, private, *alone])

    code.only_if(_from_runtime(table)[OBSERVE].is_null(), run, lambda: code.invoke("@first", [arguments]))


def _second_convention(table: Value, member: Value) -> Value:
    code = table.code
    callbacks, threads, tensors = (Value(code, name, "ptr") for name in ("%callbacks", "%threads", "%tensors"))
    thread_count = code.load(threads, "i32")
    # Where MindSpore has worked out an unknown size, it sends a static description but calls `f(tensors, sizes)`.
    # The count is then the low half of a pointer into the heap.
    with_sizes = thread_count.compare("ugt", _MOST_THREADS)

    def launch(task: Value, state: Value) -> None:
        code.only_if(
            with_sizes,
            lambda: _launch_alone(task, state),
            lambda: code.invoke(code.load(callbacks, "ptr").name, [task, state, state, thread_count], "i32"),
        )

    arguments = code.offset(with_sizes.select(callbacks, tensors), -1, "ptr")
    return _follow_to_message(table, arguments, member, _Callbacks(launch, syscalls.map_pages, syscalls.unmap_pages))


def _follow_plan(table: Value, arguments: Value, member: Value, runtime: list[Value], callbacks: _Callbacks) -> Value:
    """Gives whether the workspace was refused. Each word set in `runtime` takes the place of the caller's callback."""
    code, (launch, allocate, release) = table.code, callbacks
    team.observe(runtime[OBSERVE], table, 0)
    threads = plan.read_header(table, "threads")
    needed = plan.read_header(table, "workspace_bytes")
    large, size, is_kept = needed > STACK_BYTES, needed + ALIGNMENT, ~runtime[ALLOCATE].is_null()
    on_stack = code.stack(f"[{STACK_BYTES + ALIGNMENT} x i8]")
    (block,) = code.when(large & ~is_kept, lambda: [allocate(size)], [on_stack])
    (block,) = code.when(large & is_kept, lambda: [code.invoke(runtime[ALLOCATE].name, [size], "ptr")], [block])
    workspace = code.offset(block, -block.convert("ptrtoint", "i64") & ALIGNMENT - 1, "i8")

    def on_threads() -> None:
        state = team.start_call(table, arguments, workspace, runtime[OBSERVE])
        wanted = plan.read_header(table, "worthwhile_threads").convert("trunc", "i32")
        code.only_if(
            runtime[LAUNCH].is_null(),
            lambda: launch(member, state),
            lambda: code.invoke(runtime[LAUNCH].name, [member, state, wanted], "i32"),
        )

    def run() -> None:
        code.only_if(threads > 1, on_threads, lambda: team.run_alone(table, arguments, workspace, runtime[OBSERVE]))
        code.only_if(large & ~is_kept, lambda: release(block, size))
        code.only_if(large & is_kept, lambda: code.invoke(runtime[RELEASE].name, [block]))

    code.only_if(~block.is_null(), run)
    return block.is_null()
