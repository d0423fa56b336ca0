"""The steps of a compile, from a graph to the files of a kernel."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.compiler import KERNEL_FORMAT
from kbuild.compiler.cpu import elf, sized_entry
from kbuild.compiler.cpu.costs import cost_model
from kbuild.compiler.cpu.describing import describe_program
from kbuild.compiler.cpu.emit_module import write_program
from kbuild.compiler.cpu.program import Program
from kbuild.compiler.cpu.scheduling import schedule_program
from kbuild.compiler.cpu.static_entry import StaticEntry, code_for, static_entry
from kbuild.compiler.dump import describe_graph, describe_stages, label_of
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.attention import sweep_attention
from kbuild.compiler.passes.convolutions import sweep_convolutions
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.pins import NO_PINS, Pins
from kbuild.compiler.passes.rewrite import rewrite
from kbuild.compiler.passes.staging import Staging, plan_stages
from kbuild.description import Description, Graph
from kbuild.description.signature import signature_of
from kbuild.description.usual_sizes import cases_of

Dump = Callable[[str, bytes], None]
Files = dict[str, bytes]  # the `.o`, `.so` and `.json`


class Emitted(NamedTuple):
    """A kernel whose modules LLVM has yet to compile. It can be pickled."""

    name: str
    target: Target
    modules: list[str]  # of IR
    entry: StaticEntry | None  # None for unknown sizes, whose entry points are in the last module
    facts: dict[str, Any]  # for the `.json`

    def compiled(self) -> Files:
        return self.linked([codegen.object_code(module, self.target) for module in self.modules])

    def linked(self, objects: Sequence[bytes]) -> Files:
        about = (self.name, objects, self.target)
        image = self.entry.image(*about) if self.entry else sized_entry.sized_image(*about)
        if model := self.facts.get("model"):  # the mark tells a C header that the library is its own
            image = image._replace(
                exports={**image.exports, str(model.get("mark")): next(iter(image.exports.values()))}
            )
        relocatable, shared = elf.object_file(image), elf.shared_library(image)
        metadata = {
            "kernelName": f"{self.name}_kernel",  # the framework cuts this ending off to find the library
            "sha256": hashlib.sha256(shared).hexdigest(),
            "objSha256": hashlib.sha256(relocatable).hexdigest(),
            "kbuildFormat": KERNEL_FORMAT,
            **self.facts,
            "numerics": "fast" if self.target.fast_math else "exact",
            "target": {"arch": self.target.arch, "cpu": self.target.cpu, "features": self.target.features},
        }
        return {".o": relocatable, ".so": shared, ".json": json.dumps(metadata, ensure_ascii=False).encode() + b"\n"}


def compile_graph(name: str, graph: Graph, target: Target, pins: Pins = NO_PINS) -> Files:
    return emit_static(name, graph, program_of(graph, target, pins), target).compiled()


def emit(description: Description, target: Target, pins: Pins = NO_PINS, dump: Dump | None = None) -> Emitted:
    graph = description.graph
    assert graph
    if description.dynamic:
        emitted, programs = _emit_for_any_sizes(description, graph, target, pins)
    else:
        programs = [(graph, program_of(graph, target, pins))]
        emitted = emit_static(description.name, graph, programs[0][1], target)
    if dump:
        _dump(dump, programs, emitted)
    model = description.document.get("model")
    return emitted._replace(facts={**emitted.facts, "model": model}) if isinstance(model, dict) else emitted


def stages_of(graph: Graph, target: Target, pins: Pins = NO_PINS) -> Staging:
    rewritten = rewrite(graph.with_status_output(), target.fast_math)
    return plan_stages(lower(sweep_convolutions(sweep_attention(rewritten, pins), pins)), cost_model(target))


def program_of(graph: Graph, target: Target, pins: Pins = NO_PINS) -> Program:
    return schedule_program(stages_of(graph, target, pins).levels, target, pins)


def emit_static(name: str, graph: Graph, program: Program, target: Target) -> Emitted:
    code = code_for(program, target)
    functions, modules = write_program(code, program, lambda: code_for(program, target))
    blocks = max((x.task.blocks for step in program.steps if step.threads > 1 for x in step.tasks), default=1)
    facts = {
        "blockDim": min(blocks, 2**31 - 1),
        "schedules": program.schedules,
        "stages": [label_of(step.stages) for step in program.steps],
        # MindSpore's loader would act on a key named "workspace".
        "workspaceBytes": {"shared": program.shared_bytes, "perThread": program.private_bytes},
        "signature": signature_of(graph),
    }
    return Emitted(name, target, modules or [code.text()], static_entry(name, graph, program, functions), facts)


def _emit_for_any_sizes(
    description: Description, graph: Graph, target: Target, pins: Pins
) -> tuple[Emitted, list[tuple[Graph, Program]]]:
    """The kernel has a program for its usual calls, and one for the others if they need it."""
    code, cases, programs, modules = sized_entry.code_for(graph, target), [], [], []
    for number, (version, conditions) in enumerate(cases_of(description)):
        has_only_empty_calls = number > 0 and not any(condition.broadcasts for condition in conditions)
        program = program_of(version, target, Pins("plain") if has_only_empty_calls else pins)
        functions, own = write_program(code, program, lambda: sized_entry.code_for(graph, target))
        cases.append(sized_entry.Case(program, functions, conditions))
        programs.append((version, program))
        modules += [module for module in own if module not in modules]
    sized_entry.write_entries(code, description.name, graph, cases)
    facts = {"blockDim": 1, "schedules": cases[0].program.schedules, "signature": signature_of(graph)}
    return Emitted(description.name, target, [*modules, code.text()], None, facts), programs


def _dump(dump: Dump, programs: list[tuple[Graph, Program]], emitted: Emitted) -> None:
    between, modules = "\nfor any other sizes:\n", emitted.modules
    dump("1-graph.txt", between.join(describe_graph(graph) for graph, _ in programs).encode())
    dump("2-stages.txt", between.join(describe_stages(program.levels) for _, program in programs).encode())
    dump("2-steps.txt", between.join(describe_program(program) for _, program in programs).encode())
    dump("3-kernel.ll", "\n; the next module\n".join(modules).encode())
    dump("4-kernel.s", "\n".join(codegen.assembly(module, emitted.target) for module in modules).encode())
