"""What a build prints: one status line, each failure as it happens, and a summary."""

import glob
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence

from kbuild import log
from kbuild.engine.report import KernelResult, Report, show_size
from kbuild.engine.request import Request
from kbuild.engine.sources import CLASH, label

_REDRAW_SECONDS = 0.05
_CLEAR_LINE = "\r\x1b[K"


class Display:
    def __init__(self, request: Request, setting_words: Sequence[str], as_json: bool) -> None:
        self._request, self._setting_words, self._as_json = request, setting_words, as_json
        self._is_live = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._next_redraw = 0.0

    def kernel_ended(self, kernel: KernelResult, ended: int, total: int) -> None:
        if kernel.status == "failed":
            self._say(self._failure(kernel))
        elif kernel.status == "stale" and not self._as_json:
            print(f"{kernel.name}: {kernel.reason}")
        elif not kernel.in_place:
            log.info(f"{kernel.name}: {kernel.status} ({kernel.backend}), because {kernel.reason}")
            for candidate in kernel.candidates:
                if candidate.status == "wrong":
                    log.warning(f"{kernel.name}: {candidate.backend} {candidate.reason}")
        if self._is_live and not self._request.dry_run and time.monotonic() >= self._next_redraw:
            self._next_redraw = time.monotonic() + _REDRAW_SECONDS
            line = f"[{ended}/{total}] {kernel.name}"[: (os.get_terminal_size(2).columns or 80) - 1]
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)

    def report(self, report: Report) -> None:
        if self._as_json:
            print(json.dumps(report.as_json()))
        self._say("\n".join([*(_costs(report) if self._request.trace else ()), summary(report)]))

    def _say(self, text: str) -> None:
        print((_CLEAR_LINE if self._is_live else "") + text, file=sys.stderr, flush=True)

    def _failure(self, kernel: KernelResult) -> str:
        import shlex

        if self._request.in_place:
            command = ["rebuild", _as_path(self._request.output), f"--op={glob.escape(kernel.name)}"]
        else:
            paths = map(label, self._request.sources) if CLASH in (kernel.error or "") else [kernel.source]
            command = ["build", *map(_as_path, paths), "-o", _as_path(self._request.output)]
        command += [f"--dump={self._request.dump}"] if self._request.dump else []
        repeat = shlex.join(["kbuild", *command, *self._setting_words, *(["--force"] * self._request.force)])
        return f"{failure_text(kernel)}\n  repeat: {repeat}"


def _as_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def failure_text(kernel: KernelResult) -> str:
    notes = [
        *(kernel.error or "").splitlines(),
        *([f"layer: {kernel.layer}"] if kernel.layer else []),
        *([f"whole log: {kernel.log}"] if kernel.log else []),
        *(["the files of its earlier build are kept"] if kernel.kept_old else []),
    ]
    return "\n  ".join([f"FAILED {kernel.name}", *notes])


def summary(report: Report) -> str:
    counts = report.counts()
    tally = Counter(kernel.verdict for kernel in report.kernels)
    parts = {
        "built": counts["built"],
        "from the cache": counts["cached"] - counts["in_place"],
        "up to date": counts["in_place"],
        "to build": counts["stale"],
        "failed": counts["failed"],
        **{verdict: tally[verdict] for verdict in ("verified", "not verified", "wrong")},
    }
    told = ", ".join(f"{count} {what}" for what, count in parts.items() if count) or "no kernels"
    caveat = next((x.verdict_reason for x in report.kernels if x.verdict == "verified" and x.verdict_reason), "")
    return f"kbuild: {told} in {report.seconds:.2f} s" + f"; verified {caveat}" * bool(caveat)


def _costs(report: Report) -> list[str]:
    lines = ["phases: " + ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in report.phases.items())]
    jobs = [(k.name, c) for k in report.kernels for c in k.candidates if c.seconds and not c.cached]
    for name, job in sorted(jobs, key=lambda item: -item[1].seconds)[:3]:
        lines.append(f"slowest: {job.seconds:.3f} s  {name} ({job.backend})")
    for name, job in sorted(jobs, key=lambda item: -item[1].memory)[:3]:
        lines.append(f"largest: {show_size(job.memory)}  {name} ({job.backend})")
    return lines
