"""A small compiler for kbuild's command backend: float32 arithmetic on tensors of one shape, through gcc."""

import argparse
import hashlib
import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "RealDiv": "/"}


def c_source(description: dict) -> str:
    inputs = [group[0] for group in description["input_desc"]]
    outputs = description["output_desc"]
    shape = outputs[0]["shape"]
    if any((tensor["shape"], tensor["data_type"]) != (shape, "float32") for tensor in inputs + outputs):
        sys.exit("error: every tensor must be float32, and of one shape")
    # args[0] holds the framework's callbacks. The inputs follow, then the outputs.
    elements = [f"((float *)args[{position + 1}])[i]" for position in range(len(inputs + outputs))]
    values = {tensor["tensor_name"]: element for tensor, element in zip(inputs, elements)}
    body = []
    for number, op in enumerate(description["op_desc"]):
        if op["name"] not in OPERATORS:
            sys.exit(f"error: {op['name']} is not one of {', '.join(OPERATORS)}")
        left, right = (values.get(x["tensor_name"]) or f"{float(x['value'])}f" for (x,) in op["input_desc"])
        body.append(f"float v{number} = {left} {OPERATORS[op['name']]} {right};")
        values[op["output_desc"][0]["tensor_name"]] = f"v{number}"
    body += [f"{element} = {values[y['tensor_name']]};" for y, element in zip(outputs, elements[len(inputs) :])]
    loop = f"for (long i = 0; i < {math.prod(shape)}; i++) {{ {' '.join(body)} }}"
    return f"void {description['op']}_kernel(void **args) {{ {loop} }}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("info", type=Path)
    parser.add_argument("-o", dest="out", type=Path, required=True)
    arguments = parser.parse_args()
    description = json.loads(arguments.info.read_bytes())
    name = description["op"]
    if not name.isidentifier():
        sys.exit(f"error: {name!r} cannot be the name of a C function")
    library = arguments.out / f"{name}.so"
    flags = shlex.split(os.environ.get("MYCC_FLAGS", "-O2"))
    command = ["gcc", *flags, "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=c_source(description), text=True, check=True)
    metadata = {"kernelName": f"{name}_kernel", "sha256": hashlib.sha256(library.read_bytes()).hexdigest()}
    (arguments.out / f"{name}.json").write_text(json.dumps(metadata))


if __name__ == "__main__":
    main()
