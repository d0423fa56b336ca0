"""The CUDA target: a graph becomes one launch of one PTX kernel."""
