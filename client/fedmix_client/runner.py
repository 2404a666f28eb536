"""A worker's data, model and device, and the tasks that it does with them. Runs on one thread."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from fedmix_client.budget.failures import telling_nothing
from fedmix_client.client_data import BenchmarkData, BudgetSiteData, ClientData, PlainSiteData
from fedmix_client.comparison import compare_with_alone
from fedmix_client.engines.choice import make_engine
from fedmix_client.engines.device_cache import DeviceCache, room_on
from fedmix_client.engines.replica import Job, Trained
from fedmix_client.held_model import HeldModel
from fedmix_client.means.sharing import noise_pool
from fedmix_client.plan import WorkerPlan
from fedmix_client.site.membership import check_federation
from fedmix_common.cores import available_cores
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_common.determinism import repeatable
from fedmix_common.devices import describe_device, open_device, use_threads
from fedmix_common.errors import InputError, MembershipError
from fedmix_common.evaluation import evaluate, outputs_of
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.masking.addend import Addend
from fedmix_common.masking.scores import headline_of, score_addend
from fedmix_common.methods.base import Method
from fedmix_common.methods.catalogue import make_method
from fedmix_common.methods.context import Tensors
from fedmix_common.methods.custom import MethodFile, tracing_mistakes
from fedmix_common.models import build_model, mean_shape, resolve_factory
from fedmix_common.models.mix_point import HiddenMixPoint
from fedmix_common.pretrained import store
from fedmix_common.pretrained.features import Hardware
from fedmix_common.seeds import random_for
from fedmix_common.tasks import Score
from fedmix_common.tensors.codec import join_groups, pack, split_groups, unpack
from fedmix_common.tensors.flat import FlatTensors, MalformedError
from fedmix_common.updates.pipeline import Upload
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_client.budget.site import BudgetSite
    from fedmix_client.site.site import Site
    from fedmix_client.site.sums import SiteSums

log = logging.getLogger("fedmix")
Payloads = Mapping[str, FlatTensors]
Answer = tuple[pb.Result, Payloads]
# The only tasks that a site does under a budget.
_BEFORE_THE_SCHEMA = (pb.Task.STATISTICS, pb.Task.UPLOAD, pb.Task.OPEN)
_PAID_FOR = (*_BEFORE_THE_SCHEMA, pb.Task.MEAN_SUMS, pb.Task.TRAIN, pb.Task.EVALUATE)


class TaskRunner:
    _told: Experiment
    _experiment: Experiment  # with the values that suit the data
    _data: ClientData
    _site: "Site"
    _budget_site: "BudgetSite | None" = None  # in its place, under a budget
    _sums: "SiteSums"

    def __init__(self, plan: WorkerPlan, slot: int) -> None:
        self._plan = plan
        self._cores = available_cores()
        use_threads(min(plan.threads or 1, self._cores))
        self._device = open_device(plan.device, slot, hide_others=plan.owns_process)
        self._factory = resolve_factory(plan.model) if isinstance(plan.model, str) else plan.model
        self._method_file: MethodFile | None = None
        self._made_from: tuple[object, ...] | None = None
        self._held = HeldModel()

    def greet(self, experiment: Experiment, welcome: pb.Welcome, salt: str) -> pb.WorkerMessage:
        """A site describes its data, and a benchmark worker gets ready at once."""
        self._told, self._method_digest = experiment, welcome.method
        self._backbone = (
            Backbone.model_validate_json(welcome.backbone) if welcome.backbone else None
        )
        self._load_own_code()
        if self._plan.data is None:
            return self.prepare(None)
        from fedmix_client.budget.site import BudgetSite  # benchmark workers need none of these
        from fedmix_client.site.site import Site
        from fedmix_client.site.sums import SiteSums

        self._made_from, self._budget_site, policy = None, None, self._plan.policy
        if policy.epsilon and not experiment.has_budget:
            log.info("The run has no privacy budget, so this site asks for one.")
            wanted = pb.Budget(epsilon=policy.epsilon, delta=policy.delta)
            return pb.WorkerMessage(wants_budget=wanted)
        with tracing_mistakes(self._method_file):
            check_federation(
                self._plan.policy, experiment, make_method(experiment, self._method_file)
            )
        self._sums = SiteSums(self._plan.policy, experiment, welcome)
        if experiment.has_budget:
            self._budget_site = BudgetSite(self._plan.data, policy, experiment, self._plan.settings)
            log.info("Its privacy budget is %s.", self._budget_site.spending.budget)
        else:
            self._site = Site(self._plan.data, policy, experiment, self._plan.settings)
        description = self._either_site().describe().public().model_dump_json()
        return pb.WorkerMessage(description=description, marks=self._either_site().marks(salt))

    def spent(self) -> str | None:
        return self._budget_site.report() if self._budget_site else None

    def _refuse_without_budget(self) -> None:
        if not self._budget_site and (self._told.has_budget or self._plan.policy.epsilon):
            raise MembershipError("This site does nothing until the run has a privacy budget.")

    def _either_site(self) -> "Site | BudgetSite":
        return self._budget_site or self._site

    def prepare(self, schema: DataSchema | None, *, is_late: bool = False) -> pb.WorkerMessage:
        experiment, self._agreed = self._told, schema
        if schema:
            self._refuse_without_budget()
        if schema and is_late and not self._budget_site:  # whose refusal would tell of its records
            self._site.compare_units(schema)
        self._backbone = backbone = schema.backbone if schema else self._backbone
        if backbone and not store.is_kept(backbone.digest):
            return pb.WorkerMessage(wants_backbone=True)
        if self._made_from != (sources := (experiment, schema, self._method_digest, backbone)):
            self._made_from = None
            hardware = Hardware(self._device, min(self._plan.threads or self._cores, self._cores))
            if schema:
                self._data = (
                    BudgetSiteData(self._budget_site, schema, hardware)
                    if self._budget_site
                    else PlainSiteData(experiment, self._site, schema, hardware)
                )
                self._sums.agree_on(schema)
            else:
                path = self._plan.benchmark_data
                self._data = BenchmarkData(experiment, path, backbone, hardware)
            choices = choices_for(experiment, self._data.schema)
            self._experiment = experiment = with_choices(experiment, choices)
            make_model = partial(build_model, experiment, self._data.schema, self._factory)
            self._make_engine = partial(
                make_engine, experiment, self._data.schema, make_model, self._device
            )
            self._engine = self._make_engine()
            self._cache = DeviceCache(self._device, room_on(self._device))
            with tracing_mistakes(self._method_file):
                self._held.attach(self._engine, self._new_method())
            self._made_from = sources
        ready = pb.Ready(
            device=str(self._device), platform=self._platform(), base=self._held.digest
        )
        if schema:
            ready.min_records = self._plan.policy.fewest_records
        ready.MergeFrom(self._data.ready)
        return pb.WorkerMessage(ready=ready)

    def go_on_with(self, files: FlatTensors) -> pb.WorkerMessage:
        """Prepare again, with the backbone that was wanted."""
        assert self._backbone
        store.keep_tensors(unpack(files), self._backbone.digest)
        return self.prepare(self._agreed)

    def do(self, task: pb.Task, payloads: Payloads, interrupted: Callable[[], bool]) -> Answer:
        if self._plan.data is not None:
            self._refuse_without_budget()
        if not self._budget_site:
            return self._do(task, payloads, interrupted)
        if task.kind not in _PAID_FOR or not (self._made_from or task.kind in _BEFORE_THE_SCHEMA):
            raise MembershipError("The coordinator asks for what a privacy budget does not cover.")
        with telling_nothing(interrupted):
            return self._do(task, payloads, interrupted)

    def _do(self, task: pb.Task, payloads: Payloads, interrupted: Callable[[], bool]) -> Answer:
        if self._plan.data is not None:
            if len(task.clients) != 1:
                raise MalformedError("a site is exactly one client")
            if self._plan.threads is None and self._device.type == "cpu":
                torch.set_num_threads(max(1, self._cores // max(1, task.host_workers)))
            match task.kind:
                case pb.Task.UPLOAD:
                    return pb.Result(), self._sums.upload(task.roster)
                case pb.Task.OPEN:
                    return pb.Result(seed=self._sums.open(task.roster.attempt)), {}
                case pb.Task.STATISTICS | pb.Task.MEAN_SUMS:
                    return self._offer(task, payloads, self._addend(task))
        model = self._experiment.model
        is_builtin = not model.is_custom and ":" not in model.name
        is_builtin |= model.is_pretrained and not model.is_tuned
        with repeatable(self._device, is_builtin=is_builtin), tracing_mistakes(self._method_file):
            if "model" in payloads:
                self._held.load(payloads["model"], payloads.get("base"), task.base)
            match task.kind, "model" in payloads:
                case pb.Task.TRAIN, True:
                    return self._train(task, payloads, interrupted)
                case pb.Task.EVALUATE, True if self._budget_site:
                    return self._noisy_score(self._budget_site, task, payloads)
                case pb.Task.VALIDATE | pb.Task.EVALUATE | pb.Task.FINE_TUNE, True:
                    return self._score(task, payloads, interrupted)
                case pb.Task.COMPARE, True:
                    return self._compare(task, payloads, interrupted)
                case pb.Task.MEANS, _:
                    return self._make_means(task)
        raise MalformedError("the task is of an unknown kind, or came without a model")

    def _addend(self, task: pb.Task) -> Addend:
        """For a sum that needs no model."""
        if task.kind == pb.Task.STATISTICS:
            return self._either_site().statistics(task.request)
        if self._made_from and re.fullmatch(r"[0-9]{1,15}", task.request):
            return self._either_site().centres_addend(int(task.request))
        raise MalformedError("class centres were asked for too early, or without a record count")

    def _offer(self, task: pb.Task, payloads: Payloads, addend: Addend) -> Answer:
        return pb.Result(offer=self._sums.offer(task, payloads, addend)), {}

    def _train(self, task: pb.Task, payloads: Payloads, interrupted: Callable[[], bool]) -> Answer:
        pipeline = self._held.pipeline
        if self._plan.data is not None and not pipeline.masking:
            self._sums.refuse_unmasked("updates")
        upload = Upload(pipeline, payloads["model"], len(task.clients), self._device)
        places = {client: str(index) for index, client in enumerate(task.clients)}
        losses, states, extras = [], {}, {}

        def deliver(job: Job, trained: Trained) -> None:
            weights = trained.model.state_dict()
            self._held.check_frozen(weights)
            records = self._data.records(job.client)
            upload.add(weights, records)
            losses.append(0.0 if self._experiment.has_budget else trained.loss * records)
            state = join_groups({"state": trained.state, "local": self._held.local_part(weights)})
            states[places[job.client]] = self._data.keep_state(task, state)
            if pipeline.method_aggregates:
                extras[places[job.client]] = trained.extras

        self._engine.train(self._jobs(task, payloads), deliver, interrupted)
        records = sum(map(self._data.records, task.clients))
        loss = math.fsum(losses) / records
        if masking := pipeline.masking:
            return self._offer(task, payloads, masking.at_worker(upload.packed(), loss, records))
        return pb.Result(records=records, loss=loss), {
            "update": upload.packed(),
            "state": pack(join_groups(states)),
            "extras": pack(join_groups(extras)),
        }

    def _score(self, task: pb.Task, payloads: Payloads, interrupted: Callable[[], bool]) -> Answer:
        """Each client's model on its own held-out records, after plain fine-tuning if asked."""
        data, scores = self._data, dict[str, Score]()
        epochs = self._experiment.personal.epochs if task.kind == pb.Task.FINE_TUNE else 0
        records_of = data.validation if task.kind == pb.Task.VALIDATE else data.held_out

        def score(job: Job, model: torch.nn.Module) -> None:
            scores[job.client] = evaluate(model, data.schema, records_of(job.client))

        for job in self._jobs(task, payloads):
            if epochs:
                train = job.train.model_copy(update={"epochs": epochs, "steps": None})
                tuning = replace(job, method=Method(), train=train, lr=train.lr)
                self._engine.train([tuning], lambda job, done: score(job, done.model), interrupted)
            else:
                score(job, self._engine.model_with(job.local))
        if self._plan.data is None:
            sums = {str(index): scores[client].sums for index, client in enumerate(task.clients)}
            return pb.Result(), {"scores": pack(join_groups(sums))}
        (own,) = scores.values()
        result, _ = self._offer(task, payloads, score_addend(own))
        if own.records and task.kind != pb.Task.VALIDATE:
            result.headline.CopyFrom(headline_of(own.at(*json.loads(task.request or "[null]"))))
        return result, {}

    def _noisy_score(self, site: "BudgetSite", task: pb.Task, payloads: Payloads) -> Answer:
        (job,) = self._jobs(task, payloads)
        outputs = outputs_of(self._engine.model_with(job.local), self._data.schema, site.test)
        addend, score = site.score_addend(self._experiment, task, outputs)
        result, _ = self._offer(task, payloads, addend)
        if score:
            result.headline.figures.update(headline_of(score).figures)
        return result, {}

    def _compare(
        self, task: pb.Task, payloads: Payloads, interrupted: Callable[[], bool]
    ) -> Answer:
        """The result is for the site's owner alone."""
        (job,) = self._jobs(task, payloads)
        schema, test = self._data.schema, self._data.held_out(job.client)
        shared = evaluate(self._engine.model_with(job.local), schema, test)
        validation = self._data.validation(job.client)
        compare_with_alone(self._make_engine, job, validation, test, shared, interrupted)
        return pb.Result(), {}

    def _make_means(self, task: pb.Task) -> Answer:
        if self._experiment.shares_centres:
            return pb.Result(), {"means": pack(self._data.class_sums(task.clients))}
        if self._plan.data is not None:
            self._sums.refuse_unmasked("means")
        made = [self._means(client, task.id.round) for client in task.clients]
        if not (parts := [means for means in made if len(means)]):
            return pb.Result(), {}
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        return pb.Result(means=map(len, made)), {"means": pack({"x": x.float(), "y": y.float()})}

    def _jobs(self, task: pb.Task, payloads: Payloads) -> Iterator[Job]:
        """One at a time, since a task may hold thousands."""
        experiment, number = self._experiment, task.id.round
        pool = Means(**tensors) if (tensors := _tensors(payloads, "pool")) else None
        states, messages = (split_groups(_tensors(payloads, name)) for name in ("state", "message"))
        for index, client in enumerate(task.clients):
            kept = split_groups(self._data.load_state(task, states[str(index)]))
            records, noise = self._data.records(client), None
            if task.kind == pb.Task.TRAIN:
                noise = self._data.pay_for_round(experiment, client, number)
            yield Job(
                client=client,
                round=number,
                subset=self._cache.subset(client, self._data.subset(client)),
                method=self._new_method(),
                train=experiment.train.for_client(records),
                lr=experiment.train.lr_in(number, experiment.rounds),
                pool=self._control_pool(client, number) or pool,
                others=self._data.others,
                state=kept["state"],
                local=kept["local"],
                message=messages[str(index)],
                seed=self._data.seed(),
                noise=noise,
                records=records,
            )

    def _means(self, client: str, round_number: int) -> Means:
        encode = None
        if layer := self._experiment.method.layer:
            model = self._engine.model_with({})
            encode = HiddenMixPoint(model, model.get_submodule(layer)).encode_records
        return self._data.means(client, round_number, encode)

    def _control_pool(self, client: str, round_number: int) -> Means | None:
        """What the paper's controls give a client in place of the pool."""
        experiment, schema = self._experiment, self._data.schema
        if experiment.means.source == "own":
            return self._means(client, round_number)
        if experiment.means.source == "noise":
            shape = mean_shape(experiment, schema, self._engine.replica.model)
            rng = random_for(experiment.seed, "noise pool", round_number, client)
            return noise_pool(experiment, schema, shape, rng)
        return None

    def _new_method(self) -> Method:
        return make_method(self._experiment, self._method_file)

    def _load_own_code(self) -> None:
        plan, experiment = self._plan, self._told
        rule = "and a worker runs only code that its owner names. Start it with"
        if experiment.model.is_custom and self._factory is None:
            raise InputError(f"This run trains a custom model, {rule} --model FILE.py:make.")
        if not experiment.method.is_custom:
            self._method_file = None
        elif plan.method is None:
            raise InputError(f"This run has a custom method, {rule} --method FILE.py:CLASS.")
        elif not self._method_file or self._method_file.digest != self._method_digest:
            self._method_file = MethodFile(plan.method)
            if self._method_file.digest != self._method_digest:
                raise InputError(
                    f"{plan.method} is not the coordinator's method. Use an exact copy of its "
                    "file, and name the same class."
                )

    def _platform(self) -> str:
        threads = [f"threads {torch.get_num_threads()}"] if self._plan.data is None else []
        precision, version = self._engine.replica.precision, f"torch {torch.__version__}"
        return ", ".join([describe_device(self._device), *threads, precision, version])


def _tensors(payloads: Payloads, name: str) -> Tensors:
    return unpack(payloads[name]) if name in payloads else {}
