"""What runs in a worker process."""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import pickle
import resource
import signal
import stat
import sys
import tempfile
import time
from typing import Any

from kbuild import machine
from kbuild.backends.base import CompileError, Job, OptionError, Product
from kbuild.backends.registry import Registry
from kbuild.child_process import signal_on_hangup
from kbuild.description import Description, DescriptionError, parse
from kbuild.engine.jobs import Outcome, Span, Task
from kbuild.errors import SettingsError
from kbuild.store.entry import PART

_PR_SET_CHILD_SUBREAPER = 36


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {descriptor for descriptor in listed if os.path.lexists(f"/proc/self/fd/{descriptor}")}


class PreparedBackends:
    """The backends, each prepared once. What is prepared before a fork is ready in the worker."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.descriptors: set[int] = set()  # that preparing opened
        self.faults: dict[str, str] = {}
        self._ready: set[str] = set()

    def prepare(self, task: Task) -> str | None:
        """Why the task cannot be run, or None."""
        if task.kind not in self._ready and task.kind not in self.faults:
            before = open_descriptors()
            try:
                if task.files is None:
                    self.registry[task.backend].prepare()
                else:
                    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a forking process must have no threads
                    importlib.import_module("kbuild.verify")
            except (OptionError, SettingsError) as error:
                self.faults[task.kind] = str(error)
            except Exception as error:
                self.faults[task.kind] = f"could not start: {type(error).__name__}: {error}"
            else:
                self._ready.add(task.kind)
                self.descriptors |= open_descriptors() - before
        return self.faults.get(task.kind)


def serve(connection: Any, lifeline: int, output: int, scratch: str, prepared: PreparedBackends) -> None:
    """Answers each pickled task with its outcome, and with how far this process has grown."""
    _detach({connection.fileno(), lifeline, *prepared.descriptors}, output, scratch)
    signal_on_hangup(lifeline, -os.getpid(), signal.SIGKILL)
    gc.freeze()
    gauge = _Gauge()
    while True:
        try:
            task = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            return
        started = time.perf_counter()
        clock = _Clock()
        outcome = _run(task, prepared, clock)
        seconds, log = time.perf_counter() - started, outcome.log + _take_output()
        own, children = gauge.read()
        outcome = outcome._replace(log=log, seconds=seconds, memory=own + children, spans=clock.spans)
        connection.send_bytes(pickle.dumps((outcome, own)))


def _detach(kept: set[int], output: int, scratch: str) -> None:
    os.setpgid(0, 0)
    # A compiler's daemons stay in the job's tree, where a timeout finds them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # should memory run out all the same, the system ends a job and not the user's training
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in open_descriptors() - kept:
        mode = os.fstat(descriptor).st_mode
        if descriptor == 0 or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            os.dup2(nothing, descriptor, inheritable=descriptor == 0)  # objects of the parent's may still name it
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    os.environ["TMPDIR"] = tempfile.tempdir = scratch


class _Gauge:
    """Peaks of memory, which the parent's samples would miss in a short job."""

    def __init__(self) -> None:
        self._status = os.open("/proc/self/statm", os.O_RDONLY)
        self._floor = self._children = 0
        self._floor = self.read()[0]

    def read(self) -> tuple[int, int]:
        """This process's growth, without libraries' pages; and the peak of its children, if that is news."""
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
        shared = int(os.pread(self._status, 200, 0).split()[2]) * resource.getpagesize()
        known, self._children = max(own, self._children), children  # a child starts out with its parent's peak
        return max(0, own - shared - self._floor), children if children > known else 0


def _take_output() -> str:
    sys.stdout.flush()
    text = read_output(1)
    if text:
        os.ftruncate(1, 0)
    return text


def read_output(descriptor: int) -> str:
    size = os.lseek(descriptor, 0, os.SEEK_END)
    return os.pread(descriptor, size, 0).decode(errors="replace") if size else ""


class _Clock:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._last = 0.0

    def start(self) -> None:
        self._last = time.time()

    def end(self, phase: str) -> None:
        now = time.time()
        self.spans.append((phase, self._last, now - self._last))
        self._last = now


def _run(task: Task, prepared: PreparedBackends, clock: _Clock) -> Outcome:
    if fault := prepared.prepare(task):
        return Outcome("failed", fault)
    clock.start()
    try:
        if task.role:
            return _for_parts(task, prepared.registry[task.backend], clock)
        description = parse(task.data)
        clock.end("parse")
        try:
            if task.files is None:
                return _compile(task, description, prepared.registry)
            return _time(task, description) if task.timing else _verify(task, description)
        finally:
            clock.end(task.phase)
    except DescriptionError as error:
        return Outcome("invalid", str(error))
    except CompileError as error:
        return Outcome("failed", str(error), byproducts=dict(error.byproducts), log=error.log)
    except MemoryError:
        return Outcome("stopped", "ran out of memory")
    except Exception as error:
        import traceback

        return Outcome("failed", f"raised {type(error).__name__}: {error}", log=traceback.format_exc())


def _compile(task: Task, description: Description, registry: Registry) -> Outcome:
    backend = registry[task.backend]
    dump = functools.partial(_dump, task.dump) if task.dump else None
    job = Job(description, task.retarget, task.attrs, task.byproducts, dump, takes_parts=True)
    if (refusal := backend.refusal(job)) is not None:
        return Outcome("refused", refusal or "does not apply")
    return _built(backend.compile(job))


def _for_parts(task: Task, backend: Any, clock: _Clock) -> Outcome:
    if task.role == "part":
        product = Product({PART: backend.compile_part(task.data)})
    else:
        product = backend.join(task.data, list(task.byproducts.values()))
    clock.end(task.phase)
    return _built(product)


def _built(product: Product) -> Outcome:
    files = {suffix: bytes(data) for suffix, data in product.files.items()}
    outcome = Outcome("built", files=files, byproducts=dict(product.byproducts), log=product.log)
    return outcome._replace(parts=list(product.parts), remainder=product.remainder)


def _dump(folder: str, name: str, data: bytes) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, os.path.basename(name)), "wb") as file:
            file.write(data)
    except OSError as error:
        raise CompileError(f"could not dump into {folder}: {error.strerror}") from None


def _time(task: Task, description: Description) -> Outcome:
    if description.graph is None or description.dynamic:
        return Outcome("refused", "only a static graph can be timed")
    from kbuild.verify.timing import time_kernels

    timings = time_kernels(description, list((task.files or {}).values()), machine.usable_cores())
    return Outcome("built", files={".json": json.dumps(timings.seconds).encode()})


def _verify(task: Task, description: Description) -> Outcome:
    if not task.retarget and description.process != "cpu" and ".ptx" not in (task.files or {}):
        return Outcome("not verified", f"a kernel for {description.process} cannot run here")
    from kbuild.verify import verify

    verdict = verify(description, task.files or {})
    return Outcome(verdict.status, verdict.reason)
