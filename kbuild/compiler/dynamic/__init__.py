"""Kernels whose sizes are known only when they are called: `void <op>(void **tensors, int64 **sizes)`.

That convention gives a kernel no threads and no `malloc`.
"""

from kbuild.compiler.dynamic.kernel import ENTRY, obstacle, write_dynamic

__all__ = ["ENTRY", "obstacle", "write_dynamic"]
