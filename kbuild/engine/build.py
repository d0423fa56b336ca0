"""One request, from its plan to its report."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable

from kbuild import log
from kbuild.backends.registry import Registry
from kbuild.engine.cache_keys import Recipes
from kbuild.engine.caches import Caches
from kbuild.engine.jobs import Executor
from kbuild.engine.misses import near_miss
from kbuild.engine.plan import NEW, UNVERIFIED, Plan, StaleKernel
from kbuild.engine.report import BuildStoppedError, KernelResult, Report
from kbuild.engine.request import Request
from kbuild.engine.results import as_failure, result_of
from kbuild.engine.scheduler import PendingKernel, Scheduler
from kbuild.engine.selection import Attempt, Decision, select_product
from kbuild.engine.trace import MAIN, Trace
from kbuild.errors import KbuildError
from kbuild.release import VERSION
from kbuild.settings import Settings
from kbuild.store import files
from kbuild.store.entry import Entry, Label, target_of
from kbuild.store.folder import Folder, ForeignFileError
from kbuild.store.manifest import Provenance, Record

# Kernels are published a few at a time, under one hold of the folder's lock.
_PUBLISH_SECONDS = 0.04

OnKernel = Callable[[KernelResult, int, int], None]  # a result, how many kernels have ended, and how many there are


class Build:
    def __init__(
        self,
        request: Request,
        settings: Settings,
        registry: Registry,
        caches: Caches,
        executor: Callable[[bool], Executor],
        folder: Callable[[str], Folder],
        on_kernel: OnKernel | None,
    ) -> None:
        self._started = time.monotonic()
        self._request, self._settings, self._registry, self._caches = request, settings, registry, caches
        self._on_kernel = on_kernel
        self._trace = Trace(bool(request.trace))
        self._recipes = Recipes(settings, registry)
        with self._trace.phase("plan"):
            self._folder = folder(request.output)
            self._plan = Plan(request, settings, self._recipes, self._folder)
        self._scheduler = Scheduler(request, settings.timeout, self._recipes, caches, executor, self._trace, self._keep)
        self._decided: list[tuple[PendingKernel, Decision]] = []
        self._compiled: dict[str, dict[str, str]] = {}  # for each backend, its jobs' keys by kernel
        self._ended = 0

    def run(self) -> Report:
        steps, warnings = self._plan.steps, self._plan.warnings
        pending_kernels = []
        for position, step in enumerate(steps):
            if isinstance(step, KernelResult):
                self._end(position, step)
            elif self._request.dry_run:
                reason = self._with_near_miss(step)
                self._end(position, KernelResult(step.source.name, "stale", source=step.source.label, reason=reason))
            else:
                pending_kernels.append(
                    PendingKernel(
                        position, step, select_product(step, self._recipes, self._registry, self._settings.verify)
                    )
                )
        interrupted, obstacle = True, ""
        try:
            if pending_kernels:
                self._scheduler.start(pending_kernels)
                del pending_kernels
                obstacle = self._work_until_stopped()
            interrupted = False
        finally:
            self._scheduler.close()
            self._publish()
            warnings += self._disown_changed()
            warnings += self._caches.flush(in_haste=interrupted)
        self._amend()
        if self._request.trace:
            try:
                self._trace.write(self._request.trace)
            except OSError as error:
                warnings.append(f"the trace {self._request.trace} could not be written: {error.strerror}")
        for warning in warnings:
            log.warning(warning)
        results = [step for step in steps if isinstance(step, KernelResult)]
        report = Report(results, time.monotonic() - self._started, dict(self._trace.phases), warnings)
        if obstacle:
            stopped = BuildStoppedError(obstacle)
            stopped.report = report
            raise stopped
        return report

    def _work_until_stopped(self) -> str:
        """What kept the build from going on, if anything did. The kernels that were left have then failed."""
        try:
            self._check_output()
            self._work()
        except KbuildError as error:
            self._publish()
            self._on_kernel = None  # the one cause is told once
            self._scheduler.abandon(str(error))
            return str(error)
        return ""

    def _check_output(self) -> None:
        try:
            self._folder.create()
        except OSError as error:
            raise KbuildError(self._unwritable(error)) from None

    def _unwritable(self, error: OSError) -> str:
        cause = "It is not a folder" if isinstance(error, FileExistsError) else error.strerror
        if isinstance(error, IsADirectoryError):
            cause = f"{error.filename2 or error.filename} is a folder"
        return f"the output folder {self._request.output} cannot be written: {cause}"

    def _work(self) -> None:
        allowed = self._request.seconds
        deadline = math.inf if allowed is None else self._started + allowed
        next_publishing = time.monotonic() + _PUBLISH_SECONDS
        while self._scheduler.is_busy:
            now = time.monotonic()
            if now >= deadline:
                self._scheduler.abandon(f"was not done in the {allowed:g} s that the whole batch was given")
                return
            if self._decided and now >= next_publishing:
                self._publish()
                next_publishing = time.monotonic() + _PUBLISH_SECONDS
            self._scheduler.step(min(deadline - now, _PUBLISH_SECONDS))

    def _with_near_miss(self, kernel: StaleKernel) -> str:
        cause = kernel.reason == NEW and near_miss(kernel, self._recipes, self._caches.local)
        return f"{kernel.reason}; {cause}" if cause else kernel.reason

    def _label(self, kernel: StaleKernel, attempt: Attempt) -> Label:
        target = target_of(attempt.answer.outcome.files) or kernel.route.process
        parts = self._recipes.key_parts(attempt.backend, kernel.route, kernel.source.digest)
        return Label(kernel.source.name, attempt.backend, target, VERSION, parts)

    def _keep(self, pending: PendingKernel, decision: Decision) -> None:
        """Caches what the backends answered. A failure is not kept: it may have been the machine's."""
        start = time.time()
        if not (decision.winner and decision.winner.answer.cached):
            pending.kernel = pending.kernel._replace(reason=self._with_near_miss(pending.kernel))
        for attempt in decision.attempts:
            outcome = attempt.answer.outcome
            verified = attempt.verdict is not None and attempt.verdict.status == "verified"
            is_news = not attempt.answer.cached or verified > attempt.answer.verified
            if attempt.key and not attempt.answer.cached:
                self._compiled.setdefault(attempt.backend, {})[pending.kernel.source.name] = attempt.key
            if attempt.status == "wrong":
                self._caches.discard(attempt.key)
            elif attempt.key and attempt.status != "failed" and decision.winner and is_news:
                refusal = outcome.reason if attempt.status == "refused" else ""
                entry = Entry(outcome.files, outcome.byproducts, refusal, verified, outcome.seconds, outcome.memory)
                self._caches.put(attempt.key, entry._replace(label=self._label(pending.kernel, attempt)))
        if decision.timing and decision.timing.status == "built" and not decision.timing.answer.cached:
            self._caches.put(decision.timing.key, Entry(decision.timing.answer.outcome.files, {}))
        self._trace.add(MAIN, "store", start, time.time() - start, kernel=pending.kernel.source.name)
        self._decided.append((pending, decision))

    def _publish(self) -> None:
        decided, self._decided = self._decided, []
        if not decided:
            return
        results = {pending: result_of(pending.kernel, decision, self._folder) for pending, decision in decided}
        try:
            with self._folder.changing(self._recipes.by_id):
                while decided:
                    pending, decision = decided.pop()
                    results[pending] = self._publish_one(pending.kernel, decision, results[pending])
        except OSError as error:
            for pending, decision in decided:
                if decision.winner:
                    results[pending] = as_failure(
                        results[pending], pending.kernel, self._unwritable(error), self._folder
                    )
        for pending, result in results.items():
            self._end(pending.position, result)

    def _publish_one(self, kernel: StaleKernel, decision: Decision, result: KernelResult) -> KernelResult:
        source, winner = kernel.source, decision.winner
        if winner is None:
            wrong = [attempt for attempt in decision.attempts if attempt.status == "wrong"]
            if any(self._folder.holds(source.name, attempt.answer.outcome.files) for attempt in wrong):
                self._folder.withdraw(source.name)
                return result._replace(kept_old=False)
            return result
        start = time.time()
        verified = winner.answer.verified or result.verdict == "verified"
        keys = [job.key for job in (winner, *decision.attempts, decision.timing) if job and job.key]
        record = Record(
            source.name,
            source.recorded_as,
            source.stamp,
            source.digest,
            self._recipes.recipe(kernel.route, decision.consulted),
            result.backend or "",
            "",
            "",
            "",
            "retry" if decision.is_provisional else "verified" if verified else "",
            json.dumps(Provenance(kernel.reason, result.candidates, VERSION, list(dict.fromkeys(keys)))),
        )
        try:
            self._folder.publish(record, winner.answer.outcome.files)
        except OSError as error:
            return as_failure(result, kernel, self._unwritable(error), self._folder)
        except ForeignFileError as error:
            return as_failure(result, kernel, str(error), self._folder)._replace(kept_old=False)
        if winner.warning:
            self._plan.warnings.append(f"{source.name}: {winner.backend} {winner.warning}")
        if result.log is None and kernel.old:
            files.remove(self._folder.log_path(source.name))
        self._trace.add(MAIN, "publish", start, time.time() - start, kernel=source.name)
        return result._replace(in_place=True) if kernel.reason == UNVERIFIED and winner.answer.cached else result

    def _disown_changed(self) -> list[str]:
        """What a compiler made while it was being edited may not be what the keys say. Returns warnings."""
        changed = [backend for backend in self._compiled if self._recipes.has_changed(backend)]
        for backend in changed:
            for key in self._compiled[backend].values():
                self._caches.discard(key)
            with contextlib.suppress(OSError), self._folder.changing({}):
                for record in filter(None, map(self._folder.manifest.records.get, self._compiled[backend])):
                    self._folder.amend(record._replace(state="retry"))
        return [
            f"backend {name} changed during the build; the next build compiles its kernels again" for name in changed
        ]

    def _amend(self) -> None:
        if self._plan.amended and not self._request.dry_run and os.access(self._folder.path, os.W_OK):
            try:
                with self._folder.changing({}):
                    for old, new in self._plan.amended:
                        if self._folder.manifest.records.get(old.name) == old:  # else another build has replaced it
                            self._folder.amend(new)
            except OSError as error:
                log.debug(self._unwritable(error))

    def _end(self, position: int, result: KernelResult) -> None:
        self._plan.steps[position] = result
        self._ended += 1
        if self._on_kernel:
            self._on_kernel(result, self._ended, len(self._plan.steps))
