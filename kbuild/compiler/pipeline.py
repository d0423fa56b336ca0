"""The stages of a compile, from a graph to the files of a kernel."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from kbuild.compiler import KERNEL_FORMAT
from kbuild.compiler.cpu import elf, sized_entry
from kbuild.compiler.cpu.costs import cost_model
from kbuild.compiler.cpu.describing import describe_program
from kbuild.compiler.cpu.emit_module import write_program
from kbuild.compiler.cpu.entry_points import static_image
from kbuild.compiler.cpu.program import Program
from kbuild.compiler.cpu.scheduling import schedule_program
from kbuild.compiler.dump import describe_graph, describe_stages, label_of
from kbuild.compiler.ir.stages import Stage
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.sized_code import SizedCode
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.attention import sweep_attention
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.pins import NO_PINS, Pins
from kbuild.compiler.passes.rewrite import rewrite
from kbuild.compiler.passes.staging import Staging, plan_stages
from kbuild.description import Description, Graph
from kbuild.description.signature import signature_of
from kbuild.description.usual_sizes import cases_of

Dump = Callable[[str, bytes], None]


def compile_graph(
    name: str, graph: Graph, target: Target, pins: Pins = NO_PINS, dump: Dump | None = None, model: Any = None
) -> dict[str, bytes]:
    """The `.o`, `.so` and `.json`. `model` goes into the last."""
    levels = stages_of(graph, target, pins).levels
    code = _code_for(program := schedule_program(levels, target, pins), target)
    functions, ir = write_program(code, program), code.text()
    if dump:
        _dump(dump, [(graph, levels, program)], ir, target)
    labels = [label_of(step.stages) for step in program.steps]
    image = static_image(name, graph, ir, program, functions, target)
    blocks = max((x.task.blocks for step in program.steps if step.threads > 1 for x in step.tasks), default=1)
    # MindSpore's loader would act on a key named "workspace".
    workspace = {"shared": program.shared_bytes, "perThread": program.private_bytes}
    facts = {"blockDim": min(blocks, 2**31 - 1), "schedules": program.schedules, "stages": labels}
    return _files(name, graph, image, target, model, **facts, workspaceBytes=workspace)


def stages_of(graph: Graph, target: Target, pins: Pins = NO_PINS) -> Staging:
    rewritten = sweep_attention(rewrite(graph.with_status_output(), target.fast_math), pins)
    return plan_stages(lower(rewritten), cost_model(target))


def _code_for(program: Program, target: Target) -> Code:
    """In the functions of a sweep's parts, `%arguments` leads to the extents of the current block."""
    if "attention" not in program.schedules:
        return Code(target)
    return SizedCode(
        target, lambda code, _, axis: code.load(code.offset(Value(code, "%arguments", "ptr"), axis, "i64"), "i64")
    )


def compile_for_any_sizes(
    description: Description, target: Target, pins: Pins = NO_PINS, dump: Dump | None = None
) -> dict[str, bytes]:
    """As `compile_graph`. The kernel has a program for its usual calls, and one for the others if they need it."""
    name, graph = description.name, description.graph
    assert graph
    code, cases, dumped = sized_entry.code_for(graph, target), [], []
    for number, (version, conditions) in enumerate(cases_of(description)):
        levels = stages_of(version, target, pins).levels
        has_only_empty_calls = number > 0 and not any(condition.broadcasts for condition in conditions)
        program = schedule_program(levels, target, Pins("plain") if has_only_empty_calls else pins)
        cases.append(sized_entry.Case(program, write_program(code, program, f"case{number}.step"), conditions))
        dumped.append((version, levels, program))
    sized_entry.write_entries(code, name, graph, cases)
    ir = code.text()
    if dump:
        _dump(dump, dumped, ir, target)
    used = cases[0].program.schedules
    image, model = sized_entry.sized_image(name, ir, target), description.document.get("model")
    return _files(name, graph, image, target, model, blockDim=1, schedules=used)


def _dump(dump: Dump, programs: list[tuple[Graph, list[list[Stage]], Program]], ir: str, target: Target) -> None:
    between = "\nfor any other sizes:\n"
    dump("1-graph.txt", between.join(describe_graph(graph) for graph, _, _ in programs).encode())
    dump("2-stages.txt", between.join(describe_stages(levels) for _, levels, _ in programs).encode())
    dump("2-steps.txt", between.join(describe_program(program) for _, _, program in programs).encode())
    dump("3-kernel.ll", ir.encode())
    dump("4-kernel.s", codegen.assembly(ir, target).encode())


def _files(name: str, graph: Graph, image: elf.Image, target: Target, model: Any, **facts: object) -> dict[str, bytes]:
    if isinstance(model, dict):  # the mark tells a C header that the library is its own
        facts["model"] = model
        image = image._replace(exports={**image.exports, str(model.get("mark")): next(iter(image.exports.values()))})
    relocatable, shared = elf.object_file(image), elf.shared_library(image)
    metadata = {
        "kernelName": f"{name}_kernel",  # the framework cuts this ending off to find the library
        "sha256": hashlib.sha256(shared).hexdigest(),
        "objSha256": hashlib.sha256(relocatable).hexdigest(),
        "kbuildFormat": KERNEL_FORMAT,
        **facts,
        "signature": signature_of(graph),
        "numerics": "fast" if target.fast_math else "exact",
        "target": {"arch": target.arch, "cpu": target.cpu, "features": target.features},
    }
    return {".o": relocatable, ".so": shared, ".json": json.dumps(metadata, ensure_ascii=False).encode() + b"\n"}
