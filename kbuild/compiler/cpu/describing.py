"""A scheduled program as text, for `--dump`."""

from collections.abc import Iterator

from kbuild.compiler.cpu.program import Program, Task
from kbuild.compiler.dump import label_of


def lines_of(task: Task) -> Iterator[str]:
    first, *others = task.loops.describe()
    guard = f", unless {' or '.join(map(str, task.guards))} is 0" * bool(task.guards)
    yield f"{task.blocks} block{'s' * (task.blocks != 1)}{guard}: {first}"
    yield from others


def describe_program(program: Program) -> str:
    lines = [f"workspace: {program.shared_bytes} bytes shared, and at most {program.private_bytes} for each thread"]
    for number, step in enumerate(program.steps):
        lines.append(f"step {number}, on at most {step.threads} threads with {step.shares} shares each")
        for x in step.tasks:
            lines += [f"  {label_of([x.stage])}", *(f"    {line}" for line in lines_of(x.task))]
    return "\n".join(lines) + "\n"
