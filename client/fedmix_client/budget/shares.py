"""How a budget is split. Training gets what the releases before it leave."""

from typing import Literal

from fedmix_client.means.privacy import gaussian_sigma
from fedmix_common.accountant import Steps, noise_for, sampling_of
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import for_head

Release = Literal["record count", "names", "histograms", "class centres"]

# Of 1 / noise^2, which adds up over releases. Giving away a tenth adds 5% to the noise of the rest.
SHARES: dict[Release, float] = {
    "record count": 0.01,
    "names": 0.06,
    "histograms": 0.04,  # for each of up to three
    "class centres": 0.05,
}
NAMES_DELTA = 0.1  # the share of delta for the chance that a name of one record gets out


def release_noise(what: Release, epsilon: float, delta: float) -> float:
    return float(gaussian_sigma(epsilon, delta) / SHARES[what] ** 0.5)


def with_spares(rounds: int) -> int:
    """A round that is trained again after a crash is paid for again."""
    return rounds if rounds <= 2 else rounds + 1 + rounds // 25


def benchmark_noise(experiment: Experiment, records: int) -> float:
    """In training, for a client that is like a site whose classes and scales are known."""
    return _benchmark_charges(experiment, records)[-1].noise


def _benchmark_charges(experiment: Experiment, records: int) -> list[Steps]:
    privacy = experiment.privacy
    assert privacy.epsilon
    releases: list[Release] = ["record count"]
    releases += ["class centres"] if experiment.shares_centres else []
    before = [
        Steps(release_noise(what, privacy.epsilon, privacy.delta), 1.0, 1) for what in releases
    ]
    if experiment.model.is_tuned and not experiment.model.weights:
        before += _benchmark_charges(for_head(experiment), records)
    rate, steps = sampling_of(experiment.train, records)
    times = round(steps * with_spares(experiment.rounds) / privacy.share)
    noise = noise_for(privacy.epsilon, privacy.delta, rate, times, before)
    return [*before, Steps(noise, rate, steps * experiment.rounds)]
