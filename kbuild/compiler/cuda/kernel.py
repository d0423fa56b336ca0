"""A kernel's LLVM IR, and how to launch it."""

import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.compiler.cuda.launch_plan import Plan, plan_launch
from kbuild.compiler.cuda.schedules import Launch
from kbuild.compiler.cuda.target import UnfitError
from kbuild.compiler.cuda.threads import SHARED_POINTER, Thread
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import nests_of, reads_of, writes_of
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes import plan_memory
from kbuild.description import Graph

_MOST_PARAMETERS = 512  # CUDA passes 4 KiB of them
_MOST_BLOCKS = 2**31 - 1
_NARROW_INDICES = 2**31 - 2**24  # leaves room for the last step of a loop


class Source(NamedTuple):
    ir: str
    symbol: str
    parameters: Sequence[str]  # the type of each
    blocks: int | list[Any]  # or, for unknown sizes, a product of symbols and what to divide it by
    threads: int
    shared_bytes: int
    workspace_bytes: int
    plan: Plan
    facts: dict[str, Any]  # more for the `.json`


def symbol_for(name: str) -> str:
    """MindSpore knows a loaded kernel by this alone, so two names never give the same."""
    if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        return f"{name}_kernel0"
    return f"kernel_{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def define_entry(code: Code, symbol: str, parameters: Sequence[str], threads: int, body: Callable[[], Thread]) -> int:
    """Gives the bytes of shared memory. `body` finds its parameters as `%p0` and so on."""
    if len(parameters) > _MOST_PARAMETERS:
        raise UnfitError(f"it would take {len(parameters)} parameters, and CUDA passes at most {_MOST_PARAMETERS}")
    used: list[Thread] = []

    def whole() -> None:
        start: list[Any] = []
        code.lines.append(start)
        used.append(body())
        start += [SHARED_POINTER] * bool(used[0].shared_bytes)

    listed = ", ".join(f"{kind} %p{position}" for position, kind in enumerate(parameters))
    code.function(f"ptx_kernel void @{symbol}({listed})", whole, attributes=f'"nvvm.maxntid"="{threads}"')
    if size := used[0].shared_bytes:
        code.lines.append(f"@shared_memory = internal addrspace(3) global [{size} x i8] undef, align 16")
    return size


def write_kernel(name: str, graph: Graph, target: Target) -> Source:
    """The parameters are the inputs, the outputs, and a workspace if there is one. Raises `UnfitError`."""
    code, plan = Code(target), plan_launch(graph.with_check_outputs(), target.fast_math)
    offsets, workspace_bytes = plan_memory.place([plan.in_workspace])
    written = {graph.inputs[position].nbytes for position in graph.writes}
    # What no store can reach may be read through the read-only cache.
    parameters = ["ptr" if x.nbytes in written else "ptr noalias readonly" for x in graph.inputs]
    parameters += ["ptr"] * (len(graph.outputs) + bool(workspace_bytes))
    ends = list(itertools.accumulate(launch.blocks for launch in plan.launches))
    if ends and ends[-1] > _MOST_BLOCKS:
        raise UnfitError(f"it would take more than {_MOST_BLOCKS:,} blocks")

    def pointer(buffer: Buffer) -> Value:
        if buffer.argument is not None:
            return Value(code, f"%p{buffer.argument}", "ptr")
        return code.offset(Value(code, f"%p{len(parameters) - 1}", "ptr"), offsets[buffer], "i8")

    def body() -> Thread:
        used = [x for stage in plan.stages for x in (*writes_of(stage), *(buffer for buffer, _ in reads_of(stage)))]
        checks = {x for x in used if x.argument is not None and x.argument >= len(graph.inputs) + len(graph.outputs)}
        placed = (x for x in dict.fromkeys(used) if (x.argument is not None or x in offsets) and x not in checks)
        thread = Thread(code, plan.threads, _index_type(plan, used), {x: pointer(x) for x in placed})
        thread.checks = checks
        for launch, end in zip(plan.launches, ends):
            _emit_blocks(thread, launch, end - launch.blocks, len(ends) == 1)
        return thread

    symbol = symbol_for(name)
    shared_bytes = define_entry(code, symbol, parameters, plan.threads, body)
    blocks = ends[-1] if ends else 1
    return Source(code.text(), symbol, parameters, blocks, plan.threads, shared_bytes, workspace_bytes, plan, {})


def _index_type(plan: Plan, buffers: Sequence[Buffer]) -> str:
    sizes = [x.size for x in buffers] + [nest.size for stage in plan.stages for nest in nests_of(stage)]
    return "i32" if max(sizes, default=0) < _NARROW_INDICES else "i64"


def _emit_blocks(thread: Thread, launch: Launch, first: int, is_alone: bool) -> None:
    block = thread.block - first if first else thread.block
    thread.only_if(None if is_alone else block.compare("ult", launch.blocks), lambda: launch.emit(thread, block))
    thread.release_shared()
