"""Puts a static kernel's image together: the common entry points, its plan, its messages, and its steps' code."""

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.cpu import failures, plan
from kbuild.compiler.cpu.elf import Image
from kbuild.compiler.cpu.emit_module import StepCode, header_of, planned_steps
from kbuild.compiler.cpu.entry_points import entry_points, runtime_data
from kbuild.compiler.cpu.link import link_all
from kbuild.compiler.cpu.program import Program
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.sized_code import SizedCode
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.plan_memory import STACK_BYTES
from kbuild.description import Graph

_UNOBSERVED_CYCLES = 100  # a shorter kernel would be slowed just by looking for a profiler


def code_for(program: Program, target: Target) -> Code:
    """In the functions of a sweep's parts, `%arguments` leads to the extents of the current block."""

    def read_extent(code: Code, _: int, axis: int) -> Value:
        return code.load(code.offset(Value(code, "%arguments", "ptr"), axis, "i64"), "i64")

    return SizedCode(target, read_extent) if program.has_sweep else Code(target)


class StaticEntry(NamedTuple):
    header: plan.Header
    steps: Sequence[plan.Step]  # with no distances to their functions yet
    functions: Sequence[StepCode]
    messages: bytes
    first: str  # the entry point for the first convention; empty for the one step's own function

    def image(self, name: str, objects: Sequence[bytes], target: Target) -> Image:
        entries = entry_points(target._replace(fast_math=False))
        start, places = len(entries.code), [place for x in self.functions for place in x.places]
        own = link_all(objects, start + self.header.messages + len(self.messages))
        functions = [own.functions[x.function] for x in self.functions]
        steps = [step._replace(function=place.start - start) for step, place in zip(self.steps, functions)]
        first = entries.functions[self.first] if self.first else functions[0]
        exports = {f"{name}_kernel": first, name: entries.functions["second"]}
        if self.first == "first":
            exports[f"{name}_checked"] = entries.functions["checked"]
        code = entries.code + plan.packed(self.header, steps, places) + self.messages + own.code
        return Image(target.arch, code, exports, runtime_data(exports, start))


def static_entry(name: str, graph: Graph, program: Program, functions: Sequence[StepCode]) -> StaticEntry:
    """`program` is that of the graph with its status as an output."""
    workspace = program.workspace_bytes
    needs_plan = program.threads > 1 or len(program.steps) > 1 or workspace > STACK_BYTES or bool(graph.status)
    header = header_of(program)._replace(
        tensors=len(graph.inputs) + len(graph.outputs) if graph.status else 0,
        messages=plan.size_of(len(functions), sum(len(x.places) for x in functions)),
    )
    direct = "direct_with_stack" if workspace else "" if program.cycles < _UNOBSERVED_CYCLES else "direct"
    messages = failures.packed(failures.messages_of(name, graph, workspace)) if needs_plan else b""
    return StaticEntry(
        header, planned_steps(program, functions), functions, messages, "first" if needs_plan else direct
    )
