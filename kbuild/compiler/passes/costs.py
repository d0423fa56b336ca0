"""What the passes know of a target when they decide what to fuse."""

from typing import NamedTuple


class CostModel(NamedTuple):
    """A weight is roughly the instructions that an expression takes. A stream is a long tensor that a loop walks."""

    cache_bytes: int  # the share of one core's cache that a tile can count on; 0 turns tiling off
    most_weight: int  # of one loop's body
    most_streams: int  # that one loop reads
    long_stream: int  # in elements; a shorter tensor stays in the cache
    cheap_weight: int  # an expression up to this weight is computed again for each reader, and not stored
    turning_weight: int  # the heaviest loop that can still transpose an operand in registers
    # A kernel is one launch with no barrier across it, so a value is computed again wherever that is possible.
    recomputes: bool = False
    last_cache_bytes: int = 0  # a longer buffer goes out to memory
