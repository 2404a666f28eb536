"""The oldest releases that pyproject.toml allows, with today's releases of what they need."""

import os
import sys
import sysconfig
import tomllib

import pytest

from support.deployment import ROOT, read_metrics, run

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

TESTS = ["tests/data/test_downloads.py", "tests/files", "tests/monitoring/test_report.py"]
TESTS += ["tests/pretrained/test_backbones.py"]
FEATURES = """
import docker, PIL.features
assert PIL.features.check("avif") and docker.from_context
"""


def test_the_declared_floors_work(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = [each.replace(">=", "==") for each in declared if not each.startswith("torch")]
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    install = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
    needing_torch = [each for each in floors if each.startswith(("opacus", "peft", "timm"))]
    run(*install, *(each for each in floors if each not in needing_torch))
    run(*install, "--no-deps", *needing_torch)
    # torch is too large to install twice, so it is borrowed, and with it pytest and fedmix.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (packages / "borrowed.pth").write_text(borrowed)

    run(python, "-c", FEATURES)
    run(python, "-m", "fedmix", "run", "--set=rounds=3", "--workers=1", cwd=tmp_path)
    assert len(read_metrics(tmp_path / "runs/demo")) == 3
    assert (tmp_path / "runs/demo/report.html").exists()
    assert run(python, "-m", "fedmix", "sweep", check=False).returncode == 2
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run(python, "-m", "pytest", "-ppytest_timeout", "--tb=short", *TESTS, cwd=ROOT, env=variables)
