"""Runs a CUDA kernel's own LLVM IR on this host's CPU, one block at a time.

Each thread is a coroutine that runs until it ends or meets a barrier or a shuffle. Blocks, warps and lanes take their
turns in a shuffled order, so a missing barrier gives a wrong result. Shared memory starts as garbage in every block.
"""

import ctypes
import functools
import random
import re
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from kbuild.compiler.cpu import target
from kbuild.compiler.cuda.kernel import Source
from kbuild.compiler.cuda.target import WARP
from kbuild.compiler.cuda.threads import SHARED_POINTER
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value, count
from kbuild.runtime.loader import ContractError

_MOST_THREADS, _STACK_BYTES, _GARBAGE = 1024, 1 << 16, 0x7B
_ENDED, _AT_BARRIER, _AT_SHUFFLE = range(3)  # why a thread last gave way
_FAULTS = {
    1: "let some threads pass a barrier or a shuffle that others wait at",
    2: "made an access that is not aligned to its size",
    3: "trapped",
}
_SAVED_REGISTERS = ("rbx", "rbp", "r12", "r13", "r14", "r15")
# void switch_stack(void **save, void *resume)
_SWITCH = [
    ".text; .globl switch_stack; switch_stack:",
    *(f"push %{name}" for name in _SAVED_REGISTERS),
    "mov %rsp, (%rdi); mov %rsi, %rsp",
    *(f"pop %{name}" for name in reversed(_SAVED_REGISTERS)),
    "ret",
]
_ACCESS = re.compile(r"^(?:%\w+ = load|store) .*, (ptr [%@]\w+), align (\d+)$", re.MULTILINE)


class _State(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("thread", "block", "blocks", "turns", "fault")),
        *((name, c_void_p) for name in ("parameters", "shared", "stacks", "block_order", "thread_order", "scheduler")),
        *((name, c_int64 * _MOST_THREADS) for name in ("stack_pointers", "reasons", "shuffled")),
    )


def obstacle() -> str | None:
    host = target.host()
    is_able = host.arch == "x86_64" and host.has_fma and host.converts_float16
    return None if is_able else "a GPU is emulated only on x86-64 with FMA and F16C"


class Emulator:
    def __init__(self, source: Source) -> None:
        self._source, code = source, Code(target.host())
        _Scheduler(code, source).define()
        llvm.initialize_native_asmparser()
        module = llvm.parse_assembly(_for_host(source.ir))
        module.link_in(llvm.parse_assembly(code.text()))
        self._engine = llvm.create_mcjit_compiler(module, codegen.new_machine(code.target))
        self._engine.finalize_object()
        self._state = _State.from_address(self._engine.get_global_value_address("state"))
        self._run = ctypes.CFUNCTYPE(None)(self._engine.get_function_address("run_blocks"))

    def launch(self, parameters: Sequence[int], blocks: int, shared: int, seed: int, first: int = 0) -> None:
        """Runs the blocks from `first` on. `shared` is room for a block's shared memory. Raises `ContractError`."""
        chance, state = random.Random(seed), self._state
        warps = chance.sample(range(0, self._source.threads, WARP), self._source.threads // WARP)
        arrays: dict[str, Any] = {
            "parameters": np.array(parameters, np.uint64),
            "stacks": np.empty(self._source.threads * _STACK_BYTES, np.uint8),
            "block_order": np.random.default_rng(seed).permutation(np.arange(first, blocks, dtype=np.int64)),
            "thread_order": np.array([warp + lane for warp in warps for lane in chance.sample(range(WARP), WARP)]),
        }
        for name, array in arrays.items():
            setattr(state, name, array.ctypes.data)
        state.blocks, state.turns, state.shared, state.fault = blocks, blocks - first, shared, 0
        self._run()
        if state.fault:
            raise ContractError(_FAULTS[state.fault])


def _for_host(ir: str) -> str:
    """The same instructions, with each of the GPU's own as a call, and a test of each access's alignment."""
    ir = re.sub(r'^(target triple|@shared_memory).*|ptx_kernel |syncscope\("device"\) ', "", ir, flags=re.MULTILINE)
    ir = ir.replace("@llvm.nvvm.", "@gpu.").replace("@llvm.trap", "@gpu.trap")
    ir = ir.replace(SHARED_POINTER, "%shared = call ptr @gpu.shared()")
    ir = _ACCESS.sub(lambda x: f"call void @gpu.access({x[1]}, i64 {x[2]})\n{x[0].rpartition(' ')[0]} 1", ir)
    return ir + "declare ptr @gpu.shared()\ndeclare void @gpu.access(ptr, i64)\n"


class _Scheduler:
    """Writes the functions that stand for the GPU."""

    def __init__(self, code: Code, source: Source) -> None:
        self._code, self._source = code, source
        self._ever_waits = (
            "@llvm.nvvm.barrier" in source.ir or "@llvm.nvvm.shfl" in source.ir or "@llvm.trap" in source.ir
        )

    def _place(self, field: str, index: Index = 0) -> Value:
        start = self._code.offset(Value(self._code, "@state", "ptr"), getattr(_State, field).offset, "i8")
        return self._code.offset(start, index, "i64")

    def _get(self, field: str, index: Index = 0, element: str = "i64") -> Value:
        return self._code.load(self._place(field, index), element)

    def _set(self, field: str, x: Index, index: Index = 0) -> None:
        self._code.store(self._place(field, index), as_value(self._code, x))

    def _item(self, field: str, index: Index, element: str = "i64") -> Value:
        return self._code.load(self._code.offset(self._get(field, 0, "ptr"), index, "i64"), element)

    def define(self) -> None:
        code, kinds = self._code, ", ".join(kind.split()[0] for kind in self._source.parameters)
        code.lines += [f'module asm "{line}"' for line in _SWITCH]
        code.lines += ["declare void @switch_stack(ptr, ptr)", f"declare void @{self._source.symbol}({kinds})"]
        code.lines.append(f"@state = global [{ctypes.sizeof(_State)} x i8] zeroinitializer, align 16")
        for register, field in (("tid", "thread"), ("ctaid", "block"), ("nctaid", "blocks")):
            read = functools.partial(self._get, field, 0, "i32")
            code.function(f"i32 @gpu.read.ptx.sreg.{register}.x()", read, None)
        code.function("ptr @gpu.shared()", lambda: self._get("shared", 0, "ptr"), None)
        code.function("void @gpu.access(ptr %place, i64 %size)", self._check_alignment)
        code.function("void @gpu.barrier.cta.sync.aligned.all(i32 %number)", lambda: self._give_way(_AT_BARRIER))
        code.function("i32 @gpu.shfl.sync.bfly.i32(i32 %mask, i32 %x, i32 %distance, i32 %last)", self._shuffle, None)
        code.function("void @gpu.trap()", lambda: self._end_after(lambda: self._set("fault", 3)))
        code.function("void @thread_main()", lambda: self._end_after(self._call_kernel))
        code.function("void @run_blocks()", lambda: count(code, 0, self._get("turns"), 1, self._block))

    def _check_alignment(self) -> None:
        address, size = Value(self._code, "%place", "ptr").convert("ptrtoint", "i64"), Value(self._code, "%size", "i64")
        self._code.only_if(~(address & size - 1).equals(0), lambda: self._set("fault", 2))

    def _call_kernel(self) -> None:
        parameters = [self._item("parameters", n, kind.split()[0]) for n, kind in enumerate(self._source.parameters)]
        self._code.invoke(f"@{self._source.symbol}", parameters)

    def _end_after(self, work: Callable[[], None]) -> None:
        work()
        self._give_way(_ENDED)

    def _give_way(self, reason: int) -> None:
        thread = self._get("thread")
        self._set("reasons", reason, thread)
        self._code.invoke("@switch_stack", [self._place("stack_pointers", thread), self._get("scheduler", 0, "ptr")])

    def _shuffle(self) -> Value:
        x, distance = (Value(self._code, name, "i32").convert("zext", "i64") for name in ("%x", "%distance"))
        self._set("shuffled", x, self._get("thread"))
        self._give_way(_AT_SHUFFLE)
        found = self._get("shuffled", self._get("thread") ^ distance, "i32")
        self._give_way(_AT_SHUFFLE)  # until every lane has read
        return found

    def _block(self, number: Index, _: list[Value]) -> None:
        code, threads = self._code, self._source.threads
        self._set("block", self._item("block_order", number))
        if words := self._source.shared_bytes // 16:
            shared, garbage = self._get("shared", 0, "ptr"), code.constant(_GARBAGE, "i8", 16)
            count(code, 0, words, 1, lambda n, _: code.store(code.offset(shared, n, "<16 x i8>"), garbage))

        def run_through(turn: Index, _: list[Value]) -> None:
            self._set("thread", self._item("thread_order", turn))
            self._call_kernel()

        def one_phase(_: list[Value]) -> tuple[list[Value], Value]:
            count(code, 0, threads, WARP, self._warp)
            return [], self._all_agree(0, threads).equals(_AT_BARRIER) & self._get("fault").equals(0)

        if self._ever_waits:
            count(code, 0, threads, 1, self._prepare_stack)
            code.repeat([], one_phase)
        else:
            count(code, 0, threads, 1, run_through)

    def _prepare_stack(self, thread: Index, _: list[Value]) -> None:
        """As if the thread had given way just before `thread_main`. Stacks are staggered, to spread over the cache."""
        code = self._code
        end = code.offset(self._get("stacks", 0, "ptr"), (thread + 1) * _STACK_BYTES - (thread & 63) * 64, "i8")
        code.store(code.offset(end, -2, "ptr"), Value(code, "@thread_main", "ptr"))
        self._set("stack_pointers", code.offset(end, -2 - len(_SAVED_REGISTERS), "ptr"), thread)

    def _warp(self, first: Index, _: list[Value]) -> None:
        code = self._code

        def resume(turn: Index, _: list[Value]) -> None:
            thread = self._item("thread_order", turn)
            self._set("thread", thread)
            code.invoke("@switch_stack", [self._place("scheduler"), self._get("stack_pointers", thread, "ptr")])

        def one_round(_: list[Value]) -> tuple[list[Value], Value]:
            count(code, first, first + WARP, 1, resume)
            return [], self._all_agree(first, first + WARP).equals(_AT_SHUFFLE) & self._get("fault").equals(0)

        code.repeat([], one_round)

    def _all_agree(self, first: Index, stop: Index) -> Value:
        """Why the threads with these turns gave way. It is a fault if their reasons differ."""
        reason = self._get("reasons", self._item("thread_order", first))

        def compare(turn: Index, _: list[Value]) -> None:
            differs = ~self._get("reasons", self._item("thread_order", turn)).equals(reason)
            self._code.only_if(differs & self._get("fault").equals(0), lambda: self._set("fault", 1))

        count(self._code, first, stop, 1, compare)
        return reason
