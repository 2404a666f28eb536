"""The whole experiment, its dependent defaults and the rules that span tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PrivateAttr, model_validator
from pydantic.fields import FieldInfo

from fedmix_common.experiment.data import Data
from fedmix_common.experiment.indices import label_of
from fedmix_common.experiment.learning import (
    MEAN_METHODS,
    MIXING_METHODS,
    Means,
    Method,
    Model,
    Personal,
    Train,
)
from fedmix_common.experiment.partition import Partition
from fedmix_common.experiment.privacy import Privacy, defaults_under_a_budget
from fedmix_common.experiment.rounds import Aggregate, Sites, Stopping
from fedmix_common.experiment.section import Only, Section

OPTIONS = "method.options"
_TUNED = {
    "train.weight_decay": 0.001,
    "aggregate.optimiser": "nesterov",
    "aggregate.momentum": 0.8,
    "aggregate.moving_average": 0.95,
}
_TUNED_UNDER_A_BUDGET = {
    "aggregate.optimiser": "nesterov",
    "aggregate.momentum": 0.9,
    "aggregate.moving_average": 0.9,
}
# A model that suits the data brings values for these, once the data is known. See auto.py.
OPEN_KEYS = (
    *("train.epochs", "train.steps", "train.batch_size", "train.fit_batches"),
    *("train.lr", "train.weight_decay", "method.lam", "sites.compare"),
    *("means.fold", "means.rehearse_centres"),
    *("aggregate.momentum", "aggregate.moving_average"),
)
_OPEN_UNDER_A_BUDGET = ("train.lr", "method.lam", "privacy.clip")
_OWN_DATA = {"model.name": "auto", "stopping.holdout": 0.15}
_UNTIL_NO_BETTER = {"rounds": 300, "stopping.patience": 30}
_TUNING = {
    "rounds": 20,
    "method.name": "fedavg",
    "train.optimiser": "adamw",
    "train.batch_size": 16,
    "train.engine": "eager",
}
_TUNING_RATES = {"lora": 3e-4, "all": 1e-5}
_TUNING_STEPS = 5
_REHEARSAL_WEIGHT, _CENTRES_WEIGHT = 0.1, 0.04
_CENTRES_LAM = 0.01  # 0.05 cost half of what rehearsing the centres gains
_REHEARSAL_GROUPS = {"means.group_size": 10, "means.grouping": "class"}


@dataclass(frozen=True)
class Origin:
    """Which keys a preset gave, and not the user. It is no part of an experiment's value."""

    preset: str | None = field(default=None, compare=False)
    keys: frozenset[str] = field(default=frozenset(), compare=False)


class Experiment(Section):
    """Every value that decides a run's result. Tables may be given as dicts."""

    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the cohorts, the initial weights, by default the partition, and every other draw."""
    rounds: int = Field(50, ge=1, le=10_000_000)
    """Raise it to extend a finished run."""
    evaluate_every: int = Field(1, ge=1)
    """Rounds between evaluations. The last round is always evaluated."""
    clients_per_round: int = Field(10, ge=1)
    """The cohort's size: the paper's K. In a sites run the default is every site."""
    recipe: Literal["plain", "tuned"] = "tuned"
    """`plain` is the paper's training. `tuned` adds what helps on skewed clients."""
    data: Data = Data()
    partition: Partition = Partition()
    model: Model = Model()
    method: Method = Method()
    means: Means = Means()
    train: Train = Train()
    aggregate: Aggregate = Aggregate()
    personal: Personal = Personal()
    stopping: Stopping = Stopping()
    sites: Sites = Sites()
    privacy: Privacy = Privacy()
    _origin: Origin = PrivateAttr(Origin())

    @property
    def is_sites_run(self) -> bool:
        return self.data.source == "sites"

    @property
    def partition_seed(self) -> int:
        return self.seed if self.partition.seed is None else self.partition.seed

    @property
    def is_own_data(self) -> bool:
        return self.data.source in ("files", "sites")

    @property
    def has_budget(self) -> bool:
        return self.privacy.epsilon is not None

    @property
    def shares_means(self) -> bool:
        return not self.unmet_condition("means.source") and self.means.source == "pool"

    @property
    def shares_centres(self) -> bool:
        return self.shares_means and self.means.kind == "centres"

    @property
    def shares_groups(self) -> bool:
        """Whether the coordinator sees each client's own means."""
        return self.shares_means and self.means.kind == "groups"

    @property
    def needs_every_site(self) -> bool:
        return self.sites.quorum == self.partition.clients

    @property
    def updates_needed(self) -> int:
        """The fewest with which a round may close."""
        if self.method.name == "pooled":
            return 1
        quorum = self.sites.quorum if self.is_sites_run else self.clients_per_round
        return min(quorum, self.clients_per_round)

    def open_keys(self) -> list[str]:
        """Those that the model has yet to choose."""
        if not (self.model.follows_data or self.has_budget) or self.model.is_tuned:
            return []
        keys = _OPEN_UNDER_A_BUDGET if self.has_budget else OPEN_KEYS
        return [key for key in keys if not (self._was_set(key) or self.unmet_condition(key))]

    def is_evaluated(self, round_number: int) -> bool:
        return round_number % self.evaluate_every == 0 or round_number == self.rounds

    def value(self, key: str) -> Any:
        table, _, name = key.rpartition(".")
        return getattr(getattr(self, table) if table else self, name)

    def unmet_condition(self, key: str) -> Only | None:
        """Why `key` has no meaning in this experiment, if it has none."""
        for mark in conditions_on(key):
            is_met = mark.allows(self.value(mark.key))
            return self.unmet_condition(mark.key) if is_met else mark
        return None

    def resolved(self, *, whole: bool = False) -> dict[str, Any]:
        """Every key that applies and has a value, by its dotted name.

        A partition file is given by its name and hash, unless the result must be `whole` to load.
        """
        open_keys = self.open_keys()
        tables = self.model_dump(mode="json")
        values = {
            key: _look_up(tables, key)
            for key in KEYS
            if not (self.unmet_condition(key) or key in open_keys)
        }
        if self.partition.indices and not whole:
            values["partition.indices"] = label_of(self.partition.indices)
        return spread_options({key: value for key, value in values.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """The keys that were set, as opposed to defaulted."""
        tables = self.model_dump(mode="json")
        return spread_options({key: _look_up(tables, key) for key in KEYS if self._was_set(key)})

    def _was_set(self, key: str) -> bool:
        table, _, name = key.rpartition(".")
        return name in (getattr(self, table) if table else self).model_fields_set

    def _default(self, key: str, value: object) -> None:
        # Writing to __dict__ leaves the key unset, so it is derived anew under later overrides.
        if self._was_set(key):
            return
        table, _, name = key.rpartition(".")
        if table:
            self.__dict__[table] = getattr(self, table).model_copy()
        (getattr(self, table) if table else self).__dict__[name] = value

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        clients = self.partition.clients
        self._default("clients_per_round", clients if self.is_sites_run else min(10, clients))
        if self.is_sites_run:
            self._default("sites.quorum", clients)
        if self.partition.file or self.partition.indices:
            self._default("partition.kind", "file")
        elif self.data.group:
            self._default("partition.kind", "natural")
        elif self.data.task == "regression" and not self.is_sites_run:
            self._default("partition.kind", "iid")
        if self.is_own_data:
            for key, value in _OWN_DATA.items():
                self._default(key, value)
            if self.stopping.holdout and not (self._was_set("rounds") or self.has_budget):
                for key, value in _UNTIL_NO_BETTER.items():
                    self._default(key, value)
        if self.model.is_tuned:
            for key, value in _TUNING.items():
                self._default(key, value)
            if not self._was_set("train.epochs"):
                self._default("train.steps", _TUNING_STEPS)
            if self.method.name in MIXING_METHODS:
                self._default("method.layer", "features")
        if self.has_budget:
            for key, value in defaults_under_a_budget(self).items():
                self._default(key, value)
        if (self.is_own_data or self.has_budget) and not (
            self.unmet_condition("means.kind") or self.means.needs_groups(self)
        ):
            self._default("means.kind", "centres")
        if self.method.name == "fedprox":
            self._default("method.mu", 0.1)
        if self.method.is_custom and self.is_sites_run:
            self._default("means.source", "none")  # means leave a site only if they are asked for
        if self.train.optimiser == "adamw":
            self._default("train.lr", _TUNING_RATES.get(self.model.tune, 0.001))
        if self.recipe == "tuned" and not self.model.is_tuned:
            for key, value in (_TUNED_UNDER_A_BUDGET if self.has_budget else _TUNED).items():
                self._default(key, value)
            if self._rehearses_unasked():
                self._default("means.rehearse", _REHEARSAL_WEIGHT)
            if self.is_own_data and self.shares_centres and self.method.name in MEAN_METHODS:
                self._default("method.lam", _CENTRES_LAM)
            if self.means.can_rehearse_centres(self) and not (
                self.means.rehearse or self.has_budget
            ):
                self._default("means.rehearse_centres", _CENTRES_WEIGHT)
        if self.means.rehearse and self.shares_groups:
            for key, value in _REHEARSAL_GROUPS.items():
                self._default(key, value)
        if self.aggregate.optimiser in ("adam", "yogi"):
            self._default("aggregate.lr", 0.01)
            self._default("aggregate.momentum", 0.9)
        if problems := list(self.problems(self)):
            raise ValueError("; ".join(problems))
        return self

    def _rehearses_unasked(self) -> bool:
        """Rehearsal shows who took part, so users' data must opt in."""
        return (
            not (self.is_own_data or self.has_budget)
            and self.method.name in MEAN_METHODS
            and self.method.lam > 0
            and not any(self.means.obstacles_to_rehearsal(self))
        )

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        for key, about in KEYS.items():
            if (unmet := self.unmet_condition(key)) and self.value(key) != about.default:
                yield f"{key} applies only when {unmet}"
        for _, table in self:
            if isinstance(table, Section):
                yield from table.problems(self)


def spread_options(values: dict[str, Any]) -> dict[str, Any]:
    """Give each of a method's options a key of its own, so that it can be set or varied alone."""
    if not isinstance(options := values.get(OPTIONS), dict):
        return values
    spread = {f"{OPTIONS}.{name}": value for name, value in options.items()}
    return spread | {key: value for key, value in values.items() if key != OPTIONS}


def conditions_on(key: str) -> list[Only]:
    about = KEYS.get(OPTIONS if key.startswith(f"{OPTIONS}.") else key)
    return [mark for mark in about.metadata if isinstance(mark, Only)] if about else []


def _look_up(tables: dict[str, Any], key: str) -> Any:
    table, _, name = key.rpartition(".")
    return (tables[table] if table else tables)[name]


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, about in model.model_fields.items():
        if isinstance(about.default, Section):
            yield from _keys(type(about.default), f"{name}.")
        else:
            yield prefix + name, about


KEYS = dict(_keys(Experiment))
TABLES = {key.partition(".")[0] for key in KEYS if "." in key}
