"""What a site writes in its audit log about one connection."""

from collections.abc import Mapping

from fedmix_client.site.policy import SitePolicy
from fedmix_common.audit import AuditLog
from fedmix_common.errors import ConflictError, RefusedError
from fedmix_common.masking import MIN_RECORDS, MIN_SITES
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.wire import fedmix_pb2 as pb


class AuditTrail:
    def __init__(self, audit: AuditLog, policy: SitePolicy) -> None:
        self._audit, self._policy = audit, policy
        self._has_joined = False
        self._roster: dict[str, int] = {}  # the last, which is the one that a seed opens

    @property
    def is_kept(self) -> bool:
        return self._audit.path is not None

    def joined(self, name: str) -> None:
        self._audit, self._has_joined = self._audit.about(site=name), True
        self._audit.record("joined")
        sites, records = self._policy.min_sites, self._policy.fewest_records
        if sites < MIN_SITES or records < MIN_RECORDS:
            self._audit.record("consent", to="small sums", min_sites=sites, min_records=records)

    def ended(self, reason: str | BaseException) -> None:
        """Only a refusal's words are kept, since other errors may quote records."""
        if isinstance(reason, RefusedError | ConflictError):
            self._audit.record("refused", reason=str(reason))
        elif self._has_joined:
            words = reason if isinstance(reason, str) else type(reason).__name__
            self._audit.record("left", reason=words)

    def sending(
        self, message: pb.WorkerMessage, task: pb.Task | None, payloads: Mapping[str, FlatTensors]
    ) -> None:
        """The hash is of the payloads' bytes in order, or of the message if it has none."""
        what, audit = str(message.WhichOneof("body")), self._audit
        if task:
            kind = pb.Task.Kind.Name(task.kind) if task.kind in pb.Task.Kind.values() else "?"
            audit = audit.about(run=task.id.run, round=task.id.round, task=kind.lower())
            if task.kind == pb.Task.UPLOAD:
                members = sorted(task.roster.members.items())
                self._roster = {name: offer.records for name, offer in members}
            if task.kind in (pb.Task.UPLOAD, pb.Task.OPEN):
                audit = audit.about(attempt=task.roster.attempt, roster=self._roster)
        if task and payloads:
            buffers = (flat.buffer.data for flat in payloads.values())
            audit.sent(", ".join(payloads), *buffers, masked=task.kind == pb.Task.UPLOAD)
            return
        if message.result.HasField("offer"):
            what = "offer and headline" if message.result.HasField("headline") else "offer"
        audit.sent("seed" if message.result.seed else what, message.SerializeToString())
