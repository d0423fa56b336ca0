"""The innermost loops of products. Each module in this folder is one, and competes for every product by its estimate.

| it has | which |
|---|---|
| `tiles(shape, types, target)` | gives the tiles that it can sum for this product, types and CPU, if any |
| `multiply(code, tile, factors)` | emits the sums of one tile |
| `TAKES_COPIES` | says whether it can read operands that `products/packing.py` has copied |
"""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Protocol, cast

from kbuild.compiler.cpu.products.tile import Factors, Sums, Tile, Types
from kbuild.compiler.ir.nodes import Contraction
from kbuild.compiler.llvm.builder import Code
from kbuild.compiler.llvm.target import Target


class InnerKernel(Protocol):
    TAKES_COPIES: bool

    def tiles(self, shape: Contraction, types: Types, target: Target) -> Iterator[Tile]: ...

    def multiply(self, code: Code, tile: Tile, factors: Factors) -> Sums: ...


INNER_KERNELS = {
    x.name: cast(InnerKernel, importlib.import_module(f"{__name__}.{x.name}")) for x in pkgutil.iter_modules(__path__)
}
