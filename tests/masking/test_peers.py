"""`fedmix identity`, and the file that its lines make."""

import pytest
from typer.testing import CliRunner

from fedmix.cli import app
from fedmix_client.site.peers import Peers, own_identity, read_peers
from fedmix_common.errors import InputError, RefusedError

KEY, OTHER = bytes(32), b"\x01" * 32
LINE = f"ed25519:{KEY.hex()} St. Élie"


def identity(*words):
    return CliRunner().invoke(app, ["identity", *words], catch_exceptions=False).output


def test_the_lines_that_it_prints_make_a_peers_file(tmp_path):
    names = ["north", "Hôpital Nord"]
    (tmp_path / "peers").write_text("".join(identity("--name", name) for name in names))
    assert read_peers(tmp_path / "peers") == {name: own_identity(name).public for name in names}


def test_a_changed_identity_is_refused_until_its_owner_accepts_it():
    Peers(None).check({"St. Élie": OTHER})
    with pytest.raises(RefusedError, match=f"--accept '{LINE}'"):
        Peers(None).check({"St. Élie": KEY})
    assert "St. Élie" in identity("--accept", LINE)
    Peers(None).check({"St. Élie": KEY})
    with pytest.raises(RefusedError):
        Peers(None).check({"St. Élie": OTHER})


def test_a_peers_file_overrules_what_is_remembered(tmp_path):
    Peers(None).check({"St. Élie": OTHER})
    (tmp_path / "peers").write_text(LINE, "utf-8")
    Peers(tmp_path / "peers").check({"St. Élie": KEY})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_peers_file_may_come_from_any_editor_or_shell(tmp_path, encoding):
    (tmp_path / "peers").write_bytes(f"# ours\r\n\r\n  {LINE} \r\n{LINE}".encode(encoding))
    assert read_peers(tmp_path / "peers") == {"St. Élie": KEY}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("# nobody\n", "lists no site"),
        (f"{LINE}\ned25519:12 east", "Line 2 of .* is not a line"),
        (f"{LINE}\ned25519:{OTHER.hex()} St. Élie", "two identities"),
    ],
)
def test_a_faulty_peers_file_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "peers").write_text(content, "utf-8")
    with pytest.raises(InputError, match=message):
        read_peers(tmp_path / "peers")
