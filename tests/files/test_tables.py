import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedmix_common.data.files import read_for_benchmark, read_labelled
from fedmix_common.errors import InputError
from support.own_files import experiment, owners

CLEAN = """\
dose,city,label
1.5,Zürich,bénin
1234.25,Oslo,malin
,Oslo,bénin
-3,Zürich,malin
"""
EXPECTED = [[1.5, 0, 1], [1234.25, 1, 0], [(1.5 + 1234.25 - 3) / 3, 1, 0], [-3, 0, 1]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, name="table.csv", **data):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_for_benchmark(experiment(**data), path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("1234.25", '"1,234.25"').replace("-3", "\u22123"),
        CLEAN.replace("\n,Oslo", "\nNA,OSLO ").replace("Zürich,malin", "Zu\u0308rich,Malin."),
        CLEAN.replace("-3,", "dose,city,label\n-3,"),
        "Trial 7, second export\n\n" + CLEAN,
        "Trial 7,,\n,,\n" + CLEAN,
        "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
        CLEAN.replace("dose", "# of doses"),
        "# exported today, by the lab\n" + CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1234", "1.234"),
        SEMICOLONS.replace("1234", "1\u00a0234"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, text):
    files = read(tmp_path, text)
    assert files.schema.classes == ("bénin", "malin")
    assert files.schema.columns[1].categories == ("Oslo", "Zürich")
    np.testing.assert_allclose(files.records.x, EXPECTED, rtol=1e-6)
    assert files.records.y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,label\n"1,234",x\n7,y\n', r"row 2, column 'a': '1,234' may hold a decimal mark"),
        ("a;label\n7;x\n\n1.234;y\n", r"row 4, column 'a': '1.234' may hold a decimal mark"),
        ("a,label\n1,x\n2,y\n<5,y\n", r"row 4, column 'a': '<5' is not a plain number"),
        ("a,label\n10%,x\n20,y\n", r"row 2, column 'a': '10%' is not a plain number"),
        ("a,label\n1,x\ninf,y\n", r"row 3, column 'a': 'inf' is too large"),
        ("a,label\n1,x\n2,NA\n", r"row 3, column 'label': 'NA' is no label"),
        ("a,label\n1,x\n2,y\n3,Total\n", r"row 4, .* row of totals"),
        ("Title\na,label\n1,x\n2,y\n2,5,y\n", r"row 5: 3 cells under a header of 2"),
        ("a,A,label\n1,2,x\n", "two columns named 'A'"),
        ("5.1,3,setosa\n4.9,3,setosa\n7,2,other\n", "row 1: expected column names"),
        ("1,2,0\n3,4,1\n", "row 1: expected column names"),
        ("sex,survived\nm,0\nf,1\n", "which column is the label"),
        ("PatientID,a,label\n4,1,x\n9,2,y\n", r"'PatientID' looks like one"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("a,label\n", "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_row_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("delimiter", "other", "value"),
    [(";", "0,5", 1250), ("\t", "0,5", 1250), (";", "0.5", 1.25), ("\t", "5", 1.25)],
)
def test_other_columns_settle_what_a_separator_means(tmp_path, delimiter, other, value):
    files = read(tmp_path, f"a b label\n1.250 {other} x\n7 2 y\n".replace(" ", delimiter))
    assert files.records.x[:, 0].tolist() == [value, 7]


def test_columns_that_count_or_name_the_rows_are_refused_until_ignored(tmp_path):
    text = "n,note,a,label\n" + "".join(f"{n},note {n},{n % 4},{n % 2}\n" for n in range(50))
    with pytest.raises(InputError, match=r'data.ignore=\["n", "note"\]'):
        read(tmp_path, text)
    assert read(tmp_path, text, ignore=["n", "note"]).schema.input_shape == (1,)


def test_declared_names_set_the_order_and_make_numbers_categories(tmp_path):
    text = "zip,label\n7,x\n3.0,y\n"
    files = read(tmp_path, text, classes=["y", "x"], categories={"ZIP": [7, 5, 3]})
    assert files.records.x.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert files.records.y.tolist() == [1, 0]


def test_statistics_come_from_the_training_part_and_owners_from_the_group(tmp_path):
    (tmp_path / "train.csv").write_text("a,ward_id,kind\n1,east,x\n3,west,y\n")
    (tmp_path / "test.csv").write_text("KIND,A,Ward ID\ny,1000,east\n")
    files = read_for_benchmark(experiment(label="kind", group="ward_id"), tmp_path)
    assert (files.schema.mean, files.schema.std) == ((2.0,), (1.0,))
    assert (files.test.records.x.tolist(), files.test.records.y.tolist()) == ([[1000]], [1])
    assert owners(files) == ["east", "west"]


def test_a_test_set_is_read_by_name(tmp_path):
    schema = read(tmp_path, CLEAN).schema
    path = tmp_path / "other.parquet"
    columns = {"LABEL": ["Malin"], "id": [4], "City": ["Bern"], "Dose": [2.5]}
    pq.write_table(pa.table(columns), path)
    records = read_labelled(path, experiment(), schema).take(slice(None))
    assert (records.x.tolist(), records.y.tolist()) == ([[2.5, 0, 0]], [1])
    pq.write_table(pa.table(columns | {"LABEL": ["other"]}), path)
    with pytest.raises(InputError, match="classes that the run lacks: 'other'"):
        read_labelled(path, experiment(), schema)
