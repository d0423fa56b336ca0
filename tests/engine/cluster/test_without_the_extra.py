"""What holds whether or not the extra is installed."""

import pytest

LIBRARIES = ("dask", "distributed", "fsspec", "s3fs", "botocore")


@pytest.fixture
def bare(project):
    """A project in which the extra's libraries cannot be imported."""
    (project.root / "site").mkdir()
    (project.root / "site/sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({LIBRARIES}))")
    project.env["PYTHONPATH"] += f":{project.root / 'site'}"
    project.describe("k")
    return project


def test_a_local_build_imports_none_of_it(bare):
    assert bare.build(backends="native")["k"]["status"] == "built"


@pytest.mark.parametrize("flag", ["--cluster=127.0.0.1:8786", "--remote-cache=s3://team/k", "--remote-cache=store"])
def test_the_flags_say_what_to_install(bare, flag):
    done = bare.run("build", "src", flag)
    assert done.returncode == 2 and f"{flag.partition('=')[0]} needs `pip install 'kbuild[cluster]'`" in done.stderr


@pytest.mark.parametrize(
    "flag",
    [
        "--remote-cache=s3://me:hunter2@team/k",
        "--remote-cache=s3://team/k?secret=hunter2",
        "--remote-cache=https://me:hunter2@127.0.0.1/team",
        "--remote-cache=s3://",
        "--cluster=tcp://me:hunter2@127.0.0.1:8786",
        "--cluster=http://127.0.0.1:8787",
        "--cluster=127.0.0.1",
        "--cluster=127.0.0.1:87860",
    ],
)
def test_a_wrong_address_is_explained_and_not_repeated(bare, flag):
    done = bare.run("build", "src", flag)
    assert done.returncode == 2 and f"{flag.partition('=')[0]} must be" in done.stderr and "hunter2" not in done.stderr
