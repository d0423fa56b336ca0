"""The library that gives kernels threads, a workspace that is kept, and a profiler.

The hook loads it ahead of any kernel, and fills in `State`. Kernels find it by the name of its table.
"""

import ctypes

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.cpu.entry_points import RUNTIME_TABLE
from kbuild.compiler.cpu.target import HOST_ARCH
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, count
from kbuild.framework.hook.kbuild_runtime import KEPT_BLOCKS, Block, Event
from kbuild.runtime.state import StateAccess, library_with_state
from kbuild.runtime.threads import Threads

_HUGE_PAGE = 2 << 20
_HEADER_BYTES = 64  # ahead of a block: its slot, or null if it is not kept, and then its mapping and that one's size
_CLOCK_MONOTONIC = 1


def library(table: str = RUNTIME_TABLE, arch: str = HOST_ARCH) -> bytes:
    def define(code: Code) -> dict[str, str]:
        services = _Services(code)
        Threads(code).define()
        code.function("ptr @allocate(i64 %size)", services.allocate, None)
        code.function("void @release(ptr %block)", services.release)
        code.function("void @observe(ptr %plan, i64 %steps)", services.observe)
        return {f"kbuild_{name}": name for name in ("launch", "call", "allocate", "release", "observe")}

    return library_with_state(define, table, arch=arch)


class _Services(StateAccess):
    # The workspace. A call takes the first block that is free, so one block serves all kernels that run in turn.

    def allocate(self) -> Value:
        """Null if the system refuses."""
        code, size, null = self._code, self._parameter("size", "i64"), Value(self._code, "null", "ptr")

        def try_slot(number: Index, found: list[Value]) -> list[Value]:
            def claim() -> list[Value]:
                slot = code.offset(self._place("blocks"), number * ctypes.sizeof(Block), "i8")
                return [code.update_atomic("xchg", slot, 1).equals(0).select(slot, null)]

            return code.when(found[0].is_null(), claim, found)

        (slot,) = count(code, 0, KEPT_BLOCKS, 1, try_slot, [null])
        (block,) = code.when(slot.is_null(), lambda: [self._map(size, null)], [null])
        return code.when(~slot.is_null(), lambda: [self._grown(slot, size)], [block])[0]

    def _grown(self, slot: Value, size: Value) -> Value:
        code = self._code
        block, capacity = (code.offset(slot, field.offset, "i8") for field in (Block.address, Block.size))

        def grow() -> None:
            old = code.load(block, "ptr")
            code.only_if(~old.is_null(), lambda: self._unmap(old))
            code.store(block, new := self._map(size, slot))
            code.store(capacity, new.is_null().select(size.like(0), size))

        code.only_if(code.load(capacity, "i64") < size, grow)
        found = code.load(block, "ptr")
        code.only_if(found.is_null(), lambda: code.update_atomic("xchg", slot, 0))
        return found

    def _map(self, size: Value, slot: Value) -> Value:
        """Large blocks start on a huge page, which spares a product most misses of the address cache."""
        code = self._code
        is_large = size >= _HUGE_PAGE
        length = size + is_large.select(size.like(2 * _HUGE_PAGE), _HEADER_BYTES)
        mapping = syscalls.map_pages(length)

        def lay_out() -> list[Value]:
            code.only_if(is_large, lambda: syscalls.prefer_huge_pages(mapping, length))
            gap = is_large.select(-mapping.convert("ptrtoint", "i64") & _HUGE_PAGE - 1, 0)
            header = code.offset(mapping, gap, "i8")
            for place, word in zip(self._words(header, 3), (slot, mapping, length)):
                code.store(place, word)
            return [code.offset(header, _HEADER_BYTES, "i8")]

        return code.when(~mapping.is_null(), lay_out, [mapping])[0]

    def _unmap(self, block: Value) -> None:
        _, mapping, length = self._words(self._code.offset(block, -_HEADER_BYTES, "i8"), 3)
        syscalls.unmap_pages(self._code.load(mapping, "ptr"), self._code.load(length, "i64"))

    def release(self) -> None:
        code, block = self._code, self._parameter("block")
        slot = code.load(code.offset(block, -_HEADER_BYTES, "i8"), "ptr")
        code.only_if(slot.is_null(), lambda: self._unmap(block), lambda: code.update_atomic("xchg", slot, 0))

    # The profiler

    def observe(self) -> None:
        code = self._code
        number = code.update_atomic("add", self._place("event_count"), 1)

        def record() -> None:
            event = code.offset(self._read("events", "ptr"), number * ctypes.sizeof(Event), "i8")
            code.store(code.offset(event, Event.plan.offset, "i8"), self._parameter("plan"))
            code.store(code.offset(event, Event.steps.offset, "i8"), self._parameter("steps", "i64"))
            when = code.offset(event, Event.seconds.offset, "i8")
            code.invoke(self._read("clock_gettime", "ptr").name, [code.constant(_CLOCK_MONOTONIC, "i32"), when], "i32")

        code.only_if(number < self._read("event_limit", "i64"), record)
