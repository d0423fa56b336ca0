"""The stages of a compile, from a graph to the files of a kernel."""

import hashlib
import json
from collections.abc import Callable

from kbuild.compiler.cpu import elf
from kbuild.compiler.cpu.costs import cost_model
from kbuild.compiler.cpu.emit_module import write_program
from kbuild.compiler.cpu.entry_points import static_image
from kbuild.compiler.cpu.link import link
from kbuild.compiler.dump import describe_graph, describe_stages, label_of
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.lower import lower
from kbuild.compiler.passes.rewrite import rewrite
from kbuild.compiler.passes.staging import Staging, plan_stages
from kbuild.description import Graph
from kbuild.description.signature import signature_of

Dump = Callable[[str, bytes], None]


def compile_graph(
    name: str, graph: Graph, target: Target, schedule: str | None = None, dump: Dump | None = None
) -> dict[str, bytes]:
    """The `.o`, `.so` and `.json`. `schedule` is used for every stage that it fits."""
    levels = stages_of(graph, target).levels
    program = write_program(levels, target, schedule)
    if dump:
        _dump_stages(dump, graph, program.ir, target)
        dump("2-stages.txt", describe_stages(levels).encode())
    labels = [label_of(step.stages) for step in program.steps]
    image = static_image(name, program, target)
    # MindSpore's loader would act on a key named "workspace".
    workspace = {"shared": program.shared_bytes, "perThread": program.private_bytes}
    facts = {"blockDim": program.block_dim, "schedules": program.schedules, "stages": labels}
    return _files(name, graph, image, target, **facts, workspaceBytes=workspace)


def stages_of(graph: Graph, target: Target) -> Staging:
    return plan_stages(lower(rewrite(graph, target.fast_math)), cost_model(target))


def compile_dynamic(name: str, graph: Graph, target: Target, dump: Dump | None = None) -> dict[str, bytes]:
    from kbuild.compiler.dynamic import ENTRY, write_dynamic

    ir = write_dynamic(name, graph, target)
    if dump:
        _dump_stages(dump, graph, ir, target)
    linked = link(codegen.object_code(ir, target))
    image = elf.Image(target.arch, linked.code, {name: linked.functions[ENTRY]})
    return _files(name, graph, image, target, blockDim=1, schedules=["dynamic"])


def _dump_stages(dump: Dump, graph: Graph, ir: str, target: Target) -> None:
    dump("1-graph.txt", describe_graph(graph).encode())
    dump("3-kernel.ll", ir.encode())
    dump("4-kernel.s", codegen.assembly(ir, target).encode())


def _files(name: str, graph: Graph, image: elf.Image, target: Target, **facts: object) -> dict[str, bytes]:
    relocatable, shared = elf.object_file(image), elf.shared_library(image)
    metadata = {
        "kernelName": f"{name}_kernel",  # the framework cuts this ending off to find the library
        "sha256": hashlib.sha256(shared).hexdigest(),
        "objSha256": hashlib.sha256(relocatable).hexdigest(),
        **facts,
        "signature": signature_of(graph),
        "numerics": "fast" if target.fast_math else "exact",
        "target": {"arch": target.arch, "cpu": target.cpu, "features": target.features},
    }
    return {".o": relocatable, ".so": shared, ".json": json.dumps(metadata, ensure_ascii=False).encode() + b"\n"}
