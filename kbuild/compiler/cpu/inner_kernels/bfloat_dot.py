"""As `dot`, with the CPU's instruction that adds two products of bfloat16 into each float32 lane.

That instruction rounds in a way of its own and flushes subnormal numbers, so only `fast_math` allows it.
"""

from collections.abc import Iterator

from kbuild.compiler.cpu.products.dots import dot_tiles, sum_dots
from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, Types
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.builder import Code, Value
from kbuild.compiler.llvm.target import Target
from kbuild.description.dtypes import BFLOAT16

TAKES_COPIES = False
_INTRINSICS = {"x86_64": "llvm.x86.avx512bf16.dpbf16ps.512", "aarch64": "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}
_ARM_CPUS = ("neoverse-n2", "neoverse-v1", "neoverse-v2", "ampere1")  # LLVM does not report the feature of a host


def tiles(shape: Contraction, types: Types, target: Target) -> Iterator[Tile]:
    has_instruction = target.cpu in _ARM_CPUS or ("avx512bf16" in target.features and target.vector_bytes == 64)
    if has_instruction and target.fast_math and types.left == types.right == BFLOAT16:
        yield from dot_tiles("bfloat_dot", shape, target.vector_bytes // 4, target.vector_bytes // 2, target)


def multiply(code: Code, tile: Tile, factors: Factors) -> Sums:
    def add_product(left: Value, right: Value, total: Value) -> Value:
        return code.call(_INTRINSICS[code.target.arch], [total, left, right], "float", tile.lanes)

    return sum_dots(code, tile, factors, 2 * tile.lanes, lambda x, _: x.convert("bitcast", "bfloat"), add_product)
