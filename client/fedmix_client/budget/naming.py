"""A site's description under a budget: only what a noisy vote of its records supports.

Each record spreads a vote of L2 norm 1 over its class, its cells that hold words, and its image's
form. A name is told if its noisy total is so high that one record all but never gets it there.
This is the weighted Gaussian set union of Gopi and others (2020).
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING, cast

import numpy as np

from fedmix_client.budget.shares import NAMES_DELTA
from fedmix_client.budget.spending import Spending
from fedmix_common.data.agreement import declared_names
from fedmix_common.data.description import (
    MAX_CATEGORIES,
    MAX_NAME_LENGTH,
    ColumnDescription,
    SiteDescription,
)
from fedmix_common.data.files.pictures import LARGEST_KEPT_SIDE, Pictures, natural_shape
from fedmix_common.data.files.raw_dataset import Array, Named, RawDataset
from fedmix_common.data.names import by_key, distinct, key_of
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import TINY_SIDE, Data

if TYPE_CHECKING:
    from fedmix_common.data.files.tables import Table

Ballots = dict[tuple[str, str], Named]  # by question and column. The empty name is no vote
Totals = dict[tuple[str, str], dict[str, float]]
_CLASS, _FORM = ("class", ""), ("form", "")
_LARGE = LARGEST_KEPT_SIDE + 1


def describe(
    dataset: RawDataset, train: Array, data: Data, floor: int, spending: Spending
) -> SiteDescription:
    inputs = dataset.inputs
    count = spending.release("record count", "", np.array([len(train)]))
    records = max(floor, round(float(count[0])))
    table = None if inputs.shape else cast("Table", inputs)
    ballots, questions = _ballots(dataset, table, data)
    totals = _count(ballots, questions, train, floor, spending) if questions else {}
    shape, photos = inputs.shape, inputs.photos
    if isinstance(inputs, Pictures):
        shape, photos = _form(totals.get(_FORM, {}))
    classes = distinct(totals.get(_CLASS, ()), data.spellings)
    if data.classes and data.task != "regression":
        classes = declared_names(data.classes, "data.classes", data.spellings)
    keys = table.kinds(data) if table else ()
    try:
        return SiteDescription(
            kind=inputs.kind,
            shape=shape,
            pixels=inputs.pixels,
            photos=photos,
            records=records,
            classes=classes,
            columns=tuple(_column(table.names[key], totals, data) for key in keys if table),
            label=dataset.label_column if table else None,
            task=data.task,
        )
    except ValueError as error:
        raise InputError(f"{dataset.source} is past a limit: {error}") from None


def _ballots(dataset: RawDataset, table: "Table | None", data: Data) -> tuple[Ballots, int]:
    """And the most votes that any record could cast, whatever the records hold."""
    ballots: Ballots = {}
    if isinstance(dataset.labels, Named) and not data.classes:
        ballots[_CLASS] = dataset.labels.as_written
    if isinstance(dataset.inputs, Pictures):
        forms = dataset.inputs.forms
        kept = (form if max(form) < _LARGE else (form[0], _LARGE, _LARGE) for form in forms)
        ballots[_FORM] = Named.of(" ".join(map(str, form)) for form in kept)
    questions = len(ballots)
    for key, kind in table.kinds(data).items() if table else ():
        if table and not _declared_kind(key, data):
            questions += 2
            if kind in ("category", "text"):
                cells = ballots["category", key] = table.texts(key).as_written
                ballots["text", key] = _where(cells, _is_sentence)
    return ballots, questions


def _count(
    ballots: Ballots, questions: int, train: Array, floor: int, spending: Spending
) -> Totals:
    casts = {
        question: np.array([0 < len(name) <= MAX_NAME_LENGTH for name in own.names])[
            own.codes[train]
        ]
        for question, own in ballots.items()
    }
    weights = np.maximum(sum(casts.values(), np.zeros(len(train))), 1) ** -0.5
    votes: dict[tuple[tuple[str, str], str], float] = {}
    for question, own in ballots.items():
        sums = np.bincount(own.codes[train], weights * casts[question], len(own.names))
        votes |= {(question, own.names[index]): sums[index] for index in np.flatnonzero(sums)}
    votes = dict(sorted(votes.items()))
    noisy = spending.release("names", "", np.array([*votes.values()]))
    chance = NAMES_DELTA * spending.budget.delta / questions
    threshold = max(floor, 1 - spending.noise_of("names") * NormalDist().inv_cdf(chance))
    totals: Totals = {}
    for (question, name), total in zip(votes, noisy, strict=True):
        if total >= threshold:
            totals.setdefault(question, {})[name] = total
    return totals


def _column(name: str, totals: Totals, data: Data) -> ColumnDescription:
    """One that no vote speaks for is told as empty, which the run reads as numbers."""
    key = key_of(name)
    named, sentences = totals.get(("category", key), {}), totals.get(("text", key), {})
    is_text = sum(sentences.values()) > 2 * sum(named.values())
    kind = _declared_kind(key, data) or ("text" if is_text else "category" if named else "empty")
    categories = distinct(named, data.spellings)[:MAX_CATEGORIES] if kind == "category" else ()
    return ColumnDescription.model_validate({"name": name, "kind": kind, "categories": categories})


def _declared_kind(key: str, data: Data) -> str | None:
    if key in by_key(data.categories):
        return "category"
    return "text" if key in map(key_of, data.text or ()) else None


def _is_sentence(cell: str) -> bool:
    """Some scripts have no spaces, but long cells outside ASCII."""
    return len(cell.split()) >= 4 or (len(cell) >= 8 and not any(map(str.isascii, cell[:8])))


def _where(cells: Named, holds: Callable[[str], bool]) -> Named:
    return Named(("", "yes"), np.array([int(holds(name)) for name in cells.names])[cells.codes])


def _form(totals: dict[str, float]) -> tuple[tuple[int, ...], bool]:
    """Images of no common size count as photos in colour."""
    forms = [tuple(map(int, name.split())) for name in totals] or [(3, _LARGE, _LARGE)]
    sizes = sorted({(height, width) for _, height, width in forms})
    return natural_shape(max(forms)[0], sizes), max(map(max, sizes)) > TINY_SIDE
