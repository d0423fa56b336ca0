"""No attribute is passed over."""

import json

import pytest

from kbuild.description import parse
from kbuild.framework.unfused import refused_ops
from tests.description.cases import CASES
from tests.support.describe import Sketch
from tests.support.single_ops import described


def with_attributes(case, **more):
    return parse(json.dumps(described(case.op._replace(attrs=case.op.attrs | more), case.expected)).encode())


def test_every_op_is_refused_with_an_attribute_that_its_rule_does_not_know():
    for case in CASES:
        description = with_attributes(case, batch_rank=1)
        assert description.graph is None and "the attribute 'batch_rank'" in description.unsupported, case.op.name
        assert with_attributes(case, recompute=True, grad_scale=True).graph, case.op.name


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Exp", {"base": 2.0}),
        ("Log", {"shift": 1.0}),
        ("Conv2D", {"mode": 0}),
        ("Conv2D", {"format": "NHWC"}),
        ("MaxPool", {"data_format": 1}),
        ("Add", {"axis": 0}),
    ],
)
def test_a_value_or_an_attribute_that_only_another_rule_knows_is_refused(name, attributes):
    case = next(case for case in CASES if case.op.name == name)
    assert with_attributes(case).graph and with_attributes(case, **attributes).refused_ops == (name,)


def test_all_the_refused_ops_of_a_cluster_are_named_at_once():
    s = Sketch()
    last = s.op("Tanh", s.op("Lgamma", s.op("Neg", s.op("Exp", s.input([3]), base=2.0))), batch_rank=1)
    assert refused_ops(s.text(last)) == ["Exp", "Lgamma", "Tanh"]
    assert refused_ops(s.text(s.op("Add", s.input([3]), s.input([4])))) == ["Add"]
