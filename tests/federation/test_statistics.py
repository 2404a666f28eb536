"""Scales and quantiles, which sites pool under masks."""

import json
import struct
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.audit import site_audit
from fedmix_common.data.agreement import agree, agree_on_layout
from fedmix_common.data.moments import as_sums, from_sums, rest_of
from fedmix_common.data.quantiles import LEVELS
from fedmix_common.data.statistics_request import StatisticsRequest
from fedmix_common.errors import InputError, RefusedError, WorkerError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.progress.status_file import read_status
from support.federation import eventually
from support.own_data import write_columns
from support.sites import join_all, sites_experiment
from support.statistics import summed_schema
from support.tap import Tap

TABLE = {"model.name": "table", "rounds": 2}
PLANTED = {"a": 73915.5, "b": 61827.25, "c": 68402.75, "d": 70531.5}  # each site's every `code`
FOUR = {"partition.clients": 4, "sites": {"quorum": 3, "deadline": 0.5}}


def write_table(folder, name, count=None):
    rng, count = np.random.default_rng(ord(name)), count or 150 + 7 * ord(name) % 50
    dose = rng.lognormal(3 + ord(name) % 4 / 10, 0.6, count)
    flag, label = np.arange(count) % 3 // 2, np.where(dose > 24, "ill", "well")
    columns = {"code": [PLANTED[name]] * count, "dose": dose, "flag": flag, "label": label}
    return write_columns(folder / f"{name}.csv", **columns)


def tables(folder, names="abc", count=None):
    return {name: write_table(folder, name, count) for name in names}


def local(data, experiment):
    return {name: Site(path, SitePolicy(), experiment, dry=True) for name, path in data.items()}


def opened(server):
    lines = map(json.loads, server.secrets.audit.path.read_text().splitlines())
    sums = (line for line in lines if line["event"] == "sum opened")
    return ["".join(line["roster"]) for line in sums if line["what"] == "statistics"]


def tapped(server, on_message):
    return Tap(int(server.invite.address.rpartition(":")[2]), on_message)


@given(
    exponent=st.integers(-28, 27),
    parts=st.lists(
        st.tuples(st.integers(1, 10**8), st.floats(-999, 999), st.floats(0.1, 99)),
        min_size=2,
        max_size=6,
    ),
)
def test_moments_of_any_size_add_up(exponent, parts):
    counts, means, stds = np.array(parts).T * [[1], [10.0**exponent], [10.0**exponent]]
    sums = [as_sums(int(n), [(m, s), None]) for n, m, s in zip(counts, means, stds, strict=True)]
    total, nothing = from_sums(sum(sums))
    mean = np.average(means, weights=counts)
    std = np.average(stds**2 + (means - mean) ** 2, weights=counts) ** 0.5
    assert (total.records, nothing.records) == (counts.sum(), 0)
    assert (total.mean / std, total.std / std) == pytest.approx((mean / std, 1))


def test_the_total_less_a_sites_part_is_the_others():
    ours, theirs = np.arange(50.0) + 1e6, np.arange(80.0) ** 2 + 1e6
    own, others = ((each.mean(), each.std()) for each in (ours, theirs))
    (total,) = from_sums(as_sums(50, [own]) + as_sums(80, [others]))
    assert rest_of(total, 50, own) == pytest.approx(others)
    assert rest_of(from_sums(as_sums(50, [own]))[0], 50, own) is None
    assert rest_of(from_sums(as_sums(50, [own]) + as_sums(9, [(7.0, 0.0)]))[0], 50, own)[1] == 0


def test_pooled_figures_are_close_to_those_of_all_records(tmp_path, known_secret):
    experiment = sites_experiment(TABLE)
    sites = local(tables(tmp_path, count=2000), experiment)
    schema = summed_schema(sites, experiment)
    for site in sites.values():
        site.prepare(schema)
    dose = np.concatenate([site.grouped.take(slice(None)).x[:, 1] for site in sites.values()])
    assert (schema.mean[1], schema.std[1]) == pytest.approx((dose.mean(), dose.std()), rel=0.05)
    below = [(dose <= value).mean() for value in schema.quantiles[1]]
    np.testing.assert_allclose(below, LEVELS, atol=0.015)
    assert np.mean(np.isin(np.round(schema.quantiles[2], 2), [0, 1])) > 0.95


def test_a_sum_of_rounded_figures_cannot_be_taken_apart_and_does_not_vary(tmp_path):
    experiment, data = sites_experiment(TABLE), tables(tmp_path)
    first, again, sites = {}, {}, local(data, experiment)
    schema = summed_schema(sites, experiment, first)
    summed_schema(local(data, experiment), experiment, again)
    assert all((first[key] == again[key]).all() for key in first)
    rounded = agree({name: site.describe() for name, site in sites.items()}, experiment)
    assert 1e-7 < abs(schema.mean[1] - rounded.mean[1]) < 0.05 * rounded.std[1]


def test_planted_values_are_in_no_message_log_or_stored_file(lab, caplog):
    caplog.set_level("DEBUG", "fedmix")
    data, wire = tables(lab.root), []
    server = lab.serve(sites_experiment(TABLE))
    tap = tapped(server, lambda message: wire.append(message.SerializeToString()))
    join_all(server, data, server=tap.address)
    schema = server.finished().schema()
    tap.close()
    assert min(PLANTED.values()) < schema.mean[0] < max(PLANTED.values())

    stored = [*server.folder.path.rglob("*"), *server.secrets.folder.rglob("*"), site_audit().path]
    seen = [*wire, caplog.text.encode(), *(file.read_bytes() for file in stored if file.is_file())]
    for name, site in local(data, server.plan.experiment).items():
        value, told = PLANTED[name], site.describe()
        assert told.columns[0].scale == (value, 0) and str(value) in told.model_dump_json()
        layout = agree_on_layout({name: told}, server.plan.experiment)
        addend = site.statistics(StatisticsRequest(layout=layout).model_dump_json())
        words = [
            word
            for word in addend.tensors["moments"].flatten().tolist()
            if abs(word) > 2**41 and word % 256
        ]
        forms = [
            str(value).encode(),
            struct.pack("<d", value),
            json.dumps(told.bins[1][:4], separators=(",", ":"))[1:-1].encode(),
        ]
        forms += [struct.pack("<q", word) for word in words]
        assert words and not any(form in content for form in forms for content in seen)


def test_a_description_is_the_same_whatever_the_values_and_class_counts(tmp_path):
    told = set()
    for ill in (10, 11, 70):
        labels = ["ill"] * ill + ["rare"] * (ill % 9) + ["well"] * 150
        path = write_columns(
            tmp_path / f"{ill}.csv", dose=np.arange(150) * ill % 97 + ill / 100, label=labels[:150]
        )
        site = Site(path, SitePolicy(), sites_experiment(TABLE), dry=True)
        told.add(site.describe().public().model_dump_json())
    assert len(told) == 1


def test_a_late_site_takes_the_stored_statistics(lab):
    data = tables(lab.root, "abcd")
    late = data.pop("d")
    server = lab.serve(sites_experiment(TABLE | FOUR | {"rounds": 10**6}))
    join_all(server, data)
    eventually(server.rounds_done)
    before = server.folder.schema()
    server.worker(name="d", data=late)
    eventually(lambda: any(each.clients == 4 for each in server.folder.metrics))
    assert opened(server) == ["abc", "abc"] and server.folder.schema() == before


def test_statistics_are_summed_with_other_sites_only_by_consent(lab):
    data, experiment = tables(lab.root, "abcd"), sites_experiment({"method.name": "fedavg"})
    for run in ("first", "again"):
        server = lab.serve(experiment, run)
        join_all(server, {name: data[name] for name in "abc"})
        server.finished()
    server = lab.serve(experiment, "other")
    a, b, _ = join_all(server, {name: data[name] for name in "abd"})
    errors = eventually(lambda: [s.future.exception() for s in (a, b) if s.future.done()])
    assert isinstance(errors[0], RefusedError) and "--allow-new-release" in str(errors[0])
    a.stop()
    b.stop()
    assert not opened(server)
    join_all(server, {name: data[name] for name in "ab"}, policy=SitePolicy(allow_new_release=True))
    server.finished()
    assert opened(server) == ["abd", "abd"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_site_that_is_lost_at_the_opening_is_awaited_and_not_replaced(lab, restarts):
    data, reached, go_on = tables(lab.root, "abcd"), threading.Event(), threading.Event()
    experiment = sites_experiment(TABLE | FOUR)
    server = lab.serve(experiment)

    def hold(message):
        if isinstance(message, pb.CoordinatorMessage) and message.task.kind == pb.Task.OPEN:
            reached.set()
            go_on.wait(60)

    tap = tapped(server, hold)
    lost = server.worker(name="c", data=data["c"], server=tap.address)
    join_all(server, {name: data[name] for name in "ab"})
    assert reached.wait(60)
    lost.stop()
    go_on.set()
    tap.close()
    if restarts:
        server.running.stop()
        server = lab.serve(experiment)
    server.worker(name="d", data=data["d"])
    eventually(lambda: "c to return" in (read_status(server.folder.path).waiting_for or ""))
    server.worker(name="c", data=data["c"])
    server.finished()
    assert set(opened(server)) == {"abc"}


def test_too_few_sites_with_statistics_need_bounds(lab):
    data = tables(lab.root, "ab") | tables(lab.root, "c", 9)
    server = lab.serve(sites_experiment())
    join_all(server, data)
    with pytest.raises(InputError, match=r"Only 'a', 'b' can add.*data\.bounds.*--min-sites 2"):
        server.finished()
    server = lab.serve(sites_experiment({"data.bounds": [0, 80_000]}))
    join_all(server, data)
    assert set(server.finished().schema().mean) == {40_000} and not opened(server)


@pytest.mark.parametrize(
    "change", [{"totals": [[5, 0, 1]]}, {"totals": [[-5, 0, 1]] * 3}, {"layout": None}]
)
def test_a_site_refuses_a_malformed_request(tmp_path, change):
    experiment = sites_experiment(TABLE)
    (site,) = local(tables(tmp_path, "a"), experiment).values()
    layout = agree_on_layout({"a": site.describe()}, experiment).model_dump()
    with pytest.raises(RefusedError, match="coordinator's"):
        site.statistics(json.dumps({"layout": layout} | change))


def test_an_impossible_sum_stops_the_run(tmp_path, monkeypatch):
    experiment = sites_experiment(TABLE)
    monkeypatch.setattr("fedmix_client.site.statistics.as_sums", lambda *own: -as_sums(*own))
    with pytest.raises(WorkerError, match="impossible"):
        summed_schema(local(tables(tmp_path), experiment), experiment)
