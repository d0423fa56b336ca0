"""Kernels for unknown sizes, by the convention of MindSpore's second GPU loader.

It passes no workspace, and works out the number of blocks itself.
"""

import itertools
import math
from typing import Any

from kbuild.compiler.cuda.kernel import Source, define_entry, symbol_for
from kbuild.compiler.cuda.launch_plan import plan_for_any_sizes
from kbuild.compiler.cuda.threads import Thread
from kbuild.compiler.ir.stages import buffers_of
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.sized_code import SizedCode
from kbuild.compiler.llvm.target import Target
from kbuild.description.graph import UNKNOWN, Graph, as_written


def write_dynamic_kernel(name: str, graph: Graph, target: Target) -> Source:
    """A tensor's parameters are: an unused one, its address, 0, its extents, its strides. Raises `UnfitError`."""
    plan = plan_for_any_sizes(graph, target.fast_math)
    tensors = [*graph.inputs, *(output.declared for output in graph.outputs)]
    kinds = [["i64", "ptr", *["i64"] * (1 + 2 * len(x.shape))] for x in tensors]
    starts = [0, *itertools.accumulate(map(len, kinds))]
    code = SizedCode(target, lambda code, position, axis: Value(code, f"%p{starts[position] + 3 + axis}", "i64"))
    written = [as_written(x.shape) for x in tensors]
    shapes = [
        [f"s{n}_{axis}" if x == UNKNOWN else str(x) for axis, x in enumerate(shape)] for n, shape in enumerate(written)
    ]

    def body() -> Thread:
        given = {x: x.argument for stage in plan.stages for x in buffers_of(stage) if x.argument is not None}
        pointers = {buffer: Value(code, f"%p{starts[position] + 1}", "ptr") for buffer, position in given.items()}
        thread = Thread(code, plan.threads, "i64", pointers)
        code.only_if(code.broken(graph.conditions), code.trap)
        for launch in plan.launches:
            launch.emit(thread, thread.block)
        return thread

    parameters, symbol = [kind for some in kinds for kind in some], symbol_for(name)
    define_entry(code, symbol, parameters, plan.threads, body)
    largest = max(range(len(tensors)), key=lambda n: (written[n].count(UNKNOWN), abs(math.prod(written[n]))))
    facts = {"hostShapes": shapes, "deviceShapes": shapes, "targetInfo": ""}
    blocks: int | list[Any] = ["*".join(shapes[largest]), 4 * plan.threads]
    if UNKNOWN not in written[largest]:
        blocks = max(1, -(-tensors[largest].size // (4 * plan.threads)))
    return Source(code.text(), symbol, parameters, blocks, plan.threads, 0, 0, plan, facts)
