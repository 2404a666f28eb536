"""Labels that are numbers: every reader, one machine, and a site."""

import json
import math

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from fedmix.inspection import inspect_benchmark, inspect_site
from fedmix_client.means.privacy import gaussian_sigma
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.files import read_labelled, read_unlabelled
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.errors import InputError, RefusedError
from support.own_data import on_one_machine, prepared, sites_experiment, write_columns
from support.statistics import summed_schema

REGRESSION = {"data.task": "regression"}
PRICE = {**REGRESSION, "data.label": "price"}
AREAS = np.random.default_rng(0).uniform(20, 200, 400).round(2)
PRICES = (AREAS * 3 + 0.25).round(2)
X, Y = AREAS[:30, None], PRICES[:30]


def houses(path, prices=PRICES, areas=AREAS):
    return write_columns(path, area=areas[: len(prices)], price=prices)


def read(source, settings):
    return read_dataset(source, Request.of(sites_experiment(settings).data))


def own_units(y, schema):
    return y.numpy() * schema.target[1] + schema.target[0]


def pictures():
    return [Image.new("L", (8, 8), shade) for shade in range(len(Y))]


def as_csv(folder):
    return write_columns(folder / "a.csv", area=X[:, 0], target=Y)


def as_european_csv(folder):
    lines = [f"{x};{y} €".replace(".", ",") for x, y in zip(X[:, 0], Y, strict=True)]
    (folder / "a.csv").write_text("\n".join(["area;target", *lines]), "utf-8")
    return folder / "a.csv"


def as_workbook(folder):
    book = openpyxl.Workbook()
    for row in [("area", "target"), *zip(X[:, 0], Y, strict=True)]:
        book.active.append(row)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def as_parquet(folder):
    pq.write_table(pa.table({"area": X[:, 0], "target": Y}), folder / "a.parquet")
    return folder / "a.parquet"


def as_npz(folder):
    np.savez(folder / "a.npz", x=X, y=Y[:, None])
    return folder / "a.npz"


def as_leaf(folder):
    user = {"x": X.tolist(), "y": Y.tolist()}
    (folder / "a.json").write_text(json.dumps({"user_data": {"ann": user}}))
    return folder / "a.json"


def as_tensors(folder):
    return TensorDataset(torch.tensor(X), torch.tensor(Y))


def as_image_dataset(folder):
    return list(zip(pictures(), Y, strict=True))


def as_images_with_a_table(folder):
    names = [f"batch{n // 15}/{n:02}.png" for n in range(len(Y))]
    for name, picture in zip(names, pictures(), strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        picture.save(folder / name)
    write_columns(folder / "labels.csv", file=names[::-1], target=Y[::-1])
    return folder


@pytest.mark.parametrize(
    "write",
    [
        *(as_csv, as_european_csv, as_workbook, as_parquet, as_npz, as_leaf),
        *(as_tensors, as_image_dataset, as_images_with_a_table),
    ],
)
def test_every_reader_gives_the_numbers_and_suggests_regression(tmp_path, write):
    (tmp_path / "data").mkdir()
    source = write(tmp_path / "data")
    site, schema = prepared(source, REGRESSION)
    y = site.train.records.y
    assert (schema.classes, y.dtype, site.centres()[1].y.shape) == ((), torch.float32, (1,))
    np.testing.assert_allclose(own_units(y, schema), Y, 1e-5)
    with pytest.raises(InputError, match=r"--set data\.task=regression|which column is the label"):
        read(source, {})


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ([1.5, "", 2], r"(?s)row 3.*no label.*unlabelled=skip"),
        ([1.5, 2, "-"], r"row 4.*no label"),
        ([1.5, 2, "ask", 3], r"row 4, column 'price': 'ask' is not a plain number"),
        ([1.5, "inf", 3], r"row 3.*too large"),
        (["low", "high", "low"], r"row 2.*check data\.label and data\.task"),
        ([4, 4.0, 4], "is 4 in every row"),
        (range(100, 130), "looks like an identifier"),
    ],
)
def test_a_label_that_is_no_measurement_is_refused(tmp_path, prices, message):
    with pytest.raises(InputError, match=message):
        read(houses(tmp_path / "a.csv", prices), PRICE)


def test_rows_without_a_number_can_be_skipped(tmp_path):
    settings = PRICE | {"data.unlabelled": "skip", "data.missing": ["ask"]}
    dataset = read(houses(tmp_path / "a.csv", [1.5, "-", "ask", 3]), settings)
    assert dataset.labels.values.tolist() == [1.5, 3]


@pytest.mark.parametrize(("y", "message"), [([1, np.nan], "label 1 is nan"), ([*"ab"], "numbers")])
def test_arrays_need_a_number_for_each_record(tmp_path, y, message):
    np.savez(tmp_path / "a.npz", x=X[:2], y=y)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz", REGRESSION)


def test_folders_of_images_are_not_taken_for_numbers(tmp_path):
    (tmp_path / "data").mkdir()
    (as_images_with_a_table(tmp_path / "data") / "labels.csv").unlink()
    with pytest.raises(InputError, match="a number for each image"):
        read(tmp_path / "data", REGRESSION)


def test_a_label_without_a_telling_name_is_asked_for(tmp_path):
    path = write_columns(tmp_path / "a.csv", area=AREAS, price=PRICES, town=["a", "b"] * 200)
    with pytest.raises(InputError, match=r"which column is the label\? It may be 'area', 'price'"):
        read(path, REGRESSION)


@pytest.mark.parametrize("kind", ["classes", "dirichlet"])
def test_uneven_partitions_go_by_deciles(tmp_path, kind):
    uneven = {"partition.classes_per_client": 1} if kind == "classes" else {"partition.alpha": 0.01}
    settings = {**PRICE, "partition.kind": kind, "partition.clients": 10, **uneven}
    benchmark = on_one_machine(houses(tmp_path / "a.csv"), settings)[1]
    spreads = [each.take(slice(None)).y.std(correction=0) for each in benchmark.clients.values()]
    assert np.median(spreads) < 0.3 and len(benchmark.test) == 80


def test_one_machine_scales_by_its_training_labels_and_reads_later_files_alike(tmp_path):
    settings = PRICE | {"stopping.holdout": 0, "data.validation": 0.25, "means.kind": "groups"}
    experiment, benchmark = on_one_machine(houses(tmp_path / "a.csv"), settings)
    schema, y = benchmark.schema, benchmark.test.records.y
    assert len(benchmark.test) == 80
    assert (y.mean(), y.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    later = read_labelled(houses(tmp_path / "b.csv", [7, 7]), experiment, schema)
    np.testing.assert_allclose(own_units(later.records.y, schema), 7, 1e-4)
    unlabelled = write_columns(tmp_path / "c.csv", area=[50, 60])
    assert read_unlabelled(unlabelled, experiment.data, schema)[1].records.x.tolist() == [
        [50],
        [60],
    ]
    assert "Labels: numbers of mean" in "\n".join(inspect_benchmark(experiment, tmp_path))
    price, area = np.loadtxt(tmp_path / "means.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(price, area * 3 + 0.25, 1e-4)


def test_sites_pool_the_labels_scale_and_notice_other_units(tmp_path):
    experiment = sites_experiment(PRICE)
    (a, first), (b, _), (cents, _) = (
        prepared(houses(tmp_path / f"{n}.csv", prices, AREAS + n), PRICE)
        for n, prices in enumerate([PRICES, PRICES + 200, PRICES * 100])
    )
    schema = summed_schema({"a": a, "b": b}, experiment)
    both = np.concatenate([PRICES, PRICES + 200])
    assert schema.target == pytest.approx((both.mean(), both.std()), rel=0.08)
    with pytest.raises(InputError, match="'price' is unlike"):
        summed_schema({"a": a, "cents": cents}, experiment)
    with pytest.raises(InputError, match="'price' here is about"):
        cents.compare_units(first)


@pytest.mark.parametrize("grouping", ["random", "class"])
def test_a_sites_means_keep_their_own_units_through_the_ledger(tmp_path, grouping):
    path = houses(tmp_path / "a.csv")
    settings = PRICE | {"means.group_size": 10, "means.grouping": grouping}
    site, schema = prepared(path, settings)
    means = site.release().means
    np.testing.assert_allclose(means.y, means.x * 3 + 0.25, 1e-5)
    assert (means.y.std() > 100) == (grouping == "class")
    again = Site(path, SitePolicy(), sites_experiment(settings | {"means.group_size": 11}))
    again.prepare(schema.model_copy(update={"target": (100.0, 50.0)}))
    torch.testing.assert_close(again.release_means().y, (means.y - 100) / 50)
    shown = "\n".join(inspect_site(path, SitePolicy(), sites_experiment(settings), tmp_path))
    assert f"1: mean label {float(means.y[0]):.6g}" in shown


def test_an_extreme_label_neither_leaves_nor_wrecks_training(tmp_path, caplog):
    path = houses(tmp_path / "a.csv", [9e9] * 9 + [*PRICES[9:]])
    site, _ = prepared(path, PRICE | {"means.group_size": 10})
    mean, std = site.describe().target
    assert mean < 500 and std < 500 and mean % 10 == std % 10 == 0
    assert site.release().means.y.max() < 2000
    assert site.grouped.take(slice(None)).y.max() == 20 and "labels lie over 20" in caplog.text


def test_a_site_below_the_floor_tells_no_scale(tmp_path):
    path = houses(tmp_path / "a.csv", PRICES[:9])
    with pytest.raises(InputError, match=r"'price' in data\.bounds"):
        prepared(path, PRICE)
    site, schema = prepared(path, PRICE | {"data.bounds": {"price": [0, 800]}})
    assert (site.describe().target, schema.target) == (None, (400, 200))
    assert site.release_means().y.shape == (0, 1)


def test_another_task_needs_consent(tmp_path):
    path = houses(tmp_path / "a.csv", [1, 2, 3] * 50)
    prepared(path, {"data.label": "price"})
    with pytest.raises(RefusedError, match=r"the task was classification.*--allow-new-release"):
        prepared(path, PRICE)
    assert prepared(path, PRICE, SitePolicy(allow_new_release=True))[1].target


@pytest.mark.parametrize("bounds", [[0, 200], {"area": [0, 200]}])
def test_a_budget_needs_the_labels_own_bounds(tmp_path, bounds):
    settings = PRICE | {"means.epsilon": 5, "data.bounds": bounds}
    for load in (prepared, on_one_machine):
        with pytest.raises(InputError, match=r'data\.bounds = { "price" = \[LOWEST'):
            load(houses(tmp_path / "a.csv"), settings)


def test_under_a_budget_labels_are_clipped_and_get_their_noise(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((5000, 2)), y=1e6 + np.arange(5000) % 7)
    budget = {"means.epsilon": 8, "means.group_size": 10}
    bounds = {"data.bounds": {"x": [0, 1], "y": [100, 300]}}
    site, schema = prepared(tmp_path / "a.npz", REGRESSION | budget | bounds)
    y = own_units(site.release_means().y, schema)
    assert site.describe().target is None and y.mean() == pytest.approx(300, abs=6)
    assert y.std() == pytest.approx(200 * gaussian_sigma(8, 1e-5) * math.sqrt(3) / 10, rel=0.2)
