"""MindSpore's real `build_tbe_kernel`, on a stand-in for CANN."""

import json

import pytest

from kbuild.backends.akg import AkgBackend
from kbuild.backends.base import CompileError, Job
from kbuild.backends.tbe import TbeBackend
from kbuild.description import parse
from tests.support.describe import Sketch
from tests.support.vendor import scaled_sum, use_cann


@pytest.fixture
def tbe(mindspore_python, monkeypatch):
    use_cann(monkeypatch)
    return TbeBackend("tbe", {"python": mindspore_python})


def given_to_cann(backend, job):
    assert backend.refusal(job) is None
    return json.loads(backend.compile(job).files[".o"])


def test_it_is_set_up_for_each_descriptions_arch(any_mindspore_python, monkeypatch):
    use_cann(monkeypatch)
    tbe = TbeBackend("tbe", {"python": any_mindspore_python})
    newer = given_to_cann(tbe, Job(parse(scaled_sum(target_info={"arch": "Ascend910B2"}))))
    older = given_to_cann(tbe, Job(parse(scaled_sum())))
    assert (newer["arch"], newer["core_type"]) == ("Ascend910B2", "VectorCore")
    assert (older["arch"], older["core_type"]) == ("Ascend910A", "")


def test_it_builds_akgs_dump_with_the_arch_copied_in(tbe, mindspore_python):
    sketch = Sketch("Fused_sum", "aicore", target_info={"arch": "Ascend910B3"})
    total = sketch.op("ReduceSum", sketch.input([8, 64]), sketch.constant([1], "int64"), shape=[8], keep_dims=False)
    job = Job(sketch.parse(total))
    with pytest.raises(CompileError, match="TBE failed: TypeError"):  # TBE wants the axis as an attribute
        tbe.compile(job)
    byproducts = AkgBackend("akg", {"python": mindspore_python}).compile(job).byproducts
    given = given_to_cann(tbe, job._replace(byproducts=byproducts))
    assert given["arch"] == "Ascend910B3"
    assert given["tensors"][0] == ["float32", [8, 64]]


def test_the_dumps_ops_decide_and_the_originals_plans(tbe):
    sketch = Sketch("Fused_scaled_sum", "aicore")
    x = sketch.input([8])
    unregistered = sketch.text(sketch.op("Select", sketch.input([8], "bool"), x, x, dtype="float32"))
    assert tbe.refusal(Job(parse(unregistered))) == "TBE does not register Select"
    assert tbe.refusal(Job(parse(unregistered), byproducts={"composite.info": scaled_sum()})) is None
    assert "Select" in tbe.refusal(Job(parse(scaled_sum()), byproducts={"composite.info": unregistered}))
    for plan in ("buffer_stitch", "parallel_fusion"):
        assert plan in tbe.refusal(Job(parse(scaled_sum(**{plan: {}})), byproducts={"composite.info": scaled_sum()}))
    empty = Sketch("Fused_zeros", "aicore")
    zeros = empty.op("BroadcastTo", empty.constant(0.0), empty.constant([8], "int64"), shape=[8])
    assert "no inputs" in tbe.refusal(Job(empty.parse(zeros)))


def test_without_the_toolkit_it_says_what_to_source(mindspore_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    reason = TbeBackend("tbe", {"python": mindspore_python}).refusal(Job(parse(scaled_sum())))
    assert "No module named 'te'; install Huawei's CANN toolkit, and source its set_env.sh" in reason
