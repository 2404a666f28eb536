"""Tables that need a key: each refusal names it, and with it the file is read right."""

import gzip
import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedmix_common import limits
from fedmix_common.data.files import read_labelled
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.errors import InputError
from support.own_files import advice, experiment, labels, owners, read


@pytest.fixture
def table(tmp_path):
    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write


def test_typed_numbers_keep_their_value_whatever_other_columns_hold(tmp_path):
    columns = {"dose": [1.125, 2.375], "answers": ["1,2", "3"], "label": ["a", "b"]}
    pq.write_table(pa.table(columns | {"tags": [[1], []]}), tmp_path / "t.parquet")
    files = read(tmp_path / "t.parquet", ignore=["answers", "tags"])
    assert files.records.x.tolist() == [[1.125], [2.375]]
    assert advice(tmp_path / "t.parquet", "lists in 'tags'") == {"ignore": ["tags"]}


@pytest.mark.parametrize(("answers", "is_same"), [("1,2", False), ("one", True)])
def test_only_records_that_were_once_misread_get_other_hashes(tmp_path, table, answers, is_same):
    pq.write_table(pa.table({"a": [1.125], "b": [answers], "label": ["x"]}), tmp_path / "t.parquet")
    request = Request.of(experiment(ignore=["b"]).data)
    hashes = read_dataset(tmp_path / "t.parquet", request).inputs.hashes.tobytes()
    plain = hashlib.sha256(f"1.125\x1f{answers}\x1fx".encode()).digest()[:16]
    assert (hashes == plain) == is_same


def test_a_column_that_is_no_input_cannot_change_the_decimal_mark(table):
    path = table('dose,answers,label\n1.125,"1,2",a\n2.375,3,b\n')
    keys = advice(path, "'1.125' may hold a decimal mark", ignore=["answers"])
    assert read(path, ignore=["answers"], **keys).records.x.tolist() == [[1.125], [2.375]]
    comma = read(path, ignore=["answers"], decimal=",")
    assert comma.records.x.tolist() == [[1125], [2375]]
    assert comma.digest != read(path, ignore=["answers"], **keys).digest


CODES = ["250", "250.0", "250.00", "038", "38"]


@pytest.mark.parametrize("header", ["a,label,b", "a,code,label", "a,owner,label"])
def test_equal_numbers_that_are_spelled_differently_never_merge_unasked(table, header):
    path = table(header + "\n" + "".join(f"1,{code},{n % 2}\n" for n, code in enumerate(CODES)))
    keys = {"group": "owner"} if "owner" in header else {}
    keys |= {"categories": {"code": CODES}} if "code" in header else {}
    assert advice(path, "'038', '38', '250', '250.0'", **keys) == {"spellings": "different"}
    files = read(path, spellings="different", **keys)
    if "code" in header:
        np.testing.assert_array_equal(files.records.x[:, 1:], np.eye(5))
    else:
        assert (owners(files) if keys else labels(files)) == CODES


def test_signs_and_zeros_are_one_class_on_request(table):
    path = table("a,label\n1,+1\n2,-1\n3,1\n4,-1.0\n5,1.50\n6,1.5\n")
    files = read(path, **advice(path, r"'\+1', '1'"))
    assert labels(files) == ["1", "-1", "1", "-1", "1.5", "1.5"]


def test_files_may_each_spell_a_whole_number_their_way_but_not_its_sign(table, tmp_path):
    table("a,label\n1,0\n2,1\n", "one.csv")
    table("a,label\n1,0.0\n2,1.0\n", "two.csv")
    assert labels(read(tmp_path)) == ["0", "1", "0", "1"]
    table("a,label\n1,0\n2,+1\n", "two.csv")
    with pytest.raises(InputError, match=r"data\.spellings"):
        read(tmp_path)


def test_names_that_differ_in_case_merge_with_a_warning_or_stay_apart(table, caplog):
    path = table("genotype,label\nAA,x\nAa,y\naa,x\n")
    assert read(path).schema.input_shape == (1,)
    assert "'AA', 'Aa', 'aa'" in caplog.text
    np.testing.assert_array_equal(read(path, spellings="different").records.x, np.eye(3))


def test_na_is_a_class_or_a_category_if_it_is_listed(table):
    path = table("a,label\n1,EU\nNA,NA\n3,AS\n")
    files = read(path, **advice(path, "row 3, column 'label': 'NA'"))
    assert (labels(files), files.records.x.tolist()) == (["EU", "NA", "AS"], [[1], [2], [3]])
    assert len(read_labelled(path, experiment(), files.schema)) == 3
    path = table("region,label\nEU,x\nNA,y\n,x\n")
    files = read(path, categories={"region": ["EU", "NA"]})
    assert files.records.x.tolist() == [[1, 0], [0, 1], [0, 0]]


def test_rows_with_no_label_are_named_and_can_be_skipped(table):
    path = table("a,label\n1,x\n2,\n3,y\n")
    files = read(path, **advice(path, "row 3, column 'label'"))
    assert (files.records.x.tolist(), labels(files)) == ([[1], [3]], ["x", "y"])


@pytest.mark.parametrize(
    "date",
    ["2024-01-0{}", "0{}.02.2024", "1/{}/24", "{} Jan 2024", "Mar {}, 2024", "2024-01-01 0{}:30"],
)
@pytest.mark.parametrize("days", [2, 9])
def test_dates_are_no_inputs_however_few(table, date, days):
    rows = "".join(f"{date.format(n % days + 1)};{n % 3};{n % 2}\n" for n in range(30))
    assert advice(table("visit;a;label\n" + rows), "dates are not") == {"ignore": ["visit"]}


@pytest.mark.parametrize("title", ["", "six rows,2\n"])
@pytest.mark.parametrize(
    "rows", ["low,small,keep\nmid,big,drop\nlow,big,keep\nmid,small,drop\n", "1,?,0\n2,?,1\n" * 2]
)
def test_a_file_with_no_header_keeps_its_first_row(table, title, rows):
    path = table(title + rows, "table.data")
    files = read(path, **advice(path, r"data\.columns"))
    assert files.records.y.tolist() in ([1, 0, 1, 0], [0, 1, 0, 1])


def test_declared_columns_yield_to_a_header_that_names_them(table):
    files = read(table("label,b,a\nx,1,2\ny,3,4\n"), columns=["a", "b", "label"])
    assert [column.name for column in files.schema.columns] == ["b", "a"]
    with pytest.raises(InputError, match=r"has 2 columns, but data\.columns names 3"):
        read(table("1,x\n2,y\n"), columns=["a", "b", "label"])
    assert len(read(table("milk,tea,label\nmilk,,x\n,tea,y\n"), columns=[]).records) == 2


def test_a_second_header_is_named_even_once_the_file_is_cached(table, caplog):
    path = table("smokes,label\nResponse,Response\n" + "No,No\nYes,Yes\n" * 15)
    read(path)
    caplog.clear()
    caplog.set_level("INFO", "fedmix")
    read(path)
    assert "'Response' in row 2" in caplog.text and "is column 'label'" in caplog.text
    with pytest.raises(InputError, match="row 2: 'kg', 'cm' looks like a second header"):
        read(table("mass,height,label\nkg,cm,\n70,180,x\n60,170,y\n"))


@pytest.mark.parametrize("values", ["ab", "01"])
def test_a_coordinate_is_not_taken_for_the_label(table, values):
    path = table(f"x,y,z,activity\n0,1,2,{values[0]}\n3,4,5,{values[1]}\n")
    assert advice(path, "'activity', 'y'") == {"label": "activity"}
    assert read(table("x,y\n1,a\n2,b\n")).schema.label == "y"


def test_percentages_and_prices_are_numbers(table):
    path = table('rate,price,label\n12.5%,$130.00,a\n-50 %,"-$3,950.50",b\n')
    assert read(path).records.x.tolist() == [[0.125, 130], [-0.5, -3950.5]]
    assert read(table("price;label\n1.200,50 €;a\n3 €;b\n")).records.x.tolist() == [[1200.5], [3]]
    with pytest.raises(InputError, match="row 2, column 'price'"):
        read(table("price,label\n$5,a\n€5,b\n"))


def test_a_gzipped_table(tmp_path):
    packed = gzip.compress(b"a,label\n" + b"1,x\n2,y\n" * 150)
    (tmp_path / "t.csv.gz").write_bytes(packed)
    assert read(tmp_path, holdout=0.5).records.x.sum() == 225
    (tmp_path / "t.csv.gz").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="Cannot unpack"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(table, encoding):
    path = table("größe\tlabel\n1\tKöln\n2\tMálaga\n", "table.txt", encoding)
    with pytest.raises(InputError, match=f"data.encoding={encoding}"):
        read(path)
    assert labels(read(path, encoding=encoding)) == ["Köln", "Málaga"]
    with pytest.raises(InputError, match="name of an encoding"):
        experiment(encoding="base64")


def test_a_competitions_folder_points_to_its_labelled_file(table, tmp_path):
    train = table("Id,a,label\n1,1,x\n2,2,y\n", "train.csv")
    table("Id,a\n3,1\n", "test.csv")
    table("Id,label\n3,x\n", "sample_submission.csv")
    assert advice(tmp_path, r"test\.csv lacks 'label'") == {"path": str(train), "ignore": ["Id"]}


def test_files_beside_a_plain_test_file_are_trained_on(table, tmp_path):
    for number, name in enumerate(["north", "south", "test"]):
        table(f"a,label\n{number},x\n{number},y\n", f"{name}.csv")
    assert read(tmp_path).test.records.x.tolist() == [[2], [2]]


def test_a_long_name_is_shown_with_its_limit(table):
    path = table(f"{'q' * 201},a,label\nyes,1,x\nno,2,y\n")
    assert read(path, **advice(path, "'qqq.*limit is 200")).schema.input_shape == (1,)


@pytest.mark.parametrize("header", ["Patient ID,it's seen,age,level,note,ill\n", ""])
def test_one_message_has_every_setting_that_a_table_needs(table, header):
    rows = [
        f"{n},2024-01-0{n % 3 + 1},{n % 7 or 'unknown'},{n % 5 or '<1'},note {n},{n % 2}\n"
        for n in range(1, 41)
    ]
    path = table(header + "".join(rows))
    files = read(path, **advice(path, "To go on"))
    assert (files.schema.input_shape, files.schema.classes) == ((1,), ("0", "1"))
    assert files.records.x[:6, 0].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_measurement_in_whole_numbers_is_no_label(table):
    with pytest.raises(InputError, match="measurement"):
        read(table("a,target\n" + "".join(f"{n % 3},{n // 2}\n" for n in range(100))))


def test_tables_past_a_limit_are_refused_before_they_are_parsed(table, monkeypatch):
    with pytest.raises(InputError, match="line past the limit"):
        read(table("a,label\n" + "1,x\n" * 300 + "9" * 2 * limits.LINE_CHARACTERS))
    with pytest.raises(InputError, match="12,000 columns; the limit is 10,000"):
        read(table(",".join(f"c{n}" for n in range(12_000)) + "\n" + "1," * 11_999 + "1\n"))
    monkeypatch.setattr(limits, "TABLE_BYTES", 100)
    with pytest.raises(InputError, match="GiB of text"):
        read(table("a,label\n" + "1,x\n" * 300))
