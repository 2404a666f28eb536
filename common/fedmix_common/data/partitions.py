"""Ways to deal records to clients. Each is a function of the seed, and leaves no client empty."""

import heapq
import logging
from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator

from fedmix_common.errors import InputError
from fedmix_common.experiment.partition import Partition
from fedmix_common.seeds import derive_seed, random_for

log = logging.getLogger("fedmix")

_NOBODY = -1


def deal(labels: np.ndarray, partition: Partition, seed: int) -> list[np.ndarray]:
    """Each client's positions in `labels`, for every kind but `natural`."""
    if partition.clients > len(labels):
        raise InputError(
            f"{len(labels):,} training records are too few for {partition.clients:,} clients. "
            "Lower partition.clients."
        )
    holder = _KINDS[partition.kind](labels, partition, random_for(seed, "partition"))
    return [part for part in grouped(holder) if holder[part[0]] != _NOBODY]


def draw_owners(sizes: Mapping[str, int], partition: Partition, seed: int) -> list[str]:
    """The owners that become clients, by name. A larger draw contains every smaller one."""
    least, most = partition.min_records, partition.max_records or float("inf")
    eligible = [name for name, size in sizes.items() if least <= size <= most]
    if len(eligible) < partition.clients:
        present = sum(size > 0 for size in sizes.values())
        found = f"the data has {present:,} owners"
        advice = f"Set partition.clients to at most {len(eligible)}."
        if len(eligible) < present:
            found += f", of which {len(eligible):,} have an allowed number of records"
            advice = "Lower it, or widen partition.min_records and partition.max_records."
        raise InputError(f"partition.clients is {partition.clients:,}, but {found}. {advice}")
    eligible.sort(key=lambda name: derive_seed(seed, "owners", client=name))
    return sorted(eligible[: partition.clients])


def thinned(labels: np.ndarray, count: int, random: Generator) -> np.ndarray:
    """At most `count` random positions, which keep each class and its share."""
    turn = np.empty(len(labels))
    for members in grouped(labels):
        turn[members] = random.permutation(len(members)) / len(members)
    return np.sort(np.lexsort((random.random(len(labels)), turn))[:count])


def as_classes(y: np.ndarray) -> np.ndarray:
    """Class indices as they are, and for numbers the decile of each. Equal numbers share one."""
    if y.dtype.kind != "f" or not len(y):
        return y
    return np.searchsorted(np.quantile(y, np.arange(1, 10) / 10), y)


def grouped(keys: np.ndarray) -> list[np.ndarray]:
    """The ascending positions of each distinct key, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


# Each kind returns a client for every record.


def _iid(labels: np.ndarray, partition: Partition, random: Generator) -> np.ndarray:
    return random.permutation(len(labels)) % partition.clients


def _dirichlet(labels: np.ndarray, partition: Partition, random: Generator) -> np.ndarray:
    holder = np.empty(len(labels), np.int64)
    clients = np.arange(partition.clients)
    for members in grouped(labels):
        shares = random.dirichlet(np.full(partition.clients, partition.alpha))
        counts = random.multinomial(len(members), shares)
        holder[random.permutation(members)] = np.repeat(clients, counts)
    # Drawing again until nobody is empty would never end at a small alpha.
    order = random.permutation(len(labels))
    served, kept = np.unique(holder[order], return_index=True)
    empty = np.setdiff1d(clients, served)
    holder[np.delete(order, kept)[: len(empty)]] = empty
    return holder


def _classes(labels: np.ndarray, partition: Partition, random: Generator) -> np.ndarray:
    classes = grouped(labels)
    shards_left = _shard_counts([len(members) for members in classes], partition, random)
    takers: list[list[int]] = [[] for _ in classes]
    for client in random.permutation(partition.clients).tolist():
        # Taking the classes with the most shards left never leaves a later client short.
        ranking = np.lexsort((random.random(len(classes)), -shards_left))
        chosen = ranking[: partition.classes_per_client]
        shards_left[chosen] -= 1
        for index in chosen.tolist():
            takers[index].append(client)
    holder = np.full(len(labels), _NOBODY)
    for members, clients in zip(classes, takers, strict=True):
        if clients:
            holder[random.permutation(members)] = np.resize(clients, len(members))
    return holder


def _shard_counts(sizes: list[int], partition: Partition, random: Generator) -> np.ndarray:
    """Into how many shards to cut each class, so that all shards are as equal as they can be."""
    clients, each = partition.clients, partition.classes_per_client
    if each > len(sizes):
        raise InputError(
            f"partition.classes_per_client is {each}, but the data has {len(sizes)} classes."
        )
    if sum(min(size, clients) for size in sizes) < clients * each:
        raise InputError(
            f"The classes have too few records to give {clients:,} clients {each} classes each. "
            "Lower partition.clients or partition.classes_per_client."
        )
    if (partition.records_per_client or each) < each:
        raise InputError("partition.records_per_client is less than partition.classes_per_client.")
    if clients * each < len(sizes):
        log.warning(
            "%d clients of %d classes each hold only %d of the %d classes, so the model cannot "
            "learn the rest. Raise partition.clients or partition.classes_per_client.",
            *(clients, each, clients * each, len(sizes)),
        )
    counts = [0] * len(sizes)
    largest_shard_first = [(-np.inf, random.random(), index) for index in range(len(sizes))]
    heapq.heapify(largest_shard_first)
    for _ in range(clients * each):
        _, tie_break, index = heapq.heappop(largest_shard_first)
        counts[index] += 1
        if counts[index] < min(sizes[index], clients):
            heapq.heappush(largest_shard_first, (-sizes[index] / counts[index], tie_break, index))
    return np.array(counts)


_KINDS: dict[str, Callable[[np.ndarray, Partition, Generator], np.ndarray]] = {
    "iid": _iid,
    "classes": _classes,
    "dirichlet": _dirichlet,
}
