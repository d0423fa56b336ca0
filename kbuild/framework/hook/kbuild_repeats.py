"""Hides from the program that one of its graphs is compiled a second time."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

new_seeds = random.Random()  # for ops that have no seed, under `--check`
_CACHE_SWITCH = "MS_COMPILER_CACHE_ENABLE"


class Generators(NamedTuple):
    """All that a compile may draw constants and seeds from."""

    op_seeds: dict[Any, Any]
    new_seeds: Any
    pythons: Any
    numpys: Any

    @classmethod
    def now(cls) -> Generators:
        return cls(dict(_op_seeds()), new_seeds.getstate(), random.getstate(), _numpy().get_state())

    def equals(self, other: Generators) -> bool:
        """Where another thread may draw too, only the ops' seeds tell."""
        is_alone = len(sys._current_frames()) == 1
        shared = [(x.pythons, x.numpys[1].tobytes(), x.numpys[2:]) for x in (self, other)]
        return self.op_seeds == other.op_seeds and not (is_alone and shared[0] != shared[1])

    def restore(self, with_shared: bool) -> None:
        _op_seeds().clear()
        _op_seeds().update(self.op_seeds)
        new_seeds.setstate(self.new_seeds)
        if with_shared:
            random.setstate(self.pythons)
            _numpy().set_state(self.numpys)


def _op_seeds() -> Any:
    return getattr(sys.modules.get("mindspore.common.seed"), "_KERNEL_SEED", {})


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


@contextlib.contextmanager
def without_compile_cache(core: Any) -> Iterator[None]:
    """MindSpore numbers its cached graphs by counting compiles. One more would give each later graph another's."""
    context, switch = core.MSContext.get_instance(), core.ms_ctx_param.enable_compile_cache
    setting = context.get_param(switch)
    context.set_param(switch, 0)
    try:
        with variable_set(_CACHE_SWITCH, "0"):
            yield
    finally:
        context.set_param(switch, setting)


@contextlib.contextmanager
def variable_set(name: str, text: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), text
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def errors_dropped_on_failure() -> Iterator[None]:
    """MindSpore logs why a compile or an export fails, and the program has asked for neither."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as errors:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(errors.fileno(), 2)
        held.seek(0)
        errors.write(held.read())
