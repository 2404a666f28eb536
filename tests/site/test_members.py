"""Values that do not change are summed with the same sites only."""

import json

import pytest

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.releases import Releases
from fedmix_common.audit import site_audit
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.errors import RefusedError
from support.one_site import experiment, write


def started(path, **policy):
    dataset = read_dataset(path, Request.of(experiment().data))
    return Releases(dataset, str(path), SitePolicy(**policy), experiment(), dry=False)


def test_only_an_opened_sum_binds_the_site_and_only_for_its_kind(table):
    started(table).check_members("means", "abd")
    started(table).note_members("means", "abc")
    started(table).note_members("means", "cba")
    started(table).note_members("statistics", "abd")
    for step in (started(table).check_members, started(table).note_members):
        with pytest.raises(RefusedError, match=r"0 of those are gone, and 1 are new.*new-release"):
            step("means", "abcd")


def test_a_start_with_consent_allows_one_other_set_of_sites(table):
    started(table).note_members("means", "abc")
    releases = started(table, allow_new_release=True)
    releases.note_members("means", "abd")
    with pytest.raises(RefusedError):
        releases.check_members("means", "abe")
    for members in ("abc", "abd"):
        started(table).note_members("means", members)
    (line,) = map(json.loads, site_audit().path.read_text().splitlines())
    assert (line["event"], line["members"]) == ("consent", [*"abd"])


def test_a_site_that_accepts_any_sum_is_not_bound(table):
    started(table).note_members("means", "abc")
    started(table, min_sites=1).note_members("means", "abd")
    assert [each.members for each in started(table).entry.openings] == [(*"abc",), (*"abd",)]


def test_mended_files_keep_their_members(table):
    started(table).note_members("statistics", "abc")
    write(table, table.read_text().splitlines()[1:], "years,city,label")
    with pytest.raises(RefusedError, match="summed with other sites"):
        started(table).check_members("statistics", "abd")
