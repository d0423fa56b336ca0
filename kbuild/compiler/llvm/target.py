"""What code is generated for: a CPU or a GPU."""

from typing import NamedTuple


class Target(NamedTuple):
    arch: str  # x86_64, aarch64 or nvptx64
    cpu: str  # LLVM's name for it
    features: tuple[str, ...]  # what a kernel may use; for a named CPU, the main ones
    overrides: str = ""  # LLVM's feature string, for a host that may lack some of its model's features
    fast_math: bool = False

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
        """A share of the second level of the cache, which is at least 1 MiB wherever there is AVX-512."""
        return 1 << (19 if self.vector_bytes == 64 else 18)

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
