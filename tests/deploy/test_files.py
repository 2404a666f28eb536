"""What the deployment files must say, checked without an engine."""

import re

import yaml

from fedmix_common.errors import InputError, UnreachableError
from support.deployment import ROOT


def test_every_engine_probes_the_coordinator_each_second_while_it_loads():
    compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    check = compose["services"]["server"]["healthcheck"]
    assert (check["interval"], check["retries"]) == ("1s", 24 * 3600)
    assert not {"start_period", "start_interval"} & check.keys()  # engines differ on both


def test_the_image_finds_a_driver_that_the_cluster_mounts():
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", last_stage, re.M)


def test_the_chart_tries_again_after_a_failure_that_may_pass():
    helpers = (ROOT / "deploy/helm/fedmix/templates/_helpers.tpl").read_text()
    final = yaml.safe_load(re.search(r"onExitCodes: (.+)", helpers)[1])["values"]
    assert InputError.exit_code in final
    assert UnreachableError.exit_code not in final
