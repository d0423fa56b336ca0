"""What the code of one GPU thread can ask for: its place in the launch, barriers, shuffles and shared memory."""

from collections.abc import Callable, Mapping

from kbuild.compiler.cuda.target import UnfitError
from kbuild.compiler.ir.nodes import Buffer
from kbuild.compiler.llvm import conversions
from kbuild.compiler.llvm.builder import Code, Value, bits_of
from kbuild.compiler.llvm.index_math import Index

SHARED_LIMIT = 48 << 10  # MindSpore launches with no dynamic shared memory
SHARED_POINTER = "%shared = addrspacecast ptr addrspace(3) @shared_memory to ptr"


class Thread:
    def __init__(self, code: Code, threads: int, index_type: str, pointers: Mapping[Buffer, Value]) -> None:
        """`threads` is the size of a block."""
        self.code, self.threads, self.index_type = code, threads, index_type
        self.pointers = dict(pointers)
        self.checks: set[Buffer] = set()  # these have no memory: to store a true value in one is to trap
        self.shared_bytes = self._shared_in_use = 0
        self.number, self.block = (self.register(name) for name in ("tid", "ctaid"))

    def register(self, name: str) -> Value:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", (), "i32").convert("zext", self.index_type)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.code.constant(number, self.index_type)

    def address(self, buffer: Buffer, index: Index) -> Value:
        base = self.pointers.get(buffer) or conversions.table(self.code, buffer.values or (), buffer.dtype)
        return self.code.offset(base, index, conversions.stored_element(buffer.dtype))

    def only_if(self, condition: Value | None, body: Callable[[], object]) -> None:
        """None is a condition that always holds."""
        if condition is None:
            body()
        else:
            self.code.only_if(condition, body)

    def shared(self, size: int) -> Value:
        """So many bytes of the block's shared memory, until `release_shared`."""
        start, self._shared_in_use = self._shared_in_use, self._shared_in_use + size + -size % 16
        self.shared_bytes = max(self.shared_bytes, self._shared_in_use)
        if self.shared_bytes > SHARED_LIMIT:
            raise UnfitError(f"it would need over {SHARED_LIMIT >> 10} KiB of shared memory")
        return self.code.offset(Value(self.code, "%shared", "ptr"), start, "i8")

    def release_shared(self) -> None:
        self._shared_in_use = 0

    def barrier(self) -> None:
        """Every thread of the block must come here. Each then sees what the others stored before."""
        self.code.call("llvm.nvvm.barrier.cta.sync.aligned.all", [self.code.constant(0, "i32")], "void")

    def shuffle(self, x: Value, distance: int) -> Value:
        """The value of the lane whose number differs in these bits. Every thread of the warp must come here."""
        bits = x.convert("bitcast", f"i{bits_of(x.element)}")
        if bits.element == "i64":
            low, high = (self.shuffle(half.convert("trunc", "i32"), distance) for half in (bits, bits >> 32))
            return (low.convert("zext", "i64") | high.convert("zext", "i64") << 32).convert("bitcast", x.element)
        word = bits.convert("zext", "i32")
        operands = [word.like(-1), word, word.like(distance), word.like(31)]
        found = self.code.call("llvm.nvvm.shfl.sync.bfly.i32", operands, "i32")
        return found.convert("trunc", bits.element).convert("bitcast", x.element)

    # Memory. A GPU faults on an access that is not aligned to its size.

    def load(self, pointer: Value, element: str, lanes: int = 1) -> Value:
        return self.code.load(pointer, element, lanes, lanes * bits_of(element) // 8)

    def store(self, pointer: Value, x: Value) -> None:
        self.code.store(pointer, x, x.lanes * bits_of(x.element) // 8)

    def add_atomically(self, pointer: Value, x: Value) -> None:
        self.code.emit(f'atomicrmw fadd {pointer}, {x} syncscope("device") monotonic', x.element)
