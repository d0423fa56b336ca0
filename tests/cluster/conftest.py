import contextlib
import importlib.util
import os
import shutil

import pytest

from tests.support.building import PLUG_INS, Project
from tests.support.servers import LOOPBACK, Dask, Seaweed, aws_environment, free_ports

# Makes a process believe that it runs on an old CPU.
OLD_CPU = """
from kbuild.compiler.cpu import target
target.host = lambda: target.NAMED["nehalem" if target.HOST_ARCH == "x86_64" else "cortex-a53"]
target.host_fingerprint = lambda: "an old CPU"
"""


@pytest.fixture(scope="session")
def extra():
    if not all(map(importlib.util.find_spec, ("distributed", "s3fs"))):
        pytest.skip("needs the extra: pip install '.[cluster]'")


@pytest.fixture
def project(tmp_path):
    """Until a test names a server, S3 is a loopback port that nothing listens on."""
    made = Project(tmp_path)
    made.env = aws_environment(f"http://{LOOPBACK}:{free_ports(1)[0]}", made.env)
    yield made
    for process in made.processes():
        process.kill()


@pytest.fixture(scope="session")
def start_dask(extra, tmp_path_factory):
    """The workers have their own folders, settings and CPU, as if on other machines."""

    def start(protocol="tcp", **variables):
        folder = tmp_path_factory.mktemp("dask")
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(OLD_CPU)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("KBUILD_", "DASK_"))}
        environment |= dict.fromkeys(("TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(folder))
        environment |= {"PYTHONPATH": f"{PLUG_INS}:{folder / 'site'}", "PUPPET_CALLS": str(folder / "calls")}
        return Dask(folder, environment | variables, protocol)

    return start


@pytest.fixture(scope="session")
def dask(start_dask):
    """Two workers of two slots. One is a daemonic process under a nanny, and the other has a compiler's variable."""
    with start_dask() as cluster:
        cluster.add_workers("left", slots=2, nanny=True)
        cluster.add_workers("right", slots=2, MYCC_FLAGS="-O3")
        cluster.wait_until_ready()
        yield cluster


@pytest.fixture(scope="session", autouse=True)
def starting_seaweed(tmp_path_factory):
    """SeaweedFS idles for 15 s before it takes writes, so it starts with the first test here."""
    with Seaweed(tmp_path_factory.mktemp("seaweed")) if shutil.which("weed") else contextlib.nullcontext() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed(extra, starting_seaweed):
    if not starting_seaweed:
        pytest.skip("needs SeaweedFS's `weed` on PATH; conda-forge has it as seaweedfs")
    starting_seaweed.wait_until_ready()
    return starting_seaweed


@pytest.fixture
def bucket(seaweed, project):
    """The URL of an empty store."""
    project.env["AWS_ENDPOINT_URL"] = seaweed.endpoint
    return f"s3://private/{project.root.name}"
