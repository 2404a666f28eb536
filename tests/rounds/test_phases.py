import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmix import load_experiment
from fedmix_common.errors import DivergedError, WorkerError
from fedmix_server.rounds.benchmark_phase import BenchmarkPhase
from fedmix_server.rounds.cohort import choose_cohort
from fedmix_server.rounds.collapse import CollapseWatch
from fedmix_server.rounds.sites_phase import SitesPhase
from fedmix_server.rounds.start import EnoughSites, SettledWorkers
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.workers.registry import WorkerRegistry
from fedmix_server.workers.worker import Worker


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def registry_of(*names):
    registry = WorkerRegistry(Clock())
    for name in names:
        arrive(registry, name)
    return registry


def arrive(registry, name):
    registry.join(Worker(name))
    registry.mark_ready(name, 10)


def benchmark_phase(registry, clients="abcd"):
    return BenchmarkPhase(registry, "train", 1, dict.fromkeys(clients, 10), 1)


def sites_phase(registry, cohort="abc", quorum=2):
    records = dict.fromkeys(cohort, 10)
    return SitesPhase(registry, "train", 1, records, quorum=quorum, deadline=60, expected=3)


events = st.lists(
    st.tuples(
        st.sampled_from(["join", "leave", "answer", "answer", "wait"]), st.sampled_from("wxyz")
    ),
    max_size=40,
)


@given(events, st.integers(1, 12), st.sampled_from([1, 2, 100]))
def test_every_client_counts_exactly_once_whatever_happens(script, clients, most):
    registry, counted = registry_of(), []
    phase = BenchmarkPhase(registry, "train", 1, {str(n): n + 1 for n in range(clients)}, most)

    def answer(attempt):
        if phase.wants(attempt):
            counted.extend(attempt.clients)
            phase.complete(attempt)
        registry.release(attempt)

    for event, worker in script:
        if event == "join":
            arrive(registry, worker)
        elif event == "leave":
            registry.leave(worker)
        elif event == "wait":
            registry.clock.now += 700
        elif worker in registry.running:
            answer(registry.running[worker])
        phase.assign()
        assert registry.idle.keys() | registry.running.keys() == registry.ready.keys()
        assert (phase.obstacle() is None) == (len(counted) == clients)
    arrive(registry, "last")
    for _ in range(2 * clients):  # one sound worker is enough, even if all others hang
        registry.clock.now += 10**9 * (registry.clock.now + 1)
        phase.assign()
        if "last" in registry.running:
            registry.clock.now += 1
            answer(registry.running["last"])
    assert sorted(counted) == sorted(phase.records)


@given(events, st.integers(1, 3))
def test_a_sites_round_never_closes_without_its_quorum(script, quorum):
    registry = registry_of("w", "x", "y")
    phase = sites_phase(registry, "wxy", quorum)
    for event, site in script:
        for attempt in phase.assign():
            assert attempt.clients == (attempt.worker,) and attempt.worker not in phase.done
        if event == "join":
            arrive(registry, site)
        elif event == "leave":
            registry.leave(site)
        elif event == "wait":
            registry.clock.now += 61
        elif site in registry.running:
            phase.complete(registry.running[site])
        if phase.obstacle() is None:
            assert quorum <= len(phase.done) <= 3
            return
        assert len(phase.done) < quorum or registry.clock.now < 60


def test_batches_are_balanced_by_records():
    phase = BenchmarkPhase(registry_of("x", "y"), "train", 1, {"a": 9, "b": 5, "c": 3, "d": 1}, 100)
    assert [attempt.clients for attempt in phase.assign()] == [("a",), ("b", "c", "d")]


def test_a_dead_workers_task_moves_at_once():
    registry = registry_of("x", "y")
    phase = benchmark_phase(registry, "a")
    (first,) = phase.assign()
    registry.leave(first.worker)
    assert [(each.worker, each.clients) for each in phase.assign()] == [("y", ("a",))]


def test_a_slow_workers_task_is_copied_and_the_first_answer_wins():
    registry = registry_of("x", "y")
    phase = benchmark_phase(registry, "ab")
    slow, quick = phase.assign()
    registry.clock.now = 1
    phase.complete(quick)
    assert phase.assign() == []
    registry.clock.now = 11
    (copy,) = phase.assign()
    assert copy.clients == slow.clients and "x" in registry.ready
    phase.complete(slow)
    assert phase.obstacle() is None and not phase.wants(copy)


def test_a_task_that_fails_on_every_worker_ends_the_phase():
    registry = registry_of("x", "y")
    phase = benchmark_phase(registry, "a")
    phase.fail(*phase.assign(), WorkerError("no memory"))
    assert phase.obstacle()
    phase.fail(*phase.assign(), WorkerError("no memory"))
    with pytest.raises(WorkerError, match=r"every worker\. On x: no memory"):
        phase.obstacle()


def test_sites_are_awaited_until_the_deadline():
    registry = registry_of("a", "b", "c")
    phase = sites_phase(registry)
    for attempt in phase.assign()[:2]:
        phase.complete(attempt)
    assert phase.obstacle() == "training in round 1 at c"
    registry.clock.now = 60
    assert phase.obstacle() is None


def test_a_newcomer_can_make_up_the_quorum():
    registry = registry_of("a")
    phase = sites_phase(registry, "ab")
    phase.complete(*phase.assign())
    assert "1 of a quorum of 2" in phase.obstacle()
    arrive(registry, "new")
    phase.complete(*phase.assign())
    assert phase.obstacle() is None


def test_a_site_that_the_quorum_needs_tries_again_until_the_deadline():
    registry = registry_of("a", "b", "c")
    phase = sites_phase(registry, quorum=3)
    *good, bad = phase.assign()
    for attempt in good:
        phase.complete(attempt)
    while registry.clock.now < 60:
        phase.fail(bad, WorkerError("no memory"))
        assert "c will try again" in phase.obstacle() and phase.assign() == []
        registry.clock.now += 20
        (bad,) = phase.assign()
    phase.fail(bad, WorkerError("no memory"))
    with pytest.raises(WorkerError, match="quorum of 3"):
        phase.obstacle()


def test_one_failing_site_does_not_end_the_run_while_the_others_reconnect():
    registry = registry_of("a")
    phase = sites_phase(registry)
    for _ in range(3):
        phase.fail(*phase.assign(), WorkerError("NaN"))
        registry.clock.now += 5
        assert "0 of a quorum of 2" in phase.obstacle()


def test_a_stuck_site_is_replaced_and_not_awaited_in_later_rounds():
    registry = registry_of("a", "b", "c")
    phase = sites_phase(registry, "ab")
    phase.complete(phase.assign()[0])
    registry.clock.now = 60
    phase.complete(*phase.assign())
    assert phase.obstacle() is None and list(phase.done) == ["a", "c"]
    later = SitesPhase(registry, "train", 2, registry.ready, quorum=2, deadline=600, expected=3)
    for attempt in later.assign():
        later.complete(attempt)
    registry.clock.now += 10
    assert later.obstacle() is None


def test_a_run_starts_once_joins_have_settled():
    registry = registry_of("x")
    start = SettledWorkers(registry, quiet_seconds=3)
    assert start.obstacle() == "more workers to join"
    registry.join(Worker("y"))
    assert start.obstacle() == "y to load data"
    registry.clock.now = 5
    registry.mark_ready("y")
    assert start.obstacle() is None


def test_missing_sites_get_their_time_from_when_there_is_a_quorum():
    registry = registry_of("a")
    start = EnoughSites(registry, lambda: registry.ready, "ac", size=3, quorum=2, patience=60)
    registry.clock.now = 1000
    assert "1 of 3 are here (a), but not c. " in start.obstacle(3)
    arrive(registry, "b")
    assert "2 of 3" in start.obstacle(3)
    registry.clock.now = 1059
    assert start.obstacle(3) and start.obstacle(2) is None
    registry.clock.now = 1060
    assert start.obstacle(3) is None


def test_by_default_a_run_starts_with_every_site_however_late():
    registry = registry_of("a", "b")
    start = EnoughSites(registry, lambda: registry.ready, "abc", size=3, quorum=3, patience=60)
    for registry.clock.now in (0, 45, 10**6):
        assert "but not c. To go on" in start.obstacle(3) and "quorum=2" in start.obstacle(3)
    arrive(registry, "c")
    assert start.obstacle(3) is None


@given(events)
def test_by_default_a_round_closes_with_its_own_sites_and_no_other(script):
    registry = registry_of(*"wxyz")
    phase = sites_phase(registry, "wxy", quorum=None)
    for event, site in script:
        phase.assign()
        if event == "join":
            arrive(registry, site)
        elif event == "leave":
            registry.leave(site)
        elif event == "wait":
            registry.clock.now += 10**6
        elif site in registry.running:
            phase.complete(registry.running[site])
        assert (phase.obstacle() is None) == (phase.done.keys() == set("wxy"))
        assert "z" not in phase.done


def test_a_slow_site_is_awaited_past_the_deadline_and_named():
    registry = registry_of(*"abc")
    phase = sites_phase(registry, quorum=None)
    *quick, slow = phase.assign()
    for attempt in quick:
        phase.complete(attempt)
    registry.clock.now = 10**6
    assert phase.obstacle().startswith("training in round 1 at c. To go on")
    phase.complete(slow)
    assert phase.obstacle() is None


def test_a_cohort_depends_only_on_seed_round_and_roster():
    cohort = choose_cohort(0, 1, "abcdefgh", 3)
    assert len(set(cohort)) == 3 and cohort == choose_cohort(0, 1, "hgfedcba", 3)
    assert cohort not in (choose_cohort(0, 2, "abcdefgh", 3), choose_cohort(1, 1, "abcdefgh", 3))


def scored(number, **figures):
    return RoundMetrics(
        round=number, loss=1, seconds=1, clients=1, participants=[], workers=[], **figures
    )


@pytest.mark.parametrize(
    ("metric", "guessing", "basis"),
    [("accuracy", 0.1, {"guessing": 0.1}), ("auc", 0.5, {"true_rate": 0.03}), ("r2", 0.0, {})],
)
def test_collapse_is_a_lasting_fall_after_learning(metric, guessing, basis):
    watch = CollapseWatch(load_experiment("demo", {"method.expand": "loss"}))
    for number, gain in enumerate([0] * 30 + [0.4, 0, 0.3] + [0.01] * 10, 1):
        watch.check()
        figures = {"headline": metric, "test_records": 5000, metric: guessing + gain}
        watch.observe(scored(number, **figures, **basis))
    with pytest.raises(DivergedError, match="no lower bound"):
        watch.check()
    assert watch.last_good_round == 33


def test_the_lucky_auc_of_a_few_positives_is_not_learning():
    watch = CollapseWatch(load_experiment("demo"))
    for number, auc in enumerate([0.8] + [0.5] * 20, 1):
        watch.observe(scored(number, headline="auc", auc=auc, test_records=200, true_rate=0.02))
        watch.check()
    assert watch.last_good_round == 21
