"""Makes a site's one release, or finds the one that it made before."""

import hashlib
import hmac
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from fedmix_client.means.averaging import draw_groups
from fedmix_client.means.centres import Centres
from fedmix_client.means.privacy import private_means, private_names
from fedmix_client.site import ledger
from fedmix_client.site.consent import check_opening, is_in_terms_of, is_mended, stands
from fedmix_client.site.ledger import Entry, Level, Match, Opening
from fedmix_client.site.own_centres import new_centres
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.release import Release, check_size, exact_means
from fedmix_client.site.secret import site_secret
from fedmix_client.site.terms import (
    LARGEST_HOLDOUT,
    NAMES_DELTA,
    NAMES_EPSILON,
    Terms,
    budget_for,
    check_grouping,
    grouping_for,
)
from fedmix_common.audit import site_audit
from fedmix_common.data.agreement import declared_names
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.description import MAX_DESCRIPTION_BYTES, SiteDescription
from fedmix_common.data.files import describing
from fedmix_common.data.files.encoding import encode, split_rows
from fedmix_common.data.files.raw_dataset import Array, Numbers, RawDataset
from fedmix_common.data.names import key_of
from fedmix_common.data.quantiles import fits_model_to_data
from fedmix_common.data.records import Means, Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.experiment import Experiment
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import on_backbone, wanted_by
from fedmix_common.tasks import task_of
from fedmix_common.tensors.codec import join_groups
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_common.data.files.tables import Table


class Releases:
    entry: Entry
    rows: tuple[Array, Array]  # for training and for testing
    backbone: Backbone | None = None
    hardware: Hardware | None = None

    def __init__(
        self,
        dataset: RawDataset,
        path: str | None,
        policy: SitePolicy,
        experiment: Experiment,
        *,
        dry: bool,
    ) -> None:
        self._dataset, self._experiment, self._dry = dataset, experiment, dry
        self._secret, self._policy = site_secret(), policy
        self._decoded: dict[tuple[tuple[int, ...], bool], Array] = {}
        keyed = (
            hashlib.blake2s(record, key=self._secret, digest_size=8).digest()
            for record in dataset.inputs.hashes.tolist()
        )
        self._order = np.argsort(np.frombuffer(b"".join(keyed), "<u8"))
        self._marks = marks_of(dataset)
        terms = self._wanted_terms(policy)
        with ledger.locked():
            earlier = ledger.matches(self._marks, path)
            if earlier and is_mended(earlier[-1], dataset, terms, path, policy):
                # Statistics of two splits of the same records could be subtracted.
                terms = terms.model_copy(update={"holdout": earlier[-1].entry.terms.holdout})
                self._begin(terms, earlier, path, earlier[-1].entry)
            elif earlier and stands(earlier, dataset, terms, policy, experiment):
                self._keep(earlier[-1].entry)
            else:
                if earlier:
                    self.note_consent("a new release")
                self._begin(terms, earlier, path)
        self._first_entry = earlier[0].entry if earlier else self.entry

    def join(self) -> None:
        """From here on a run rests on the entry, so other files need the owner's consent."""
        with ledger.locked():
            self.entry = ledger.reread(self.entry)
            if self.entry.has_joined or self._dry:
                return
            if ledger.matches(self._marks, self.entry.path)[-1].entry.name != self.entry.name:
                raise RefusedError("Another process has since described these records otherwise.")
            self._save(self.entry.model_copy(update={"has_joined": True}))

    def check_members(self, what: str, identities: Collection[str]) -> None:
        """Values that do not change go into sums with the same sites only."""
        with ledger.locked():
            self.entry = ledger.reread(self.entry)
        check_opening(self.entry, self._opening(what, identities), self._policy)

    def note_members(self, what: str, identities: Collection[str]) -> None:
        """Call it before the sum can be opened."""
        wanted = self._opening(what, identities)
        with ledger.locked():
            self.entry = ledger.reread(self.entry)
            if check_opening(self.entry, wanted, self._policy):
                self.note_consent(f"a sum of {what} with other sites", members=wanted.members)
            openings = self.entry.openings
            if not any((each.what, each.members) == (what, wanted.members) for each in openings):
                self._save(self.entry.model_copy(update={"openings": (*openings, wanted)}))

    def note_consent(self, to: str, **details: object) -> None:
        if not self._dry:
            site_audit().record("consent", to=to, **details)

    def marks(self, salt: str) -> pb.Marks:
        """Hashes by which a coordinator knows these records, and this holdout, again."""

        def mark(key: bytes, content: bytes) -> str:
            return hmac.digest(key, content, "sha256")[:8].hex()

        entries = {self._first_entry.name, self.entry.name}
        records = [mark(self._secret, f"mark/{name}".encode()) for name in sorted(entries)]
        # This one is the same on any machine, so it could confirm a guess at the whole file.
        if not self.entry.terms.budget and len(self._dataset) >= self.entry.terms.floor:
            records.append(mark(salt.encode(), np.sort(self._marks.labelled).tobytes()))
        holdout = mark(self._secret, b"holdout/" + np.sort(self._held_out).tobytes())
        return pb.Marks(records=records, holdout=holdout, is_first_run=not self.entry.has_joined)

    def random(self, *purpose: object) -> np.random.Generator:
        """Draws that only the site can know, and that are the same each time it asks."""
        return self._random(self._dataset.digest, *purpose)

    def random_of_entry(self, *purpose: object) -> np.random.Generator:
        """As `random`, but the same for as long as the release stands."""
        return self._random(self.entry.name, *purpose)

    def stored(self, schema: DataSchema, *, keep_missing: bool = False) -> Array:
        if schema.columns or schema.backbone:
            return encode(self._dataset.inputs, schema, self.hardware, keep_missing=keep_missing)
        if (form := (schema.input_shape, schema.deep)) not in self._decoded:
            self._decoded = {form: encode(self._dataset.inputs, schema)}
        return self._decoded[form]

    def release(self) -> Release | None:
        """None if the release is in another model's terms."""
        with ledger.locked():
            self.entry = ledger.reread(self.entry)
            if layout := self.entry.layout:
                is_usable = is_in_terms_of(layout, self.backbone)
                return Release(layout, ledger.means_of(self.entry)) if is_usable else None
            entry = self._with_grouping()
            release = self._new_release(entry)
            tensors = {"x": release.means.x, "y": release.means.y}
            self._save(entry.model_copy(update={"layout": release.layout}), tensors)
            return release

    def centres(self, level: Level) -> tuple[DataSchema, Centres] | None:
        """With their layout. There are none beside an earlier release of the means of groups."""
        with ledger.locked():
            self.entry = entry = ledger.reread(self.entry)
            if not all(is_in_terms_of(each, self.backbone) for each in entry.centres.values()):
                return None
            if level in entry.centres:
                return entry.centres[level], ledger.centres_of(entry, level)
            if entry.grouping:
                return None
            layout = self._layout(entry)
            subset = self._named_records(layout)
            rng = self.random(level, entry.generation, entry.terms, layout)
            centres = new_centres(level, subset, layout, entry, rng)
            entry = entry.model_copy(update={"centres": entry.centres | {level: layout}})
            self._save(entry, join_groups({level: vars(centres)}))
            return layout, centres

    def fixed_groups(self) -> list[Tensor]:
        """Positions among the training rows."""
        with ledger.locked():
            self.entry = ledger.reread(self.entry)
            if self.entry.grouping is None:
                self._save(self._with_grouping())
        return self._groups(self.entry)

    def _random(self, *purpose: object) -> np.random.Generator:
        message = repr(purpose).encode()
        return np.random.default_rng(int.from_bytes(hmac.digest(self._secret, message, "sha256")))

    def _opening(self, what: str, identities: Collection[str]) -> Opening:
        members = tuple(sorted(identities))
        return Opening(what=what, members=members, consent_id=self._policy.consent_id)

    def _wanted_terms(self, policy: SitePolicy) -> Terms:
        dataset, data = self._dataset, self._experiment.data
        is_table = not dataset.inputs.shape
        return Terms(
            floor=policy.min_group,
            holdout=min(data.holdout, LARGEST_HOLDOUT),
            budget=budget_for(policy, self._experiment),
            layout=data.layout or "images",
            task=data.task,
            label=dataset.label_column and key_of(dataset.label_column),
            columns=describing.input_columns(cast("Table", dataset.inputs), data)
            if is_table
            else {},
        )

    def _begin(
        self, terms: Terms, earlier: list[Match], path: str | None, mended: Entry | None = None
    ) -> None:
        self.rows = self._split(terms)
        self._held_out = self._marks.records[self.rows[1]]
        generation = earlier[-1].entry.generation + 1 if earlier else 0
        entry = self._new_entry(terms, generation, path, (mended or self._policy).consent_id)
        self._save(entry.model_copy(update={"openings": mended.openings if mended else ()}))

    def _keep(self, entry: Entry) -> None:
        self.entry, dataset = entry, self._dataset
        self.rows = self._split(entry.terms)
        self._held_out = self._marks.records[self.rows[1]]
        is_drawn = dataset.is_test is None and dataset.inputs.kind != "text"
        if is_drawn and entry.digest != dataset.digest:
            # A new split would move records that were trained on to the other side.
            ranked = self._marks.records[self._order]
            self._held_out = ledger.held_out(entry, ranked)
            is_held = np.isin(ranked, self._held_out)
            self.rows = self._order[~is_held], self._order[is_held]

    def _split(self, terms: Terms) -> tuple[Array, Array]:
        # Not by class: under a budget, the split must not depend on what the records hold.
        everyone = np.zeros_like(self._order)
        train, test = split_rows(self._dataset, terms.holdout, self._order, everyone)
        if len(test) < terms.floor and self._dataset.is_test is None:
            return self._order, test[:0]
        return train, test

    def _new_entry(self, terms: Terms, generation: int, path: str | None, consent_id: str) -> Entry:
        data, train = self._experiment.data, self.rows[0]
        site = describing.outline(self._dataset, train, terms.floor, data)
        if terms.budget:
            site = self._within_budget(site, terms, generation)
        elif site.kind != "text":
            # Means leave out the classes that are not named, so a difference would show those.
            named = train[self._dataset.known_labels.among(site.classes)[train] >= 0]
            train = named if len(named) >= terms.floor else train
            target = describing.measure_label(self._dataset.known_labels, train, terms.floor)
            site = site.model_copy(update={"target": describing.rounded(target)})
            if not (site.pixels and wanted_by([site], self._experiment)):  # it has its own scales
                layout = describing.own_schema(site, data)
                x = self.stored(layout, keep_missing=True)
                scales = describing.measure(x, train, terms.floor)
                site = describing.with_scales(site, [describing.rounded(each) for each in scales])
                if fits_model_to_data(self._experiment):
                    site = describing.with_bins(site, layout, x, train, terms.floor)
        if len(site.model_dump_json().encode()) > MAX_DESCRIPTION_BYTES:
            raise InputError("The data has too many columns, classes or categories to describe.")
        return Entry(
            name=f"{self._dataset.digest[:24]}-{generation}",
            generation=generation,
            consent_id=consent_id,
            path=path,
            digest=self._dataset.digest,
            terms=terms,
            description=site,
            has_joined=False,
            described_by=self._policy.consent_id,
            spent_on_names=bool(terms.budget and not data.classes and site.task != "regression"),
        )

    def _within_budget(
        self, site: SiteDescription, terms: Terms, generation: int
    ) -> SiteDescription:
        """No scales and no categories. The classes are the declared ones, or picked with noise."""
        data, budget = self._experiment.data, terms.budget
        assert budget
        describing.own_schema(site, data, declared=True).limits()
        if data.classes and site.task != "regression":
            classes = declared_names(data.classes, "data.classes", data.spellings)
        else:
            counts = self._dataset.known_labels.counts()
            epsilon, delta = budget.epsilon * NAMES_EPSILON, budget.delta * NAMES_DELTA
            rng = self.random("names", generation, terms)
            classes = tuple(private_names(counts, terms.floor, epsilon, delta, rng))
        columns = tuple(column.model_copy(update={"categories": ()}) for column in site.columns)
        return site.model_copy(update={"classes": classes, "columns": columns})

    def _with_grouping(self) -> Entry:
        if self.entry.grouping:
            return self.entry
        if self.entry.centres:
            raise RefusedError("Another process has since released the centres of these records.")
        check_grouping(self._experiment, self.entry.terms.budget)
        grouping = grouping_for(self._experiment, self.entry.terms.floor)
        return self.entry.model_copy(update={"grouping": grouping})

    def _groups(self, entry: Entry) -> list[Tensor]:
        """Under a budget they must not depend on the records. Otherwise they hold named classes."""
        assert entry.grouping
        layout = describing.own_schema(entry.description, self._experiment.data)
        labels = torch.from_numpy(self._dataset.known_labels.targets(layout)[self.rows[0]])
        named = torch.arange(len(labels))
        if not (entry.terms.budget or layout.target):
            named = named[labels >= 0]
        rng = self.random("groups", entry.generation)
        size, by = entry.grouping.size, entry.grouping.by
        return [
            named[each] for each in draw_groups(labels[named], size, by, rng, entry.terms.floor)
        ]

    def _layout(self, entry: Entry) -> DataSchema:
        data, has_budget = self._experiment.data, bool(entry.terms.budget)
        own = describing.own_schema(entry.description, data, declared=has_budget)
        return on_backbone(own, self.backbone, tuned=False)

    def _named_records(self, layout: DataSchema) -> Subset:
        """The training records in stored units. A class that the site keeps to itself is -1."""
        x, y = self.stored(layout, keep_missing=True), self._dataset.known_labels.targets(layout)
        records = Records(torch.from_numpy(x), torch.from_numpy(y))
        return Subset(records, torch.from_numpy(self.rows[0]))

    def _new_release(self, entry: Entry) -> Release:
        groups, layout, floor = self._groups(entry), self._layout(entry), entry.terms.floor
        check_size(len(groups), layout)
        subset, train = self._named_records(layout), self.rows[0]
        y, named, wider = subset.records.y.numpy(), task_of(layout).outputs, layout
        if not (budget := entry.budget_for_means()):
            if layout.target:
                y[train] = describing.tamed(y, train, floor)
            return Release(layout, exact_means(subset, groups, layout, floor))
        if not layout.target:
            # Classes that the site keeps to itself become one extra class, which is not sent.
            y %= named + 1
            wider = layout.model_copy(update={"classes": (*layout.classes, "")})
        rng = self.random("noise", entry.generation, entry.terms, entry.grouping, layout)
        means = private_means(subset, groups, wider, *budget, rng)
        return Release(layout, Means(means.x, means.y[:, :named]))

    def _save(self, entry: Entry, tensors: Mapping[str, Tensor] | None = None) -> None:
        if not self._dry:
            ledger.write(entry, self._marks, self._held_out, tensors or {})
        self.entry = entry


def marks_of(dataset: RawDataset) -> ledger.Marks:
    records, labels = dataset.inputs.hashes.view("<i8")[::2], dataset.known_labels
    if isinstance(labels, Numbers):
        return ledger.Marks(records, records ^ labels.codes)
    names = (
        hashlib.blake2s(key_of(name).encode(), digest_size=8).digest() for name in labels.names
    )
    return ledger.Marks(records, records ^ np.frombuffer(b"".join(names), "<i8")[labels.codes])
