"""All clients' means as one shuffled pool that names no owner."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedmix_common.data.records import Means


def make_pool(parts: Sequence[Means], seed: int, fold: int) -> Means:
    """Shuffle by a hash of each mean, which depends on neither its owner nor when it arrived.

    A seeded permutation would not do: sites know the seed, and could undo it.
    """
    x = torch.cat([part.x for part in parts])
    y = torch.cat([part.y for part in parts])
    keys = [
        hashlib.sha256(seed.to_bytes(8) + inputs.tobytes() + labels.tobytes()).digest()
        for inputs, labels in zip(x.numpy(), y.numpy(), strict=True)
    ]
    order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)
    if fold == 1 or not keys:
        return Means(x[order], y[order])
    groups = order.tensor_split(max(1, len(order) // fold))
    return Means(*(torch.stack([rows[group].mean(0) for group in groups]) for rows in (x, y)))


def label_prior(parts: Mapping[str, Means], records: Mapping[str, int], most: float) -> Tensor:
    """Each class's share of the records, as far as the label means tell."""
    # Noise, or a faulty site, can give labels that are no distribution.
    mixes = {name: part.y.double().mean(0).clamp_min(1e-9) for name, part in parts.items()}
    return _by_records({name: mix / mix.sum() for name, mix in mixes.items()}, records, most)


def overall_mean(parts: Mapping[str, Means], records: Mapping[str, int], most: float) -> Means:
    """One mean, of all the records behind the clients' means."""
    x = _by_records({name: part.x.double().mean(0) for name, part in parts.items()}, records, most)
    y = _by_records({name: part.y.double().mean(0) for name, part in parts.items()}, records, most)
    return Means(x[None], y[None])


def _by_records(values: Mapping[str, Tensor], records: Mapping[str, int], most: float) -> Tensor:
    weights = {name: min(records[name], most) for name in sorted(values)}
    total = torch.stack([weight * values[name] for name, weight in weights.items()]).sum(0)
    return (total / sum(weights.values())).float()
