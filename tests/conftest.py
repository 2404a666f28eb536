import os

import pytest
from hypothesis import settings

from fedmix_common.storage import state_dir, write_atomically

os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def lab(tmp_path, caplog):
    from support.federation import Lab

    caplog.set_level("INFO", "fedmix")
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def known_secret(private_state):
    """A site's draws come from its secret, so this seeds them."""
    write_atomically(state_dir() / "site-secret", bytes(32))


@pytest.fixture
def seeded_sites(known_secret, monkeypatch):
    """Sites draw their batches from the experiment's seed, so that a run repeats."""
    monkeypatch.setattr("fedmix_client.client_data.SiteData.seed", lambda self: None)
