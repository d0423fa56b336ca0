import json

import pytest

from tests.support.building import description


def test_each_kernel_gets_a_time_and_a_floor_and_a_bad_one_costs_only_its_row(project):
    project.describe("good")
    (project.src / "broken.info").write_text("{")
    done = project.run("bench", "src", "--threads=2", "--json")
    rows = {row["name"]: row for row in json.loads(done.stdout)["kernels"]}
    assert done.returncode == 1
    assert (list(rows["good"]["seconds"]), rows["good"]["bytes"]) == (["native"], 64)
    assert rows["good"]["seconds"]["native"] > 0 and rows["good"]["floor"] > 0
    assert rows["broken"]["seconds"] == {} and "is not JSON" in rows["broken"]["errors"]["native"]


def test_the_table_shows_a_name_as_text(project):
    (project.src / "a.info").write_bytes(description("[bold]:smile:"))
    done = project.run("bench", "src")
    assert done.returncode == 0
    assert "[bold]:smile:" in done.stdout and "native/floor" in done.stdout


@pytest.mark.thorough
def test_a_peer_is_timed_beside_it(project, mindspore_python):
    project.describe("sum")
    project.env["KBUILD_AKG_PYTHON"] = mindspore_python
    (row,) = json.loads(project.run("bench", "src", "--json").stdout)["kernels"]
    assert (list(row["seconds"]), row["errors"]) == (["native", "akg"], {})


def test_no_threads_is_a_usage_error(project):
    done = project.run("bench", "src", "--threads=0")
    assert (done.returncode, done.stderr) == (2, "kbuild: error: --threads must be from 1 to 1024, not 0\n")
