"""Sites whose files differ, and what happens once their owners mend them."""

import os
import re
from contextlib import nullcontext
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.errors import InputError
from support.federation import eventually
from support.sites import join_all, sites_experiment
from support.statistics import summed_schema

pytestmark = pytest.mark.usefixtures("known_secret")  # it decides which records are measured


def write_patients(path, seed, convert=lambda kg: kg, header="weight,sex,label", sexes="mf"):
    rng = np.random.default_rng(seed)
    rows = [
        f"{convert(kg):.6g},{sexes[n % 2]},{['well', 'ill'][int(kg > 75)]}"
        for n, kg in enumerate(rng.normal(75, 12, 150))
    ]
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.fixture
def data(tmp_path):
    return {name: write_patients(tmp_path / f"{name}.csv", n) for n, name in enumerate("abc")}


def compare(data, settings=None):
    experiment = sites_experiment(settings)
    sites = {name: Site(path, SitePolicy(), experiment, dry=True) for name, path in data.items()}
    summed_schema(sites, experiment)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda kg: kg * 1000, "'weight' here is about [19][,0]+ times as large as at"),
        (lambda kg: kg * 11, "'weight' here is about (9|10) times"),
        (lambda kg: kg / 1000, "'weight' at the other sites is about [19][,0]+ times as large"),
        (lambda kg: kg + 5000, "'weight' here is far from"),
    ],
)
def test_other_units_are_refused_unless_accepted(data, convert, message, caplog):
    write_patients(data["c"], 2, convert)
    advice = r"""'weight' is unlike .* of 3 sites.*'sites.same_units=\["weight"\]'"""
    with pytest.raises(InputError, match=advice) as refusal:
        compare(data)
    assert re.search(message, caplog.text) and "times" not in str(refusal.value)
    compare(data, {"sites.same_units": ["Weight"]})
    compare(data, {"sites.same_units": True})


def test_pounds_get_a_warning_and_like_sites_none(data, caplog):
    caplog.set_level("WARNING", "fedmix")
    compare(data)
    assert not caplog.messages
    write_patients(data["c"], 2, lambda kg: kg * 2.2046)
    compare(data)
    assert "'weight' here is about 2 times as large" in caplog.text
    assert "'weight' is unlike the others' at" in caplog.text


@pytest.mark.parametrize("convert", [lambda kg: kg * 1000, lambda kg: kg + 5000])
def test_two_sites_in_each_unit_are_refused(data, tmp_path, convert):
    data |= {n: write_patients(tmp_path / f"{n}.csv", ord(n), convert) for n in "cd"}
    with pytest.raises(InputError, match="different units"):
        compare(data)


@pytest.mark.parametrize(("factor", "is_refused"), [(15, False), (1000, True)])
def test_an_amount_that_few_have_needs_a_wider_gap(tmp_path, factor, is_refused):
    data = {name: tmp_path / f"{name}.npz" for name in "ab"}
    for name, scale in zip("ab", (100, 100 * factor), strict=True):
        x = (np.arange(300) % 8 == 0) * np.linspace(1, 2, 300) * scale
        np.savez(data[name], x=x[:, None], y=np.arange(300) % 2)
    with pytest.raises(InputError, match="different units") if is_refused else nullcontext():
        compare(data)


@pytest.mark.parametrize("shape", [(3,), (1, 4, 4)])
def test_arrays_are_compared_too(tmp_path, shape):
    data = {name: tmp_path / f"{name}.npz" for name in "ab"}
    for seed, top in enumerate((1, 255)):
        x = np.random.default_rng(seed).random((50, *shape)) * top
        np.savez(data["ab"[seed]], x=x, y=np.arange(50) % 2)
    with pytest.raises(InputError, match=r"'(input|channel) 0' is unlike"):
        compare(data)


@pytest.mark.parametrize("seed", range(5))
def test_sites_that_only_hold_other_classes_are_not_refused(tmp_path, seed):
    x, y = load_digits(return_X_y=True)
    data = {}
    for n, classes in enumerate(np.array_split(np.random.default_rng(seed).permutation(10), 3)):
        data[str(n)] = tmp_path / f"{n}.npz"
        np.savez(data[str(n)], x=x[np.isin(y, classes)], y=y[np.isin(y, classes)])
    compare(data)
    np.savez(data["0"], x=x[::2] * 1000, y=y[::2])
    with pytest.raises(InputError, match="different units"):
        compare(data)


def test_grams_stop_the_run_before_training_and_the_converted_file_joins(lab, data):
    write_patients(data["c"], 2, lambda kg: kg * 1000)
    server = lab.serve(sites_experiment())
    join_all(server, data)
    with pytest.raises(InputError, match="'weight' is unlike"):
        server.finished()
    assert server.rounds_done() == 0
    write_patients(data["c"], 2)
    server = lab.serve(sites_experiment())
    join_all(server, data)
    assert [each.clients for each in server.finished().metrics] == [3, 3, 3]


def test_a_late_site_with_tonnes_is_turned_away(lab, data):
    late = write_patients(data.pop("c"), 2, lambda kg: kg / 1000)
    server = lab.serve(sites_experiment({"rounds": 10**6, "sites": {"quorum": 2, "deadline": 1.0}}))
    join_all(server, data)
    eventually(server.rounds_done)
    with pytest.raises(InputError, match=r"'weight' .* as large as here"):
        server.worker(name="c", data=late).result()


@pytest.mark.parametrize("mistake", [{"header": "wt,sex,label"}, {"sexes": ["male", "female"]}])
def test_a_site_that_was_turned_away_joins_once_it_is_mended(lab, data, mistake):
    write_patients(data["c"], 2, **mistake)
    server = lab.serve(sites_experiment())
    with pytest.raises(InputError, match=r"'wt'|'weight'|'male'"):
        join_all(server, data)[-1].result()
    server.worker(name="c", data=write_patients(data["c"], 2))
    assert [each.clients for each in server.finished().metrics] == [3, 3, 3]


def test_each_site_says_how_its_own_file_was_saved(lab, data):
    odd = data.pop("c")
    odd.write_bytes(odd.read_text().encode("utf-16"))
    server = lab.serve(sites_experiment({"rounds": 1}))
    join_all(server, data)
    with pytest.raises(InputError, match=r"data\.encoding"):
        server.worker(name="c", data=odd).result()
    server.worker(name="c", data=odd, settings={"data.encoding": "utf-16"})
    assert next(iter(server.finished().metrics)).sites["c"].records == 30


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("heart/sites/*", {}),
        ("banks/[mpr]*", {"data.label": "Y", "data.ignore": ["ID"]}),
        ("housing/[bcis]*", {"data.label": "ocean_proximity"}),
    ],
)
def test_real_sites_that_truly_differ_are_not_stopped(pattern, settings):
    files = sorted(Path(os.environ["FEDMIX_TEST_DATA"]).glob(pattern))
    assert len(files) >= 3
    for some in (files, *combinations(files, 2)):
        compare({file.stem: file for file in some}, settings)
