import json
import os
import stat
import subprocess
import sys

import pytest

from kbuild.ascend.architectures import ARCHITECTURES, architecture_of
from kbuild.cli import execute
from tests.support.describe import Sketch
from tests.support.vendor import mindspore_scripts


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate(*flags):
    return execute(["gen-op-info", "config", "dsl", *flags])


def registrations(folder, arch="ascend910"):
    return folder / arch / f"aic-{arch}-ops-info.json"


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_ino) for path in folder.rglob("*") if path.is_file()}


def wide(folder, inputs, outputs):
    sketch = Sketch(f"Fused_{inputs}_{outputs}", "aicore")
    total = sketch.op("AddN", *(sketch.input([4]) for _ in range(inputs)))
    folder.mkdir(exist_ok=True)
    (folder / f"{inputs}_{outputs}.info").write_bytes(sketch.text(*(sketch.op("Neg", total) for _ in range(outputs))))


def test_the_registrations_are_mindspores_for_every_arch(any_mindspore_python, tmp_path):
    generator = mindspore_scripts(any_mindspore_python) / "gen_custom_op_files.py"
    subprocess.run([any_mindspore_python, generator, "theirs", "their_dsl"], check=True)
    assert generate() == 0

    def files(folder):
        paths = filter(os.path.isfile, folder.rglob("*"))
        return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mode) for path in paths}

    assert files(tmp_path / "config") == files(tmp_path / "theirs")
    assert len(files(tmp_path / "config")) == len(ARCHITECTURES)


def test_a_second_run_changes_nothing_and_check_never_does(tmp_path):
    assert generate("--check") == 1
    assert not list(tmp_path.iterdir())
    generate()
    before = snapshot(tmp_path)
    assert (generate(), generate("--check")) == (0, 0)
    assert snapshot(tmp_path) == before
    (tmp_path / "dsl/custom.py").unlink()
    assert generate("--check") == 1


@pytest.mark.parametrize(
    ("name", "arch"),
    [("ASCEND910", "ascend910"), ("Ascend910A", "ascend910"), ("Ascend910ProB", "ascend910"),
     ("Ascend910B", "ascend910b"), ("Ascend910B2", "ascend910b"), ("Ascend910B2C", "ascend910b"),
     ("Ascend910_9391", "ascend910_93"), ("Ascend310P3", None), ("../ascend910", None)],
)  # fmt: skip
def test_a_chip_names_its_arch(name, arch):
    assert architecture_of(name) == arch


def test_arch_chooses(tmp_path, capsys):
    assert generate("--arch", "Ascend910B2", "--arch", "ascend910b,ASCEND910_93") == 0
    assert sorted(os.listdir(tmp_path / "config")) == ["ascend910_93", "ascend910b"]
    with pytest.raises(SystemExit, match="2"):
        generate("--arch", "Ascend310")
    assert "ascend910b" in capsys.readouterr().err


def test_from_adds_what_descriptions_need_and_names_a_bad_one(tmp_path, capsys):
    for arity in ((9, 1), (2, 6), (2, 1)):
        wide(tmp_path / "infos", *arity)
    (tmp_path / "infos/bad.info").write_text("{")
    assert generate("--from", "infos") == 1
    assert "bad.info: line 1" in capsys.readouterr().err
    entries = json.loads(registrations(tmp_path / "config").read_text())
    assert list(entries)[35:] == ["Fused_x2_y6", "Fused_x9_y1"]
    assert entries["Fused_x9_y1"]["input8"] == {"name": "x8", "paramType": "required", "shape": "all"}
    assert generate("--check") == 0


def test_existing_entries_stay_and_do_not_cross_to_another_arch(tmp_path):
    path = registrations(tmp_path / "config")
    path.parent.mkdir(parents=True)
    own = {"Mine": {"note": "é"}, "Fused_x1_y1": {"opFile": {"value": "mine"}}}
    path.write_text(json.dumps(own, ensure_ascii=False, indent=1), encoding="utf-8-sig", newline="\r\n")
    path.chmod(0o644)
    assert generate() == 0
    entries = json.loads(path.read_text())
    assert len(entries) == 36
    assert {name: entries[name] for name in own} == own
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert "mine" not in registrations(tmp_path / "config", "ascend910b").read_text().lower()


@pytest.mark.parametrize("broken", [b"", b'{"Mine": ', b"[]", b'{"\xe9": 1}', b'{"Mine": 1, "Mine": 2}'])
def test_a_broken_file_is_reported_and_left(tmp_path, capsys, broken):
    path = registrations(tmp_path / "config")
    path.parent.mkdir(parents=True)
    path.write_bytes(broken)
    assert generate() == 1
    assert path.name in capsys.readouterr().err
    assert path.read_bytes() == broken
    assert registrations(tmp_path / "config", "ascend910b").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path, capsys):
    (tmp_path / "config").touch()
    assert generate() == 1
    assert "Not a directory" in capsys.readouterr().err


def test_anothers_entry_file_is_set_aside(tmp_path):
    (tmp_path / "dsl").mkdir()
    for text in ("first", "second"):
        (tmp_path / "dsl/custom.py").write_text(text)
        generate()
    entry = tmp_path / "dsl/custom.py"
    entry.write_text(entry.read_text().replace(sys.executable, "/another/python"))
    generate()
    assert [path.read_text() for path in sorted((tmp_path / "dsl").glob("*.old*"))] == ["first", "second"]
    assert sys.executable in entry.read_text()


def test_runs_at_once_lose_no_entry(tmp_path):
    counts = range(8, 14)
    for count in counts:
        wide(tmp_path / str(count), count, 1)
    command = [sys.executable, "-m", "kbuild", "gen-op-info", "config", "dsl", "--from"]
    runs = [subprocess.Popen([*command, str(count)], stdout=subprocess.DEVNULL) for count in counts]
    assert [run.wait() for run in runs] == [0] * len(runs)
    for arch in ARCHITECTURES:
        assert len(json.loads(registrations(tmp_path / "config", arch).read_text())) == 35 + len(counts)
    assert len(snapshot(tmp_path / "config")) == len(ARCHITECTURES)
