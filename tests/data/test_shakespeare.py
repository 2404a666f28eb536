import csv
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmix_common.data.windows import SYMBOLS, Script
from fedmix_common.errors import InputError
from support.public_sets import load, prose, windows, write_leaf

ROLES = {"LEAR": prose(2080, 0), "FOOL": " " + prose(1078, 1) + " ", "PAGE": prose(90, 2)}
HEADER = ["character_id", "x", "y"]
WINDOW_ROWS = [(role, *row) for role in ROLES for row in zip(*windows(ROLES[role]), strict=True)]


def write_csv(file, rows, encoding="utf-8", **dialect):
    with file.open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, **dialect).writerows(rows)
    return file


def spelled(tokens):
    return "".join(SYMBOLS[token] for token in tokens)


def passages(subset):
    """Each record's window and its next symbol."""
    records = subset.take(slice(None))
    return [spelled([*x, y]) for x, y in zip(records.x.tolist(), records.y.tolist(), strict=True)]


def between(role, first, end):
    return [ROLES[role][start : start + 81] for start in range(first, end)]


def load_roles(path, clients=3, **data):
    return load("shakespeare", path, data={"holdout": 0.1, **data}, kind="natural", clients=clients)


@pytest.fixture
def roles(tmp_path):
    return write_csv(tmp_path / "roles.csv", [("character_id", "text"), *ROLES.items()])


def test_each_role_is_split_in_order_with_leafs_gap(roles):
    benchmark = load_roles(roles)
    assert len(benchmark.schema.classes) == 80
    assert {name: passages(subset) for name, subset in benchmark.clients.items()} == {
        "FOOL": between("FOOL", 0, 900),
        "LEAR": between("LEAR", 0, 1800),
        "PAGE": between("PAGE", 0, 9),
    }
    assert passages(benchmark.test) == between("FOOL", 979, 1000) + between("LEAR", 1879, 2000)
    assert benchmark.test.records.x.stride() == (1, 1)


def test_the_validation_split_has_the_gap_too(roles):
    benchmark = load_roles(roles, validation=0.2)
    assert passages(benchmark.clients["LEAR"]) == between("LEAR", 0, 1440)
    assert passages(benchmark.test) == between("FOOL", 799, 900) + between("LEAR", 1519, 1800)


def test_every_layout_of_the_same_text_gives_the_same_benchmark(roles, tmp_path):
    shuffled = random.Random(0).sample(WINDOW_ROWS, len(WINDOW_ROWS))
    rows = [dict(zip(HEADER, row, strict=True)) for row in WINDOW_ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "0000.parquet")
    write_leaf(tmp_path / "all.json", {role: windows(text) for role, text in ROLES.items()})
    copies = [
        write_csv(tmp_path / "hub.csv", [HEADER, *WINDOW_ROWS], lineterminator="\n"),
        write_csv(tmp_path / "excel.csv", [HEADER, *WINDOW_ROWS, ("", "", ""), ()], "utf-8-sig"),
        write_csv(tmp_path / "shuffled.csv", [HEADER, *shuffled]),
        write_csv(tmp_path / "semicolons.csv", [HEADER, *WINDOW_ROWS, ["  "]], delimiter=";"),
        write_csv(
            tmp_path / "tabs.csv", [["Character_ID ", "X", "Y"], *WINDOW_ROWS], delimiter="\t"
        ),
        write_csv(tmp_path / "quoted.csv", [HEADER, *WINDOW_ROWS], quoting=csv.QUOTE_ALL),
        tmp_path / "0000.parquet",
        tmp_path / "all.json",
    ]
    assert {load_roles(copy).fingerprint for copy in copies} == {load_roles(roles).fingerprint}


def test_leafs_split_is_kept_but_its_shuffled_role_does_not_leak(tmp_path):
    fool = random.Random(0).sample(between("FOOL", 0, 1000), 800)
    for split, lear_part, fool_part in [
        ("train", between("LEAR", 0, 1500), fool[:600]),
        ("test", between("LEAR", 1579, 2000), fool[679:]),
    ]:
        parts = {"LEAR": lear_part, "FOOL": fool_part}
        users = {
            name: ([p[:80] for p in part], [p[80] for p in part]) for name, part in parts.items()
        }
        write_leaf(tmp_path / split / "all_data.json", users)
    benchmark = load_roles(tmp_path, clients=2)
    assert passages(benchmark.clients["LEAR"]) == between("LEAR", 0, 1500)
    assert passages(benchmark.test)[-421:] == between("LEAR", 1579, 2000)
    trained = [ROLES["FOOL"].index(passage) for passage in passages(benchmark.clients["FOOL"])]
    tested = [ROLES["FOOL"].index(passage) for passage in passages(benchmark.test)[:-421]]
    assert len(trained) == 600
    assert min(tested) >= max(trained) + 80


@given(st.lists(st.integers(0, 199), min_size=1, max_size=40), st.sampled_from([1, 7, 50, 280]))
def test_assembling_keeps_exactly_the_given_windows_even_in_a_refrain(picks, period):
    text = (prose(period, 0) * 280)[:280]
    script = Script("here")
    for start in picks:
        script.add_window(text[start : start + 80], text[start + 80])
    tokens, starts = script.assemble()
    assert starts.tolist() == sorted(set(starts.tolist()))
    found = sorted(spelled(tokens[start : start + 81]) for start in starts)
    assert found == sorted(text[start : start + 81] for start in picks)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, ("LEAR", "a" * 80, "")], "Role LEAR .* do not trim"),
        ([HEADER, ("LEAR", "é" * 80, "a")], "Role LEAR .* holds 'é'"),
        ([HEADER, ("", "a" * 80, "a")], "without a character_id"),
        ([HEADER, ("LEAR", "a" * 80)], "Cannot read"),
        ([("role", "text"), ("LEAR", "a" * 99)], "needs the columns"),
        ([("character_id", "text"), ("LEAR", "Howl")], "no role with more than 80"),
        ([("character_id", "text"), ("LEAR", "a" * 99)], "No record is left to evaluate on"),
        ([], "needs the columns"),
    ],
)
def test_unusable_text_is_refused_with_the_cause(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load_roles(write_csv(tmp_path / "text.csv", rows), clients=1)
