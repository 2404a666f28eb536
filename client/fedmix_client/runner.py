"""A worker's data, model and device, and the tasks that it does with them. Runs on one thread."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from fedmix_client.client_data import BenchmarkData, ClientData, SiteData
from fedmix_client.engines.replica import Job, Trained
from fedmix_client.engines.trainer import Trainer
from fedmix_client.plan import WorkerPlan
from fedmix_common.cores import available_cores
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_common.determinism import repeatable
from fedmix_common.devices import describe_device, open_device, use_threads
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.models import build_model, resolve_factory
from fedmix_common.tensors.codec import layout_of, pack, parameter_names, runs, runs_of, unpack
from fedmix_common.tensors.flat import FlatTensors, MalformedError, layout_difference
from fedmix_common.updates.change import changes_between, changes_from
from fedmix_common.updates.compression import compress
from fedmix_common.updates.exact_sum import ExactSum
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_client.site.site import Site

Answer = tuple[pb.Result, FlatTensors]


class TaskRunner:
    _experiment: Experiment
    _holdings: ClientData
    _site: "Site"
    _trainer: Trainer

    def __init__(self, plan: WorkerPlan, slot: int) -> None:
        self._plan = plan
        self._cores = available_cores()
        use_threads(min(plan.threads or 1, self._cores))
        self._device = open_device(plan.device, slot, hide_others=plan.owns_process)
        self._factory = resolve_factory(plan.model) if isinstance(plan.model, str) else plan.model
        self._made_from: tuple[Experiment, DataSchema | None] | None = None
        self._loaded: FlatTensors | None = None

    def greet(self, experiment: Experiment, salt: str) -> pb.WorkerMessage:
        """A site describes its data, and a benchmark worker gets ready at once."""
        if experiment.model.is_custom and self._factory is None:
            raise InputError(
                "This run trains a custom model, and a worker runs only code that its owner names. "
                "Start it with --model FILE.py:make."
            )
        self._experiment = experiment
        if self._plan.data is None:
            return self.prepare(None)
        from fedmix_client.site.site import Site  # benchmark workers start faster without it
        from fedmix_common.data.files.reading import with_reading_keys

        # Which of a workbook's sheets is read is for the site alone to say.
        data = with_reading_keys(
            experiment.data.model_copy(update={"sheet": None}), self._plan.settings
        )
        own = experiment.model_copy(update={"data": data})
        self._site, self._made_from = Site(self._plan.data, self._plan.policy, own), None
        marks = self._site.marks(salt)
        return pb.WorkerMessage(description=self._site.describe().model_dump_json(), marks=marks)

    def prepare(self, schema: DataSchema | None) -> pb.WorkerMessage:
        experiment = self._experiment
        if self._made_from != (experiment, schema):
            self._made_from = self._loaded = None
            self._holdings = (
                SiteData(experiment, self._site, schema)
                if schema
                else BenchmarkData(experiment, self._plan.benchmark_data)
            )
            make_model = partial(build_model, experiment, self._holdings.schema, self._factory)
            self._trainer = Trainer(experiment, self._holdings.schema, make_model, self._device)
            self._layout = layout_of(self._trainer.model.state_dict())
            self._parameters = parameter_names(self._trainer.model)
            self._made_from = experiment, schema
        ready = pb.Ready(device=str(self._device), platform=self._platform())
        ready.MergeFrom(self._holdings.ready)
        return pb.WorkerMessage(ready=ready)

    def do(
        self, task: pb.Task, held: Mapping[str, FlatTensors], interrupted: Callable[[], bool]
    ) -> Answer:
        """`held` is the newest model, pool and drift that the coordinator has sent."""
        model = self._experiment.model
        with repeatable(self._device, is_builtin=not model.is_custom and ":" not in model.name):
            return self._do(task, held, interrupted)

    def _do(
        self, task: pb.Task, held: Mapping[str, FlatTensors], interrupted: Callable[[], bool]
    ) -> Answer:
        if self._plan.data is not None:
            if len(task.clients) != 1:
                raise MalformedError("a site is exactly one client")
            if self._plan.threads is None and self._device.type == "cpu":
                torch.set_num_threads(max(1, self._cores // max(1, task.host_workers)))
        if model := held.get("model"):
            self._load(model)
        if task.kind == pb.Task.MEANS:
            return self._means(task)
        if task.kind == pb.Task.EVALUATE and model:
            return self._evaluate()
        if task.kind == pb.Task.TRAIN and model:
            return self._train(self._jobs(task, held), model, interrupted)
        raise MalformedError("the task is of an unknown kind, or came without a model")

    def _load(self, model: FlatTensors) -> None:
        if model is not self._loaded:
            if difference := layout_difference(self._layout, model.layout):
                raise InputError(f"This worker's model is not the coordinator's: {difference}.")
            self._trainer.load(unpack(model))
            self._loaded = model

    def _means(self, task: pb.Task) -> Answer:
        made = [
            self._holdings.means(self._trainer, client, task.id.round) for client in task.clients
        ]
        if not (parts := [means for means in made if len(means)]):
            return pb.Result(), FlatTensors.empty(())
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        return pb.Result(means=map(len, made)), pack({"x": x.float(), "y": y.float()})

    def _jobs(self, task: pb.Task, held: Mapping[str, FlatTensors]) -> list[Job]:
        holdings, pool, drift = self._holdings, None, None
        if "pool" in held and held["pool"].layout:
            pool = Means(**unpack(held["pool"]))
        if "drift" in held:
            parts = runs(held["drift"])[0].split([spec.values for spec in self._layout])
            drift = {s.name: p.view(s.shape) for s, p in zip(self._layout, parts, strict=True)}
        return [
            Job(client, task.id.round, holdings.share(client), pool, holdings.everyone, drift)
            for client in task.clients
        ]

    def _train(
        self, jobs: list[Job], model: FlatTensors, interrupted: Callable[[], bool]
    ) -> Answer:
        if len(jobs) > 1:
            return self._train_and_sum(jobs, model, interrupted)
        trained = self._trainer.train(jobs[0], interrupted)
        update = pack(trained.state, model.layout)
        if kind := self._experiment.aggregate.compress:
            update = compress(model, changes_from(model, update), self._parameters, kind)
        return pb.Result(records=len(jobs[0].share), loss=trained.loss), update

    def _train_and_sum(
        self, jobs: list[Job], model: FlatTensors, interrupted: Callable[[], bool]
    ) -> Answer:
        total, losses = ExactSum(model, self._experiment.clients_per_round, self._device), []
        layout, base = model.layout, [run.to(self._device) for run in runs(model)]

        def add(job: Job, trained: Trained) -> None:
            total.add(changes_between(layout, base, runs_of(trained.state, layout)), len(job.share))
            losses.append(trained.loss * len(job.share))

        self._trainer.train_all(jobs, add, interrupted)
        loss = math.fsum(losses) / total.records
        return pb.Result(records=total.records, loss=loss), total.flat

    def _evaluate(self) -> Answer:
        score = self._trainer.evaluate(self._holdings.held_out())
        loss = score.loss if score.records else 0.0
        return pb.Result(
            records=score.records, correct=score.correct, loss=loss
        ), FlatTensors.empty(())

    def _platform(self) -> str:
        parts = [
            describe_device(self._device),
            self._trainer.precision,
            f"torch {torch.__version__}",
        ]
        if self._plan.data is None:
            parts.insert(1, f"threads {torch.get_num_threads()}")
        return ", ".join(parts)
