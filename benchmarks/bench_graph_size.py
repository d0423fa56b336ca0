"""Compares compiling a description of 1,000 ops and one of 10,000; for `Concat`, a fifth as many inputs.

Then one transformer layer and twelve equal ones.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from kbuild.compiler.cpu.link import link_all
from kbuild.compiler.cpu.target import host
from kbuild.compiler.llvm.codegen import object_code
from kbuild.compiler.pipeline import compile_graph, emit
from tests.support.describe import Sketch
from tests.support.model_graphs import transformer_description


def chain(sketch, chance, made):
    return sketch.op(chance.choice(("Add", "Mul", "Sub", "Maximum")), made[-1], chance.choice(made[-4:]))


def far_operands(sketch, chance, made):
    return sketch.op(chance.choice(("Add", "Mul", "Sub")), made[-1], chance.choice(made))


def mixed(sketch, chance, made):
    roll = chance.random()
    if roll < 0.03:
        total = sketch.op("ReduceSum", made[-1], sketch.constant([1], "int64"), shape=[64, 1], keep_dims=True)
        return sketch.op("Sub", made[-1], total)
    if roll < 0.06:
        return sketch.op("Transpose", made[-1], perm=[1, 0])
    return sketch.op("Tanh", made[-1]) if roll < 0.12 else chain(sketch, chance, made)


def concat(sketch, inputs):
    return sketch.op("Concat", *(sketch.input([64, 8]) for _ in range(inputs)), shape=[64, 8 * inputs], axis=1)


def measure(step, ops, folder):
    """The whole command's seconds, and the job's seconds and peak bytes."""
    sketch, chance = Sketch(), random.Random(0)
    made = [sketch.input([64, 64])]
    while step is not concat and len(sketch.ops) < ops:
        made.append(step(sketch, chance, made))
    made += [concat(sketch, ops // 5)] if step is concat else []
    (folder / "graph.info").write_bytes(sketch.text(made[-1]))
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        command = [sys.executable, "-m", "kbuild", "build", "graph.info", "--no-cache", "--force", "--json"]
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
        job = json.loads(done.stdout)["kernels"][0]["candidates"][0]
        runs.append((time.perf_counter() - started, job["seconds"], job["memory"]))
    return min(runs)


def measure_layers(layers, rows, width):
    """The bytes of its own machine code and of its `.o`, and the seconds of its compile."""
    description, target = transformer_description(layers, rows, width), host()
    graph, modules = description.graph, emit(description, target).modules
    files = compile_graph("layers", graph, target)
    code = link_all([object_code(module, target) for module in modules], 0).code
    seconds = min(timeit.repeat(lambda: compile_graph("layers", graph, target), number=1, repeat=5))
    return len(code), len(files[".o"]), seconds


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for step in (chain, far_operands, mixed, concat):
            small, large = (measure(step, ops, Path(scratch)) for ops in (1000, 10_000))
            command, job, memory = (b / a for a, b in zip(small, large))
            print(f"{step.__name__}: {small[0]:.2f} s, then {large[0]:.2f} s: {command:.1f} times;", end=" ")
            print(f"the job alone {job:.1f} times the time and {memory:.1f} times the memory")
    for rows, width in ((32, 64), (256, 256), (1024, 768)):
        one, twelve = (measure_layers(layers, rows, width) for layers in (1, 12))
        code, file, seconds = (b / a for a, b in zip(one, twelve))
        print(f"twelve layers on [{rows}, {width}]: {code:.2f} times the code of one,", end=" ")
        print(f"{file:.2f} times the .o and {seconds:.2f} times the time")


if __name__ == "__main__":
    main()
