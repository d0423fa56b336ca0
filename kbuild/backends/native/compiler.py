"""The stages of a compile, from a graph to the files of a kernel."""

import hashlib
import json
from collections.abc import Callable

from kbuild.backends.native import elf, machine
from kbuild.backends.native.entry import static_image
from kbuild.backends.native.fusion import fuse
from kbuild.backends.native.listing import describe_graph, describe_stages
from kbuild.backends.native.lower import lower
from kbuild.backends.native.program import write_program
from kbuild.backends.native.target import Target
from kbuild.description import Graph


def compile_graph(
    name: str,
    graph: Graph,
    target: Target,
    schedule: str | None = None,
    dump: Callable[[str, bytes], None] | None = None,
) -> dict[str, bytes]:
    """The `.o`, `.so` and `.json`. `schedule` is used for every stage that it fits."""

    def keep(file_name: str, text: Callable[[], str]) -> None:
        if dump:
            dump(file_name, text().encode())

    keep("1-graph.txt", lambda: describe_graph(graph))
    levels = fuse(lower(graph))
    keep("2-stages.txt", lambda: describe_stages(levels))
    program = write_program(levels, target, schedule)
    keep("3-kernel.ll", lambda: program.ir)
    keep("4-kernel.s", lambda: machine.assembly(program.ir, target))
    image = static_image(name, program, target)
    relocatable, shared = elf.object_file(image), elf.shared_library(image)
    metadata = {
        "kernelName": f"{name}_kernel",
        "sha256": hashlib.sha256(shared).hexdigest(),
        "objSha256": hashlib.sha256(relocatable).hexdigest(),
        "blockDim": program.block_dim,
        "schedules": program.schedules,
        "target": {"arch": target.arch, "cpu": target.cpu, "features": target.features},
    }
    return {".o": relocatable, ".so": shared, ".json": json.dumps(metadata, ensure_ascii=False).encode() + b"\n"}
