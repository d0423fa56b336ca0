"""What `kbuild run --profile` prints and writes."""

import json
import sys
from pathlib import Path

from kbuild.cli.bench import show_time
from kbuild.cli.tables import printable
from kbuild.commands.profile import FORMAT_VERSION, Steps, read_profiles
from kbuild.engine.trace import Trace
from kbuild.store.outputs import OutputFile

_MOST_GRAPHS, _MOST_ROWS, _MOST_STAGES, _NAME_WIDTH = 4, 12, 8, 72
_LARGE_SHARE = 0.2  # of a step; such a kernel is shown with its slowest stages


def report(folder: str, trace: Trace, json_file: OutputFile | None, trace_file: OutputFile | None) -> None:
    """Raises `OSError`."""
    profiles = read_profiles(Path(folder), trace)
    for profile in profiles:
        for name, steps in profile.graphs[:_MOST_GRAPHS]:
            print(_table(f"{printable(name)} in process {profile.process}", steps), file=sys.stderr)
        if rest := profile.graphs[_MOST_GRAPHS:]:
            share = sum(steps.seconds for _, steps in rest) / profile.total.seconds
            print(f"kbuild: {len(rest)} more graphs took {share:.1%} of the time; see --profile-json", file=sys.stderr)
    if not profiles:
        print("kbuild: there is no profile: no graph was run, or the program did not end normally", file=sys.stderr)
    if json_file:
        document = {"version": FORMAT_VERSION, "processes": [profile.as_json() for profile in profiles]}
        Path(json_file.free_path()).write_text(json.dumps(document) + "\n")
    if trace_file:
        trace.write(trace_file.free_path())


def _table(subject: str, profile: Steps) -> str:
    steps = max(1, profile.steps)

    def row(name: str, calls: int | None, seconds: float, distance: str = "") -> str:
        if len(name) > _NAME_WIDTH:
            name = f"{name[: _NAME_WIDTH - 27]}...{name[-24:]}"
        share = f"{seconds / profile.seconds:.1%}" if profile.seconds else ""
        each = "" if calls is None else f"{calls / steps:.3g}"
        return f"{name:<{_NAME_WIDTH}} {each:>6} {show_time(seconds / steps):>10} {share:>7} {distance:>8}".rstrip()

    lines = [
        f"kbuild: profile of {subject}: {profile.steps} steps of {show_time(profile.seconds / steps)}",
        f"{'in one step':<{_NAME_WIDTH}} {'calls':>6} {'time':>10} {'share':>7} {'x floor':>8}",
        row("kbuild's kernels", sum(x.calls for x in profile.kernels), sum(x.seconds for x in profile.kernels)),
    ]
    for kernel in profile.kernels[:_MOST_ROWS]:
        distance = f"{kernel.seconds / kernel.calls / kernel.floor:.2f}" if kernel.floor else "-"
        lines.append(row(f"  {kernel.name}", kernel.calls, kernel.seconds, distance))
        lines += [f"    from {printable(kernel.source)}"] * bool(kernel.source)
        if kernel.share >= _LARGE_SHARE and len(kernel.stages) > 1:
            lines += [row(f"    {x.name}", x.calls, x.seconds) for x in kernel.stages[:_MOST_STAGES]]
    if rest := profile.kernels[_MOST_ROWS:]:
        lines.append(row(f"  {len(rest)} more", sum(x.calls for x in rest), sum(x.seconds for x in rest)))
    lines.append(row("MindSpore's own ops", sum(x.calls for x in profile.ops), sum(x.seconds for x in profile.ops)))
    lines += [row(f"  {op.name}", op.calls, op.seconds) for op in profile.ops[:_MOST_ROWS]]
    if others := profile.ops[_MOST_ROWS:]:
        lines.append(row(f"  {len(others)} more", sum(x.calls for x in others), sum(x.seconds for x in others)))
    return "\n".join([*lines, row("between ops, in MindSpore's runtime", None, profile.between)])
