"""Works out a site's noise, and charges its account before anything noisy may leave."""

import hashlib
import hmac
import json
import logging
import math
import secrets
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fedmix_client.budget.account import Account, Accounts, Charge, Part
from fedmix_client.budget.shares import NAMES_DELTA, Release, release_noise, with_spares
from fedmix_client.site.terms import Budget
from fedmix_common.accountant import Steps, epsilon_of, noise_for
from fedmix_common.audit import AuditLog
from fedmix_common.data.files.raw_dataset import Array
from fedmix_common.errors import MembershipError

log = logging.getLogger("fedmix")
_MOST_EXTRA_NOISE = 2.5  # times that of a first run; with more, the rest would be spent in vain


class SpentError(MembershipError):
    """Its words are of charges, which tell nothing of records."""


class Spending:
    def __init__(
        self,
        accounts: Accounts,
        budget: Budget,
        split: str,
        key: bytes,
        inherited: Mapping[str, Charge],
        audit: AuditLog,
    ) -> None:
        """`key` is secret, and differs for other records or another way of reading them."""
        self.budget = budget
        self.asked: list[Release] = []
        self._accounts, self._split, self._key = accounts, split, key
        self._inherited, self._audit = inherited, audit
        self._id = secrets.token_hex(8)
        self._raised: dict[Part, float] = {}  # the noise, where that of a first run did not fit

    def noise_of(self, what: Release) -> float:
        return release_noise(what, self.budget.epsilon, self.budget.delta)

    def release(self, what: Release, request: str, exact: Array) -> Array:
        """Add noise to values that one training record moves by at most 1, in L2 norm.

        The same request for the same values gets the same noise, and so costs nothing again.
        """
        noise, exact = self.noise_of(what), np.asarray(exact, np.float64)
        self.asked.append(what)
        asked = json.dumps([what, request, noise, exact.shape]).encode()
        key = hmac.digest(self._key, asked + exact.tobytes(), "sha256")
        delta = NAMES_DELTA * self.budget.delta if what == "names" else 0.0
        charge = Charge(what=what, split=self._split, noise=noise, delta=delta)
        with self._accounts.changing() as account:
            if (name := hashlib.sha256(key).hexdigest()[:32]) not in account.charges:
                if not self._fits([*self._history(account, "training"), charge]):
                    raise self._spent(account, f"its {what}")
                account.charges[name] = charge
                self._note(charge)
        return exact + noise * normal(key, exact.shape)

    def charge_round(
        self,
        part: Part,
        rate: float,
        steps: int,
        rounds: int,
        left: int,
        share: float,
        *,
        is_whole: bool = False,
    ) -> float:
        """Pay for one of `rounds`, and return its noise. This one is among the `left`.

        The noise is that of a first run, unless what was spent leaves too little for it.
        If it `is_whole`, the payment is for all that are left.
        """
        what = "updates" if part == "training" else "scores"
        with self._accounts.changing() as account:
            history = self._history(account, part)
            unit = Charge(what=what, part=part, split=self._split, noise=1, rate=rate, times=steps)
            releases = [c for c in history if c.part == part and c.what not in (what, "means")]
            first = self._noise_for(releases, unit, round(with_spares(rounds) / share))
            noise = max(first, self._raised.get(part, 0.0))
            rest = unit.model_copy(update={"noise": noise, "times": steps * left})
            if noise == math.inf or not self._fits([*history, rest]):
                noise = self._noise_for(history, unit, with_spares(left) if left > 2 else left + 1)
                if noise > _MOST_EXTRA_NOISE * first or noise == math.inf:
                    raise self._spent(account, f"{left} more round{'s' * (left > 1)} of {what}")
                log.info(
                    "What was spent before gives the %s %.2f times the noise.", what, noise / first
                )
                self._raised[part] = noise
            paid = steps * left if is_whole else steps
            charge = unit.model_copy(update={"noise": noise, "times": paid})
            before = account.charges.get(name := f"{self._id}/{what}/{noise!r}/{rate!r}")
            times = paid + (before.times if before else 0)
            account.charges[name] = charge.model_copy(update={"times": times})
            self._note(charge)
        return noise

    def spent(self, account: Account | None = None) -> float:
        """The epsilon of all runs so far, at the budget's delta, for the record that cost most."""
        account = account or self._accounts.read()
        parts: tuple[Part, ...] = ("training", "held-out")
        return max(self._epsilon(self._history(account, part)) for part in parts)

    def _history(self, account: Account, part: Part) -> list[Charge]:
        """Under another split, a record of this part may have been in either."""
        charges = [*self._inherited.values(), *account.charges.values()]
        return [each for each in charges if each.part == part or each.split != self._split]

    def _fits(self, charges: list[Charge]) -> bool:
        return self._epsilon(charges) <= self.budget.epsilon

    def _epsilon(self, charges: list[Charge]) -> float:
        if (delta := self.budget.delta - sum(each.delta for each in charges)) <= 0:
            return math.inf
        return epsilon_of(_steps(charges), delta) + sum(each.epsilon for each in charges)

    def _noise_for(self, before: list[Charge], unit: Charge, rounds: int) -> float:
        epsilon = self.budget.epsilon - sum(each.epsilon for each in before)
        delta = self.budget.delta - sum(each.delta for each in before)
        if self._epsilon(before) >= 0.99 * self.budget.epsilon:
            return math.inf
        return noise_for(epsilon, delta, unit.rate, unit.times * rounds, _steps(before))

    def _note(self, charge: Charge) -> None:
        self._audit.record(
            "charged", what=charge.what, noise=charge.noise, rate=charge.rate, steps=charge.times
        )

    def _spent(self, account: Account, wanted: str) -> SpentError:
        spent = self.spent(account)
        so_far = f"epsilon {spent:.2f}" if spent < math.inf else "all of delta"
        return SpentError(
            f"This site's privacy budget ({self.budget}) has too little left for {wanted}: "
            f"{so_far} is spent, over all runs on these records. To spend more, its owner must "
            "pass a higher total as --epsilon, and privacy.epsilon must be as high."
        )


def normal(key: bytes, shape: tuple[int, ...]) -> Array:
    """Draws that cannot be told from chance without the key, which NumPy's own could be."""
    words = np.frombuffer(hashlib.shake_256(key).digest(8 * math.prod(shape)), "<u8")
    uniform = ((words >> 12).astype(np.float64) + 0.5) / 2**52
    return np.asarray(torch.special.ndtri(torch.from_numpy(uniform)).numpy().reshape(shape))


def _steps(charges: Iterable[Charge]) -> list[Steps]:
    return [Steps(each.noise, each.rate, each.times) for each in charges if each.times]
