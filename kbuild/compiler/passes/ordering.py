"""Puts stages in an order that keeps few buffers alive, and gathers small independent ones into levels."""

from collections import defaultdict
from collections.abc import Sequence

from kbuild.compiler.ir.nest import Nest
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, reads_of, writes_in_place, writes_of
from kbuild.description.sizes import hint

_SMALL_NEST = 1 << 16  # elements; threads wait for one another after each level, which counts for less work than this


def order(stages: Sequence[Stage]) -> list[list[Stage]]:
    """A stage reads only what earlier levels wrote. Those that write into an input come last.

    A stage that shrinks its data runs as early as it can. Any other waits until one of those needs it.
    """
    if len(stages) == 1:
        return [list(stages)]
    writers: dict[Buffer, list[Stage]] = defaultdict(list)
    producers: dict[Stage, list[Stage]] = {}
    depth: dict[Stage, int] = {}
    for stage in stages:
        found = dict.fromkeys(writer for buffer, _ in reads_of(stage) for writer in writers[buffer])
        producers[stage] = sorted(found, key=depth.__getitem__)
        depth[stage] = 1 + max((depth[x] for x in found), default=0)
        for buffer in writes_of(stage):
            if not buffer.is_input:
                writers[buffer].append(stage)
    is_read = {producer for some in producers.values() for producer in some}
    done: dict[Stage, None] = {}
    for root in sorted(stages, key=depth.__getitem__):
        waiting = [root] if root not in is_read or _shrinks(root) else []
        while waiting:
            if missing := [x for x in producers[waiting[-1]] if x not in done]:
                waiting += missing  # the deepest comes first, so the others are made just in time
            else:
                done[waiting.pop()] = None
    first, last = ([stage for stage in done if writes_in_place(stage) == late] for late in (False, True))
    return _levels(first, producers) + _levels(last, producers)


def _shrinks(stage: Stage) -> bool:
    read, written = {buffer for buffer, _ in reads_of(stage)}, set(writes_of(stage))
    taken, made = (sum(hint(x.nbytes) for x in some if x.is_scratch) for some in (read - written, written - read))
    return 0 < taken >= 2 * made


def _levels(ordered: list[Stage], producers: dict[Stage, list[Stage]]) -> list[list[Stage]]:
    levels: list[list[Stage]] = []
    joinable: set[Stage] = set()
    for stage in ordered:
        is_small = isinstance(stage, Nest) and hint(stage.size) <= _SMALL_NEST
        if not (is_small and joinable and joinable.isdisjoint(producers[stage])):
            levels.append([])
            joinable = set()
        levels[-1].append(stage)
        if is_small:
            joinable.add(stage)
    return levels
