"""The rules that a site's owner sets, and that no coordinator can loosen."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from fedmix_common.errors import InputError
from fedmix_common.masking import MIN_RECORDS, MIN_SITES


@dataclass(frozen=True)
class SitePolicy:
    min_group: int = 10
    """The floor: no mean, statistic, name or score rests on fewer records."""
    epsilon: float | None = None
    """The budget for all that the site lets out of these records, over all runs. The stricter of
    this and the experiment's `privacy.epsilon` applies."""
    delta: float = 1e-5
    allow_hidden_means: bool = False
    allow_new_release: bool = False
    """Consent to one new release, however often the worker that holds this policy reconnects."""
    min_sites: int = MIN_SITES
    """The fewest sites in a sum. Of two, each can subtract itself. With 1, the coordinator may see
    this site's own values."""
    peers: Path | str | None = None
    """A file of the lines that `fedmix identity` prints. The site sums with no others."""
    allow_rehearsal: bool = False
    """Consent to the signed sums that `means.rehearse` needs."""
    min_records: int | None = None
    """The fewest records in a sum of updates, not counting the largest other site's. By default
    500, or none if `min_sites` is below 3, which accepts more already."""
    consent_id: str = field(
        default_factory=secrets.token_hex, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.min_group < 1:
            raise InputError(f"--min-group must be at least 1, not {self.min_group}.")
        if self.min_sites < 1:
            raise InputError(f"--min-sites must be at least 1, not {self.min_sites}.")
        if self.min_records is not None and self.min_records < 0:
            raise InputError(f"--min-records must be at least 0, not {self.min_records}.")
        if self.epsilon is not None and not 0.05 <= self.epsilon <= 100:
            raise InputError(f"--epsilon must be from 0.05 to 100, not {self.epsilon}.")
        if not 1e-10 <= self.delta <= 0.01:
            raise InputError(f"--delta must be from 1e-10 to 0.01, not {self.delta}.")

    @property
    def fewest_records(self) -> int:
        if self.min_records is not None:
            return self.min_records
        return MIN_RECORDS if self.min_sites >= MIN_SITES else 0

    def refuse_without_data(self) -> None:
        """Only a site applies a policy, and its owner must not believe otherwise."""
        if self != SitePolicy():
            raise InputError("The privacy options are a site's. Give its records with --data.")
