import json
import zipfile

from tests.support.building import statuses


def stats(project, *flags):
    return json.loads(project.run("cache", "stats", "--json", *flags).stdout)


def entries(project):
    return sorted(project.cache.glob("v1/?/*"))


def test_stats_give_the_reasons_for_misses(project):
    for name in "ab":
        project.describe(name)
    project.build()
    project.describe("a", 2.0)
    (project.out / "b.so").unlink()
    project.build()
    found = stats(project)
    assert (found["entries"], found["hits"], found["misses"]) == (3, 1, 3)
    assert found["miss_reasons"] == {"it was not built here before": 2, "the description changed": 1}
    assert "1 the description changed" in project.run("cache", "stats").stdout


def test_damage_anywhere_in_the_cache_is_a_miss(project):
    for name in "abcd":
        project.describe(name, one={"sleep": 0.06})
    project.build()
    files = project.published()
    cut, flipped, swapped, sound = entries(project)
    cut.write_bytes(cut.read_bytes()[:50])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"?")
    swapped.write_bytes(sound.read_bytes())
    for name in ("counters", "history"):
        (project.cache / "v1" / name).write_bytes(b'[1]\n\xff{"bytes": "x"}')
    project.forget_output()
    assert sorted(statuses(project.build()).values()) == ["built"] * 3 + ["cached"]
    assert project.published() == files and stats(project)["damaged"] == 3
    cut.write_bytes(b"")
    done = project.run("cache", "verify")
    assert done.returncode == 1 and cut.name in done.stdout and not cut.exists()
    assert project.run("cache", "verify").returncode == 0


def test_the_least_recently_used_go_first(project):
    def build(*names, limit="1M"):
        paths = [project.describe(name, one={"padding": 10_000}) for name in names]
        kernels = project.kernels("build", *paths, "-o", "out", "--backend=one", f"--cache-size={limit}")
        project.forget_output()
        return statuses(kernels)

    build("used")
    build("idle")
    build("used")
    build("new", limit="25K")
    assert build("used", "new", "idle") == {"used": "cached", "new": "cached", "idle": "built"}
    assert "removed 2 entries" in project.run("cache", "gc", "--cache-size=15K").stdout
    assert (stats(project)["entries"], stats(project)["evicted"]) == (1, 3)


def test_a_bundle_carries_the_cache_and_nothing_else(project):
    for name in "ab":
        project.describe(name)
    project.build()
    assert project.run("cache", "export", "bundle").returncode == 0
    with zipfile.ZipFile(project.root / "bundle", "a") as bundle:
        sound = bundle.read(bundle.namelist()[-1])
        for name in ("../outside", str(project.root / "outside"), "entries/../../../outside", "entries/" + "0" * 64):
            bundle.writestr(name, sound)
    done = project.run("cache", "import", "bundle", "--cache-dir=other")
    assert done.returncode == 1 and done.stderr.count("refused") == 4 and "imported 2 entries" in done.stdout
    assert not list(project.root.rglob("outside"))
    project.forget_output()
    assert statuses(project.build("--cache-dir=other")) == dict.fromkeys("ab", "cached")


def test_what_is_not_a_bundle_of_this_version_is_refused(project):
    with zipfile.ZipFile(project.root / "later", "w") as bundle:
        bundle.writestr("kbuild-bundle.json", '{"version": 2}')
    (project.root / "cut").write_bytes((project.root / "later").read_bytes()[:40])
    for name, cause in (("later", "needs a later kbuild"), ("cut", "cut short"), ("absent", "No such file")):
        done = project.run("cache", "import", name)
        assert done.returncode == 1 and cause in done.stderr
    assert project.run("cache", "import").returncode == 2
