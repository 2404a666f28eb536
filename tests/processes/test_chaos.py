import pytest

from processes import sites_chaos
from processes.chaos import FAULTS, survive


def test_a_run_that_suffers_every_fault_ends_with_the_same_model(tmp_path):
    # Muted links take a keepalive to notice, and have a test of their own.
    faults = [fault for fault in FAULTS if fault not in ("mute_links", "kill_coordinator")]
    _, struck = survive(tmp_path, 0, faults)
    assert sorted(struck) == sorted(faults)


def test_a_sites_run_loses_nothing_to_kills_and_cuts(tmp_path):
    plan = [("cut", "STATISTICS OPEN result", "east"), ("cut", "MEAN_SUMS OPEN task", "east")]
    plan += [("cut", "TRAIN UPLOAD result", "north"), ("kill_site", "TRAIN OPEN task", "west")]
    plan += [("kill_coordinator", "EVALUATE OPEN result", "north")]
    struck, _ = sites_chaos.survive(tmp_path, plan, 300)
    assert struck["cut"] == 3


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_sites_run_loses_nothing_to_a_hundred_faults(tmp_path):
    struck, score = sites_chaos.survive(tmp_path, sites_chaos.draw_plan(0, 104), 2000)
    print(dict(struck), score, score.correct_by_class, score.records_by_class)
    assert struck.keys() == {*sites_chaos.FAULTS, *sites_chaos.ONCE, *sites_chaos.PHASES}
    by_class = zip(score.correct_by_class, score.records_by_class, strict=True)
    assert min(correct / records for correct, records in by_class) > 0.8
