import pytest

from support.one_site import rows, write


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "site.csv", rows(150))
