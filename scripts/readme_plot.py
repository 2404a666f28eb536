"""Draws docs/recipe.png from examples/recipe/ablation.toml's runs. Run it where `runs/` is."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedmix.report.curves import ROUND, SCORE, history_of
from fedmix_server.storage.run_folder import RunFolder

ROWS = {
    "The default": "ablation/default",
    "Without rehearsal": "ablation/one-mean",
    "Plain FedAvg": "ablation/plain-fedavg",
}

figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.add_subplot(xlabel="Round", ylabel="Test accuracy (%)")
for label, row in ROWS.items():
    runs = np.stack([history_of(RunFolder(run).metrics) for run in Path("runs", row).iterdir()])
    runs = runs[:, np.isfinite(runs[0, :, SCORE])]
    rounds, accuracy = runs[0, :, ROUND], runs[:, :, SCORE]
    axes.plot(rounds, accuracy.mean(0), label=label)
    axes.fill_between(rounds, accuracy.min(0), accuracy.max(0), alpha=0.15)
axes.set_title("cifar10-small: mean and range of 3 seeds")
axes.spines[["top", "right"]].set_visible(False)
axes.grid(alpha=0.3)
axes.legend(loc="lower right")
figure.savefig(Path(__file__).parents[1] / "docs/recipe.png", dpi=110)
