import os
from contextlib import closing

import docker
import pytest

from support.deployment import ROOT, need, need_programs, run


@pytest.fixture(scope="session")
def engine():
    """Only an engine that was named on purpose, never whichever one this machine has."""
    need(os.environ.get("DOCKER_HOST"), "DOCKER_HOST")
    need_programs("docker")
    run("docker", "compose", "build", cwd=ROOT)
    with closing(docker.from_env()) as client:
        yield client
