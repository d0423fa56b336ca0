"""A small description in the form that MindSpore sends, for trying a backend and for warming one."""

import json
from typing import Any

_TARGETS = {"cpu": {"system": "linux"}, "cuda": {"compute_capability": "8.0"}, "aicore": {"arch": "Ascend910A"}}


def sample_description(process: str) -> bytes:
    """exp(x * y) + x."""

    def tensor(name: str, /, **more: str) -> dict[str, Any]:
        return {"tensor_name": name, "shape": [16, 64], "data_type": "float32", "format": "DefaultFormat", **more}

    def op(name: str, output: str, *inputs: str) -> dict[str, Any]:
        operands = [[tensor(one, name=f"input_{position}")] for position, one in enumerate(inputs)]
        return {"name": name, "attr": None, "input_desc": operands, "output_desc": [tensor(output, name="output_0")]}

    document = {
        "op": "Fused_Mul_Exp_Add_sample",
        "composite": True,
        "platform": "AKG",
        "process": process,
        "version": 2,
        "target_info": _TARGETS[process],
        "input_desc": [[tensor("input_0")], [tensor("input_1")]],
        "op_desc": [
            op("Mul", "output_0_0", "input_0", "input_1"),
            op("Exp", "output_0_1", "output_0_0"),
            op("Add", "output_0_2", "output_0_1", "input_0"),
        ],
        "output_desc": [tensor("output_0_2")],
    }
    return json.dumps(document).encode()
