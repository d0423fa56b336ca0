"""A worker, as its parent sees it."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections import deque
from typing import Any

from kbuild.engine.jobs import Outcome, Task
from kbuild.engine.local import process_tree, worker_main

# multiprocess does without dill, which is slow to load and of no use to pipes that carry bytes.
_without_dill = sys.modules.setdefault("dill", None) is None  # type: ignore[arg-type]
import multiprocess  # noqa: E402

if _without_dill:
    del sys.modules["dill"]

MAX_GROWTH_BYTES = 64 << 20  # a worker that has grown by more is replaced


class WorkerHandle:
    def __init__(self, lane: int, scratch: str, prepared: worker_main.PreparedBackends) -> None:
        self.lane = lane
        self.tasks: deque[Task] = deque()  # the first is running, and the others wait in the pipe
        self.queued_bytes = 0
        self.started = 0.0
        self.memory = self.peak = 0
        self.unread = False  # it died before it had read its one task
        self.spent = False  # it is to be given no more
        self.floor = process_tree.private_memory([os.getpid()])
        self._folder = tempfile.mkdtemp(dir=scratch)
        self._output = os.open(f"{self._folder}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        context = multiprocess.get_context("fork")
        self.connection, theirs = context.Pipe()
        lifeline, self._lifeline = os.pipe()
        arguments = (theirs, lifeline, self._output, self._folder, prepared)
        self.process: Any = context.Process(target=worker_main.serve, args=arguments)
        try:
            self.process.start()
        finally:
            theirs.close()
            os.close(lifeline)
        self.pid: int = self.process.pid

    def give(self, task: Task) -> None:
        if not self.tasks:
            self._begin()
        else:
            self.queued_bytes += task.size
        self.tasks.append(task)
        try:
            self.connection.send_bytes(pickle.dumps(task))
        except OSError:  # it is dead, which the pool finds when it reads
            self.unread |= len(self.tasks) == 1

    def _begin(self) -> None:
        self.started = time.monotonic()
        self.memory = self.peak = 0

    def receive(self) -> tuple[Task, Outcome]:
        """Raises `EOFError` or `OSError` if the worker is dead."""
        try:
            outcome, growth = pickle.loads(self.connection.recv_bytes())
        except ConnectionResetError:  # there were bytes in its pipe
            self.unread |= len(self.tasks) == 1
            raise
        # A wrong kernel may have written anywhere.
        self.spent |= growth > MAX_GROWTH_BYTES or outcome.status == "wrong"
        outcome = outcome._replace(memory=max(outcome.memory, self.peak), worker=f"worker {self.lane}")
        self._begin()
        if len(self.tasks) > 1:
            self.queued_bytes -= self.tasks[1].size
        return self.tasks.popleft(), outcome

    def ended(self, status: str, reason: str) -> Outcome:
        """The outcome of the running task, which will not answer."""
        seconds = time.monotonic() - self.started
        span = (self.tasks[0].phase, time.time() - seconds, seconds)
        log = worker_main.read_output(self._output)
        return Outcome(status, reason, {}, {}, log, seconds, self.peak, [span], f"worker {self.lane}")

    def death(self) -> str:
        """Kills what is left of it, and says how it died."""
        self.kill()
        self.process.join()
        code = self.process.exitcode
        if code >= 0:
            return f"its worker exited with code {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"its worker was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def kill(self) -> None:
        if self.tasks and self.process.is_alive():
            process_tree.kill_tree(self.pid)
        process_tree.send(-self.pid, signal.SIGKILL)
        self.process.kill()

    def release(self) -> None:
        """Call `kill` first."""
        self.process.join()
        self.process.close()
        self.connection.close()
        os.close(self._lifeline)
        os.close(self._output)
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}.log")
