"""The CPUs that kernels are built for."""

import contextlib
import os
from pathlib import Path

from kbuild.compiler.llvm.target import Target

# Below SSE4.1 there is no instruction for rounding, and LLVM would call the C library.
_SSE4 = ("sse4.1", "sse4.2")
_AVX2 = (*_SSE4, "avx", "avx2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86 = {
    _SSE4: "x86-64-v2 nehalem westmere silvermont goldmont tremont",
    (*_SSE4, "avx"): "sandybridge",
    (*_SSE4, "avx", "f16c"): "ivybridge",
    _AVX2: "x86-64-v3 core-avx2 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake sierraforest "
    "znver1 znver2 znver3",
    _AVX512: "x86-64-v4 skylake-avx512 cascadelake icelake-client icelake-server tigerlake rocketlake",
    (*_AVX512, "avx512bf16"): "cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5",
}
_ARM = "cortex-a53 cortex-a55 cortex-a72 cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 tsv110 ampere1"
_NO_SVE = "-sve,-sve2"  # vectors are NEON's, and some hosts of these models have SVE turned off

NAMED = {
    **{cpu: Target("x86_64", cpu, features) for features, names in _X86.items() for cpu in names.split()},
    **{cpu: Target("aarch64", cpu, ("neon",), _NO_SVE) for cpu in _ARM.split()},
    "armv8-a": Target("aarch64", "generic", ("neon",)),
}
# For a description that names another architecture than the host's. MindSpore itself assumes AVX2 on x86.
BASELINES = {"x86_64": NAMED["x86-64-v3"], "aarch64": NAMED["armv8-a"]}
LEAST = {"x86_64": NAMED["x86-64-v2"], "aarch64": NAMED["armv8-a"]}  # for code that must run on any host
HOST_ARCH = os.uname().machine


def host() -> Target:
    import llvmlite.binding as llvm

    found = llvm.get_host_cpu_features()
    features = tuple(sorted(name for name, present in found.items() if present))
    if HOST_ARCH == "aarch64":
        features = tuple(name for name in features if not name.startswith(("sve", "sme")))
    overrides = found.flatten() + f",{_NO_SVE}" * (HOST_ARCH == "aarch64")
    return Target(HOST_ARCH, llvm.get_host_cpu_name(), features, overrides.lstrip(","), caches=_host_caches())


def _host_caches() -> tuple[int, int]:
    """See `Target.caches`."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):  # a virtual machine may hide them
            sizes[int((folder / "level").read_text())] = int((folder / "size").read_text().rstrip("K\n")) << 10
    return sizes.get(2, 0), sizes.get(3, 0)


def host_fingerprint() -> str:
    """Changes whenever `host()` does, without the cost of loading LLVM."""
    wanted = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU implementer", "CPU part")
    facts = [HOST_ARCH, str(_host_caches())]
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if not name.strip():
                break
            if name.strip() in wanted:
                facts.append(value.strip())
    return " ".join(facts)
