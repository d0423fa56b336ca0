"""A long kernel's functions are built in the pool and cached, each module by itself."""

import json

from tests.support.describe import Sketch
from tests.support.native import files_of


def layers(project, last="Tanh", rows=64):
    sketch = Sketch()
    x = sketch.input([rows, 64])
    for layer in range(40):
        weights = sketch.input([x["shape"][1], 64 + layer])
        x = sketch.op(last if layer == 39 else "ReLU", sketch.op("MatMul", x, weights, shape=[rows, 64 + layer]))
    (project.src / "k.info").write_bytes(sketch.text(x))
    return sketch.parse(x)


def built_parts(project, *flags):
    """The worker that built each."""
    (kernel,) = project.build("--trace=trace.json", "-j2", *flags, backends="native").values()
    assert kernel["status"] == "built", kernel["error"]
    events = json.loads((project.root / "trace.json").read_bytes())["traceEvents"]
    return [event["tid"] for event in events if event["name"].startswith("part ")]


def test_an_edit_builds_only_the_modules_that_it_changes(project):
    description = layers(project)
    first = built_parts(project)
    assert len(first) > 4 and len(set(first)) == 2
    assert project.published()["Fused_test.so"] == files_of(description)[".so"]
    edited = layers(project, "Sigmoid")
    assert len(built_parts(project)) == 1
    assert project.published()["Fused_test.so"] == files_of(edited)[".so"]
    assert len(built_parts(project, "--force")) >= len(first)
    assert project.run("cache", "verify").returncode == 0


def test_a_kernel_in_parts_is_right_with_any_sizes_and_no_cache(project):
    layers(project, rows=-1)
    assert len(built_parts(project, "--no-cache")) > 4
    (kernel,) = project.build("--verify", "--no-cache", backends="native").values()
    assert kernel["verdict"] != "wrong" and kernel["status"] != "failed"
