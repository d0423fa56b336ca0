"""kbuild as MindSpore's build server."""

KERNEL_FOLDER = "akg_kernel_meta"  # where MindSpore looks for kernels, inside its compile cache
