"""Sites' halves of a masked sum, with the test as their coordinator."""

from dataclasses import replace

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.sums import SiteSums
from fedmix_common.masking.roster import words_for
from fedmix_common.masking.words import Words
from fedmix_common.tensors.codec import layout_of
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.rounds.sum_collectors import UploadCollector
from support.sites import sites_experiment

MOST_SITES = 50
EXPERIMENT = sites_experiment({"partition.clients": MOST_SITES})


def site(name, policy=None, experiment="", method=""):
    welcome = pb.Welcome(name=name, experiment=experiment, method=method)
    return SiteSums(replace(policy or SitePolicy(), min_records=0), EXPERIMENT, welcome)


def task(run="run", number=1, kind=pb.Task.TRAIN, **fields):
    return pb.Task(id=pb.TaskId(run=run, round=number), kind=kind, **fields)


def roster_of(sites, addends, attempt=1):
    offers = {name: own.offer(task(), {}, addends[name]) for name, own in sites.items()}
    return pb.Roster(attempt=attempt, members=offers)


def words_of(addend):
    return addend.words or Words.for_addends(layout_of(addend.tensors), MOST_SITES)


def opened(words, uploads, seeds):
    """What a coordinator makes of them: the sum, or None."""
    collector = UploadCollector("sum", words)
    for upload in uploads:
        collector.add(None, None, {"sum": next(iter(upload.values()))})
    return collector.opened(dict(enumerate(seeds)))


def masked_sum(addends):
    sites = {name: site(name, SitePolicy(min_sites=1)) for name in addends}
    roster = roster_of(sites, addends)
    uploads = [own.upload(roster) for own in sites.values()]
    words = words_for(words_of(next(iter(addends.values()))), roster)
    return opened(words, uploads, [own.open(1) for own in sites.values()]), words
