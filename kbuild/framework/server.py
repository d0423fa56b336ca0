"""Builds each batch of one framework process, for as long as that process lives."""

import contextlib
import os
import re
import select
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from kbuild import log, machine
from kbuild.engine.engine import Engine
from kbuild.engine.misses import NEAR_MISS
from kbuild.engine.origin import Origin
from kbuild.engine.report import KernelResult
from kbuild.engine.request import Request, Text
from kbuild.framework import KERNEL_FOLDER, cores
from kbuild.framework.recording import Recording
from kbuild.framework.tally import Tally
from kbuild.framework.unfused import matching_globs, refused_ops
from kbuild.framework.wire import Order, Wire, converse
from kbuild.settings import Settings

_WATCH_SECONDS = 0.2
_KERNEL_NAME = re.compile(rb'"op": ?"(\w{1,240})"')


class _Gone(BaseException):
    """The framework has ended."""


class _Interrupted(BaseException):
    """The user pressed Ctrl-C during a batch."""


class Server:
    def __init__(
        self, settings: Settings, framework: int, follow: bool, tally: Tally, on_failure: Callable[[KernelResult], None]
    ) -> None:
        """`framework` is a process id. With `follow`, a relative folder is taken from where that process is now."""
        self._settings, self._tally, self._on_failure = settings, tally, on_failure
        self._framework, self._current_folder_link, self._follow = framework, f"/proc/{framework}/cwd", follow
        self._engine = Engine(settings)
        self.origin: Origin | None = None  # for each folder to remember
        self.recording: Recording | None = None  # for `--check`

    def serve(self, messages: int, replies: int) -> None:
        # A server is never started again, so it outlives a Ctrl-C that the program catches, as a notebook does.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for descriptor in (messages, replies):
            os.set_inheritable(descriptor, False)
        try:
            with contextlib.suppress(_Gone), self._watching(replies):
                converse(Wire(messages, replies, lambda: self._engine.rest()), self._answer)
        finally:
            self._engine.close()

    def answer_request(self, requests: int, replies: int) -> None:
        """For the plan of one graph."""
        from kbuild.framework import planning

        def build(descriptions: Sequence[bytes], folder: str) -> None:
            self._answer(Order(descriptions), folder)

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with open(requests, "rb") as request, contextlib.suppress(_Gone), self._watching(replies):
                plan = planning.answer(request.read(), self._settings.unfused, build, self._tally)
                with open(os.dup(replies), "wb") as reply:
                    reply.write(plan)
            os.close(replies)
        finally:
            self._engine.close()

    @contextlib.contextmanager
    def _watching(self, replies: int) -> Iterator[None]:
        """End of file is not enough: nothing is read during a build, and the framework's forks hold the pipes open."""
        poll = select.poll()
        poll.register(replies, 0)
        was_alive = self._framework_lives()

        def look(*_: object) -> None:
            if poll.poll(0) or (was_alive and not self._framework_lives()):
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise _Gone

        signal.signal(signal.SIGALRM, look)
        signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _framework_lives(self) -> bool:
        return os.path.exists(self._current_folder_link)  # a zombie has none

    def _answer(self, order: Order, folder: str = "") -> None:
        """Whatever goes wrong, the reply must be True: after any other, the other ranks hang."""
        started = time.monotonic()
        try:
            signal.signal(signal.SIGINT, _interrupt)
            try:
                self._build(order, folder or self._folder_of(order))
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except _Interrupted:
            log.warning("interrupted; the rest of this batch is not built")
        except Exception as error:
            log.error(f"a batch of {len(order.descriptions)} kernels could not be built: {error}")
            for text in order.descriptions:
                self._tally.add("failed", _name(text) or "")
        self._tally.add("seconds", time.monotonic() - started)

    def _folder_of(self, order: Order) -> str:
        root = (order.attrs or {}).get("compile_cache") or os.environ.get("MS_COMPILER_CACHE_PATH", "")
        base = os.readlink(self._current_folder_link) if self._follow else ""
        return os.path.realpath(os.path.join(base, root, KERNEL_FOLDER))

    def _build(self, order: Order, folder: str) -> None:
        attrs = order.attrs or {}
        output = self.recording.kernels if self.recording else folder
        if self.origin:
            self.origin.remember(output)
        texts = [Text(data, _label(data, folder, number)) for number, data in enumerate(order.descriptions, 1)]
        texts = [text for text in texts if not self._is_left_unfused(text, folder)]
        seconds = order.seconds and order.seconds - min(order.seconds / 5, 2.0)  # the rest is for stopping the workers

        def ended(kernel: KernelResult, *_: int) -> None:
            self._tally.add("in place" if kernel.in_place else kernel.status, f"{folder}/{kernel.name}")
            if kernel.verdict == "verified":
                self._tally.add("verified", f"{folder}/{kernel.name}")
            if NEAR_MISS in kernel.reason:
                self._tally.add("miss", kernel.reason[kernel.reason.index(NEAR_MISS) :])
            if kernel.status == "failed":
                for op in (op for text in texts if _name(text.data) == kernel.name for op in refused_ops(text.data)):
                    self._tally.add(f"refused {self._framework}", op)
                self._on_failure(kernel)
            else:
                log.info(f"{kernel.name}: {kernel.status} ({kernel.backend})")

        with cores.claimed(self._settings.jobs or order.processes) as free:
            jobs = self._settings.jobs or free
            if jobs != (self._engine.settings.jobs or machine.usable_cores()):
                self._engine.close()
                self._engine = Engine(self._settings._replace(jobs=jobs))
            self._engine.build(Request(texts, output, attrs, seconds=seconds), ended)
        if self.recording:
            self.recording.put_recorders([text.data for text in texts], folder)

    def _is_left_unfused(self, text: Text, folder: str) -> bool:
        """MindSpore runs the ops of a kernel that it does not get."""
        globs = matching_globs(text.data, self._settings.unfused)
        for glob in globs:
            self._tally.add("matched", glob)
            self._tally.add("left unfused", f"{folder}/{_name(text.data)}")
        return bool(globs)


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise _Interrupted


def _name(description: bytes) -> str | None:
    found = _KERNEL_NAME.search(description)
    return found[1].decode() if found else None


def _label(description: bytes, folder: str, number: int) -> str:
    """MindSpore keeps a copy of what it sends, which a message can point to."""
    copy = f"{folder}/{_name(description)}.info"
    return copy if os.path.isfile(copy) else f"<description {number}>"
