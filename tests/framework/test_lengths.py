"""Steps whose inputs change in size."""

import pytest

from tests.support.running import EVERYDAY, LENGTHS, assert_the_same, plainly, run


@pytest.mark.parametrize("way", ("eager", "jit", "graph"))
@pytest.mark.thorough(any_mindspore_python="2.10.0")
@pytest.mark.thorough(way="graph")
def test_every_size_gives_the_plain_result(project, any_mindspore_python, way, is_thorough):
    cases = () if is_thorough else ("Positions", "BranchOnTheLength", "SettingsThatChange")
    command = any_mindspore_python, LENGTHS, way, *cases
    assert_the_same(run(project, "--fuse", "--", *command)[0], plainly(project.tmp, *command), 1e-3)


@pytest.mark.parametrize("flags", [(), ("--jit",)])
@pytest.mark.thorough(any_mindspore_python="2.7.1")
@pytest.mark.thorough(flags=())
def test_new_lengths_need_no_new_kernels(project, any_mindspore_python, flags):
    command = any_mindspore_python, EVERYDAY, "bert", "--lengths", "--steps=20", *flags
    _, tally, err = run(project, "--fuse", "--", *command)
    assert tally["built"] <= 3 and "a compile for each size" not in err
