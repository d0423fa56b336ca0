"""The two entry points of a static kernel. They allocate its workspace and run its steps in order.

They are the same for every kernel and follow a plan that lies just after them, so LLVM compiles them only once.
"""

import functools
import struct
from collections.abc import Callable

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.cpu.elf import Image
from kbuild.compiler.cpu.emit_module import Program
from kbuild.compiler.cpu.link import Linked, link
from kbuild.compiler.cpu.target import Target
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.compiler.passes.plan_memory import ALIGNMENT, STACK_BYTES

_LAUNCH, _MALLOC, _FREE = range(3)  # in the table of callbacks
_MOST_THREADS = 2048  # below the first block of any of glibc's heaps
_PLAN = struct.Struct("<qq")  # the workspace's bytes, and the number of steps
_STEP = struct.Struct("<qq")  # its function's distance from the plan, and whether it runs on every thread


def static_image(name: str, program: Program, target: Target) -> Image:
    entries = entry_points(target)
    plan_size = _PLAN.size + _STEP.size * len(program.steps)
    own = link(codegen.object_code(program.ir, target), len(entries.code) + plan_size)
    plan = _PLAN.pack(program.scratch_bytes, len(program.steps))
    for function, threaded in program.steps:
        plan += _STEP.pack(own.functions[function].start - len(entries.code), threaded)
    first, threaded = program.steps[0]
    needs_plan = threaded or len(program.steps) > 1 or program.scratch_bytes
    exports = {
        f"{name}_kernel": entries.functions["first"] if needs_plan else own.functions[first],
        name: entries.functions["second"],
    }
    return Image(target.arch, entries.code + plan + own.code, exports)


@functools.cache
def entry_points(target: Target) -> Linked:
    code = Code(target)
    code.lines.append("@plan = external hidden constant i64")
    code.function("void @first(ptr %arguments)", lambda: _first_convention(code))
    code.function("void @second(ptr %callbacks, ptr %threads, ptr %tensors)", lambda: _second_convention(code))
    return link(codegen.object_code(code.text(), target), end_symbol="plan")


def _first_convention(code: Code) -> None:
    arguments, zero = Value(code, "%arguments", "ptr"), code.constant(0, "i32")

    def callback(position: int) -> str:
        return code.load(code.offset(code.load(arguments, "ptr"), position, "ptr"), "ptr").name

    _follow_plan(
        arguments,
        launch=lambda function, shared: code.invoke(callback(_LAUNCH), [function, shared, zero], "i32"),
        allocate=lambda size: code.invoke(callback(_MALLOC), [size], "ptr"),
        release=lambda block, _: code.invoke(callback(_FREE), [block]),
    )


def _second_convention(code: Code) -> None:
    callbacks, threads, tensors = (Value(code, name, "ptr") for name in ("%callbacks", "%threads", "%tensors"))
    thread_count = code.load(threads, "i32")
    # Where MindSpore has worked out an unknown size, it sends a static description but calls `f(tensors, sizes)`.
    # The count is then the low half of a pointer into the heap.
    with_sizes = thread_count.compare("ugt", _MOST_THREADS)

    def launch(function: Value, shared: Value) -> None:
        code.only_if(
            with_sizes,
            lambda: code.invoke(function.name, [code.constant(0, "i32"), code.constant(1, "i32"), shared], "i32"),
            lambda: code.invoke(code.load(callbacks, "ptr").name, [function, shared, shared, thread_count], "i32"),
        )

    _follow_plan(
        code.offset(with_sizes.select(callbacks, tensors), -1, "ptr"), launch, syscalls.map_pages, syscalls.unmap_pages
    )


def _follow_plan(
    arguments: Value,
    launch: Callable[[Value, Value], object],
    allocate: Callable[[Value], Value],
    release: Callable[[Value, Value], object],
) -> None:
    code = arguments.code
    plan = Value(code, "@plan", "ptr")
    shared, on_stack = code.stack("[2 x ptr]"), code.stack(f"[{STACK_BYTES + ALIGNMENT} x i8]")
    needed = code.load(plan, "i64")
    large, size = needed > STACK_BYTES, needed + ALIGNMENT
    (block,) = code.when(large, lambda: [allocate(size)], [on_stack])
    syscalls.stop_if_null(block)
    scratch = code.offset(block, -block.convert("ptrtoint", "i64") & ALIGNMENT - 1, "i8")
    code.store(shared, arguments)
    code.store(code.offset(shared, 1, "ptr"), scratch)

    def step(number: Index, _: list[Value]) -> None:
        row = code.offset(plan, number + 1, "[2 x i64]")
        function = code.offset(plan, code.load(row, "i64"), "i8")
        serial = code.load(code.offset(row, 1, "i64"), "i64").equals(0)
        code.only_if(serial, lambda: code.invoke(function.name, [arguments, scratch]), lambda: launch(function, shared))

    count(code, 0, code.load(code.offset(plan, 1, "i64"), "i64"), 1, step)
    code.only_if(large, lambda: release(block, size))
