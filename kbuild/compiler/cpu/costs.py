"""What the passes are told of a CPU."""

from kbuild.compiler.llvm.target import Target
from kbuild.compiler.passes.costs import CostModel


def cost_model(target: Target) -> CostModel:
    return CostModel(
        cache_bytes=target.cache_bytes,
        last_cache_bytes=target.last_cache_bytes,
        most_weight=320,  # LLVM's time grows faster than a function's length
        most_streams=16,  # a prefetcher follows no more
        long_stream=1 << 14,
        cheap_weight=8,
        turning_weight=16,
    )
