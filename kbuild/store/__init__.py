"""What kbuild keeps on disk: the cache, and the folders that it publishes kernels into."""
