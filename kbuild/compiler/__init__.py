"""The built-in compiler: from a graph of primitives to a kernel's files, through LLVM."""
