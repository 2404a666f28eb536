"""What a site's earlier runs mean for this one."""

import logging
from collections.abc import Sequence

from fedmix_client.budget.account import Accounts, Charge
from fedmix_client.means.privacy import gaussian_sigma
from fedmix_client.site.ledger import Entry
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.terms import LOOSEST_EPSILON, Budget
from fedmix_common.errors import RefusedError
from fedmix_common.experiment import Experiment

log = logging.getLogger("fedmix")


def settle_budget(accounts: Accounts, policy: SitePolicy, experiment: Experiment) -> Budget:
    """The stricter of the experiment's and the site's. Without --epsilon, that is its last."""
    assert experiment.privacy.epsilon
    asked = Budget(epsilon=experiment.privacy.epsilon, delta=experiment.privacy.delta)
    own = Budget(epsilon=policy.epsilon or LOOSEST_EPSILON, delta=policy.delta)
    with accounts.changing() as account:
        account.limit = own if policy.epsilon else own.within(account.limit or asked)
        return asked.within(account.limit)


def lift_budget(accounts: Accounts, policy: SitePolicy) -> bool:
    """For a run without one. Returns whether that took the owner's consent."""
    with accounts.changing() as account:
        limit, account.limit = account.limit, None
        if limit and not policy.allow_new_release:
            raise RefusedError(
                f"These records have been under a privacy budget ({limit}), and this run has none, "
                "so it would undo that guarantee. Pass --epsilon to keep a budget, or "
                "--allow-new-release to give it up."
            )
        return limit is not None


def charges_for(entries: Sequence[Entry]) -> dict[str, Charge]:
    """Means and names that left under `means.epsilon`, or under the --epsilon of release 0.1.0."""
    charges = {}
    for entry in entries:
        if (budget := entry.terms.budget) and (rest := entry.budget_for_means()):
            charges[entry.name] = Charge(
                what="means",
                noise=gaussian_sigma(*rest),
                times=int(bool(entry.layout or entry.centres)),
                epsilon=budget.epsilon - rest[0],
                delta=budget.delta - rest[1],
            )
    return charges
