"""Runs all the steps of a kernel in one launch of the caller's threads.

Each thread does its own shares of a step, and then any that nobody has started. So it waits only for work that a
running thread has in hand, and the kernel ends even if the caller runs its tasks one after another, or some late.

Threads come in groups, and each group counts its own finished shares. So few threads write any one cache line, and an
idle one looks for work only in the groups that have some left.
"""

from collections.abc import Callable

from kbuild.compiler.cpu import syscalls
from kbuild.compiler.cpu.plan import MOST_SHARES, call_step, read_header, read_step
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.index_math import Index, as_value, count

# The state of one call is in cache lines: the call's pointers, some notes, and then each group's progress and its
# threads' claims. Steps are counted from 1. A claim is the last step in which that share was taken. Progress is the
# last step with a finished share, times `_STEP`, plus the count of those shares.
_LINE = f"[{MOST_SHARES} x i64]"
_POINTERS = 4  # the plan, the arguments, the workspace and the observer
_NOTES, _FIRST_GROUP = 1, 2
_FIRST_TO_ARRIVE = 1  # among the notes, after the steps that a profiler has been told of
_GROUP = 8  # threads
_STEP = 1 << 16
_PATIENCE = 32  # polls before a thread takes another's share, whose data is in the other's cache
_POLLS_BEFORE_YIELDING = 4096


def start_call(plan: Value, arguments: Value, workspace: Value, observer: Value) -> Value:
    """The state of a call, which is the `data` of `member`."""
    code, threads = plan.code, read_header(plan, "threads")
    lines = threads + _groups_of(threads) + _FIRST_GROUP
    state = code.emit(f"alloca {_LINE}, {lines}, align 64", "ptr")
    for position, pointer in enumerate((plan, arguments, workspace, observer)):
        code.store(code.offset(state, position, "ptr"), pointer)
    zeros = code.constant(0, "i64", MOST_SHARES)
    count(code, _NOTES, lines, 1, lambda line, _: code.store(code.offset(state, line, _LINE), zeros))
    return state


def _groups_of(threads: Value) -> Value:
    return (threads + _GROUP - 1).binary("udiv", _GROUP)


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
        state = Value(code, "%state", "ptr")
        plan = code.load(state, "ptr")
        team = launched.intrinsic("smin", read_header(plan, "threads"))

        def take_part() -> None:
            role = _role_of(thread, code.offset(code.offset(state, _NOTES, _LINE), _FIRST_TO_ARRIVE, "i64"))

            def step(number: Index, _: list[Value]) -> None:
                _MemberInStep(plan, state, role, team, as_value(code, number)).run()

            count(code, 0, read_header(plan, "steps"), 1, step)

        code.only_if(thread < team, take_part)

    code.function("i32 @member(i32 %id, i32 %count, ptr %state)", body, "i32 0")
    return Value(code, "@member", "ptr")


def _role_of(thread: Value, note: Value) -> Value:
    """Only thread 0 has workspace in every step, and can finish alone. So the first to arrive swaps places with it."""
    code = thread.code
    noted = code.load_atomic(note)
    (noted,) = code.when(noted.equals(0), lambda: [code.replace_zero(note, thread + 1)], [noted])
    return noted.equals(0).select(0, thread.equals(0).select(noted - 1, thread))


class _MemberInStep:
    def __init__(self, plan: Value, state: Value, thread: Value, team: Value, number: Value) -> None:
        self._code = code = plan.code
        self._plan, self._state, self._thread, self._number = plan, state, thread, number
        self._arguments, self._workspace, self._observer = (
            code.load(code.offset(state, position, "ptr"), "ptr") for position in range(1, _POINTERS)
        )
        self._threads = team.intrinsic("smin", read_step(plan, number, "threads"))
        self._shares = (self._threads > 1).select(read_step(plan, number, "shares"), 1)

    def run(self) -> None:
        code, groups, has_shares = self._code, _groups_of(self._threads), self._thread < self._threads
        code.only_if(has_shares, lambda: count(code, 0, self._shares, 1, lambda n, _: self._attempt(self._thread, n)))

        own = has_shares.select(self._thread.binary("udiv", _GROUP), 0)

        def wait(distance: Index, _: list[Value]) -> None:
            group = own + distance
            self._wait_for((group < groups).select(group, group - groups))

        def report() -> None:
            told = code.update_atomic("max", code.offset(self._state, _NOTES, _LINE), self._number + 1)
            code.only_if(told <= self._number, lambda: observe(self._observer, self._plan, self._number + 1))

        count(code, 0, groups, 1, wait)
        code.only_if(~self._observer.is_null(), report)

    def _progress(self, group: Value) -> Value:
        return self._code.offset(self._state, group * (1 + _GROUP) + _FIRST_GROUP, _LINE)

    def _attempt(self, owner: Value, share: Index) -> None:
        code, number, progress = self._code, self._number, self._progress(owner.binary("udiv", _GROUP))
        claim = code.offset(code.offset(progress, (owner & _GROUP - 1) + 1, _LINE), share, "i64")

        def work() -> None:
            own = read_header(self._plan, "shared_bytes") + self._thread * read_step(
                self._plan, number, "private_bytes"
            )
            memory = [self._arguments, self._workspace, code.offset(self._workspace, own, "i8")]
            call_step(self._plan, number, [*memory, owner * self._shares + share, self._threads * self._shares])
            code.update_atomic("max", progress, (number + 1) * _STEP)
            code.update_atomic("add", progress, 1)

        def take() -> None:
            code.only_if(code.update_atomic("max", claim, number + 1) <= number, work)

        code.only_if(code.load_atomic(claim) <= number, take)

    def _wait_for(self, group: Value) -> None:
        code, progress, first = self._code, self._progress(group), group * _GROUP
        members = (self._threads - first).intrinsic("smin", _GROUP)
        goal = (self._number + 1) * _STEP + members * self._shares

        def help_out(distance: Index, _: list[Value]) -> None:
            owner = first + (self._thread + distance).binary("urem", members)
            count(code, 0, self._shares, 1, lambda share, _: self._attempt(owner, self._shares - 1 - share))

        def help_and_wait() -> None:
            # Only a thread that has shares in this step has private workspace for it.
            code.only_if(self._thread < self._threads, lambda: count(code, 1, members + 1, 1, help_out))
            self._poll(progress, goal, self._rest)

        self._poll(progress, goal, lambda polls: polls < _PATIENCE)
        code.only_if(code.load_atomic(progress) < goal, help_and_wait)

    def _rest(self, polls: Value) -> Value:
        self._code.only_if(polls > _POLLS_BEFORE_YIELDING, lambda: syscalls.yield_core(self._code))
        return self._code.constant(True, "i1")

    def _poll(self, progress: Value, goal: Value, goes_on: Callable[[Value], Value]) -> None:
        code = self._code

        def once(polls: list[Value]) -> tuple[list[Value], Value]:
            def pause() -> list[Value]:
                if code.target.arch == "x86_64":
                    code.call("llvm.x86.sse2.pause", (), "void")
                return [goes_on(polls[0])]

            (again,) = code.when(code.load_atomic(progress) < goal, pause, [code.constant(False, "i1")])
            return [polls[0] + 1], again

        code.repeat([code.constant(0, "i64")], once)
