"""A user's own files go through the same validation split and partitions as the public sets."""

import pytest

from fedmix_common.data.windows import SYMBOLS
from fedmix_common.errors import InputError
from support.public_sets import contents, load, prose, windows, write_leaf

LONG = "a clinic with a name that goes on " * 3
CLINICS = ["north", LONG + "1", LONG + "2"]
TABLE = {"label": "outcome", "group": "clinic"}


@pytest.fixture
def table(tmp_path):
    rows = [f"{CLINICS[row % 3]},{row % 3 + row / 1000},{row % 2}\n" for row in range(150)]
    (tmp_path / "visits.csv").write_text("clinic,dose,outcome\n" + "".join(rows))
    return tmp_path / "visits.csv"


def test_each_owner_is_a_client_with_a_short_id(table):
    benchmark = load("files", table, data=TABLE, kind="natural", clients=3)
    assert "north" in benchmark.clients
    assert max(map(len, benchmark.clients)) == 64
    doses = [subset.take(slice(None)).x.floor().unique() for subset in benchmark.clients.values()]
    assert sorted(dose.tolist() for dose in doses) == [[0], [1], [2]]


def test_validation_comes_from_the_training_records(table):
    plain = load("files", table, data=TABLE, kind="natural", clients=3)
    tuning = load("files", table, data=TABLE | {"validation": 0.25}, kind="natural", clients=3)
    everything = contents(plain.validation, *plain.clients.values())
    assert contents(tuning.test, tuning.validation, *tuning.clients.values()) == everything
    assert len(tuning.test) == 30


def test_a_client_count_other_than_the_owners_is_reported(table, caplog):
    load("files", table, data=TABLE, kind="natural", clients=2)
    assert "keeps 2 of the data's 3 owners" in caplog.text
    with pytest.raises(InputError, match=r"partition\.clients to at most 3"):
        load("files", table, data=TABLE, kind="natural", clients=20)


def test_validation_text_keeps_the_gap(tmp_path):
    text = prose(1080, 0)
    write_leaf(tmp_path / "text.json", {"author": windows(text)})
    benchmark = load("files", tmp_path, data={"validation": 0.25}, kind="natural", clients=1)

    def starts(subset):
        return [text.index("".join(SYMBOLS[token] for token in x)) for x, _ in contents(subset)]

    assert min(starts(benchmark.test)) == max(starts(benchmark.validation)) + 80
