"""From a graph to the `.ptx` and the `.json` that MindSpore's GPU loader takes."""

import hashlib
import json
from collections.abc import Callable

from kbuild.compiler import KERNEL_FORMAT
from kbuild.compiler.cuda.dynamic import write_dynamic_kernel
from kbuild.compiler.cuda.kernel import Source, write_kernel
from kbuild.compiler.dump import describe_graph, describe_stages
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.target import Target
from kbuild.description import Description
from kbuild.description.signature import signature_of


def source_of(description: Description, target: Target) -> Source:
    """Raises `UnfitError`."""
    assert description.graph
    write = write_dynamic_kernel if description.is_called_with_sizes else write_kernel
    return write(description.name, description.graph.without_assign_results(), target)


def lines_of(source: Source) -> list[str]:
    """Its launches as text."""
    blocks = [f"{x.blocks or 'all'} blocks of {source.threads} threads" for x in source.plan.launches]
    return [f"{own}, by {x.schedule}: {x.describe()}" for own, x in zip(blocks, source.plan.launches)]


def files_of(
    description: Description, source: Source, target: Target, dump: Callable[[str, bytes], None] | None = None
) -> dict[str, bytes]:
    assert description.graph
    if dump:
        dump("1-graph.txt", describe_graph(description.graph).encode())
        dump("2-stages.txt", describe_stages([[stage] for stage in source.plan.stages]).encode())
        dump("2-steps.txt", "".join(f"{line}\n" for line in lines_of(source)).encode())
        dump("3-kernel.ll", source.ir.encode())
    ptx = codegen.assembly(source.ir, target).encode()
    metadata = {
        "kernelName": source.symbol,
        "sha256": hashlib.sha256(ptx).hexdigest(),
        **{"blockIdx.x": source.blocks, "blockIdx.y": 1, "blockIdx.z": 1},
        **{"threadIdx.x": source.threads, "threadIdx.y": 1, "threadIdx.z": 1},
        **({"workspace": {"num": 1, "size": [source.workspace_bytes]}} if source.workspace_bytes else {}),
        **source.facts,
        "kbuildFormat": KERNEL_FORMAT,
        "schedules": sorted({launch.schedule for launch in source.plan.launches}),
        "signature": signature_of(description.graph.without_assign_results()),
        "numerics": "fast" if target.fast_math else "exact",
        "target": {"arch": target.arch, "cpu": target.cpu, "features": []},
    }
    return {".ptx": ptx, ".json": json.dumps(metadata, ensure_ascii=False).encode() + b"\n"}
