"""The built-in compiler: from a graph to a CPU kernel, through LLVM."""

from kbuild.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
