"""What code is generated for: a CPU or a GPU."""

from typing import NamedTuple


class Target(NamedTuple):
    arch: str  # x86_64, aarch64 or nvptx64
    cpu: str  # LLVM's name for it
    features: tuple[str, ...]  # what a kernel may use; for a named CPU, the main ones
    overrides: str = ""  # LLVM's feature string, for a host that may lack some of its model's features
    fast_math: bool = False
    caches: tuple[int, int] = (0, 0)  # the bytes of the second level and of the last; 0 if unknown

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.arch == "nvptx64" else f"{self.arch}-unknown-linux-gnu"

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.arch == "aarch64" or self.vector_bytes == 64 else 16

    @property
    def cache_bytes(self) -> int:
        """The share of the second level of the cache that one loop can count on. AVX-512 comes with at least 1 MiB."""
        whole = self.caches[0] or 1 << (20 if self.vector_bytes == 64 else 19)
        return min(max(whole // 2, 1 << 17), 1 << 20)

    @property
    def last_cache_bytes(self) -> int:
        """Likewise of the last level. What a large one has beyond 32 MiB serves many other cores."""
        return min(max(self.caches[1] or 32 << 20, 8 << 20), 32 << 20) * 7 // 8

    @property
    def has_fast_masks(self) -> bool:
        """Whether a load or store of some lanes is as quick as one of all."""
        return self.vector_bytes == 64

    @property
    def has_fma(self) -> bool:
        return self.arch != "x86_64" or "fma" in self.features

    @property
    def converts_float16(self) -> bool:
        return self.arch != "x86_64" or "f16c" in self.features
