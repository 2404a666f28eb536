"""The terms of a release: what the experiment asks for, within the site's policy."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import RefusedError
from fedmix_common.experiment import Experiment

# Under a budget, noise takes over from the rules on rare and extreme values. A coordinator must
# not be able to switch both off by asking for a budget with next to no noise.
LOOSEST_EPSILON = 10.0
LARGEST_HOLDOUT = 0.5
NAMES_EPSILON, NAMES_DELTA = 0.25, 0.5  # shares of the budget, where classes are not declared


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Budget(_Stored):
    epsilon: float
    delta: float

    def meets(self, other: "Budget") -> bool:
        return self.epsilon <= other.epsilon and self.delta <= other.delta

    def within(self, other: "Budget") -> "Budget":
        return Budget(epsilon=min(self.epsilon, other.epsilon), delta=min(self.delta, other.delta))

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"


class Terms(_Stored):
    """Fixed when a site first describes its data."""

    floor: int
    holdout: float
    budget: Budget | None
    label: str | None
    columns: dict[str, str]  # the kind of each input column
    layout: str = "images"  # of arrays
    task: str = "classification"


class Grouping(_Stored):
    """Fixed when a site first sends means."""

    size: int | Literal["all"]
    by: Literal["random", "class"]


def budget_for(policy: SitePolicy, experiment: Experiment) -> Budget | None:
    """That of the means alone, as in the paper. One for the whole run is `budget/`'s."""
    means = experiment.means
    if means.epsilon is None:
        return None
    epsilon = min(means.epsilon, LOOSEST_EPSILON)
    return Budget(epsilon=epsilon, delta=min(means.delta, policy.delta))


def grouping_for(experiment: Experiment, floor: int) -> Grouping:
    size = experiment.means.group_size
    return Grouping(size=size if size == "all" else max(size, floor), by=experiment.means.grouping)


def check_hidden_means(policy: SitePolicy, budget: Budget | None) -> None:
    if not policy.allow_hidden_means:
        raise RefusedError(
            "The experiment mixes hidden states (method.layer). Their means are sent every round, "
            "under weights that the coordinator chooses. To consent, pass --allow-hidden-means."
        )
    if budget:
        raise RefusedError(
            f"This site's budget ({budget}) covers one release, but the experiment asks for "
            "hidden-state means (method.layer) every round."
        )


def check_grouping(experiment: Experiment, budget: Budget | None) -> None:
    if budget and experiment.means.grouping == "class":
        raise RefusedError(
            f"This site's budget ({budget}) needs groups that do not depend on the records, but "
            'the experiment sets means.grouping = "class".'
        )
