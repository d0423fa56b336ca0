"""Loops run at least once, so a stage whose unknown sizes may be 0 needs a guard."""

from kbuild.compiler.cpu import schedules
from kbuild.compiler.cpu.program import Scheduled
from kbuild.compiler.cpu.schedules.context import Context
from kbuild.compiler.ir import terms
from kbuild.compiler.ir.layout import Access
from kbuild.compiler.ir.nest import Nest, Store
from kbuild.compiler.ir.nodes import Buffer, Contraction
from kbuild.compiler.ir.reductions import identity_of
from kbuild.compiler.ir.stages import Routine, points_of
from kbuild.compiler.ir.terms import Term
from kbuild.compiler.llvm.target import Target
from kbuild.description.sizes import differs, surely_at_least


def guarded(scheduled: Scheduled, target: Target) -> Scheduled:
    """The tasks run if the stage has any points. If not, what it sums or reduces gets the identity."""
    points = points_of(stage := scheduled.stage)
    if surely_at_least(points, 1):
        return scheduled
    results: list[tuple[Buffer, str]] = []
    if isinstance(stage, Nest) and any(not surely_at_least(stage.extents[dim], 1) for dim in stage.reduced):
        results = [(store.buffer, store.reduction) for store in stage.reductions]
    elif isinstance(stage, Routine) and isinstance(stage.operation, Contraction):
        results = [] if surely_at_least(stage.operation.a_depth.size, 1) else [(stage.result, "ReduceSum")]
    tasks = [task.only_if(points) for task in scheduled.tasks]
    if results:
        fillers: list[Term] = [terms.Constant(x.dtype, identity_of(reduction, x.dtype)) for x, reduction in results]
        stores = [Store(term, buffer, Access(0, (1,))) for term, (buffer, _) in zip(fillers, results)]
        fill = Nest([results[0][0].size], fillers, stores)
        (task,) = schedules.choose(fill, Context(target, "plain")).tasks
        tasks.append(task._replace(cycles=0).only_if(fill.size * differs(differs(points, 0), 1)))
    return scheduled._replace(tasks=tasks)
