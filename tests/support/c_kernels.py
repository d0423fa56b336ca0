"""Kernels written in C, for tests of what runs and checks kernels."""

import json
import os
import subprocess

_FRAME = """
#include <math.h>
#include <stdint.h>
#include <stddef.h>
struct callbacks {{
    int (*launch)(int (*task)(int, int, void *), void *data, int ignored);
    void *(*malloc)(size_t);
    void (*free)(void *);
}};
{helpers}
void {name}_kernel(void **args) {{
    struct callbacks *host = args[0];
    {declarations}
    {body}
}}
"""


def c_kernel(folder, arguments, body, helpers="", name="Fused_test", **metadata):
    """The files of a kernel. `arguments` is such as "float *x, float *y"; by default it claims to be `native`'s."""
    declarations = "".join(f"{text} = args[{n}];" for n, text in enumerate(arguments.split(","), 1))
    source = _FRAME.format(name=name, helpers=helpers, declarations=declarations, body=body)
    library = folder / "kernel.so"
    flags = ["-shared", "-fPIC", "-O0", "-ffp-contract=off", "-x", "c", "-", "-lm"]
    subprocess.run(["gcc", *flags, "-o", library], input=source, text=True, check=True)
    metadata = {"kernelName": f"{name}_kernel", "target": {"arch": os.uname().machine, "features": []}} | metadata
    metadata |= {"numerics": "exact"} if metadata["target"] else {}
    return {".so": library.read_bytes(), ".json": json.dumps(metadata).encode()}
