import json
import os
import pty
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.building import assert_whole, description, statuses


def test_native_builds_then_finds_in_place_then_restores(project):
    project.describe("a")
    project.describe("b", 2.0, "cuda", folder=project.src / "deeper")
    words = ("build", "src", "--target", "cpu", "-o", "out")
    first = project.kernels(*words)
    assert [(k["status"], k["backend"], k["error"]) for k in first.values()] == [("built", "native", None)] * 2
    files = project.published()
    assert set(files) == {name + suffix for name in "ab" for suffix in (".json", ".o", ".so")}
    assert_whole(project.out)
    assert [(k["status"], k["in_place"]) for k in project.kernels(*words).values()] == [("cached", True)] * 2
    project.forget_output()
    assert [(k["status"], k["in_place"]) for k in project.kernels(*words).values()] == [("cached", False)] * 2
    assert project.published() == files


def test_cache_hits_load_no_compiler_and_start_no_worker(project):
    project.describe("a")
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"

    def imported():
        lines = project.run("build", "src", "-o", "out").stderr.splitlines()
        return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}

    slow = {"jsonschema", "numpy", "rich", "loguru", "dill", "dask", "fsspec", "filelock"}
    cold = imported()
    assert {"multiprocess", "llvmlite"} <= cold and not slow - {"dill"} & cold
    project.forget_output()
    assert not {"multiprocess", "ctypes", "psutil", *slow} & imported()


def test_bad_input_is_named_and_the_rest_is_built(project):
    project.describe("good")
    bad = {
        "cut": (description("cut")[:40], "line 1, column"),
        "empty": (b"", "is empty"),
        "list": (b"[]", "is not of type 'object'"),
        "binary": (b"\xff\xfe\xfd\x00\x80", "UTF-8"),
        "deep": (b"[" * 100_000, "nested deeper"),
        "path": (description("../escape"), "op: '../escape' is not a file name"),
        "dots": (description(".."), "is not a file name"),
        "long": (description("k" * 251), "too long"),
        "undefined": (description("undefined").replace(b"input_0", b"nowhere", 2), "op_desc[0]"),
        "unknown": (description("unknown").replace(b'"Add"', b'"Frobnicate"'), "op_desc[0]: 'Frobnicate'"),
    }
    for stem, (data, _) in bad.items():
        (project.src / f"{stem}.info").write_bytes(data)
    (project.src / "dangling.info").symlink_to("nowhere")
    os.mkfifo(project.src / "pipe.info")
    with open(project.src / "huge.info", "wb") as huge:
        huge.truncate(1 << 40)
    causes = {stem: cause for stem, (_, cause) in bad.items()}
    causes |= {"dangling": "No such file", "pipe": "is empty", "huge": "larger than the limit"}
    kernels = {Path(k["source"]).stem: k for k in project.kernels("build", "src", "-o", "out").values()}
    assert kernels.pop("good")["status"] == "built"
    assert kernels.keys() == causes.keys()
    for stem, kernel in kernels.items():
        assert kernel["error"].startswith(f"src/{stem}.info: ") and causes[stem] in kernel["error"]
    assert set(project.published()) == {"good.json", "good.o", "good.so"}
    assert not list(project.root.glob("escape*"))


def test_a_missing_path_and_an_empty_folder_fail(project):
    kernels = project.kernels("build", "src", "absent.info")
    assert "holds no *.info" in kernels["src"]["error"]
    assert "No such file" in kernels["absent"]["error"]


def test_one_name_is_one_kernel(project):
    same = project.describe("same")
    pretty = json.dumps(json.loads(same.read_bytes()) | {"id": 7}, indent=2).replace("\n", "\r\n")
    (project.src / "copy.info").write_bytes(b"\xef\xbb\xbf" + pretty.encode())
    project.describe("clash", 1.0)
    project.describe("clash", 2.0, folder=project.src / "other")
    kernels = project.build()
    assert statuses(kernels) == {"same": "built", "clash": "failed"}
    assert "src/clash.info" in kernels["clash"]["error"] and "src/other/clash.info" in kernels["clash"]["error"]
    assert project.calls() == ["one same"]


def test_odd_names_and_paths_stay_text(project):
    names = ["k" * 250, "sp ace;$(touch hacked)", "核函数", "-dash", "[a]*{x}<b>"]
    for name in names:
        project.describe(name, folder=project.src / os.fsdecode(b"tab\there\n\xff"))
    assert statuses(project.build("--log-level=info")) == dict.fromkeys(names, "built")
    assert set(project.published()) == {name + suffix for name in names for suffix in (".json", ".so")}
    assert all(kernel["in_place"] for kernel in project.build().values())


def test_links_are_followed_once_and_archive_litter_is_passed_over(project):
    project.describe("a", folder=project.root / "elsewhere")
    (project.src / "link").symlink_to(project.root / "elsewhere")
    (project.src / "loop").symlink_to(project.src)
    (project.src / "._a.info").write_bytes(b"\0\5\26\7")
    assert statuses(project.build()) == {"a": "built"}


def test_a_description_can_come_from_a_pipe(project):
    reader, writer = os.pipe()
    os.write(writer, description("piped"))
    os.close(writer)
    with open(reader) as pipe:
        assert statuses(project.kernels("build", "/dev/stdin", "--backend=one", stdin=pipe)) == {"piped": "built"}


def test_a_failure_ends_with_a_command_that_repeats_it(project):
    project.describe("it's bad", one={"fail": "no registers", "log": "first line\nlast line"})
    project.describe("good")
    done = project.run("build", "--backend", "one", "src", "-j", "1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "one: no registers" in done.stderr and "| last line" in done.stderr
    command = shlex.split(done.stderr.partition("repeat: ")[2].splitlines()[0])
    again = project.kernels(*command[1:])
    assert list(again) == ["it's bad"] and "no registers" in again["it's bad"]["error"]


def test_json_is_all_that_goes_to_standard_output(project):
    project.describe("a", one={"shell": "echo chatter"})
    done = project.run("build", "src", "--backend=one", "--json", "--log-level=debug")
    assert json.loads(done.stdout)["counts"]["built"] == 1
    assert "kbuild: debug: a: one: built" in done.stderr


def test_a_terminal_gets_a_progress_line(project):
    project.describe("a")
    ours, theirs = pty.openpty()
    project.env["TERM"] = "xterm"
    project.start("build", "src", "--backend=one", stderr=theirs).communicate()
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"[1/1] a" in terminal.read(4096)
    assert "[1/1]" not in project.run("build", "src", "--backend=one").stderr


def test_dump_compiles_even_what_is_cached(project):
    project.describe("a")
    project.build()
    assert statuses(project.build("--dump", "stages")) == {"a": "built"}
    assert (project.root / "stages/a/one/stage.txt").read_text() == "a"


def test_trace_has_every_phase_of_every_job(project):
    for name in "ab":
        project.describe(name)
    done = project.run("build", "src", "--backend=one", "--trace", "trace.json")
    events = json.loads((project.root / "trace.json").read_text())["traceEvents"]
    phases = {(event["cat"], event["args"].get("kernel")) for event in events if event["ph"] == "X"}
    wanted = ("look up", "parse", "compile", "store", "publish")
    assert phases == {("plan", None)} | {(phase, name) for phase in wanted for name in "ab"}
    assert all(word in done.stderr for word in ("phases: ", "slowest: ", "largest: "))


def test_check_says_who_takes_each_description(project):
    project.describe("plain")
    project.describe("npu", process="aicore")
    (project.src / "cut.info").write_text("{")
    kernels = project.kernels("check", "src", "--backend=native")
    assert statuses(kernels) == {"cut": "failed", "npu": "failed", "plain": "ok"}
    assert kernels["plain"]["backends"] == ["native"] and "--target cpu" in kernels["npu"]["refusals"]["native"]
    done = project.run("check", "src/npu.info", "--target", "cpu")
    assert done.returncode == 0 and "ok, for native" in done.stdout
    assert not project.cache.exists()


def test_mistakes_in_the_command_exit_with_2(project):
    project.describe("a")
    mistakes = {
        ("biuld",): "invalid choice",
        ("build",): "required",
        ("build", "src", "-j", "0"): "--jobs must be a whole number",
        ("build", "src", "--backend", "nativ"): "did you mean 'native'?",
        ("build", "src", "--backend", "unloadable"): "no_such_module",
    }
    for words, message in mistakes.items():
        done = project.run(*words)
        assert done.returncode == 2 and message in done.stderr
    project.configure("[backends.native]\ncpu = 'pentium-9'")
    done = project.run("build", "src")
    assert done.returncode == 2 and "pentium-9" in done.stderr


def test_the_ready_cpu_configuration(project):
    shutil.copy(Path(__file__).parents[2] / "configs/cpu.toml", project.root / "kbuild.toml")
    project.describe("a", process="cuda")
    assert statuses(project.kernels("build", "src", "-o", "out")) == {"a": "built"}
    assert json.loads(project.published()["a.json"])["target"]["cpu"] == "x86-64-v3"


@pytest.mark.parametrize("words", [["other"], ["--dump=/dev/null/stages"]])
def test_the_repeating_command_keeps_what_caused_the_failure(project, words):
    project.describe("a", 1.0)
    project.describe("a", 2.0, folder=project.root / "other")
    failure = project.run("build", "src", *words).stderr
    again = project.run(*shlex.split(failure.partition("repeat: kbuild ")[2].splitlines()[0]))
    assert again.returncode == 1 and again.stderr.splitlines()[:2] == failure.splitlines()[:2]


def test_check_fails_every_description_of_a_shared_name_as_build_does(project):
    project.describe("a", 1.0)
    project.describe("a", 2.0, folder=project.src / "other")
    findings = json.loads(project.run("check", "src", "--json").stdout)["kernels"]
    assert [finding["status"] for finding in findings] == ["failed", "failed"]


def test_an_empty_name_for_the_output_folder_is_refused(project):
    project.describe("a")
    assert project.run("build", "src", "-o", "").returncode == 2
    assert not (project.root / "a.json").exists()


def test_a_rebuild_that_finds_no_description_says_so(project):
    assert "src has no description to rebuild from" in project.run("rebuild", "src").stderr


def test_a_link_that_cannot_be_followed_costs_no_other_file(project):
    for name in ("loop.info", "loop"):
        (project.src / name).symlink_to(name)
    project.describe("a")
    assert statuses(project.build()) == {"a": "built", "loop": "failed"}


def test_a_folder_in_a_kernels_place_is_named(project):
    project.describe("a")
    (project.out / "a.so").mkdir(parents=True)
    assert "out/a.so is a folder" in project.build()["a"]["error"]
