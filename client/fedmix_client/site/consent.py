"""Whether a site sends its earlier release again, makes a new one, or refuses."""

import logging

from fedmix_client.site.ledger import Entry, Match, Opening
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.terms import (
    Budget,
    Terms,
    budget_for,
    check_grouping,
    check_hidden_means,
    grouping_for,
)
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.files.raw_dataset import RawDataset
from fedmix_common.data.names import absent, listed
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import RefusedError
from fedmix_common.experiment import Experiment

log = logging.getLogger("fedmix")


def stands(
    earlier: list[Match],
    dataset: RawDataset,
    terms: Terms,
    policy: SitePolicy,
    experiment: Experiment,
) -> bool:
    """Whether the newest of the `earlier` releases is sent again, rather than replaced."""
    entry = earlier[-1].entry
    changes = " and ".join(_changes(entry, dataset.digest, terms, experiment))
    obstacle = _obstacle(entry.terms, terms)
    if earlier[-1].overlap < 0.5:
        obstacle = "most of the records have changed"
    elif earlier[-1].relabelled > 0.1 and not obstacle:
        obstacle = "many records have other labels now"
    elif (classes := _new_classes(entry, dataset)) and not obstacle:
        obstacle = f"it has no class {listed(classes)}"
    elif earlier[-1].replaced > 0.1 and not obstacle:  # a table's row is known by its label too
        obstacle = "many records have other labels or values now"
    is_other_kind = _is_other_kind(entry, experiment)
    if is_other_kind and (experiment.shares_groups or experiment.means.rehearse) and not obstacle:
        obstacle = "it has means of another kind"
    is_spent = any(match.entry.consent_id == policy.consent_id for match in earlier)
    may_renew = (
        obstacle or changes or is_other_kind or _may_be_other_model(entry, dataset, experiment)
    )
    if may_renew and policy.allow_new_release and not is_spent:
        return False
    advice = "To consent to a new one, restart with --allow-new-release."
    if obstacle:
        raise RefusedError(
            f"This site's earlier release cannot serve this run: {obstacle}. "
            f"Differences between releases can expose records. {advice}"
        )
    if is_other_kind:
        log.warning(
            "This site adds no class centres: its earlier release had other means. %s", advice
        )
    elif changes:
        log.warning("This site sends its earlier release, although %s changed. %s", changes, advice)
    return True


def is_in_terms_of(layout: DataSchema, backbone: Backbone | None) -> bool:
    """Whether released means can serve a run on this backbone, or on none."""
    released, wanted = (each and each.identity for each in (layout.backbone, backbone))
    if released != wanted:
        log.warning(
            "This site sends no means: it has released some for another model, and each release "
            "tells more. To consent to a new one, restart with --allow-new-release."
        )
    return released == wanted


def _may_be_other_model(entry: Entry, dataset: RawDataset, experiment: Experiment) -> bool:
    """Which backbone the run has is not known yet, so the owner's consent covers any."""
    layouts, model = [*filter(None, [entry.layout]), *entry.centres.values()], experiment.model
    may_have_one = model.is_pretrained or (model.name == "auto" and dataset.inputs.photos)
    return any(may_have_one or layout.backbone for layout in layouts)


def is_mended(
    earlier: Match, dataset: RawDataset, terms: Terms, path: str | None, policy: SitePolicy
) -> bool:
    """Whether files that no run has accepted have changed. Only their description has left."""
    entry = earlier.entry
    if entry.has_joined or entry.grouping or entry.spent_on_names:
        return False
    if entry.described_by == policy.consent_id:  # only the owner can mend, by a restart
        return False
    told = entry.digest, entry.terms.label, entry.terms.columns, entry.terms.layout
    is_same_data = path == entry.path or earlier.overlap == 1
    return is_same_data and told != (dataset.digest, terms.label, terms.columns, terms.layout)


def check_opening(entry: Entry, wanted: Opening, policy: SitePolicy) -> bool:
    """Whether it takes the owner's consent. Raises if that is lacking."""
    earlier = [each for each in entry.openings if each.what == wanted.what]
    if policy.min_sites == 1:  # it accepts that its own part is seen
        return False
    if not earlier or any(each.members == wanted.members for each in earlier):
        return False
    if policy.allow_new_release and all(each.consent_id != policy.consent_id for each in earlier):
        return True
    old, new = set(earlier[-1].members), set(wanted.members)
    raise RefusedError(
        f"This site's {wanted.what} were summed with other sites before: {len(old - new)} of those "
        f"are gone, and {len(new - old)} are new. The difference of two sums can show one site's "
        "part. To consent to a sum with these sites, restart with --allow-new-release."
    )


def check_means(policy: SitePolicy, experiment: Experiment) -> list[str]:
    """Refuse means that the owner has not allowed. Returns the consents that the run rests on."""
    if not experiment.shares_means:
        return []
    budget = budget_for(policy, experiment)
    if experiment.means.rehearse:
        _check_rehearsal(policy, budget)
        return ["rehearsal"]
    check_grouping(experiment, budget)
    if experiment.method.layer:
        check_hidden_means(policy, budget)
        return ["hidden-state means"]
    return []


def _check_rehearsal(policy: SitePolicy, budget: Budget | None) -> None:
    if budget:
        raise RefusedError(
            f"The experiment sets means.rehearse, whose means have no noise, and this site has a "
            f"budget ({budget})."
        )
    if not policy.allow_rehearsal:
        raise RefusedError(
            "The experiment sets means.rehearse. The coordinator and all sites then learn how each "
            "class's records vary, and whoever holds a record can tell that it took part. "
            "`fedmix inspect` shows what this site would add. To consent, pass --allow-rehearsal."
        )


def _is_other_kind(entry: Entry, experiment: Experiment) -> bool:
    """Signed sums may follow noisy centres, since subtracting those leaves only noise."""
    if experiment.shares_centres:
        return entry.grouping is not None
    return experiment.shares_groups and bool(entry.centres)


def _new_classes(entry: Entry, dataset: RawDataset) -> list[str]:
    """Classes too large to have been kept back, as after renaming one."""
    if entry.terms.budget or entry.digest == dataset.digest:
        return []
    counts = dataset.known_labels.counts()
    large = [name for name in counts if counts[name] >= 3 * entry.terms.floor]
    return list(absent(large, entry.description.classes))


def _changes(entry: Entry, digest: str, terms: Terms, experiment: Experiment) -> list[str]:
    grouping = grouping_for(experiment, terms.floor)
    layout = entry.centres.get("signed") if experiment.means.rehearse else None
    layout = layout or entry.layout
    side = layout.input_shape[1] if layout and layout.holds_pixels else None
    differs = {
        "the records": entry.digest != digest,
        **{f"the {name}": value != getattr(entry.terms, name) for name, value in terms},
        "the grouping": experiment.shares_groups and entry.grouping not in (None, grouping),
        "the image size": side and experiment.data.image_size not in (None, side),
    }
    return [what for what, has_changed in differs.items() if has_changed]


def _obstacle(old: Terms, new: Terms) -> str | None:
    """Why a release on the old terms cannot stand in for one on the new."""
    if new.task != old.task:
        return f"the task was {old.task} and is now {new.task}"
    if new.label != old.label:
        return f"the label was {old.label!r} and is now {new.label!r}"
    if new.layout != old.layout:
        return f"its arrays were read as {old.layout}"
    for name, kind in new.columns.items():
        if name not in old.columns or len({kind, old.columns[name]} - {"empty"}) > 1:
            return f"column {name!r} was not part of it as a {kind}"
    if new.floor > old.floor:
        return f"its floor was {old.floor} records and is now {new.floor}"
    if new.budget and not (old.budget and old.budget.meets(new.budget)):
        return f"its budget was {old.budget or 'none'} and is now {new.budget}"
    return None
