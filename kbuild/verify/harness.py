"""Machine code that calls kernels in a loop and runs their threads, because Python takes longer than a small kernel."""

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Self

from kbuild.compiler.cpu import elf, target
from kbuild.compiler.cpu.link import link
from kbuild.compiler.llvm import codegen
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import count
from kbuild.runtime.loader import Kernel

_TASK, _DATA, _STARTED, _FINISHED = 0, 1, 2, 16  # words of the shared state; the last has a cache line to itself
_MULTIPLY_ROUNDS, _SUMS_IN_FLIGHT = 20_000, 12
_libc = ctypes.CDLL(None)


def _address_of(function: str) -> int:
    return ctypes.cast(_libc[function], c_void_p).value or 0


class Harness:
    """A team of threads that wait actively, as OpenMP's do, and the callbacks that give it to a kernel."""

    def __init__(self, threads: int, callers: int) -> None:
        self._threads = threads
        self._state = (c_int64 * 32)()
        self._code = code = Code(target.host())
        code.function("i32 @launch(ptr %task, ptr %data, i32 %ignored)", self._launch, "i32 0")
        code.function("void @serve(i32 %id)", self._serve)
        # A call that has had two targets is predicted more slowly, by as much as a small kernel takes.
        for caller in range(callers):
            code.function(f"void @repeat{caller}(ptr %kernel, ptr %arguments, i64 %times)", self._repeat)
        code.function("i32 @copy_share(i32 %id, i32 %count, ptr %arguments)", self._copy_share, "i32 0")
        code.function("void @copy_kernel(ptr %arguments)", self._copy)
        code.function("i32 @multiply_share(i32 %id, i32 %count, ptr %arguments)", self._multiply_share, "i32 0")
        code.function("void @multiply_kernel(ptr %arguments)", self._multiply)
        linked = link(codegen.object_code(code.text(), code.target))
        # Its arguments are a source, a destination, a number of bytes, and whether to use the threads.
        image = elf.shared_library(elf.Image(code.target.arch, linked.code, linked.functions))
        self.copier = Kernel(image, "copy")
        # It does `multiplier_flops` in registers. Its argument is a vector of zeros, which it reads and writes.
        self.multiplier = Kernel(image, "multiply")
        self.multiplier_flops = threads * _MULTIPLY_ROUNDS * _SUMS_IN_FLIGHT * code.target.vector_bytes // 2
        library = self.copier.library
        launch = ctypes.cast(library["launch"], c_void_p).value
        self._callbacks = (c_void_p * 4)(launch, _address_of("malloc"), _address_of("free"))
        self._unused_loops = [library[f"repeat{caller}"] for caller in range(callers)]
        self._team = [threading.Thread(target=library["serve"], args=(n,), daemon=True) for n in range(1, threads)]
        for thread in self._team:
            thread.start()

    def caller(self, kernel: Kernel, words: list[int]) -> Callable[[int], None]:
        """A function that calls the kernel on these arguments so many times. Unknown sizes are the last argument."""
        loop = self._unused_loops.pop()
        arguments = (c_void_p * (1 + len(words)))(ctypes.addressof(self._callbacks), *words)
        entry = kernel.checked or kernel.entry  # made-up indices may be out of range, which must not end the process
        return lambda times: loop(entry, arguments, c_int64(times))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._state[_TASK] = 0
        self._state[_STARTED] += 1
        for thread in self._team:
            thread.join()
        self.copier.close()
        self.multiplier.close()

    def _value(self, name: str, element: str = "ptr") -> Value:
        return Value(self._code, name, element)

    def _word(self, position: int) -> Value:
        return self._value(f"inttoptr (i64 {ctypes.addressof(self._state) + 8 * position} to ptr)")

    def _call_libc(self, function: str, *operands: Value) -> None:
        self._code.invoke(f"inttoptr (i64 {_address_of(function)} to ptr)", operands)

    def _increment(self, position: int) -> Value:
        return self._code.update_atomic("add", self._word(position), 1) + 1

    def _wait_for(self, position: int, goal: Value) -> None:
        code = self._code

        def poll(tries: list[Value]) -> tuple[list[Value], Value]:
            code.only_if(tries[0] > 10_000, lambda: self._call_libc("sched_yield"))
            return [tries[0] + 1], code.load_atomic(self._word(position)) < goal

        code.repeat([code.constant(0, "i64")], poll)

    def _launch(self) -> None:
        code, task, data = self._code, self._value("%task"), self._value("%data")
        own_share = [code.constant(0, "i32"), code.constant(self._threads, "i32"), data]
        if self._threads == 1:
            code.invoke(task.name, own_share, "i32")
            return
        code.store(self._word(_TASK), task)
        code.store(self._word(_DATA), data)
        launches = self._increment(_STARTED)
        code.invoke(task.name, own_share, "i32")
        self._wait_for(_FINISHED, launches * (self._threads - 1))

    def _serve(self) -> None:
        code = self._code

        def one_launch(number: list[Value]) -> tuple[list[Value], Value]:
            self._wait_for(_STARTED, number[0])
            task = code.load(self._word(_TASK), "ptr")
            share = [
                self._value("%id", "i32"),
                code.constant(self._threads, "i32"),
                code.load(self._word(_DATA), "ptr"),
            ]
            wanted = ~task.is_null()
            code.only_if(wanted, lambda: code.invoke(task.name, share, "i32"))
            self._increment(_FINISHED)
            return [number[0] + 1], wanted

        code.repeat([code.constant(1, "i64")], one_launch)

    def _repeat(self) -> None:
        def once(*_: object) -> None:
            self._code.invoke("%kernel", [self._value("%arguments")])

        count(self._code, 0, self._value("%times", "i64"), 1, once)

    def _argument(self, position: int, element: str) -> Value:
        return self._code.load(self._code.offset(self._value("%arguments"), position, "ptr"), element)

    def _copy_share(self) -> None:
        code, size = self._code, self._argument(3, "i64")
        thread, threads = (self._value(name, "i32").convert("zext", "i64") for name in ("%id", "%count"))
        start, stop = ((size * n).binary("udiv", threads) for n in (thread, thread + 1))
        source, destination = (code.offset(self._argument(position, "ptr"), start, "i8") for position in (1, 2))
        self._call_libc("memcpy", destination, source, stop - start)

    def _copy(self) -> None:
        code, arguments = self._code, self._value("%arguments")
        zero, alone = code.constant(0, "i32"), self._argument(4, "i64").equals(0)
        code.only_if(alone, lambda: code.invoke("@copy_share", [zero, zero.like(1), arguments], "i32"))
        code.only_if(~alone, lambda: code.invoke("@launch", [self._value("@copy_share"), arguments, zero], "i32"))

    def _multiply_share(self) -> None:
        code, place = self._code, self._argument(1, "ptr")
        x = code.load(place, "float", code.target.vector_bytes // 4)
        starts = [x + number for number in range(_SUMS_IN_FLIGHT)]  # equal sums would be merged into one
        sums = count(code, 0, _MULTIPLY_ROUNDS, 1, lambda _, sums: [x.multiply_add(x, total) for total in sums], starts)
        code.store(place, functools.reduce(Value.__mul__, sums))

    def _multiply(self) -> None:
        self._code.invoke(
            "@launch", [self._value("@multiply_share"), self._value("%arguments"), self._code.constant(0, "i32")], "i32"
        )
