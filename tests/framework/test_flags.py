"""kbuild's choice of fusion flags, beside the user's."""

import json

import pytest

from kbuild.description.rules import RULES
from kbuild.framework.hook import kbuild_flags as flags


def chosen(text=""):
    return {name: value.split(",") for name, value in flags.with_whole_clusters(flags.parse(text)).items()}


def test_every_clustered_op_has_a_rule():
    assert set(flags.CLUSTERED_OPS) <= set(RULES)


def test_the_first_of_a_repeated_flag_wins():
    assert flags.parse("--opt_level=1 --dump_as_text --opt_level=2") == {"opt_level": "1", "dump_as_text": ""}


def test_a_file_of_flags_replaces_the_others(tmp_path):
    (tmp_path / "flags.json").write_text(json.dumps({"disable_cluster_ops": ["MatMul", "Exp"]}))
    assert flags.parse(f"--opt_level=0 --path={tmp_path}/flags.json") == {"disable_cluster_ops": "MatMul,Exp"}


def test_the_users_ops_win():
    ours = chosen("--disable_cluster_ops=MatMul,LayerNorm --enable_cluster_ops=Tan --enable_expand_ops=Elu")
    assert set(ours["enable_cluster_ops_only"]) == {*flags.CLUSTERED_OPS, "Tan"} - {"MatMul"}
    assert set(ours["enable_expand_ops_only"]) == {*flags.EXPANDED_OPS, "Elu"} - {"LayerNorm"}
    assert chosen("--enable_cluster_ops_only=Add")["enable_cluster_ops_only"] == ["Add"]


def test_no_level_brings_back_a_pass_that_changes_formulas_unless_it_is_named():
    simplify = "highlevelopt1.arithmetic_simplify"
    assert chosen()["opt_level"] == ["1"]
    assert simplify in chosen("--opt_level=2")["disable_pass"]
    assert simplify not in chosen(f"--opt_level=2 --enable_pass={simplify}")["disable_pass"]


def test_other_generators_and_no_fusion_are_left_alone():
    for text in ("--opt_level=0", "--kernel_generator=AKG_V2", "--enable_dynamic_shape_fusion"):
        assert not flags.takes_whole_clusters(flags.parse(text))


@pytest.mark.parametrize("is_cpu", (False, True))
def test_mindspores_own_choice_loses_its_optimizers_unless_one_is_named(is_cpu):
    given = flags.parse("--disable_expand_ops=Tile --enable_expand_ops=AdamWeightDecay")
    disabled = flags.with_mindspores_choice(given, is_cpu)["disable_expand_ops"].split(",")
    assert {"Tile", "Adam"} <= set(disabled) and "AdamWeightDecay" not in disabled
    assert ("MaximumGrad" in disabled) == is_cpu
