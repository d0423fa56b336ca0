"""As much of CANN's Python packages as MindSpore's and AKG's code calls. It tracks shapes and compiles nothing.

A "binary" is JSON text that says what the stand-in was given. CANN_STAND_IN_BLOCK_DIM sets TBE's blockDim (1).
"""

import contextlib
import hashlib
import importlib.machinery
import itertools
import json
import os
import re
import sys
import types
from types import SimpleNamespace

soc = {}
config = {"kernel_meta_parent_dir": "."}


class Tensor:
    def __init__(self, shape, dtype, name="", attrs=None):
        self.shape, self.dtype = list(shape), dtype


class Constant:
    shape = (1,)

    def __init__(self, value, dtype):
        self.value, self.dtype = value, dtype


def broadcast_shapes(left, right, **_):
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))[::-1]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise RuntimeError(f"{left} and {right} do not broadcast")
    return [a for a, _ in pairs], [b for _, b in pairs], [max(pair) for pair in pairs]


def reduce(x, _output, axes, keep_dims, **_):
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep_dims or axis not in axes]
    return Tensor(kept or [1], x.dtype)


def fractal_product(a, b, trans_a, trans_b, output_y=None, output_z=None, **_):
    rows = a.shape[-4] if trans_a else a.shape[-3]
    columns = b.shape[-3] if trans_b else b.shape[-4]
    return Tensor([*a.shape[:-4], columns, rows, 16, 16], (output_y or output_z)["dtype"])


def write_kernel(name, block_dim, **facts):
    stem = os.path.join(config["kernel_meta_parent_dir"], "kernel_meta", name)
    binary = json.dumps({**soc, **facts}).encode()
    metadata = {
        "binFileName": name,
        "binFileSuffix": ".o",
        "blockDim": block_dim,
        "coreType": soc.get("core_type", "VectorCore"),
        "kernelName": f"{name}_kernel0",
        "magic": "RT_DEV_BINARY_MAGIC_ELF",
        "sha256": hashlib.sha256(binary).hexdigest(),
    }
    os.makedirs(os.path.dirname(stem), exist_ok=True)
    with open(f"{stem}.o", "wb") as file:
        file.write(binary)
    with open(f"{stem}.json", "w") as file:
        json.dump(metadata, file)


def build_schedule(_schedule, settings):
    tensors = [[tensor.dtype, list(tensor.shape)] for tensor in settings["tensor_list"]]
    write_kernel(settings["name"], int(os.environ.get("CANN_STAND_IN_BLOCK_DIM", "1")), by="tbe", tensors=tensors)


def generate_code(module, *_):
    """For 910B, AKG hands over its scheduled statement. The extent of its block index is the blockDim."""
    ((name, statement),) = module.items()
    nodes = statement["nodes"]
    launches = [node["attrs"] for node in nodes if node.get("attrs", {}).get("attr_key") == "thread_extent"]
    extents = [int(nodes[int(launch["value"])]["attrs"]["value"]) for launch in launches]
    write_kernel(name, max(extents, default=1), by="akg")


@contextlib.contextmanager
def build_config(**settings):
    config.update(settings)
    yield


def gen_param(classify, name, datatype, format):
    return classify, {"name": name, "dtype": datatype, "format": format}


def ignore(*_, **__):
    return contextlib.nullcontext()


def same_shape(x, *_, **__):
    return Tensor(x.shape, x.dtype)


NAMES = {
    "Tensor": Tensor,
    "placeholder": Tensor,
    "const": Constant,
    "expr": SimpleNamespace(ConstExpr=Constant),
    "extern": lambda shapes, *_, dtype, **__: Tensor(shapes[0], dtype),
    "target": SimpleNamespace(cce=ignore),
    "te_set_version": lambda arch, core_type, *_: soc.update(arch=arch, core_type=core_type) or True,
    "set_current_compile_soc_info": lambda arch: soc.update(arch=arch),
    "build_config": build_config,
    "get_current_build_config": config.get,
    "AscendPassContext": lambda config: build_config(**config),
    "cce_default_static_build_config": {"enable_const_fold": False, "tik": False},
    "get_context": lambda: SimpleNamespace(add_addition=ignore),
    "broadcast_shapes": broadcast_shapes,
    "shape_to_list": list,
    "axis_check": lambda rank, axes: [axis % rank for axis in axes],
    "_infer_shape": lambda _pattern, left, right: (left["shape"], right["shape"]),
    "broadcast": lambda x, shape, *_: Tensor(shape, x.dtype),
    "broadcast_to_compute": lambda x, _output, shape, **_: Tensor(shape, x.dtype),
    "cast_compute": lambda x, _output, dtype, **_: Tensor(x.shape, dtype),
    "mat_mul_compute": fractal_product,
    "batch_matmul_compute": fractal_product,
    "build": build_schedule,
    "load_json": json.loads,
    "PrimFunc": lambda _arguments, statement: statement,
    "IRModule": dict,
    "generate_cce_code": generate_code,
    "_generate_cce_code": generate_code,
    "gen_param": gen_param,
    "get_dynamic_param_in_json": lambda parameters: json.dumps(dict(parameters)),
}
PATTERNS = {
    r"reduce_\w+_compute": reduce,
    r"\w+_compute|vadds|vmuls": same_shape,
    r"OpContext|auto_schedule|_add_check_format|_count_time|_kernel_ir|set_current_build_config": ignore,
    r"tbe_workspace_size_list_length": ignore,
}


def look_up(module, name):
    if name.startswith("__"):
        raise AttributeError(name)
    if module.endswith("buildcfg_mapping"):
        return name
    if module.endswith("transform"):
        return lambda: lambda unchanged: unchanged
    if name in NAMES:
        return NAMES[name]
    for pattern, function in PATTERNS.items():
        if re.fullmatch(pattern, name):
            return function
    return importlib.import_module(f"{module}.{name}")


class Submodules:
    """Makes every module under a package exist."""

    def __init__(self, package):
        self.prefix = f"{package}."

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith(self.prefix) else None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: look_up(module.__name__, name)


def fill(package):
    finder = Submodules(package)
    finder.exec_module(sys.modules[package])
    sys.meta_path.insert(0, finder)
