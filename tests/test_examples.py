import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
OUTPUTS = {
    "own_images.py": r"Accuracy [\d.]+%\. See runs/.+\.html\.\n(.+\.png: \d .+\n){3}",
    "own_loop.py": r"Round 1: accuracy [\d.]+%\nRound 2: accuracy [\d.]+%\n",
    "own_model.py": r"Round 1: .+\nRound 2: .+\nA vertical stroke is read as \d\n",
    "own_table.py": r"Accuracy [\d.]+%, from north, south, west\.\nRow 1: class_\d .+\n",
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("own_*.py")))
def test_an_example_runs_as_it_stands(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--rounds=2"])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.fullmatch(OUTPUTS[name], capsys.readouterr().out)
