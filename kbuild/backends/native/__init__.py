"""The built-in compiler: from a graph to a CPU kernel, through LLVM."""
