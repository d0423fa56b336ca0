import pytest

from tests.support.building import Project


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    for process in made.processes():
        process.kill()
