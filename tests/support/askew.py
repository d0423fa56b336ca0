"""A command backend that is `native`, but makes each `Tanh` a thousandth too large. Usage: askew.py INFO FOLDER"""

import json
import sys
from pathlib import Path

from kbuild.compiler.cpu.target import host
from kbuild.compiler.pipeline import compile_graph
from kbuild.description import parse

document = json.loads(Path(sys.argv[1]).read_bytes())
for op in [op for op in document["op_desc"] if op["name"] == "Tanh"]:
    (result,) = op["output_desc"]
    op["output_desc"] = [result | {"tensor_name": f"true_{result['tensor_name']}"}]
    factor = result | {"tensor_name": f"factor_{result['tensor_name']}", "shape": [1], "value": 1.001}
    document["op_desc"].append({"name": "Mul", "input_desc": [op["output_desc"], [factor]], "output_desc": [result]})
for suffix, data in compile_graph(document["op"], parse(json.dumps(document).encode()).graph, host()).items():
    Path(sys.argv[2], document["op"] + suffix).write_bytes(data)
