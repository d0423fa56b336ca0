import pytest

from tests.support.building import Project
from tests.support.serving import MODELS


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the tagger and the counter. No test changes it."""
    project = Project(tmp_path_factory.mktemp("served"))
    project.kernels("build", MODELS / "tagger.mindir", MODELS / "counter.mindir", "-o", "out", "--verify")
    return project.out
