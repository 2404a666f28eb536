"""A run's folder: what it holds, and whether an experiment may go on in it. It has no secrets."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedmix_common.data.backbone import Backbone
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import ConflictError, InputError, StorageError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.loading import to_toml
from fedmix_common.methods.custom import method_digest
from fedmix_common.pretrained import store
from fedmix_common.storage import write_atomically
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.state import GlobalState
from fedmix_server.storage.checkpoints import Checkpoints
from fedmix_server.storage.details import PARTITION_FILE, Details
from fedmix_server.storage.header import (
    EXPERIMENT_FILE,
    HEAD_FOLDER,
    INFO_FILE,
    RunHeader,
    as_stored,
    differences,
    read_experiment,
    read_header,
)
from fedmix_server.storage.lock import exclusive
from fedmix_server.storage.metrics import METRICS_FILE, MetricsLog, RoundMetrics

REPORT_FILE = "report.html"
_MODEL_FILE = "model.safetensors"
_BASE_FILE = "base.safetensors"
_POOL_FILE = "pool.safetensors"
_BACKBONE = "backbone"
_OWN_NAMES = (
    _BACKBONE,
    _POOL_FILE,
    _BASE_FILE,
    PARTITION_FILE,
    EXPERIMENT_FILE,
    METRICS_FILE,
    _MODEL_FILE,
    REPORT_FILE,
    "checkpoints",
    "details",
)
_UPDATING = threading.Lock()  # a worker may join while another thread stores the base


class SiteEntry(BaseModel):
    """A site that has taken part. Of a run that began in format 1, only its name is known."""

    records: int = 0
    marks: list[str] = []  # hashes by which its records are known again
    holdout: str | None = None  # a hash of which records the model has not trained on


class RunInfo(RunHeader):
    """`run.json`."""

    fingerprint: str = ""  # of a benchmark's records and split, or a sites run's test set
    platforms: list[str] = Field([])  # workers' kinds of device, threads, precision and versions
    data_schema: DataSchema | None = None
    method: str = ""  # a hash of the user's own
    base: str = ""  # a hash of the tensors that are not averaged, if there are any
    local: list[str] = Field([])  # those of them that each client has its own values of
    delivered_round: int | None = None  # whose model is in model.safetensors
    sites: dict[str, SiteEntry] = Field({})
    statistics_of: list[str] = Field([])  # the sites whose statistics have been summed


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.metrics = MetricsLog(self.path / METRICS_FILE)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.details = Details(self.path / "details")
        self._info = self.path / INFO_FILE
        self._experiment = self.path / EXPERIMENT_FILE
        self._model = self.path / _MODEL_FILE

    def info(self) -> RunInfo:
        return read_header(self.path, RunInfo)

    def experiment(self) -> Experiment:
        self.info()
        return read_experiment(self.path)

    def schema(self) -> DataSchema:
        if not (schema := self.info().data_schema):
            raise InputError(f"The run in {self.path} has not started training.")
        return schema

    @property
    def head(self) -> "RunFolder":
        """The run that trains a pretrained model's head, before this one tunes the rest."""
        return RunFolder(self.path / HEAD_FOLDER)

    def backbone(self) -> Backbone | None:
        """The pretrained model that the run has trained with. Its files are then in the cache."""
        schema = self.info().data_schema if self._info.exists() and self._has_results() else None
        if schema and schema.backbone:
            store.keep_folder(self.path / _BACKBONE, schema.backbone.digest)
        return schema.backbone if schema else None

    def save_schema(self, schema: DataSchema) -> None:
        if schema.backbone:
            store.copy_to(self.path / _BACKBONE, schema.backbone.digest)
        self.update(data_schema=schema)

    def weights(self) -> dict[str, Tensor]:
        """The final model, also while it is being extended, or else the newest checkpoint's."""
        self.info()
        if self._model.exists():
            try:
                return safetensors.torch.load_file(self._model)
            except safetensors.SafetensorError:
                raise StorageError(f"{self._model} is damaged.") from None
        if state := self.checkpoints.newest():
            return unpack(self.base()) | unpack(state.delivered)
        raise InputError(f"The run in {self.path} has not finished a round.")

    def update(self, **changes: Any) -> None:
        with _UPDATING:
            self._write_info(self.info().model_copy(update=changes))

    def delivered_metrics(self) -> RoundMetrics:
        """Of the round whose model `weights` gives."""
        rounds = list(self.metrics)
        if not rounds:
            raise InputError(f"The run in {self.path} has not finished a round.")
        number = self.info().delivered_round
        if not self._model.exists() and (state := self.checkpoints.newest()):
            number = state.delivered_round
        return rounds[min(number or len(rounds), len(rounds)) - 1]

    def base(self) -> FlatTensors:
        path, digest = self.path / _BASE_FILE, self.info().base
        if not digest:
            return FlatTensors.empty(())
        with suppress(OSError, safetensors.SafetensorError):
            if (base := pack(safetensors.torch.load_file(path))).digest() == digest:
                return base
        raise StorageError(f"{path} is missing or damaged. Restore it, or choose another --out.")

    def save_base(self, base: FlatTensors, local: Collection[str]) -> None:
        if base.layout:
            write_atomically(self.path / _BASE_FILE, safetensors.torch.save(unpack(base)))
        self.update(base=base.digest() if base.layout else "", local=sorted(local))

    def pool(self) -> dict[str, Tensor] | None:
        """The class centres of a sites run. Without the file, sites are asked again."""
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.torch.load((self.path / _POOL_FILE).read_bytes())
        return None

    def save_pool(self, pool: dict[str, Tensor]) -> None:
        content = safetensors.torch.save({name: own.contiguous() for name, own in pool.items()})
        write_atomically(self.path / _POOL_FILE, content, secret=True)

    def save_model(self, state: GlobalState) -> None:
        weights = unpack(self.base()) | unpack(state.delivered)
        write_atomically(self._model, safetensors.torch.save(weights))
        self.update(delivered_round=state.delivered_round)

    def save_choices(self, experiment: Experiment, keys: Collection[str]) -> None:
        """Store the experiment with the values that suit its data."""
        if keys:
            self.update(chosen=sorted({*self.info().chosen, *keys}))
            write_atomically(self._experiment, to_toml(experiment))

    def end(self, state: str, error: str | None = None) -> None:
        """The last report goes first, so that a crash leaves none rather than an outdated one."""
        with suppress(OSError):
            (self.path / REPORT_FILE).unlink()
        self.update(state=state, error=error)

    def check_usable(self, experiment: Experiment) -> None:
        """Refuse a folder that holds anything which `experiment` would overwrite."""
        if not self._info.exists():
            for name in _OWN_NAMES:
                if (self.path / name).exists():
                    raise ConflictError(
                        f"{self.path} holds {name} but is not a run folder. Choose another --out."
                    )
        elif self._has_results() and (
            changes := differences(self.path, as_stored(experiment, self.path))
        ):
            raise ConflictError(
                f"{self.path} holds another experiment: {'; '.join(changes)}. "
                "Only [sites] may change, and rounds be raised unless the schedule is cosine or "
                "there is a privacy budget. Choose another --out for a new run."
            )
        elif self._has_results() and self.info().method != _digest_of_method(experiment):
            raise ConflictError(
                f"{experiment.method.name} has changed since the run in {self.path} began. "
                "Restore it, or choose another --out."
            )

    def has_begun(self) -> bool:
        return self._info.exists() and self._experiment.exists()

    def is_finished(self, experiment: Experiment) -> bool:
        return (
            self._model.exists()
            and self.info().state == "finished"
            and (self.experiment().rounds, self.experiment().stopping)
            == (experiment.rounds, experiment.stopping)
        )

    @contextmanager
    def opened(self, experiment: Experiment, fingerprint: str) -> Iterator[None]:
        """Hold the folder for one coordinator, to start or to resume `experiment`."""
        with exclusive(self.path):
            self.check_usable(experiment)
            if not self._has_results():
                info = RunInfo(fingerprint=fingerprint, method=_digest_of_method(experiment))
                is_again = experiment.is_sites_run and self.has_begun()
                if is_again and self.experiment().partition == experiment.partition:
                    info.statistics_of = self.info().statistics_of  # they will sum with no others
                if is_again and experiment.has_budget:
                    info.adopted = self.info().adopted
                self._write_info(info)
                self.details.clear()
                (self.path / _POOL_FILE).unlink(missing_ok=True)
            elif self.info().fingerprint not in (fingerprint, ""):
                what = f"test set {experiment.data.path}" if experiment.is_sites_run else "data"
                raise ConflictError(
                    f"The {what} has changed since the run in {self.path} began. "
                    "Restore it, or choose another --out."
                )
            if not self.is_finished(experiment):
                self._rewind()
                self.update(state="unfinished", error=None, fingerprint=fingerprint)
                write_atomically(self._experiment, to_toml(experiment))
            yield

    def _rewind(self) -> None:
        """Forget whatever was recorded after the newest whole checkpoint."""
        state = self.checkpoints.newest()
        reached, recorded = state.round if state else 0, self.metrics.count()
        if state is None and recorded > 2:
            raise StorageError(
                f"{self.path} has {recorded} rounds but no whole checkpoint, so it cannot resume. "
                "Restore its checkpoints folder, or choose another --out."
            )
        if recorded < reached:
            raise StorageError(
                f"{self.path}/metrics.jsonl has lost rounds: it has {recorded} of {reached}. "
                "Restore it, or choose another --out."
            )
        self.checkpoints.keep_only(range(reached + 1))
        self.metrics.keep_first(reached)
        for pattern in (".*.partial", "checkpoints/.*.partial", "details/.*.partial"):
            for partial in self.path.glob(pattern):
                partial.unlink()

    def _has_results(self) -> bool:
        return bool(self.metrics.count() or self.checkpoints.rounds() or self._model.exists())

    def _write_info(self, info: RunInfo) -> None:
        write_atomically(self._info, info.model_dump_json(indent=2) + "\n")


def _digest_of_method(experiment: Experiment) -> str:
    return method_digest(experiment.method.name) if experiment.method.is_custom else ""
