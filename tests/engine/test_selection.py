import json

from tests.support.building import statuses


def blocks(count, **more):
    return {"facts": {"blockDim": count}, **more}


def test_block_dim(project):
    cases = {
        "larger": (blocks(8), blocks(4), "one", "less than 8"),
        "equal": (blocks(4), blocks(4), "two", "ties with a later"),
        "missing_is_1": (blocks(1), {}, "two", "ties with a later"),
        "zero": ({}, blocks(0), "one", "less than 1"),
        "object_only": (blocks(8, binaries=[".o"]), blocks(4), "one", "less than 8"),
        "fails": ({}, {"fail": "no tiling"}, "one", "no tiling"),
        "raises": ({}, {"raise": "a bug"}, "one", "ZeroDivisionError: a bug"),
        "refuses": ({}, {"refuse": "it has no inputs"}, "one", "it has no inputs"),
        "no_binary": ({}, blocks(9, binaries=[]), "one", "no binary"),
        "broken": ({}, {"files": {".json": '{"blockDim": 9'}}, "one", "broken .json"),
        "text": ({}, blocks("9"), "one", "not a whole number"),
        "mismatch": ({}, blocks(9, files={".so": "other"}), "one", "sha256 does not match"),
        "escapes": ({}, blocks(9, files={"/../x": "other"}), "one", "suffix"),
        "neither": ({"fail": "first cause"}, {"refuse": "second cause"}, None, "cause"),
    }
    for name, (one, two, _, _) in cases.items():
        project.describe(name, process="aicore", one=one, two=two)
    kernels = project.build(backends="one,two")
    for name, (_, _, winner, cause) in cases.items():
        assert kernels[name]["backend"] == winner, name
        assert all(cause in c["reason"] for c in kernels[name]["candidates"] if c["backend"] != winner), name
    assert "one: first cause" in kernels["neither"]["error"] and "two: second cause" in kernels["neither"]["error"]
    assert json.loads(project.published()["larger.so"])[0] == "one"


def test_first_stops_at_a_winner_and_later_backends_do_not_matter(project):
    project.describe("a", two=blocks(9))
    project.describe("b", one={"fail": "no"})
    assert {name: k["backend"] for name, k in project.build(backends="one,two").items()} == {"a": "one", "b": "two"}
    assert sorted(project.calls()) == ["one a", "one b", "two b"]
    project.configure("[backends.two]\nversion = 2")
    assert statuses(project.build(backends="one,two")) == {"a": "cached", "b": "built"}
    assert project.build("--select=block-dim", backends="one,two")["a"]["backend"] == "two"


def test_byproducts_reach_later_backends_and_their_keys(project):
    project.describe("a", process="aicore", one={"leave": {"graph": "dumped"}, "fail": "after the dump"})
    project.build(backends="two")
    project.build(backends="one,two")
    assert json.loads(project.published()["a.so"])[4] == {"graph": "dumped"}


def test_a_new_winner_leaves_nothing_of_the_old_and_only_a_changed_backend_runs(project):
    project.describe("a", process="aicore", one={"binaries": [".o", ".so"]}, two={"binaries": [".o"]})
    project.build()
    (project.out / "a.txt").write_text("the user's")
    project.calls()
    project.build(backends="one,two")
    assert set(project.published()) == {"a.json", "a.o", "a.txt"}
    assert project.calls() == ["two a"]


def test_a_win_by_default_is_not_final(project):
    project.describe("a", process="aicore", one=blocks(8, shell="test -e calm || kill -9 $PPID"))
    assert project.build(backends="one,two")["a"]["backend"] == "two"
    (project.root / "calm").touch()
    assert project.build(backends="one,two")["a"]["backend"] == "one"


def test_a_backend_that_cannot_start_or_is_for_another_device_is_passed_over(project):
    project.describe("a", process="aicore")
    project.configure("[backends.one]\nunready = 'no toolkit'")
    kernel = project.build(backends="native,one,two")["a"]
    assert [c["status"] for c in kernel["candidates"]] == ["refused", "failed", "won"]
    assert kernel["candidates"][1]["reason"] == "no toolkit"


def test_kernels_go_to_backends_by_name_unless_a_flag_says_otherwise(project):
    project.describe("Fused_Conv_1")
    project.describe("Fused_Add_1")
    project.configure('backend = "one"\n[kernels]\n"*Conv*" = "two"')
    assert [kernel["backend"] for kernel in project.kernels("build", "src").values()] == ["one", "two"]
    assert [kernel["backend"] for kernel in project.build().values()] == ["one", "one"]


def test_akg_is_asked_only_for_what_native_refuses(project):
    project.describe("plain")
    custom = project.describe("custom")
    custom.write_bytes(custom.read_bytes().replace(b'"Add"', b'"Custom"'))

    def asked():
        kernels = project.kernels("build", "src")
        return {name: (k["in_place"], [c["backend"] for c in k["candidates"]]) for name, k in kernels.items()}

    assert asked() == {"custom": (False, ["native"]), "plain": (False, ["native"])}
    project.env["KBUILD_AKG_PYTHON"] = "/bin/false"
    assert asked() == {"custom": (False, ["native", "akg"]), "plain": (True, [])}


def test_verify_checks_what_was_cached_and_remembers_it(project):
    project.describe("a")
    project.describe("device", process="cuda")
    project.build(backends="native,one")
    kernels = project.build("--verify", backends="native,one")
    assert [(k["status"], k["verdict"]) for k in kernels.values()] == [
        ("cached", "verified"),
        ("cached", "not verified"),
    ]
    project.forget_output()
    done = project.run("build", "src/a.info", "--verify", "--json")
    assert json.loads(done.stdout)["kernels"][0]["verdict"] == "verified"
    assert "verify" not in json.loads(done.stdout)["phases"]


def test_a_wrong_kernel_is_never_published_and_is_withdrawn(project):
    project.describe("subtracts")
    project.build(backends="liar")
    project.describe("crashes")
    kernels = project.build("--verify", backends="liar")
    assert [(k["status"], k["verdict"]) for k in kernels.values()] == [("failed", "wrong")] * 2
    assert not project.published()
    assert json.loads(project.run("cache", "stats", "--json").stdout)["entries"] == 0
    kernels = project.build("--verify", backends="liar,native")
    assert [(k["backend"], k["verdict"]) for k in kernels.values()] == [("native", "verified")] * 2
