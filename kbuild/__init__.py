"""kbuild: the kernel build system for MindSpore's graph-kernel pass."""
