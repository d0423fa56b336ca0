import json
import os
import sys
import time

import pytest

from kbuild.backends import fingerprint
from kbuild.backends.base import CompileError, Job, OptionError
from kbuild.backends.command import CommandBackend
from kbuild.description import parse
from tests.support.vendor import scaled_sum


def shell(script, *arguments, **options):
    return CommandBackend("mycc", {"targets": ["aicore"], "command": ["sh", "-c", script, *arguments], **options})


def test_names_and_arguments_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a b;$(touch c) {out} *.é"
    script = 'k=$2/$(basename "$1" .info); cp "$1" "$k.json"; cp "$1" "$2"; printf %s "$0" >"$k.o"; >"$2/other.o"'
    product = shell(script, "$HOME {x} *", "{info}", "{out}").compile(Job(parse(scaled_sum(name))))
    assert product.files.keys() == {".json", ".o"}
    assert json.loads(product.files[".json"])["op"] == name
    assert product.files[".o"] == b"$HOME {x} *"
    assert not list(tmp_path.iterdir())


def test_a_retargeted_description_names_this_cpu():
    job = Job(parse(scaled_sum("k", target_info={"arch": "Ascend910B2"})), retarget=True)
    given = json.loads(shell('cp "$0" "$1/k.json"', "{info}", "{out}").compile(job).files[".json"])
    assert (given["process"], given["target_info"]["arch"]) == ("cpu", os.uname().machine)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            "echo 'k.c:3: error: no such op'; echo stopping; exit 3",
            "sh exited with status 3: k.c:3: error: no such op$",
        ),
        ("kill -SEGV $$", "sh was killed: Segmentation fault$"),
        ("cat", "status 0, but wrote no Fused_scaled_sum.json"),
        ("head -c 5000000 /dev/urandom; printf '\\nError: the end\\033'; exit 1", r"Error: the end\?"),
    ],
)
def test_a_failure_says_why(script, cause):
    with pytest.raises(CompileError, match=cause) as failure:
        shell(script).compile(Job(parse(scaled_sum())))
    assert len(str(failure.value)) < 1000


def test_a_program_that_cannot_run(tmp_path):
    program = tmp_path / "mycc"
    backend, job = CommandBackend("mycc", {"targets": ["cpu"], "command": [str(program)]}), Job(parse(scaled_sum()))
    assert "is not an executable file" in backend.refusal(job)
    program.write_text("no first line")
    program.chmod(0o755)
    with pytest.raises(CompileError, match="cannot be started: Exec format error"):
        backend.compile(job)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "mycc {info}"}, "command must be a list"),
        ({"command": []}, "command must be given"),
        ({"targets": ["ascend"]}, "targets must list one or more of cpu, cuda, aicore"),
        ({"input": []}, "input is not an option"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(OptionError, match=f"backends.mycc.{message}"):
        CommandBackend("mycc", {"targets": ["cpu"], "command": ["mycc"], **options})


def test_the_identity_follows_what_is_declared_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tilings").mkdir()
    for name in ("mycc", "script.py", "tilings/a.json"):
        (tmp_path / name).write_text("one")
    (tmp_path / "mycc").chmod(0o755)
    options = {"targets": ["cpu"], "command": ["./mycc", "script.py"], "inputs": ["tilings"], "env": ["MYCC_FLAGS"]}
    backend = CommandBackend("mycc", options)
    seen = [backend.identity()]
    monkeypatch.setenv("OTHER", "1")
    (tmp_path / "mycc").touch()
    assert backend.identity() == seen[0]
    for name in ("mycc", "script.py", "tilings/a.json", "tilings/b.json"):
        (tmp_path / name).write_text("two")
        seen.append(backend.identity())
    for value in ("", "secret"):
        monkeypatch.setenv("MYCC_FLAGS", value)
        seen.append(backend.identity())
    assert len(set(map(str, seen))) == len(seen)
    assert "secret" not in str(seen)


def test_a_large_files_hash_is_remembered_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_memos", str(tmp_path / "cache/file-hashes"))
    monkeypatch.setattr(time, "time_ns", lambda: sys.maxsize)
    large = tmp_path / "compiler"
    large.write_bytes(bytes(1 << 20))
    digest = fingerprint.path_digest(str(large))
    (memo,) = (tmp_path / "cache/file-hashes").iterdir()
    memo.write_text(memo.read_text().replace(digest, "f" * 64))
    assert fingerprint.path_digest(str(large)) == "f" * 64
    memo.write_bytes(b"\xff")
    assert fingerprint.path_digest(str(large)) == digest
    large.write_bytes(bytes(1 << 21))
    assert fingerprint.path_digest(str(large)) != digest


def test_a_folders_digest_follows_links_once(tmp_path):
    for name in ("inputs", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "inputs/tilings").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "inputs")
    digests = set()
    for text in ("one", "two"):
        (tmp_path / "elsewhere/a.json").write_text(text)
        digests.add(fingerprint.path_digest(str(tmp_path / "inputs")))
    assert len(digests) == 2
