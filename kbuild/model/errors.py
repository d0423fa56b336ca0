"""Why a graph gets no plan."""


class ModelError(Exception):
    """The graph is damaged, or holds something that a plan cannot stand for. The message completes "It ..."."""


class UnorderedError(ModelError):
    """The graph leaves the place of a write open, so any fusion could change what it computes."""
