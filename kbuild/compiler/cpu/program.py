"""A scheduled program: the loops, tiles, buffers and threads of every stage, as data. Emission only reads it."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.cpu.frame import Frame
from kbuild.compiler.cpu.plan import MOST_SHARES
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.ir.stages import Stage, sweep_of
from kbuild.compiler.llvm.index_math import Index


class Loops(abc.ABC):
    """What a schedule has decided for a task. Each kind is a frozen dataclass, which knows its own code."""

    @abc.abstractmethod
    def describe(self) -> Iterator[str]:
        """Lines for `kbuild explain`."""

    @abc.abstractmethod
    def emit(self, frame: Frame, first: Index, stop: Index) -> None:
        """Writes the code for a range of blocks that is not empty."""


class Task(NamedTuple):
    """Loops, in `blocks` parts that can run in any order on any threads with the same result."""

    loops: Loops
    blocks: int
    cycles: float  # an estimate for all of them, on one thread
    buffers: Sequence[Buffer]
    most_shares: int = MOST_SHARES  # for each thread; fewer if each range of blocks has a cost of its own
    kept: Sequence[Buffer] = ()  # in a tile: private buffers that outlast it, whose first words start as 0
    guards: tuple[int, ...] = ()  # it does nothing in a call in which one of these sizes is 0

    def only_if(self, size: int) -> "Task":
        return self._replace(guards=(size, *self.guards))


class Scheduled(NamedTuple):
    """A stage, and the tasks that do it one after the other."""

    stage: Stage
    schedule: str
    tasks: Sequence[Task]
    refusals: Mapping[str, str]  # why each other schedule was not chosen


class StageTask(NamedTuple):
    stage: Stage
    task: Task
    key: Hashable  # equal for tasks that differ only in their buffers


class Step(NamedTuple):
    """Tasks that one thread does in order, or that threads share. The threads wait for one another after it."""

    tasks: Sequence[StageTask]
    threads: int
    shares: int  # for each thread, so that a fast one can take some from a slow one
    private_bytes: int  # from one thread's private workspace to the next one's

    @property
    def stages(self) -> list[Stage]:
        return [x.stage for x in self.tasks]


class Program(NamedTuple):
    """Where the stages have unknown sizes, so may its numbers."""

    levels: list[list[Stage]]
    stages: list[Scheduled]
    steps: list[Step]
    offsets: Mapping[Buffer, int]  # in the shared workspace, or in a thread's private one
    shared_bytes: int
    private_bytes: int  # the most that one thread needs
    workspace_bytes: int  # with the most threads
    shared_ticks: int  # the time of the work that threads could share
    threads: int  # the most that any step can use
    worthwhile_threads: int  # the most that are worth waking in the middle of a model

    @property
    def schedules(self) -> list[str]:
        return sorted({x.schedule for x in self.stages})

    @property
    def has_sweep(self) -> bool:
        return any(sweep_of(x.stage) for x in self.stages)

    @property
    def cycles(self) -> float:
        """An estimate for one thread."""
        return sum(task.cycles for x in self.stages for task in x.tasks)
