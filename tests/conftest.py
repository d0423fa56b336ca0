import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

MINDSPORE_VARIABLES = {"2.7.1": "KBUILD_TEST_MINDSPORE", "2.10.0": "KBUILD_TEST_MINDSPORE_NEW"}
# Read now, because every test runs without the user's KBUILD_* settings.
MINDSPORE_PYTHONS = {version: os.environ.get(variable) for version, variable in MINDSPORE_VARIABLES.items()}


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


@pytest.fixture(scope="session", params=MINDSPORE_VARIABLES)
def any_mindspore_python(request):
    return _python_with(request.param)
