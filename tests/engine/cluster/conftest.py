import os

import pytest

from tests.support.building import PLUG_INS
from tests.support.servers import Dask

# Makes a process believe that it runs on an old CPU.
OLD_CPU = """
from kbuild.compiler.cpu import target
target.host = lambda: target.NAMED["nehalem" if target.HOST_ARCH == "x86_64" else "cortex-a53"]
target.host_fingerprint = lambda: "an old CPU"
"""


@pytest.fixture(scope="module")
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


@pytest.fixture(scope="module")
def dask(start_dask):
    """Two workers of two slots. One is a daemonic process under a nanny, and the other has a compiler's variable."""
    with start_dask() as cluster:
        cluster.add_workers("left", slots=2, nanny=True)
        cluster.add_workers("right", slots=2, MYCC_FLAGS="-O3")
        cluster.wait_until_ready()
        yield cluster
