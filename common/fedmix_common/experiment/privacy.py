"""The `[privacy]` table, what a budget changes by default, and what it cannot cover."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import Field

from fedmix_common.experiment.section import Section

if TYPE_CHECKING:
    from fedmix_common.experiment.schema import Experiment

HEAD_SHARE = 0.5  # of the budget, for the head's run that comes before tuning


class Privacy(Section):
    epsilon: float | None = Field(None, ge=0.05, le=100)
    """One record-level differential privacy budget for all that a client lets out. Training is
    then DP-SGD, with defaults of its own."""
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    """The delta that goes with `epsilon`."""
    clip: float = Field(1.0, ge=1e-6, le=1e6)
    """Under a budget, each record's gradient is scaled down to at most this L2 norm. By default
    it suits the model."""
    share: float = Field(1.0, ge=0.01, le=1)
    """Below 1, training leaves room in the budget: 0.25 leaves enough for three more like runs."""

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.epsilon is not None:
            yield from obstacles_to_a_budget(experiment)


def defaults_under_a_budget(experiment: "Experiment") -> dict[str, Any]:
    """One large step a round: the sum is then that of DP-SGD on pooled data, and nothing drifts."""
    values: dict[str, Any] = {"method.name": "fedavg", "stopping.holdout": 0.0}
    if experiment.model.is_tuned:
        return values | {"train.batch_size": 64}
    values |= {"rounds": 100, "train.batch_size": 1024}
    if "epochs" not in experiment.train.model_fields_set:
        values["train.steps"] = 1
    return values


def obstacles_to_a_budget(experiment: "Experiment") -> Iterator[str]:
    """What would let out more than the accountant counts, each with the way out."""
    method, means, train = experiment.method, experiment.means, experiment.train
    obstacles = {
        "overlapping text windows: use other data": experiment.data.source == "shakespeare",
        "your own method, whose code sees whole batches: use fedavg, fedprox, fedmix or naivemix": (
            method.is_custom
        ),
        f"{method.name}, which mixes records with each other: use fedmix or naivemix": (
            method.name in ("localmix", "globalmix")
        ),
        "mixing at a hidden layer, whose means go in every round: use fedavg, or mix the inputs": (
            method.layer
        ),
        'means of groups: set means.kind = "centres", and leave out the keys of groups': (
            (experiment.shares_groups or means.source == "own") and not method.layer
        ),
        "a second budget for the means: leave out means.epsilon": means.epsilon,
        "signed sums: set means.rehearse = 0": means.rehearse,
        "centres that are rehearsed with other records' spread: set means.rehearse_centres = 0": (
            means.rehearse_centres
        ),
        "the exact class counts of train.logit_adjust: set it to false": train.logit_adjust,
        'gradients that are rounded after clipping: set train.precision = "fp32"': (
            train.precision == "bf16"
        ),
        "SCAFFOLD: set aggregate.scaffold = false": experiment.aggregate.scaffold,
        "a validation loss in every round: set stopping.holdout = 0": experiment.stopping.holdout,
        "scores of fine-tuned models: leave out personal.epochs": experiment.personal.epochs,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            yield f"a privacy budget cannot cover {obstacle}"
