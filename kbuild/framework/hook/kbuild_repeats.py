"""Hides from the program that one of its graphs is compiled a second time."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from .kbuild_mindspore import op_seeds

new_seeds = random.Random()  # for ops that have no seed, under `--check`


class Generators(NamedTuple):
    """All that a compile may draw constants and seeds from."""

    op_seeds: dict[Any, Any]
    new_seeds: Any
    pythons: Any
    numpys: Any

    @classmethod
    def now(cls) -> Generators:
        return cls(dict(op_seeds()), new_seeds.getstate(), random.getstate(), _numpy().get_state())

    def equals(self, other: Generators) -> bool:
        """Where another thread may draw too, only the ops' seeds tell."""
        is_alone = len(sys._current_frames()) == 1
        shared = [(x.pythons, x.numpys[1].tobytes(), x.numpys[2:]) for x in (self, other)]
        return self.op_seeds == other.op_seeds and not (is_alone and shared[0] != shared[1])

    def restore(self, with_shared: bool) -> None:
        op_seeds().clear()
        op_seeds().update(self.op_seeds)
        new_seeds.setstate(self.new_seeds)
        if with_shared:
            random.setstate(self.pythons)
            _numpy().set_state(self.numpys)


def _numpy() -> Any:
    return sys.modules["numpy"].random


@contextlib.contextmanager
def drawing_again(first: Generators) -> Iterator[None]:
    """What is inside draws what the first compile did, and the program's next numbers stay the same."""
    is_alone = len(sys._current_frames()) == 1  # another thread, such as a dataset's, may be drawing too
    later = Generators.now()
    first.restore(is_alone)
    try:
        yield
    finally:
        later.restore(is_alone)
