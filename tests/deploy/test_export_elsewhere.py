"""The example in docs/export.md, where neither fedmix nor torch is installed."""

import csv
import json
import random
import re
import sys

import pytest

import fedmix
from support.deployment import FEDMIX, ROOT, run

pytestmark = pytest.mark.install

NEW = """note,age,ward,dose,smoker
a,71,east,2.5,yes
b,,WEST,0.5,no
c,35,roof,,
d,,,,
e,1e6,North_Wing,-999,Yes
"""


def write_clinic(path):
    draw = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ward", "dose", "smoker", "age", "result"])
        for _ in range(600):
            ward, smoker = draw.choice(["east", "west", "north wing"]), draw.choice(["yes", "no"])
            dose, age = round(draw.uniform(0, 3), 2), draw.randint(20, 90)
            risk = dose + age / 30 + (ward == "east") + (smoker == "yes") + draw.gauss(0, 0.5)
            cells = [cell if draw.random() > 0.1 else "" for cell in (ward, dose, smoker, age)]
            writer.writerow([*cells, "ill" if risk > 4 else "well"])


def test_onnxruntime_alone_gives_the_probabilities_of_predict(tmp_path):
    write_clinic(tmp_path / "clinic.csv")
    (tmp_path / "new.csv").write_text(NEW)
    keys = ["data.source=files", "data.path=clinic.csv", "data.label=result", "rounds=5"]
    settings = [f"--set={key}" for key in (*keys, "data.missing=[-999]", "partition.clients=3")]
    run(*FEDMIX, "run", *settings, "--workers=1", "--out=run", cwd=tmp_path)
    run(*FEDMIX, "export", "run", "clinic.onnx", cwd=tmp_path)

    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", "onnxruntime")
    for absent in ("fedmix", "torch"):
        assert run(python, "-I", "-c", f"import {absent}", check=False).returncode
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    lines = run(python, "-I", "-c", example, cwd=tmp_path).stdout.splitlines()

    wanted = fedmix.predict(tmp_path / "run", tmp_path / "new.csv")
    assert len({round(row.confidence, 3) for row in wanted}) > 3
    for line, row in zip(lines, wanted, strict=True):
        assert json.loads(line) == pytest.approx(row.probabilities, abs=1e-5)
