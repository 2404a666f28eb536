"""One owner's private data in a run: what it trains on, and all that it tells of its records."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from fedmix_client.budget.account import Accounts, stand_in_path
from fedmix_client.budget.earlier import lift_budget
from fedmix_client.means.centres import Centres
from fedmix_client.means.sharing import with_noise
from fedmix_client.site.consent import check_means
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.release import Release
from fedmix_client.site.releases import Releases, marks_of
from fedmix_client.site.schema_check import check_fit
from fedmix_client.site.statistics import answer, check_late_units
from fedmix_client.site.terms import (
    Terms,
    check_hidden_means,
)
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.class_sums import SumsFormat
from fedmix_common.data.description import SiteDescription
from fedmix_common.data.files import DataSource
from fedmix_common.data.files.raw_dataset import Array, RawDataset, Request
from fedmix_common.data.files.reading import with_reading_keys
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.data.holdout import MAX_VALIDATION, apart_from, validation_share
from fedmix_common.data.moments import own_scales
from fedmix_common.data.names import absent, listed
from fedmix_common.data.records import Means, Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.statistics_request import StatisticsRequest
from fedmix_common.data.windows import WINDOW
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.addend import Addend
from fedmix_common.pretrained.features import Hardware
from fedmix_common.tasks import task_of
from fedmix_common.wire import fedmix_pb2 as pb

log = logging.getLogger("fedmix")


def read_site(
    data: DataSource, experiment: Experiment, settings: Mapping[str, Any] | None
) -> tuple[Experiment, RawDataset, str | None]:
    """The experiment with the owner's reading keys, the records, and their path."""
    if settings is not None:  # which of a workbook's sheets is read is not a coordinator's say
        keys = with_reading_keys(experiment.data.model_copy(update={"sheet": None}), settings)
        experiment = experiment.model_copy(update={"data": keys})
    path = str(Path(data).expanduser().resolve()) if isinstance(data, Path | str) else None
    return experiment, read_dataset(data, Request.of(experiment.data)), path


class Site:
    """The experiment and the schema come from the coordinator, and are not trusted.

    The text of an InputError may quote the site's files, so it is for the owner's eyes only.
    """

    train: Subset
    validation: Subset  # empty, like `test`, if it would hold fewer records than the floor
    test: Subset
    grouped: Subset  # the training and validation records, which means cover

    def __init__(
        self,
        data: DataSource,
        policy: SitePolicy,
        experiment: Experiment,
        settings: Mapping[str, Any] | None = None,
        *,
        dry: bool = False,
    ) -> None:
        """`settings` are the owner's reading keys. A `dry` site leaves the ledger as it is."""
        if policy.epsilon or experiment.has_budget:
            raise RefusedError("Under a privacy budget, a site must be a BudgetSite.")
        consents = check_means(policy, experiment)
        experiment, dataset, path = read_site(data, experiment, settings)
        self._policy, self._experiment, self._dataset = policy, experiment, dataset
        accounts = Accounts(marks_of(dataset).records, path or stand_in_path(dataset), dry=dry)
        if lift_budget(accounts, policy):
            consents.append("a run without a budget")
        self._releases = Releases(dataset, path, policy, experiment, dry=dry)
        for consent in consents:
            self._releases.note_consent(consent)

    @property
    def terms(self) -> Terms:
        """What the release was made under, which an earlier run may have fixed."""
        return self._releases.entry.terms

    def describe(self) -> SiteDescription:
        """Only its `public` part is sent as it is."""
        photos = self._dataset.inputs.photos  # a ledger from 0.1.0 does not say
        return self._releases.entry.description.model_copy(update={"photos": photos})

    def use(self, backbone: Backbone | None, hardware: Hardware | None = None) -> None:
        """Make the means of this backbone's features."""
        self._releases.backbone, self._releases.hardware = backbone, hardware or Hardware()

    def marks(self, salt: str) -> pb.Marks:
        return self._releases.marks(salt)

    def statistics(self, request: str) -> Addend:
        """What the site adds to a sum of statistics. With none, it is no member."""
        try:
            asked = StatisticsRequest.model_validate_json(request)
        except ValidationError:
            raise RefusedError("The coordinator's request for statistics is malformed.") from None
        site, releases = self.describe(), self._releases
        check_fit(site, asked.layout, self._experiment.data)
        arrays = answer(asked, site, self._experiment, releases.random)
        return Addend(
            {name: torch.from_numpy(array).long() for name, array in arrays.items()},
            site.records if any(own_scales(site, asked.layout)) else 0,
            lambda members: releases.check_members("statistics", [m.identity for m in members]),
            lambda members: releases.note_members("statistics", [m.identity for m in members]),
        )

    def compare_units(self, schema: DataSchema) -> None:
        check_fit(self.describe(), schema, self._experiment.data)
        check_late_units(self.describe(), schema, self._experiment)

    def prepare(self, schema: DataSchema, hardware: Hardware | None = None) -> None:
        check_fit(self.describe(), schema, self._experiment.data)
        self.use(schema.backbone, hardware)
        self._check_classes(schema)
        labels, (train, test) = self._dataset.known_labels, self._releases.rows
        y = labels.among(schema.classes)
        if np.count_nonzero(y[train] >= 0) < min(self.terms.floor, len(train)):
            raise InputError(
                f"Too few of this site's records have one of the run's classes, which are "
                f"{listed(schema.classes)}. It has {listed(labels.names)}."
            )
        # The sizes are sent. If they followed the schema, a coordinator could guess at unnamed
        # classes and count them. So other records stand in, and only named classes are scored.
        train, validation = self._validation_split(train, schema)
        train, test = np.resize(train[y[train] >= 0], len(train)), self._scored(test)
        y = self._targets(schema)
        records = Records(torch.from_numpy(self._releases.stored(schema)), torch.from_numpy(y))
        self.train = Subset(records, torch.from_numpy(train))
        self.validation = Subset(records, torch.from_numpy(validation))
        self.test = Subset(records, torch.from_numpy(test))
        self.grouped = Subset(records, torch.from_numpy(self._releases.rows[0]))
        self._schema = schema
        self._releases.join()

    def centres(self) -> tuple[DataSchema, Centres] | None:
        """The class centres in the site's own layout, if the experiment asks for them."""
        if not self._experiment.shares_centres or self._is_below_cutoff():
            return None
        return self._releases.centres("signed" if self._experiment.means.rehearse else "noisy")

    def centres_addend(self, records: int) -> Addend:
        """`records` are those of all sites, as the coordinator tells."""
        releases, schema = self._releases, self._schema
        form = SumsFormat.of(self._experiment, schema, records)
        total, what = form.zeros(), "signed sums" if form.rows else "class centres"
        if own := self.centres():
            layout, centres = own
            centres.add_to(total, form, layout, schema, releases.random_of_entry("rows"))
        return Addend(
            total,
            self.describe().records if total["counts"].any() else 0,
            lambda members: releases.check_members(what, [each.identity for each in members]),
            lambda members: releases.note_members(what, [each.identity for each in members]),
        )

    def release(self) -> Release | None:
        """The means of groups in the site's own terms, if the experiment asks for them."""
        experiment = self._experiment
        if not experiment.shares_groups or experiment.method.layer or self._is_below_cutoff():
            return None
        return self._releases.release()

    def release_means(self) -> Means:
        schema, release = self._schema, self.release()
        if release is None or not len(release.means):
            tokens = (len(schema.classes),) if schema.kind == "text" else ()
            x = torch.zeros(0, *schema.input_shape, *tokens)
            return Means(x, torch.zeros(0, task_of(schema).outputs))
        rng = self._releases.random("extra noise")
        return with_noise(release.expressed(schema), self._experiment.means.noise, rng)

    def hidden_groups(self) -> list[Tensor]:
        """Positions in `grouped`: the groups of the release, less the records of unnamed classes.

        The coordinator could add and drop such a class, and so one record, by changing the schema.
        Validation records stay in, or it could do the same by changing their share.
        """
        check_hidden_means(self._policy, self.terms.budget)
        if self._is_below_cutoff():
            return []
        named = torch.from_numpy(self._is_named())[self.grouped.rows]
        groups = (group[named[group]] for group in self._releases.fixed_groups())
        return [group for group in groups if len(group) >= self.terms.floor]

    def _targets(self, schema: DataSchema) -> Array:
        """A mistyped number must not make training diverge. Test labels stay as they are."""
        y, train = self._dataset.known_labels.targets(schema), self._releases.rows[0]
        if schema.target and schema.clip and (far := np.count_nonzero(abs(y[train]) > schema.clip)):
            log.warning(
                "%d labels lie over %g standard deviations from the mean, and are trained on as if "
                "they lay there. Check them.",
                *(far, schema.clip),
            )
            y[train] = y[train].clip(-schema.clip, schema.clip)
        return y

    def _scored(self, test: Array) -> Array:
        """The held-out rows that the site reports on. Its owner is told of the others."""
        labels, floor, is_named = self._dataset.known_labels, self.terms.floor, self._is_named()
        scored, hidden = test[is_named[test]], test[~is_named[test]]
        if len(hidden):
            counts = labels.take(hidden).counts()
            log.warning(
                "This site's score leaves out held-out records of classes that are too small to "
                "name to the coordinator: %s. `fedmix evaluate` scores any file here in full.",
                ", ".join(
                    f"{count} of {listed([name])}" for name, count in counts.items() if count
                ),
            )
        if len(scored) < floor:
            log.warning(
                "This site is not scored: it cannot hold out the %d records that its floor needs. "
                "The run's scores say nothing about it.",
                floor,
            )
            return scored[:0]
        return scored

    def _validation_split(self, train: Array, schema: DataSchema) -> tuple[Array, Array]:
        """Any two validation sets differ by a multiple of the floor, so none shows one record."""
        share = validation_share(self._experiment.stopping.holdout, schema, schema.records or 1)
        floor, wanted = self.terms.floor, share * len(train)
        named = train[self._is_named()[train]]
        most = min(MAX_VALIDATION, len(named) // 2)
        count = floor * min(round(wanted / floor), most // floor) if wanted >= floor else 0
        if count and self.describe().kind == "text":
            # Windows overlap, so they come from the end, and their neighbours are not trained on.
            validation = np.sort(named)[-count:]
            rest = apart_from(train, validation, WINDOW)
            return (rest, validation) if len(rest) >= count else (train, train[:0])
        validation = named[len(named) - count :]
        return train[~np.isin(train, validation)], validation

    def _is_below_cutoff(self) -> bool:
        return self.describe().records < self._experiment.means.cutoff

    def _is_named(self) -> Array:
        return self._dataset.known_labels.among(self.describe().classes) >= 0

    def _check_classes(self, schema: DataSchema) -> None:
        """The schema may lack a class that the site kept to itself, but no other."""
        counts = self._dataset.known_labels.counts()
        required = set(self.describe().classes)
        if self._experiment.data.classes:
            required |= {name for name in counts if counts[name] >= self.terms.floor}
        if unknown := absent(sorted(required), schema.classes):
            raise InputError(
                f"This site has classes that the run lacks: {listed(unknown)}. The run has "
                f"{listed(schema.classes)}. Rename them, or start a run with them in data.classes."
            )
        if unnamed := absent(list(counts), schema.classes):
            log.warning(
                "%d records are left out: their classes (%s) are too small to name to the "
                "coordinator, and the run lacks them. List them in data.classes to use them.",
                sum(counts[name] for name in unnamed),
                listed(unnamed),
            )
