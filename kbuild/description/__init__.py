"""Fused-op descriptions: reading them, checking them, and turning them into a graph of primitive ops."""

from kbuild.description.errors import DescriptionError
from kbuild.description.graph import Graph, Op, Tensor
from kbuild.description.parse import MAX_BYTES, Description, parse

__all__ = ["MAX_BYTES", "Description", "DescriptionError", "Graph", "Op", "Tensor", "parse"]
