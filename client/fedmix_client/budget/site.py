"""A site under a budget. All that it tells of its records is paid for through `Spending`.

Nothing here may fail, or take another path that the coordinator can see, because of a record.
"""

import hashlib
import hmac
import json
import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from fedmix_client.budget import naming
from fedmix_client.budget.account import Accounts, stand_in_path
from fedmix_client.budget.earlier import charges_for, settle_budget
from fedmix_client.budget.failures import try_any_text
from fedmix_client.budget.spending import Spending, SpentError, normal
from fedmix_client.means.noisy_centres import budgeted_centres
from fedmix_client.site import ledger
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.releases import marks_of
from fedmix_client.site.schema_check import check_fit
from fedmix_client.site.secret import site_secret
from fedmix_client.site.site import read_site
from fedmix_client.site.terms import LARGEST_HOLDOUT
from fedmix_common.accountant import sampling_of
from fedmix_common.audit import AuditLog, site_audit
from fedmix_common.data.class_sums import SumsFormat
from fedmix_common.data.description import SiteDescription
from fedmix_common.data.files import DataSource
from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.raw_dataset import Array, Named, Numbers
from fedmix_common.data.histograms import HistogramRequest, histogram_of, input_rows
from fedmix_common.data.names import absent, listed
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.addend import Addend
from fedmix_common.masking.noisy import noisy_addend
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import without_text
from fedmix_common.tasks import Score, task_of
from fedmix_common.tasks.noisy_scores import NoisyScores, scored_rounds
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_common.data.files.tables import Table

log = logging.getLogger("fedmix")
_FAR = 5.0  # standard deviations
# Other keys of `[data]` can change a record's hash, and so which part it is in.
_KEEP_THE_SPLIT = {
    "label",
    "task",
    "classes",
    "bounds",
    "categories",
    "text",
    "ignore",
    "image_size",
}


class BudgetSite:
    train: Subset
    test: Subset

    def __init__(
        self,
        data: DataSource,
        policy: SitePolicy,
        experiment: Experiment,
        settings: Mapping[str, Any] | None = None,
        *,
        dry: bool = False,
    ) -> None:
        """A `dry` site leaves the ledger as it is."""
        # Or data.label and data.missing could ask for a value, by making the site refuse its files.
        keys = experiment.data.model_copy(update={"unlabelled": "skip"})
        experiment = experiment.model_copy(update={"data": keys})
        self._experiment, self._dataset, path = read_site(data, experiment, settings)
        self._floor, self._secret = policy.min_group, site_secret()
        self._audit = AuditLog(None) if dry else site_audit()
        self._check_kind()
        marks = marks_of(self._dataset)
        with ledger.locked():
            earlier = [match.entry for match in ledger.matches(marks, path)]
        self.has_run_without = bool(earlier)
        accounts = Accounts(marks.records, path or stand_in_path(self._dataset), dry=dry)
        self._account = accounts.open()
        keys, inputs = self._experiment.data, self._dataset.inputs
        own_parts = self._dataset.is_test is not None and self._dataset.digest
        reading = keys.model_dump_json(exclude={"path", *_KEEP_THE_SPLIT})
        split = self._keyed("split", reading, inputs.variant, own_parts).hex()[:16]
        whole = keys.model_dump_json(exclude={"path"})
        self._holdout_mark = self._keyed("holdout", split, whole).hex()[:16]
        key = self._keyed("noise", self._dataset.digest, whole)
        budget = settle_budget(accounts, policy, experiment)
        self.spending = Spending(accounts, budget, split, key, charges_for(earlier), self._audit)
        self.spent_before = partial(self.spending.spent, accounts.read().model_copy(deep=True))
        is_held_out = self._is_held_out()
        self._rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        self._description = naming.describe(
            self._dataset, self._rows[0], keys, self._floor, self.spending
        )

    @property
    def records(self) -> int:
        """The noisy count that stands for the training records, in every sum and rate."""
        return self._description.records

    def describe(self) -> SiteDescription:
        return self._description

    def marks(self, salt: str) -> pb.Marks:
        records = self._keyed("mark", self._account).hex()[:16]
        return pb.Marks(records=[records], holdout=self._holdout_mark)

    def statistics(self, request: str) -> Addend:
        try:
            asked = HistogramRequest.model_validate_json(request)
        except ValidationError:
            raise RefusedError("The coordinator's request for statistics is malformed.") from None
        self._check_fit(asked.layout)
        pairs = zip(self._values(asked.layout), asked.edges, strict=True)
        exact = np.array([histogram_of(values, edges) for values, edges in pairs])
        reach = math.sqrt(len(exact))
        noisy = reach * self.spending.release("histograms", request, exact / reach)
        return noisy_addend(noisy, reach * self.spending.noise_of("histograms"), self.records)

    def prepare(self, schema: DataSchema, hardware: Hardware | None = None) -> None:
        self._check_fit(schema)
        if schema.backbone and schema.tuned and schema.columns:
            try_any_text(schema.backbone, hardware or Hardware())
        hardware = replace(hardware or Hardware(), blanks_failures=True)
        x, labels = encode(self._dataset.inputs, schema, hardware), self._dataset.known_labels
        if isinstance(labels, Named):
            y = labels.as_written.among(schema.classes)
            is_known = y >= 0
        else:
            y, is_known = labels.targets(schema), np.ones(len(x), bool)
        records = Records(torch.from_numpy(x), torch.from_numpy(y))
        self.train, self.test = (
            Subset(records, torch.from_numpy(rows[is_known[rows]])) for rows in self._rows
        )
        self._schema = schema
        self._warn_of_losses(schema, x)

    def centres_addend(self, records: int) -> Addend:
        schema, spending = self._schema, self.spending
        if not self._experiment.shares_centres:
            raise RefusedError(
                "The coordinator asks for class centres, but its experiment has none."
            )
        form = SumsFormat.of(self._experiment, schema, records)
        total = form.zeros()
        if self.records >= self._experiment.means.cutoff:
            centres = budgeted_centres(
                *(self.train, schema, self._floor, spending.noise_of("class centres")),
                lambda exact: spending.release("class centres", schema.model_dump_json(), exact),
            )
            centres.add_to(total, form, schema, schema, np.random.default_rng())
        return Addend(total, self.records if total["counts"].any() else 0)

    def charge_round(self, experiment: Experiment, number: int) -> float:
        """Returns the round's noise. `experiment` has the values that suit the data."""
        rate, steps = sampling_of(experiment.train, self.records)
        rounds, share = experiment.rounds, experiment.privacy.share
        left = min(rounds, max(1, rounds - number + 1))
        return self.spending.charge_round("training", rate, steps, rounds, left, share)

    def score_addend(
        self, experiment: Experiment, task: pb.Task, outputs: Tensor
    ) -> tuple[Addend, Score | None]:
        """Of a model's outputs for the held-out records. The score is made of the noisy sums."""
        form = NoisyScores.asked_for(task_of(self._schema), task.request)
        rounds, share = scored_rounds(experiment), experiment.privacy.share
        left = max(1, sum(number >= task.id.round for number in rounds))
        nothing = noisy_addend(np.zeros(form.shape), 0.0, 0), None
        try:
            noise = self.spending.charge_round("held-out", 1.0, 1, len(rounds), left, share)
        except SpentError as error:
            log.warning("This site sends no score. %s", error)
            return nothing
        exact, noise = form.sums(outputs, self.test.records.y[self.test.rows]), noise * form.reach
        noisy = exact + noise * normal(secrets.token_bytes(32), form.shape)
        score = form.score(noisy.round(), noise)
        if score is None or score.records < self._floor:
            return nothing
        return noisy_addend(noisy, noise, score.records), score

    def report(self) -> str:
        """What has been spent, for the owner and the audit log."""
        spent, budget = self.spending.spent(), self.spending.budget
        self._audit.record("spent", epsilon=spent, delta=budget.delta, budget=budget.epsilon)
        uncovered = (
            " It does not cover what left in runs without privacy.epsilon."
            if self.has_run_without
            else ""
        )
        return (
            f"This site has spent epsilon {math.ceil(100 * spent) / 100:g} of {budget.epsilon:g}, "
            f"at delta {budget.delta:g}, over all runs on these records.{uncovered}"
        )

    def _keyed(self, *purpose: object) -> bytes:
        return hmac.digest(self._secret, json.dumps(["budget", *purpose]).encode(), "sha256")

    def _check_kind(self) -> None:
        inputs = self._dataset.inputs
        if inputs.kind == "text":
            raise InputError(
                "A privacy budget cannot cover windows of text, which overlap. Put each text in a "
                "row of a table, or join without a budget."
            )
        if inputs.deep:
            raise InputError(
                "Under a privacy budget, a site does not tell how much of their range its 16-bit "
                "images use. Say how many bits they use, such as with --set data.bit_depth=12."
            )
        if not inputs.shape:
            cast("Table", inputs).words_count_as_empty = True

    def _is_held_out(self) -> Array:
        """A secret coin for each record, so that no record moves another."""
        if self._dataset.is_test is not None:
            return self._dataset.is_test
        coins = (
            hashlib.blake2s(record, key=self._secret, digest_size=8).digest()
            for record in self._dataset.inputs.hashes.tolist()
        )
        share = min(self._experiment.data.holdout, LARGEST_HOLDOUT)
        return np.asarray(np.frombuffer(b"".join(coins), "<u8") / 2.0**64 >= 1 - share)

    def _check_fit(self, schema: DataSchema) -> None:
        """A run lacks the columns and names that noise has hidden."""
        columns = [each.model_copy(update={"categories": ()}) for each in self._description.columns]
        own = self._description.model_copy(update={"classes": (), "columns": tuple(columns)})
        data = self._experiment.data.model_copy(update={"ignore": [each.name for each in columns]})
        check_fit(own, schema, data)

    def _values(self, layout: DataSchema) -> list[Array]:
        """For each histogram, a row of values for each training record."""
        train, values = self._rows[0], []
        if rows := input_rows(layout):
            plain = without_text(layout) if layout.columns else layout
            x = encode(self._dataset.inputs, plain, keep_missing=True)[train]
            size = math.prod(plain.input_shape)
            values = [x.reshape(len(x), size)] if rows == 1 and not layout.columns else []
            values = values or [
                x[:, index].reshape(len(x), size // x.shape[1])
                for index in (plain.numeric_inputs if layout.columns else range(rows))
            ]
        labels = self._dataset.known_labels
        return [*values, labels.values[train, None]] if isinstance(labels, Numbers) else values

    def _warn_of_losses(self, schema: DataSchema, x: Array) -> None:
        counts, columns = self._dataset.known_labels.counts(), self._description.columns
        if unnamed := absent(list(counts), schema.classes):
            log.warning(
                "%d records are left out: the run lacks their classes (%s). Under a budget a site "
                "names only its large classes. List all in data.classes to use them.",
                *(sum(counts[name] for name in unnamed), listed(unnamed)),
            )
        if unused := absent(
            [each.name for each in columns], [each.name for each in schema.columns]
        ):
            log.warning("The run does not use the columns %s.", listed(unused))
        if schema.backbone and not schema.tuned and (blank := np.isnan(x).any(1).sum()):
            log.warning("%s fails on %d records, which add nothing.", schema.backbone.name, blank)
        names = [name for name, _ in schema.features] or [f"input {n}" for n in range(x.shape[1])]
        if numeric := schema.numeric_inputs:
            sample = schema.standardise(torch.tensor(x[:: len(x) // 1000 + 1]))
            middles = sample.median(0).values.abs()
            if far := [names[n] for n in numeric if middles[n] > _FAR]:
                log.warning(
                    "Check that the sites use the same units: this site's values of %s lie far "
                    "from those of all sites. The coordinator is not told.",
                    listed(far),
                )
