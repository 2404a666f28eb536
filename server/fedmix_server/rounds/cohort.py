"""Who trains in a round."""

from collections.abc import Iterable

from fedmix_common.seeds import random_for


def choose_cohort(seed: int, round_number: int, roster: Iterable[str], size: int) -> list[str]:
    names = sorted(roster)
    order = random_for(seed, "cohort", round_number).permutation(len(names))
    return [names[index] for index in sorted(order[:size])]
