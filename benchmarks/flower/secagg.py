"""Times Flower's own SecAgg+ workflow and client mod, in one process, with no network.

Prints one JSON line: the medians of a round's CPU time, and one site's upload in 10^6 bytes.
"""

import argparse
import json
import logging
import os
import statistics
import time

from rounds import ENV, make_model

os.environ.update(ENV)

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.serde import recorddict_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

RECORDS = 1000  # Flower's max_weight, at which it is most exact


class TimedFedAvg(FedAvg):
    """The workflow hands it the mean once for each site, which it then averages again."""

    def aggregate_fit(self, server_round, results, failures):
        assert not failures, failures
        began = time.thread_time()
        result = super().aggregate_fit(server_round, results, failures)
        self.seconds = time.thread_time() - began
        return result


class LocalGrid:
    def __init__(self, trained):
        self.seconds, self.replies = 0.0, []
        self._trained = {node: ndarrays_to_parameters(own) for node, own in trained.items()}
        self._contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in trained}

    def send_and_receive(self, messages, timeout=None):
        began = time.thread_time()
        replies = [self._answer(message) for message in messages]
        self.seconds += time.thread_time() - began
        self.replies += replies
        return replies

    def _answer(self, sent):
        node, records = sent.metadata.dst_node_id, dict(sent.content)
        for name, own in sent.content.config_records.items():
            records[name] = ConfigRecord(dict(own))  # the mod changes them
        message = Message(RecordDict(records), node, sent.metadata.message_type)
        return secaggplus_mod(message, self._contexts[node], self._fit)

    def _fit(self, message, context):
        result = FitRes(Status(Code.OK, ""), self._trained[context.node_id], RECORDS, {})
        return Message(compat.fitres_to_recorddict(result, keep_input=True), reply_to=message)


def one_round(model, trained, shares):
    grid, state = LocalGrid(trained), RecordDict()
    state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    start = ndarrays_to_parameters(model)
    state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(start, True)
    context = LegacyContext(Context(1, 0, {}, state, {}), strategy=TimedFedAvg())
    for node in trained:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    began = time.thread_time()
    SecAggPlusWorkflow(shares, reconstruction_threshold=shares // 2 + 1)(grid, context)
    seconds = time.thread_time() - began
    result = compat.arrayrecord_to_parameters(context.state[MAIN_PARAMS_RECORD], True)
    exact = sum(np.concatenate(own).astype(np.float64) for own in trained.values()) / len(trained)
    error = np.concatenate(parameters_to_ndarrays(result)) - exact
    sent = sum(recorddict_to_proto(own.content).ByteSize() for own in grid.replies)
    return {
        "site_seconds": grid.seconds / len(trained),
        "coordinator_seconds": seconds - grid.seconds,
        "strategy_seconds": context.strategy.seconds,  # of those
        "upload_mb": sent / len(trained) / 1e6,
        "rms_error": float(np.sqrt(np.mean(error**2))),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--shares", type=int, help="a site and its neighbours; default: all sites")
    parser.add_argument("--megabytes", type=float, default=14)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    rng, model = np.random.default_rng(1), [own / 20 for own in make_model(options.megabytes)]
    trained = {
        node: [own + rng.standard_normal(len(own), np.float32) / 100 for own in model]
        for node in range(2, options.sites + 2)
    }
    shares = options.shares or options.sites
    rounds = [one_round(model, trained, shares) for _ in range(options.rounds)]
    print(json.dumps({key: statistics.median(own[key] for own in rounds) for key in rounds[0]}))
