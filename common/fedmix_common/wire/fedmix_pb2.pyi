from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "description", "ready", "result", "failure", "wants_backbone", "wants_budget", "chunk", "marks")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WANTS_BACKBONE_FIELD_NUMBER: _ClassVar[int]
    WANTS_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    description: str
    ready: Ready
    result: Result
    failure: Failure
    wants_backbone: bool
    wants_budget: Budget
    chunk: bytes
    marks: Marks
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., description: _Optional[str] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., wants_backbone: bool = ..., wants_budget: _Optional[_Union[Budget, _Mapping]] = ..., chunk: _Optional[bytes] = ..., marks: _Optional[_Union[Marks, _Mapping]] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("epsilon", "delta")
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    epsilon: float
    delta: float
    def __init__(self, epsilon: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("records", "holdout", "is_first_run")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_RUN_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedScalarFieldContainer[str]
    holdout: str
    is_first_run: bool
    def __init__(self, records: _Optional[_Iterable[str]] = ..., holdout: _Optional[str] = ..., is_first_run: bool = ...) -> None: ...

class CoordinatorMessage(_message.Message):
    __slots__ = ("welcome", "schema", "payload", "task", "cancel", "finish", "chunk", "is_late")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    IS_LATE_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    schema: str
    payload: Payload
    task: Task
    cancel: TaskId
    finish: Finish
    chunk: bytes
    is_late: bool
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., schema: _Optional[str] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., cancel: _Optional[_Union[TaskId, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., chunk: _Optional[bytes] = ..., is_late: bool = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("name", "tensors")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, name: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("instance", "name", "site_key", "host", "slot")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SITE_KEY_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    instance: str
    name: str
    site_key: str
    host: str
    slot: int
    def __init__(self, instance: _Optional[str] = ..., name: _Optional[str] = ..., site_key: _Optional[str] = ..., host: _Optional[str] = ..., slot: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("name", "slot", "experiment", "method", "backbone")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENT_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_FIELD_NUMBER: _ClassVar[int]
    name: str
    slot: int
    experiment: str
    method: str
    backbone: str
    def __init__(self, name: _Optional[str] = ..., slot: _Optional[int] = ..., experiment: _Optional[str] = ..., method: _Optional[str] = ..., backbone: _Optional[str] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("fingerprint", "records", "device", "platform", "base", "min_records")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    MIN_RECORDS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    records: int
    device: str
    platform: str
    base: str
    min_records: int
    def __init__(self, fingerprint: _Optional[str] = ..., records: _Optional[int] = ..., device: _Optional[str] = ..., platform: _Optional[str] = ..., base: _Optional[str] = ..., min_records: _Optional[int] = ...) -> None: ...

class TaskId(_message.Message):
    __slots__ = ("run", "round", "attempt")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    run: str
    round: int
    attempt: int
    def __init__(self, run: _Optional[str] = ..., round: _Optional[int] = ..., attempt: _Optional[int] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("id", "kind", "clients", "host_workers", "payloads", "base", "request", "roster")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Task.Kind]
        MEANS: _ClassVar[Task.Kind]
        TRAIN: _ClassVar[Task.Kind]
        EVALUATE: _ClassVar[Task.Kind]
        FINE_TUNE: _ClassVar[Task.Kind]
        COMPARE: _ClassVar[Task.Kind]
        VALIDATE: _ClassVar[Task.Kind]
        STATISTICS: _ClassVar[Task.Kind]
        MEAN_SUMS: _ClassVar[Task.Kind]
        UPLOAD: _ClassVar[Task.Kind]
        OPEN: _ClassVar[Task.Kind]
    KIND_UNSPECIFIED: Task.Kind
    MEANS: Task.Kind
    TRAIN: Task.Kind
    EVALUATE: Task.Kind
    FINE_TUNE: Task.Kind
    COMPARE: Task.Kind
    VALIDATE: Task.Kind
    STATISTICS: Task.Kind
    MEAN_SUMS: Task.Kind
    UPLOAD: Task.Kind
    OPEN: Task.Kind
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    HOST_WORKERS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    id: TaskId
    kind: Task.Kind
    clients: _containers.RepeatedScalarFieldContainer[str]
    host_workers: int
    payloads: _containers.RepeatedScalarFieldContainer[str]
    base: str
    request: str
    roster: Roster
    def __init__(self, id: _Optional[_Union[TaskId, _Mapping]] = ..., kind: _Optional[_Union[Task.Kind, str]] = ..., clients: _Optional[_Iterable[str]] = ..., host_workers: _Optional[int] = ..., payloads: _Optional[_Iterable[str]] = ..., base: _Optional[str] = ..., request: _Optional[str] = ..., roster: _Optional[_Union[Roster, _Mapping]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("identity", "key", "signature", "nonce", "records", "min_sites", "is_wide")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    MIN_SITES_FIELD_NUMBER: _ClassVar[int]
    IS_WIDE_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    key: bytes
    signature: bytes
    nonce: bytes
    records: int
    min_sites: int
    is_wide: bool
    def __init__(self, identity: _Optional[bytes] = ..., key: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., records: _Optional[int] = ..., min_sites: _Optional[int] = ..., is_wide: bool = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("attempt", "members")
    class MembersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Offer
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    members: _containers.MessageMap[str, Offer]
    def __init__(self, attempt: _Optional[int] = ..., members: _Optional[_Mapping[str, Offer]] = ...) -> None: ...

class Headline(_message.Message):
    __slots__ = ("figures", "below_chance")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    BELOW_CHANCE_FIELD_NUMBER: _ClassVar[int]
    figures: _containers.ScalarMap[str, float]
    below_chance: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, figures: _Optional[_Mapping[str, float]] = ..., below_chance: _Optional[_Iterable[str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("id", "payloads", "records", "loss", "means", "offer", "headline", "seed")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    MEANS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    HEADLINE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    id: TaskId
    payloads: _containers.RepeatedCompositeFieldContainer[Payload]
    records: int
    loss: float
    means: _containers.RepeatedScalarFieldContainer[int]
    offer: Offer
    headline: Headline
    seed: bytes
    def __init__(self, id: _Optional[_Union[TaskId, _Mapping]] = ..., payloads: _Optional[_Iterable[_Union[Payload, _Mapping]]] = ..., records: _Optional[int] = ..., loss: _Optional[float] = ..., means: _Optional[_Iterable[int]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., headline: _Optional[_Union[Headline, _Mapping]] = ..., seed: _Optional[bytes] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("id", "message", "exit_code")
    ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    id: TaskId
    message: str
    exit_code: int
    def __init__(self, id: _Optional[_Union[TaskId, _Mapping]] = ..., message: _Optional[str] = ..., exit_code: _Optional[int] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("exit_code", "message")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    message: str
    def __init__(self, exit_code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
