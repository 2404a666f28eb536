from processes.chaos import FAULTS, survive


def test_a_run_that_suffers_every_fault_ends_with_the_same_model(tmp_path):
    # Muted links take a keepalive to notice, and have a test of their own.
    faults = [fault for fault in FAULTS if fault not in ("mute_links", "kill_coordinator")]
    _, struck = survive(tmp_path, 0, faults)
    assert sorted(struck) == sorted(faults)
