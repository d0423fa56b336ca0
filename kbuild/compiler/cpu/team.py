"""Runs all the steps of a kernel in one launch of the caller's threads.

Each thread does its own shares of a step, and then any that nobody has started. So it waits only for work that a
running thread has in hand, and the kernel ends even if the caller runs its tasks one after another, or some late.
"""

from collections.abc import Callable

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.cpu.plan import MOST_PIECES, MOST_THREADS, call_step, read_header, read_step
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value, count

# The state of one call is in cache lines: the call's pointers, the count of finished shares, and then each thread's
# claims. A claim is the number, counted from 1, of the last step in which that share was taken.
_LINE = f"[{MOST_PIECES} x i64]"
_POINTERS = 4  # the plan, the arguments, the workspace and the observer
_FINISHED, _CLAIMS = 1, 2
_PATIENCE = 32  # polls before a thread takes another's share, whose data is in the other's cache
_POLLS_BEFORE_YIELDING = 4096


def start_call(plan: Value, arguments: Value, workspace: Value, observer: Value) -> Value:
    """The state of a call, which is the `data` of `member`."""
    code = plan.code
    state = code.stack(f"[{_CLAIMS + MOST_THREADS} x {_LINE}]", 64)
    for position, pointer in enumerate((plan, arguments, workspace, observer)):
        code.store(code.offset(state, position, "ptr"), pointer)
    zeros, lines = code.constant(0, "i64", MOST_PIECES), read_header(plan, "threads") + _CLAIMS
    count(code, _FINISHED, lines, 1, lambda line, _: code.store(code.offset(state, line, _LINE), zeros))
    return state


def observe(observer: Value, plan: Value, steps_done: Index) -> None:
    """Tells a profiler, if there is one."""
    code = plan.code
    code.only_if(~observer.is_null(), lambda: code.invoke(observer.name, [plan, as_value(code, steps_done)]))


def run_alone(plan: Value, arguments: Value, workspace: Value, observer: Value) -> None:
    code = plan.code
    private = code.offset(workspace, read_header(plan, "shared_bytes"), "i8")

    def step(number: Index, _: list[Value]) -> None:
        alone = [code.constant(0, "i64"), code.constant(1, "i64")]
        call_step(plan, as_value(code, number), [arguments, workspace, private, *alone])
        observe(observer, plan, number + 1)

    count(code, 0, read_header(plan, "steps"), 1, step)


def define_member(code: Code) -> Value:
    """The task that `launch` gives to each thread."""

    def body() -> None:
        thread, launched = (Value(code, name, "i32").convert("zext", "i64") for name in ("%id", "%count"))
        plan = code.load(Value(code, "%state", "ptr"), "ptr")
        team = launched.intrinsic("smin", read_header(plan, "threads"))
        code.only_if(thread < team, lambda: _Member(plan, Value(code, "%state", "ptr"), thread, team).run())

    code.function("i32 @member(i32 %id, i32 %count, ptr %state)", body, "i32 0")
    return Value(code, "@member", "ptr")


class _Member:
    def __init__(self, plan: Value, state: Value, thread: Value, team: Value) -> None:
        self._code = code = plan.code
        self._plan, self._state, self._thread, self._team = plan, state, thread, team
        self._arguments, self._workspace, self._observer = (
            code.load(code.offset(state, position, "ptr"), "ptr") for position in range(1, _POINTERS)
        )
        own = read_header(plan, "shared_bytes") + thread * read_header(plan, "private_bytes")
        self._private, self._finished = code.offset(self._workspace, own, "i8"), code.offset(state, _FINISHED, _LINE)

    def run(self) -> None:
        count(self._code, 0, read_header(self._plan, "steps"), 1, self._step, [self._code.constant(0, "i64")])

    def _step(self, index: Index, shares_before: list[Value]) -> list[Value]:
        code, plan, number = self._code, self._plan, as_value(self._code, index)
        threads = self._team.intrinsic("smin", read_step(plan, number, "threads"))
        pieces = (threads > 1).select(read_step(plan, number, "pieces"), 1)
        shares = threads * pieces
        goal = shares_before[0] + shares

        def attempt(owner: Value, piece: Index) -> None:
            claim = code.offset(code.offset(self._state, owner + _CLAIMS, _LINE), piece, "i64")

            def work() -> None:
                share = owner * pieces + piece
                call_step(plan, number, [self._arguments, self._workspace, self._private, share, shares])
                was_last = (code.update_atomic("add", self._finished, 1) + 1).equals(goal)
                code.only_if(was_last, lambda: observe(self._observer, plan, number + 1))

            def take() -> None:
                code.only_if(code.update_atomic("max", claim, number + 1) <= number, work)

            code.only_if(code.load_atomic(claim) <= number, take)

        def help_out(distance: Index, _: list[Value]) -> None:
            owner = (self._thread + distance).binary("urem", threads)
            count(code, 0, pieces, 1, lambda piece, _: attempt(owner, pieces - 1 - piece))

        def help_and_wait() -> None:
            count(code, 1, threads + 1, 1, help_out)
            self._poll(goal, self._rest)

        code.only_if(self._thread < threads, lambda: count(code, 0, pieces, 1, lambda n, _: attempt(self._thread, n)))
        self._poll(goal, lambda polls: polls < _PATIENCE)
        code.only_if(code.load_atomic(self._finished) < goal, help_and_wait)
        return [goal]

    def _rest(self, polls: Value) -> Value:
        self._code.only_if(polls > _POLLS_BEFORE_YIELDING, lambda: syscalls.yield_core(self._code))
        return self._code.constant(True, "i1")

    def _poll(self, goal: Value, goes_on: Callable[[Value], Value]) -> None:
        code = self._code

        def once(polls: list[Value]) -> tuple[list[Value], Value]:
            def pause() -> list[Value]:
                if code.target.arch == "x86_64":
                    code.call("llvm.x86.sse2.pause", (), "void")
                return [goes_on(polls[0])]

            (again,) = code.when(code.load_atomic(self._finished) < goal, pause, [code.constant(False, "i1")])
            return [polls[0] + 1], again

        code.repeat([code.constant(0, "i64")], once)
