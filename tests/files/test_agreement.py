from itertools import permutations

import numpy as np
import pytest
from pydantic import ValidationError

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import SiteDescription, agree
from fedmix_common.data.names import distinct
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment

AGE = {"name": "age", "kind": "number", "scale": (40, 3)}
SEX = {"name": "sex", "kind": "category", "categories": ("f", "m")}


def experiment(**data):
    return load_experiment("demo", {"data": {"source": "sites", **data}})


def table(*columns, classes=("ill", "well"), records=10, label="label"):
    return SiteDescription(
        kind="array", records=records, classes=classes, columns=columns, label=label
    )


def images(shape, scales):
    return SiteDescription(
        kind="image", pixels=True, shape=shape, scales=scales, records=5, classes=("a", "b")
    )


def test_sites_agree_by_name_in_any_order():
    ages = [np.array([37.0, 43]).repeat(5), np.array([58.0, 62]).repeat(15)]
    older = {"name": "AGE", "kind": "number", "scale": (60, 2)}
    sites = {
        "north": table(AGE, SEX),
        "south": table(
            SEX | {"categories": ("M", "x")}, older, classes=("Well", "dead"), records=30
        ),
        "tiny": table(AGE | {"scale": None}, {"name": "Sex", "kind": "empty"}, classes=()),
    }
    (schema,) = {agree(dict(order), experiment()) for order in permutations(sites.items())}
    assert schema.classes == ("dead", "ill", "well")
    assert [column.categories for column in schema.columns] == [None, ("f", "m", "x")]
    assert schema.mean[0] == pytest.approx(np.concatenate(ages).mean())
    assert schema.std[0] == pytest.approx(np.concatenate(ages).std())


def test_grey_and_colour_sites_agree_on_colour():
    grey, colour = images((1, 8, 8), [(10, 1)]), images((3, 9, 9), [(10, 1), (20, 1), (30, 1)])
    schema = agree({"grey": grey, "colour": colour}, experiment(image_size=16))
    assert (schema.input_shape, schema.mean) == ((3, 16, 16), (10, 15, 20))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (table(AGE), "'sex' is at 'a' but not at 'b'"),
        (table(AGE, SEX | {"kind": "number"}), "numbers at 'b' and text at 'a'"),
        (
            table(AGE, SEX | {"categories": ("man", "woman")}),
            "'m' at 'a' but 'man', 'woman' at 'b'",
        ),
        (table(AGE, SEX, classes=("0", "1")), "names at 'a'; numbers at 'b'"),
        (table(AGE, SEX, label="target"), "'label' at 'a'; 'target' at 'b'"),
        (images((1, 8, 8), []), "a table at 'a'; images at 'b'"),
    ],
)
def test_a_conflict_names_the_sites(other, message):
    with pytest.raises(InputError, match=message):
        agree({"a": table(AGE, SEX), "b": other}, experiment())


@pytest.mark.parametrize(
    "change",
    [
        {"records": 0},
        {"shape": (3, 5000, 5000)},
        {"shape": (3, -1, 8)},
        {"shape": (2, 8, 8)},
        {"scales": [(0, 1)] * 2},
        {"scales": [(float("nan"), 1)]},
        {"scales": [(1e300, 1)]},
        {"classes": ("x" * 1000,)},
        {"columns": [AGE]},
    ],
)
def test_a_description_past_its_limits_is_invalid(change):
    with pytest.raises(ValidationError):
        SiteDescription.model_validate(images((1, 8, 8), []).model_dump() | change)


def test_case_matters_only_in_an_alphabet():
    assert distinct(["Y", "y", "N", "n", "class_10", "Class 2"]) == (
        "Class 2",
        "class_10",
        "n",
        "y",
    )
    assert distinct("aAbBcC") == tuple("AaBbCc")


def test_codes_stay_apart_across_sites_and_in_their_means(tmp_path):
    run = load_experiment("demo", {"data": {"source": "sites", "spellings": "different"}})
    sites = {}
    for name, codes in {"one": ["038", "38"], "two": ["38", "38.0"]}.items():
        rows = "".join(f"{'aA'[n % 2]},{n % 7},{codes[n % 2]}\n" for n in range(60))
        (tmp_path / f"{name}.csv").write_text("gene,dose,label\n" + rows)
        sites[name] = Site(tmp_path / f"{name}.csv", SitePolicy(), run)
    schema = agree({name: site.describe() for name, site in sites.items()}, run)
    assert (schema.classes, schema.columns[0].categories) == (("038", "38", "38.0"), ("A", "a"))
    sites["two"].prepare(schema)
    assert sites["two"].train.records.y[:2].tolist() == [1, 2]
    means = sites["two"].release_means()
    assert not means.y[:, 0].any()
    np.testing.assert_allclose(means.x[:, :2], means.y[:, [2, 1]], rtol=1e-5)
