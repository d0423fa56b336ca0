"""The built-in compiler: from a graph of primitives to a kernel's files, through LLVM."""

KERNEL_FORMAT = 3  # of the `.json` that is written beside each kernel
