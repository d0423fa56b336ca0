import contextlib
import importlib.util
import os
import resource
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support.building import Project
from tests.support.servers import LOOPBACK, Seaweed, aws_environment, free_ports

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already run on every core

MEMORY_CAP = 6 << 30  # of each process
MINDSPORE_VARIABLES = {"2.7.1": "KBUILD_TEST_MINDSPORE", "2.10.0": "KBUILD_TEST_MINDSPORE_NEW"}
# Read now, because every test runs without the user's KBUILD_* settings.
MINDSPORE_PYTHONS = {version: os.environ.get(variable) for version, variable in MINDSPORE_VARIABLES.items()}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slowest tests and cases")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "thorough(**values): only under --thorough; with values, just the cases whose parameters have them"
    )
    # Every process that a test starts inherits this, so a test that runs away fails and the machine goes on.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > MEMORY_CAP:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, hard))


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        marks = item.iter_markers("thorough")
        return any(all(item.callspec.params[name] == x for name, x in mark.kwargs.items()) for mark in marks)

    items[:] = [item for item in items if config.getoption("--thorough") or not is_left_out(item)]


@pytest.fixture
def is_thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(autouse=True)
def own_settings(tmp_path_factory, monkeypatch):
    """No test reads the user's settings or writes to the user's cache."""
    for name in [name for name in os.environ if name.startswith("KBUILD_")]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))


def _python_with(version):
    if not MINDSPORE_PYTHONS[version]:
        pytest.skip(f"set {MINDSPORE_VARIABLES[version]} to a Python that has MindSpore {version}")
    return MINDSPORE_PYTHONS[version]


@pytest.fixture(scope="session")
def mindspore_python():
    return _python_with("2.7.1")


@pytest.fixture(scope="session")
def later_mindspore_python():
    return _python_with("2.10.0")


@pytest.fixture(scope="session", params=MINDSPORE_VARIABLES)
def any_mindspore_python(request):
    return _python_with(request.param)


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
def starting_seaweed(tmp_path_factory):
    """SeaweedFS idles for 15 s before it takes writes, so it starts with the first test of a file that needs it."""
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
