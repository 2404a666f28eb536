"""Sums of updates that rest on too few records."""

import pytest

from fedmix_client.plan import WorkerPlan
from fedmix_client.site.policy import SitePolicy
from fedmix_client.worker import work
from fedmix_common.errors import InputError, RefusedError
from fedmix_server.progress.status_file import read_status
from support.federation import eventually
from support.sites import sites_experiment, write_site

WHOLE = {"data.holdout": 0.001, "stopping.holdout": 0}  # every record is trained on


def join(lab, server, sizes, **policy):
    """With a site's real defaults."""
    plans = (
        WorkerPlan(
            server.secrets.common_invite,
            data=write_site(lab.root / f"{name}.npz", [0, 1], ord(name), size),
            name=name,
            device="cpu",
            policy=SitePolicy(**policy),
        )
        for name, size in sizes.items()
    )
    return [lab.start(work(plan)) for plan in plans]


def test_a_small_federation_is_refused_before_any_sum_unless_it_is_accepted(lab):
    server, sizes = lab.serve(sites_experiment(WHOLE)), {"a": 200, "b": 200, "c": 299}
    a, b, c = join(lab, server, sizes)
    with pytest.raises(RefusedError, match=r"400 records at most.* 500.*--min-records 0"):
        a.result()
    b.stop()
    c.stop()
    assert "sum opened" not in server.secrets.audit.path.read_text()
    join(lab, server, sizes, min_records=400)
    assert [each.clients for each in server.finished().metrics] == [3, 3, 3]


def test_one_large_site_hides_nobody_from_itself(lab):
    small, _, large = join(lab, lab.serve(sites_experiment(WHOLE)), {"a": 50, "b": 50, "c": 2000})
    with pytest.raises(RefusedError, match="100 records at most"):
        small.result()
    assert not large.future.done()


def test_records_that_are_not_trained_on_do_not_count(lab):
    server = lab.serve(sites_experiment(WHOLE | {"stopping.holdout": 0.2}))
    with pytest.raises(RefusedError, match="400 records at most"):
        join(lab, server, dict.fromkeys("abc", 250))[0].result()
    assert server.rounds_done() == 0


def test_a_quorum_with_too_few_records_waits_and_does_not_stop_its_sites(lab):
    settings = {"rounds": 10**6, "partition.clients": 4, "sites": {"quorum": 3, "deadline": 0.5}}
    server = lab.serve(sites_experiment(WHOLE | settings | {"method.name": "fedavg"}))
    sites = join(lab, server, dict.fromkeys("abc", 200))
    eventually(lambda: "too few records" in (read_status(server.folder.path).waiting_for or ""))
    assert server.rounds_done() == 0
    join(lab, server, {"d": 200})
    eventually(server.rounds_done)
    assert next(iter(server.folder.metrics)).clients == 4
    assert not any(site.future.done() for site in sites)


def test_a_cohort_with_too_few_records_is_filled_up(lab):
    server = lab.serve(
        sites_experiment(
            WHOLE | {"partition.clients": 4, "clients_per_round": 3, "sites.quorum": 3}
        )
    )
    join(lab, server, dict.fromkeys("abcd", 200))
    assert [each.clients for each in server.finished().metrics] == [4, 4, 4]


def test_fewer_sites_accept_fewer_records_unless_a_number_is_given():
    assert SitePolicy(min_sites=2).fewest_records == 0
    assert SitePolicy(min_sites=2, min_records=50).fewest_records == 50
    with pytest.raises(InputError, match="--min-records"):
        SitePolicy(min_records=-1)
