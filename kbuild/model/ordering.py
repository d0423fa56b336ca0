"""Works out the order in which a function's ops use each tensor that is written."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kbuild.model.errors import UnorderedError
from kbuild.model.values import Op, Tensor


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

    def precedes(self, first: Op, second: Op) -> bool:
        return bool(self._of_op[second][1] >> self._of_op[first][0] & 1)

    def order_uses(self, ops: Sequence[Op]) -> None:
        """Fills in each op's `after`. Raises `UnorderedError`."""
        written = {x for op in ops for x in op.writes}
        writers: dict[Tensor, Op] = {}
        readers: dict[Tensor, list[Op]] = defaultdict(list)
        for op in ops:
            for storage in dict.fromkeys(x for x in (*op.uses(), *op.writes) if isinstance(x, Tensor) and x in written):
                before = [writers[storage]] if storage in writers else []
                if storage in op.writes:
                    before += readers.pop(storage, [])
                    writers[storage] = op
                else:
                    readers[storage].append(op)
                if not all(self.precedes(other, op) for other in before):
                    name = repr(storage.type.parameter[:80]) if storage.type.parameter else "a tensor"
                    raise UnorderedError(f"does not say whether {name} is read before it is written, or after")
                op.after.update(dict.fromkeys(before))
