"""The threads of kbuild's runtime library.

The caller always takes part, and a kernel's threads take one another's shares, so one that wakes late is not waited
for. An idle thread yields its core and soon sleeps, so it does not hold up the framework's own.
"""

from collections.abc import Callable

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.llvm.builder import Value
from kbuild.compiler.llvm.index_math import count
from kbuild.runtime.state import StateAccess

_POLLS_BEFORE_SLEEP = 400
_FLUSH_SUBNORMALS = 0x8040  # in x86's MXCSR


class Threads(StateAccess):
    def define(self) -> None:
        code = self._code
        code.function("ptr @helper(ptr %unused)", self._helper, "ptr null")
        code.function("i32 @launch(ptr %task, ptr %data, i32 %wanted)", self._launch, "i32 0")
        code.function("ptr @call(ptr %kernel, ptr %arguments)", self._call, None)

    def _call(self) -> Value:
        """Calls a kernel from a thread that is not MindSpore's, and so does not flush subnormal numbers by itself."""
        results, kernel = list[Value](), self._parameter("kernel").name
        self._flushing(lambda: results.append(self._code.invoke(kernel, [self._parameter("arguments")], "ptr")))
        return results[0]

    def _launch(self) -> None:
        wanted = self._parameter("wanted", "i32").convert("sext", "i64")
        most = self._read("threads", "i64")
        threads = wanted.equals(0).select(most, wanted.intrinsic("smin", most))  # MindSpore's convention passes 0
        self._code.only_if(threads > 1, lambda: self._together(threads), self._alone)

    def _run(self, task: Value, number: Value, threads: Value, data: Value) -> None:
        self._code.invoke(task.name, [number.convert("trunc", "i32"), threads.convert("trunc", "i32"), data], "i32")

    def _alone(self) -> None:
        zero = self._code.constant(0, "i64")
        self._flushing(lambda: self._run(self._parameter("task"), zero, zero.like(1), self._parameter("data")))

    def _flushing(self, body: Callable[[], object]) -> None:
        """MindSpore's threads take subnormal numbers for 0, which spares some CPUs a hundred cycles for each."""
        code = self._code
        if code.target.arch != "x86_64":
            body()
            return
        before, during = code.stack("i32"), code.stack("i32")
        code.call("llvm.x86.sse.stmxcsr", [before], "void")
        flags = (self._read("flushes", "i64") * _FLUSH_SUBNORMALS).convert("trunc", "i32")
        code.store(during, code.load(before, "i32") | flags)
        code.call("llvm.x86.sse.ldmxcsr", [during], "void")
        body()
        code.call("llvm.x86.sse.ldmxcsr", [before], "void")

    def _together(self, threads: Value) -> None:
        """Opens vacancies, and each helper that fills one runs the task. A second caller meanwhile works alone."""
        code, process = self._code, syscalls.process_id(self._code)

        def forget_helpers() -> None:  # a fork has none of them
            for field in ("helpers", "sleepers", "vacancies", "left"):
                code.store(self._place(field), process.like(0))
            code.store(self._place("process"), process)

        def lead() -> None:
            code.only_if(~self._read("process", "i64").equals(process), forget_helpers)
            self._start_helpers(threads - 1)
            for field, word in (
                ("task", self._parameter("task")),
                ("data", self._parameter("data")),
                ("team", threads),
            ):
                code.store(self._place(field), word)
            code.update_atomic("xchg", self._place("vacancies"), threads - 1)
            code.update_atomic("add", self._place("launches"), 1)
            sleeps = code.update_atomic("add", self._place("sleepers"), 0) > 0
            code.only_if(sleeps, lambda: syscalls.wake(self._place("launches"), threads - 1))
            self._flushing(
                lambda: self._run(self._parameter("task"), threads.like(0), threads, self._parameter("data"))
            )
            joined = threads - 1 - code.update_atomic("xchg", self._place("vacancies"), 0).intrinsic("smax", 0)

            def wait(polls: list[Value]) -> tuple[list[Value], Value]:
                code.only_if(polls[0] > _POLLS_BEFORE_SLEEP, lambda: syscalls.yield_core(code))
                return [polls[0] + 1], code.load_atomic(self._place("left")) < joined

            code.repeat([threads.like(0)], wait)
            code.store(self._place("left"), threads.like(0))
            code.update_atomic("xchg", self._place("launcher"), 0)

        # The lock holds its owner's process, so that a fork takes over one that its parent held.
        code.only_if(code.update_atomic("xchg", self._place("launcher"), process).equals(process), self._alone, lead)

    def _start_helpers(self, wanted: Value) -> None:
        """One that cannot be started only leaves a vacancy."""
        code, null, running = self._code, Value(self._code, "null", "ptr"), self._read("helpers", "i64")

        def start(*_: object) -> None:
            arguments = [code.stack("i64"), null, Value(code, "@helper", "ptr"), null]
            code.invoke(self._read("create_thread", "ptr").name, arguments, "i32")

        def start_all() -> None:
            count(code, running, wanted, 1, start)
            code.store(self._place("helpers"), wanted)

        code.only_if(running < wanted, start_all)

    def _helper(self) -> None:
        code, vacancies, zero = self._code, self._place("vacancies"), self._code.constant(0, "i64")

        def work(number: Value) -> None:
            self._run(self._read("task", "ptr"), number, self._read("team", "i64"), self._read("data", "ptr"))
            code.update_atomic("add", self._place("left"), 1)

        def join() -> list[Value]:
            number = code.update_atomic("add", vacancies, -1)
            code.only_if(number > 0, lambda: work(number))
            return [zero]

        def sleep() -> None:
            code.update_atomic("add", self._place("sleepers"), 1)
            seen = code.load_atomic(self._place("launches"))
            code.only_if(code.load_atomic(vacancies) <= 0, lambda: syscalls.sleep_while(self._place("launches"), seen))
            code.update_atomic("add", self._place("sleepers"), -1)

        def poll(polls: list[Value]) -> tuple[list[Value], Value]:
            (idle,) = code.when(code.load_atomic(vacancies) > 0, join, [polls[0] + 1])
            code.only_if(idle > _POLLS_BEFORE_SLEEP, sleep, lambda: syscalls.yield_core(code))
            return [idle], code.constant(True, "i1")

        syscalls.follow_main_threads_cores(code)  # the thread that started this one may be pinned
        self._flushing(lambda: code.repeat([zero], poll))
