"""Works out the order in which a function's ops use each storage."""

from collections import defaultdict
from collections.abc import Iterable

from kbuild.model.errors import ModelError
from kbuild.model.values import Op, Storage


class Ordering:
    """What the graph's own edges say, with those of its tokens."""

    def __init__(self) -> None:
        self._earlier: dict[str, int] = {}  # for each node, a bit for each op that it is or waits for
        self._of_op: dict[Op, tuple[int, int]] = {}  # its number, and those bits

    def add(self, node: str, inputs: Iterable[str], op: Op | None) -> None:
        bits = 0
        for name in inputs:
            if more := self._earlier.get(name):
                bits = bits | more if bits else more  # a lone operand's bits are shared, not copied
        if op:
            bits |= 1 << len(self._of_op)
            self._of_op[op] = len(self._of_op), bits
        self._earlier[node] = bits

    def order_uses(self, ops: Iterable[Op]) -> None:
        """Fills in each op's `after`. Raises `ModelError` if the edges leave a write's place open."""
        writers: dict[Storage, Op] = {}
        readers: dict[Storage, list[Op]] = defaultdict(list)
        for op in ops:
            for storage in dict.fromkeys(x for x in (*op.uses(), *op.writes) if isinstance(x, Storage)):
                before = [writers[storage]] if storage in writers else []
                if storage in op.writes:
                    before += readers.pop(storage, [])
                    writers[storage] = op
                else:
                    readers[storage].append(op)
                if not all(self._of_op[op][1] >> self._of_op[other][0] & 1 for other in before):
                    name = repr(storage.type.parameter[:80]) if storage.type.parameter else "an input"
                    raise ModelError(f"does not say whether {name} is read before it is written, or after")
                op.after.update(dict.fromkeys(before))
