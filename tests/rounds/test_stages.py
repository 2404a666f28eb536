import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmix import load_experiment
from fedmix_common.errors import DivergedError, WorkerError
from fedmix_server.rounds.benchmark_stage import BenchmarkStage
from fedmix_server.rounds.cohort import choose_cohort
from fedmix_server.rounds.collapse import CollapseWatch
from fedmix_server.rounds.crew import Crew
from fedmix_server.rounds.sites_stage import SitesStage
from fedmix_server.rounds.start import EnoughSites, SettledWorkers


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def crew_of(*names):
    crew = Crew(Clock())
    for name in names:
        arrive(crew, name)
    return crew


def arrive(crew, name):
    crew.join(name)
    crew.mark_ready(name, 10)


def benchmark_stage(crew, clients="abcd", batched=False):
    return BenchmarkStage(crew, "train", 1, dict.fromkeys(clients, 10), batched)


def sites_stage(crew, cohort="abc", quorum=2):
    records = dict.fromkeys(cohort, 10)
    return SitesStage(crew, "train", 1, records, quorum=quorum, deadline=60, expected=3)


events = st.lists(
    st.tuples(
        st.sampled_from(["join", "leave", "answer", "answer", "wait"]), st.sampled_from("wxyz")
    ),
    max_size=40,
)


@given(events, st.integers(1, 12), st.booleans())
def test_every_client_counts_exactly_once_whatever_happens(script, clients, batched):
    crew, counted = crew_of(), []
    stage = BenchmarkStage(crew, "train", 1, {str(n): n + 1 for n in range(clients)}, batched)

    def answer(attempt):
        if stage.wants(attempt):
            counted.extend(attempt.clients)
            stage.complete(attempt)
        crew.release(attempt)

    for event, worker in script:
        if event == "join":
            arrive(crew, worker)
        elif event == "leave":
            crew.leave(worker)
        elif event == "wait":
            crew.clock.now += 700
        elif worker in crew.running:
            answer(crew.running[worker])
        stage.assign()
        assert crew.idle.keys() | crew.running.keys() == crew.ready.keys()
        assert (stage.obstacle() is None) == (len(counted) == clients)
    arrive(crew, "last")
    for _ in range(2 * clients):  # one sound worker is enough, even if all others hang
        crew.clock.now += 10**9 * (crew.clock.now + 1)
        stage.assign()
        if "last" in crew.running:
            crew.clock.now += 1
            answer(crew.running["last"])
    assert sorted(counted) == sorted(stage.records)


@given(events, st.integers(1, 3))
def test_a_sites_round_never_closes_without_its_quorum(script, quorum):
    crew = crew_of("w", "x", "y")
    stage = sites_stage(crew, "wxy", quorum)
    for event, site in script:
        for attempt in stage.assign():
            assert attempt.clients == (attempt.worker,) and attempt.worker not in stage.done
        if event == "join":
            arrive(crew, site)
        elif event == "leave":
            crew.leave(site)
        elif event == "wait":
            crew.clock.now += 61
        elif site in crew.running:
            stage.complete(crew.running[site])
        if stage.obstacle() is None:
            assert quorum <= len(stage.done) <= 3
            return
        assert len(stage.done) < quorum or crew.clock.now < 60


def test_batches_are_balanced_by_records():
    stage = BenchmarkStage(crew_of("x", "y"), "train", 1, {"a": 9, "b": 5, "c": 3, "d": 1}, True)
    assert [attempt.clients for attempt in stage.assign()] == [("a",), ("b", "c", "d")]


def test_a_dead_workers_task_moves_at_once():
    crew = crew_of("x", "y")
    stage = benchmark_stage(crew, "a")
    (first,) = stage.assign()
    crew.leave(first.worker)
    assert [(each.worker, each.clients) for each in stage.assign()] == [("y", ("a",))]


def test_a_slow_workers_task_is_copied_and_the_first_answer_wins():
    crew = crew_of("x", "y")
    stage = benchmark_stage(crew, "ab")
    slow, quick = stage.assign()
    crew.clock.now = 1
    stage.complete(quick)
    assert stage.assign() == []
    crew.clock.now = 11
    (copy,) = stage.assign()
    assert copy.clients == slow.clients and "x" in crew.ready
    stage.complete(slow)
    assert stage.obstacle() is None and not stage.wants(copy)


def test_a_task_that_fails_on_every_worker_ends_the_stage():
    crew = crew_of("x", "y")
    stage = benchmark_stage(crew, "a")
    stage.fail(*stage.assign(), WorkerError("no memory"))
    assert stage.obstacle()
    stage.fail(*stage.assign(), WorkerError("no memory"))
    with pytest.raises(WorkerError, match=r"every worker\. On x: no memory"):
        stage.obstacle()


def test_sites_are_awaited_until_the_deadline():
    crew = crew_of("a", "b", "c")
    stage = sites_stage(crew)
    for attempt in stage.assign()[:2]:
        stage.complete(attempt)
    assert stage.obstacle() == "training in round 1 at c"
    crew.clock.now = 60
    assert stage.obstacle() is None


def test_a_newcomer_can_make_up_the_quorum():
    crew = crew_of("a")
    stage = sites_stage(crew, "ab")
    stage.complete(*stage.assign())
    assert "1 of a quorum of 2" in stage.obstacle()
    arrive(crew, "new")
    stage.complete(*stage.assign())
    assert stage.obstacle() is None


def test_a_site_that_the_quorum_needs_tries_again_until_the_deadline():
    crew = crew_of("a", "b", "c")
    stage = sites_stage(crew, quorum=3)
    *good, bad = stage.assign()
    for attempt in good:
        stage.complete(attempt)
    while crew.clock.now < 60:
        stage.fail(bad, WorkerError("no memory"))
        assert "c will try again" in stage.obstacle() and stage.assign() == []
        crew.clock.now += 20
        (bad,) = stage.assign()
    stage.fail(bad, WorkerError("no memory"))
    with pytest.raises(WorkerError, match="quorum of 3"):
        stage.obstacle()


def test_one_failing_site_does_not_end_the_run_while_the_others_reconnect():
    crew = crew_of("a")
    stage = sites_stage(crew)
    for _ in range(3):
        stage.fail(*stage.assign(), WorkerError("NaN"))
        crew.clock.now += 5
        assert "0 of a quorum of 2" in stage.obstacle()


def test_a_stuck_site_is_replaced_and_not_awaited_in_later_rounds():
    crew = crew_of("a", "b", "c")
    stage = sites_stage(crew, "ab")
    stage.complete(stage.assign()[0])
    crew.clock.now = 60
    stage.complete(*stage.assign())
    assert stage.obstacle() is None and list(stage.done) == ["a", "c"]
    later = SitesStage(crew, "train", 2, crew.ready, quorum=2, deadline=600, expected=3)
    for attempt in later.assign():
        later.complete(attempt)
    crew.clock.now += 10
    assert later.obstacle() is None


def test_a_run_starts_once_joins_have_settled():
    crew = crew_of("x")
    start = SettledWorkers(crew, quiet_seconds=3)
    assert start.obstacle() == "more workers to join"
    crew.join("y")
    assert start.obstacle() == "y to load data"
    crew.clock.now = 5
    crew.mark_ready("y")
    assert start.obstacle() is None


def test_missing_sites_get_their_time_from_when_there_is_a_quorum():
    crew = crew_of("a")
    start = EnoughSites(crew, lambda: crew.ready, "ac", size=3, quorum=2, patience=60)
    crew.clock.now = 1000
    assert "1 of 3 are here (a), but not c. " in start.obstacle(3)
    arrive(crew, "b")
    assert "2 of 3" in start.obstacle(3)
    crew.clock.now = 1059
    assert start.obstacle(3) and start.obstacle(2) is None
    crew.clock.now = 1060
    assert start.obstacle(3) is None


def test_by_default_a_run_starts_with_every_site_however_late():
    crew = crew_of("a", "b")
    start = EnoughSites(crew, lambda: crew.ready, "abc", size=3, quorum=3, patience=60)
    for crew.clock.now in (0, 45, 10**6):
        assert "but not c. To go on" in start.obstacle(3) and "quorum=2" in start.obstacle(3)
    arrive(crew, "c")
    assert start.obstacle(3) is None


@given(events)
def test_by_default_a_round_closes_with_its_own_sites_and_no_other(script):
    crew = crew_of(*"wxyz")
    stage = sites_stage(crew, "wxy", quorum=None)
    for event, site in script:
        stage.assign()
        if event == "join":
            arrive(crew, site)
        elif event == "leave":
            crew.leave(site)
        elif event == "wait":
            crew.clock.now += 10**6
        elif site in crew.running:
            stage.complete(crew.running[site])
        assert (stage.obstacle() is None) == (stage.done.keys() == set("wxy"))
        assert "z" not in stage.done


def test_a_slow_site_is_awaited_past_the_deadline_and_named():
    crew = crew_of(*"abc")
    stage = sites_stage(crew, quorum=None)
    *quick, slow = stage.assign()
    for attempt in quick:
        stage.complete(attempt)
    crew.clock.now = 10**6
    assert stage.obstacle().startswith("training in round 1 at c. To go on")
    stage.complete(slow)
    assert stage.obstacle() is None


def test_a_cohort_depends_only_on_seed_round_and_roster():
    cohort = choose_cohort(0, 1, "abcdefgh", 3)
    assert len(set(cohort)) == 3 and cohort == choose_cohort(0, 1, "hgfedcba", 3)
    assert cohort not in (choose_cohort(0, 2, "abcdefgh", 3), choose_cohort(1, 1, "abcdefgh", 3))


def test_collapse_is_a_lasting_fall_after_learning():
    watch = CollapseWatch(load_experiment("demo", {"method.expand": "loss"}), guessing=0.1)
    for number, accuracy in enumerate([0.1] * 30 + [0.6, 0.1, 0.5] + [0.11] * 9, 1):
        watch.observe(number, accuracy)
        watch.check()
    watch.observe(43, 0.1)
    with pytest.raises(DivergedError, match="no lower bound"):
        watch.check()
    assert watch.last_good_round == 33
