"""Train on a table in which one column says which client owns each row.

python examples/own_table.py [TABLE --label COLUMN --group COLUMN]

Without a table it writes scikit-learn's wines to samples/, dealt out to three made-up cellars.
"""

import argparse
import csv
from pathlib import Path

from sklearn.datasets import load_wine

import fedmix


def sample_table() -> Path:
    path, wines = Path("samples/cellars.csv"), load_wine()
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*wines.feature_names, "cultivar", "cellar"])
        for number, (values, kind) in enumerate(zip(wines.data, wines.target, strict=True)):
            cellar = ("north", "south", "west")[(kind + number % 2) % 3]  # each lacks a cultivar
            writer.writerow([*values, wines.target_names[kind], cellar])
    return path


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", nargs="?", type=Path)
parser.add_argument("--label", default="cultivar", help="the column to predict")
parser.add_argument("--group", default="cellar", help="the column that names a row's owner")
parser.add_argument("--clients", type=int, default=3, help="how many owners there are")
parser.add_argument("--rounds", type=int, default=20)
arguments = parser.parse_args()
table = arguments.table or sample_table()

experiment = fedmix.Experiment(
    rounds=arguments.rounds,
    data={
        "source": "files",
        "path": str(table),
        "label": arguments.label,
        "group": arguments.group,
    },
    partition={"clients": arguments.clients},
    train={"lr": 0.05},
)
result = fedmix.run(experiment, out="runs/own-table", workers=1)
print(f"Accuracy {result.accuracy:.1%}, from {', '.join(result.metrics[-1].participants)}.")

first = fedmix.predict(result.folder, table)[0]
print(f"Row {first.input}: {first.prediction} ({first.confidence:.0%})")
