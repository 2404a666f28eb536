"""Which sums a site will join."""

from collections.abc import Mapping

from fedmix_client.site.policy import SitePolicy
from fedmix_common.errors import MembershipError
from fedmix_common.experiment import Experiment
from fedmix_common.masking.roster import fewest_holders, records_hiding
from fedmix_common.methods.base import Method, overrides
from fedmix_common.wire import fedmix_pb2 as pb

_ALONE = "--min-sites 1, which accepts that the coordinator sees this site's own values"


def check_federation(policy: SitePolicy, experiment: Experiment, method: Method) -> None:
    """Refuse at the start what would be refused later."""
    if need := _single_values(experiment, method):
        refuse_unmasked(policy, need)
    if (fewest := experiment.updates_needed) < policy.min_sites:
        keys = ("partition.clients", "clients_per_round", "sites.quorum")
        small = [key for key in keys if experiment.value(key) < policy.min_sites]
        raise MembershipError(
            f"This run may sum as few as {_sites(fewest)} ({small[0]}), and this site joins no sum "
            f"of fewer than {policy.min_sites}. Either raise {small[0]}, or start every site with "
            f"{_consent_to(fewest)}."
        )


def check_members(policy: SitePolicy, kind: "pb.Task.Kind", records: Mapping[str, int]) -> None:
    """Of one sum, this site included."""
    count = sum(own > 0 for own in records.values())
    if len(records) < policy.min_sites or count < fewest_holders(kind, policy.min_sites):
        raise MembershipError(
            f"The coordinator would sum only {_sites(count)}, and this site joins no sum of fewer "
            f"than {policy.min_sites}. To join it, pass {_consent_to(count)}."
        )


def check_records(policy: SitePolicy, site: str, records: Mapping[str, int]) -> None:
    """For a sum of updates."""
    if (count := records_hiding(site, records)) < policy.fewest_records:
        raise MembershipError(
            "This federation is too small to hide a record. Less the largest other site's, which "
            f"can subtract itself, a sum of updates rests on {count:,} records at most, and this "
            f"site needs {policy.fewest_records:,}. From so few, another site or the coordinator "
            "can rebuild many. Add sites or records, or accept that with --min-records 0."
        )


def refuse_unmasked(policy: SitePolicy, need: str) -> None:
    if policy.min_sites > 1:
        raise MembershipError(
            f"This run needs {need}, without masks. Either change the experiment, or start every "
            f"site with {_ALONE}."
        )


def _single_values(experiment: Experiment, method: Method) -> str | None:
    """What the experiment needs that a sum cannot give, and for which key."""
    keys = experiment.aggregate
    needs_updates = {
        "aggregate.rule": keys.rule != "mean",
        "aggregate.clip": keys.clip,
        "aggregate.compress": keys.compress,
        "aggregate.scaffold": keys.scaffold,
        "the method's aggregate": overrides(method, "aggregate"),
    }
    if key := next((key for key, is_set in needs_updates.items() if is_set), None):
        return f"each site's own update, for {key}"
    if experiment.shares_groups:
        key = "method.layer" if experiment.method.layer else 'means.kind = "groups"'
        return f"each site's own means, for {key}"
    return None


def _consent_to(sites: int) -> str:
    if sites == 1:
        return _ALONE
    if sites == 2:
        return (
            "--min-sites 2, which accepts that the other site can work out this site's updates and "
            "statistics, and from them perhaps its records"
        )
    return (
        f"--min-sites {sites}, which accepts that the other {sites - 1} together can work out this "
        "site's updates and statistics"
    )


def _sites(count: int) -> str:
    return f"{count} site" if count == 1 else f"{count} sites"
