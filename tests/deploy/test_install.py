"""The package as users get it, away from the checkout."""

import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.deployment import ROOT, inside, network_namespace, read_metrics, run

pytestmark = pytest.mark.install

PIP = [sys.executable, "-m", "pip"]
PACKAGES = ("fedmix", "fedmix_common", "fedmix_server", "fedmix_client")


def wheel(folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("fedmix-*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_plain_run_reaches_ninety_percent_offline(source, tmp_path):
    home, work = tmp_path / "venv", tmp_path / "work"
    work.mkdir()
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", source(tmp_path), cwd=work)
    # Lends our dependencies. Their own .pth files, such as the editable install's, are not read.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    for package in PACKAGES:
        where = run(python, "-c", f"import {package}; print({package}.__file__)", cwd=work).stdout
        assert Path(where.strip()).is_relative_to(packages)
    with network_namespace() as offline:
        run(*inside(offline), home / "bin/fedmix", "run", cwd=work)

    assert read_metrics(work / "runs/demo")[-1]["accuracy"] >= 0.9
    assert (work / "runs/demo/report.html").exists()
