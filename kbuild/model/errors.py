"""Why a graph gets no plan."""


class ModelError(Exception):
    """The graph is damaged, or holds something that a plan cannot stand for. The message completes "It ..."."""
