"""How a decoded public set lies in the cache."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fedmix_common.data.cache import cached_arrays, open_array, open_tensor
from fedmix_common.data.corpus import Corpus, Decoded, Owners, positions_of
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema

TRAIN, TEST, UNUSED = 0, 1, 2


def cached_images(key: str, schema: DataSchema, read: Callable[[], Decoded]) -> Corpus:
    folder = cached_arrays(key, lambda folder: _save_images(folder, read()))
    return open_corpus(folder, schema, open_tensor(folder / "x.npy"))


def save_corpus(
    folder: Path, owner_names: list[str], positions: np.ndarray, **arrays: np.ndarray
) -> None:
    """Store `x`, and for each record its label `y`, its `side` and its `owner`."""
    np.save(folder / "positions.npy", positions)  # not hashed: copies differ in their order
    digest = hashlib.sha256(json.dumps(owner_names).encode())
    for name, array in sorted(arrays.items()):
        np.save(folder / f"{name}.npy", array)
        digest.update(np.ascontiguousarray(array).data)
    about = {"digest": digest.hexdigest(), "owners": owner_names}
    (folder / "about.json").write_text(json.dumps(about))


def open_corpus(folder: Path, schema: DataSchema, x: torch.Tensor) -> Corpus:
    about = json.loads((folder / "about.json").read_text())
    records = Records(x, open_tensor(folder / "y.npy"))
    side = open_array(folder / "side.npy")
    test = Subset(records, torch.from_numpy(np.flatnonzero(side == TEST)))
    return Corpus(
        schema,
        records,
        np.flatnonzero(side == TRAIN),
        test or None,
        about["digest"],
        open_array(folder / "positions.npy"),
        Owners(about["owners"], open_array(folder / "owner.npy")) if about["owners"] else None,
        open_array(folder / "moments.npy") if schema.kind == "image" else None,
    )


def _save_images(folder: Path, images: Decoded) -> None:
    names, owner = [], np.zeros(len(images.y), np.int32)
    if images.owners is not None:
        names = sorted(set(images.owners))
        index = {name: position for position, name in enumerate(names)}
        owner = np.array([index[name] for name in images.owners], np.int32)
    # Copies of a set list their records in different orders. Ordering by content gives them all
    # the same split, so machines with different copies can share a run.
    hashes = np.array([hashlib.sha256(image.tobytes()).digest() for image in images.x])
    order = np.lexsort((images.y, hashes, owner, images.is_test))
    x = images.x[order]
    positions = positions_of(~images.is_test) if images.positions is None else images.positions
    save_corpus(
        folder,
        names,
        positions[order],
        x=x,
        y=images.y[order].astype(np.int64),
        side=np.where(images.is_test[order], TEST, TRAIN).astype(np.int8),
        owner=owner[order],
        moments=_moments(x),
    )


def _moments(x: np.ndarray) -> np.ndarray:
    values = x.reshape(*x.shape[:2], -1)
    squares = np.einsum("rcv,rcv->rc", values, values, dtype=np.int64)
    return np.stack([values.sum(axis=2, dtype=np.int64), squares], axis=2)
