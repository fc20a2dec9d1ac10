from concurrent.futures import ThreadPoolExecutor

import pytest

from .compose_project import Project
from .one_process import last_line
from .training import STEPS


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pace"))
    try:
        with ThreadPoolExecutor() as pool:
            pool.submit(last_line, STEPS)  # This machine's kernels compile while the image builds.
            project.build()
        yield project
    finally:
        project.remove()
    assert project.leftovers() == []
