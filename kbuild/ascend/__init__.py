"""What Ascend's graph engine needs to use fused kernels: op registrations, and an entry file that builds them."""
