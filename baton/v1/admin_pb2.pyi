from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("nodes", "model", "requests", "hosts", "controllers", "etcd_problems", "planner", "rollout")
    NODES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    CONTROLLERS_FIELD_NUMBER: _ClassVar[int]
    ETCD_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    PLANNER_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    model: str
    requests: int
    hosts: _containers.RepeatedCompositeFieldContainer[HostStatus]
    controllers: _containers.RepeatedCompositeFieldContainer[ControllerStatus]
    etcd_problems: _containers.RepeatedScalarFieldContainer[str]
    planner: PlannerStatus
    rollout: str
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., model: _Optional[str] = ..., requests: _Optional[int] = ..., hosts: _Optional[_Iterable[_Union[HostStatus, _Mapping]]] = ..., controllers: _Optional[_Iterable[_Union[ControllerStatus, _Mapping]]] = ..., etcd_problems: _Optional[_Iterable[str]] = ..., planner: _Optional[_Union[PlannerStatus, _Mapping]] = ..., rollout: _Optional[str] = ...) -> None: ...

class PlannerStatus(_message.Message):
    __slots__ = ("leader", "wanted_prefill", "wanted_decode", "notes", "decisions")
    LEADER_FIELD_NUMBER: _ClassVar[int]
    WANTED_PREFILL_FIELD_NUMBER: _ClassVar[int]
    WANTED_DECODE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    leader: str
    wanted_prefill: int
    wanted_decode: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    decisions: _containers.RepeatedCompositeFieldContainer[PlannerDecision]
    def __init__(self, leader: _Optional[str] = ..., wanted_prefill: _Optional[int] = ..., wanted_decode: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., decisions: _Optional[_Iterable[_Union[PlannerDecision, _Mapping]]] = ...) -> None: ...

class PlannerDecision(_message.Message):
    __slots__ = ("time_s", "prefill", "decode", "reason")
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    time_s: float
    prefill: int
    decode: int
    reason: str
    def __init__(self, time_s: _Optional[float] = ..., prefill: _Optional[int] = ..., decode: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class HostStatus(_message.Message):
    __slots__ = ("address", "prefill", "decode", "max_nodes")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    address: str
    prefill: int
    decode: int
    max_nodes: int
    def __init__(self, address: _Optional[str] = ..., prefill: _Optional[int] = ..., decode: _Optional[int] = ..., max_nodes: _Optional[int] = ...) -> None: ...

class ControllerStatus(_message.Message):
    __slots__ = ("id", "url", "admin_address", "pid")
    ID_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    ADMIN_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    id: str
    url: str
    admin_address: str
    pid: int
    def __init__(self, id: _Optional[str] = ..., url: _Optional[str] = ..., admin_address: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("id", "role", "state", "address", "pid", "kernel", "tensor_parallel_size", "blocks_total", "blocks_held", "running", "waiting", "requests_served", "kv_bytes_sent", "kv_bytes_received", "preemptions", "problem", "graph_steps", "eager_steps", "rank_pids", "prompt_tokens_computed", "link_bytes_per_s", "link_tokens_per_s", "link_warning", "draft_tokens", "draft_tokens_accepted", "block_size", "kv_transport", "sequences_moved_out", "sequences_moved_in")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_HELD_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_SERVED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    GRAPH_STEPS_FIELD_NUMBER: _ClassVar[int]
    EAGER_STEPS_FIELD_NUMBER: _ClassVar[int]
    RANK_PIDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINK_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINK_WARNING_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_MOVED_OUT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_MOVED_IN_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: str
    address: str
    pid: int
    kernel: str
    tensor_parallel_size: int
    blocks_total: int
    blocks_held: int
    running: int
    waiting: int
    requests_served: int
    kv_bytes_sent: int
    kv_bytes_received: int
    preemptions: int
    problem: str
    graph_steps: int
    eager_steps: int
    rank_pids: _containers.RepeatedScalarFieldContainer[int]
    prompt_tokens_computed: int
    link_bytes_per_s: float
    link_tokens_per_s: float
    link_warning: str
    draft_tokens: int
    draft_tokens_accepted: int
    block_size: int
    kv_transport: str
    sequences_moved_out: int
    sequences_moved_in: int
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., kernel: _Optional[str] = ..., tensor_parallel_size: _Optional[int] = ..., blocks_total: _Optional[int] = ..., blocks_held: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., requests_served: _Optional[int] = ..., kv_bytes_sent: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., preemptions: _Optional[int] = ..., problem: _Optional[str] = ..., graph_steps: _Optional[int] = ..., eager_steps: _Optional[int] = ..., rank_pids: _Optional[_Iterable[int]] = ..., prompt_tokens_computed: _Optional[int] = ..., link_bytes_per_s: _Optional[float] = ..., link_tokens_per_s: _Optional[float] = ..., link_warning: _Optional[str] = ..., draft_tokens: _Optional[int] = ..., draft_tokens_accepted: _Optional[int] = ..., block_size: _Optional[int] = ..., kv_transport: _Optional[str] = ..., sequences_moved_out: _Optional[int] = ..., sequences_moved_in: _Optional[int] = ...) -> None: ...

class RequestsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RequestsResponse(_message.Message):
    __slots__ = ("requests", "unreachable")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestStatus]
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestStatus, _Mapping]]] = ..., unreachable: _Optional[_Iterable[str]] = ...) -> None: ...

class RequestStatus(_message.Message):
    __slots__ = ("id", "controller", "phase", "age_s", "prompt_tokens", "output_tokens", "prefill_node", "decode_node", "retries")
    ID_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_NODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_NODE_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    id: str
    controller: str
    phase: str
    age_s: float
    prompt_tokens: int
    output_tokens: int
    prefill_node: str
    decode_node: str
    retries: int
    def __init__(self, id: _Optional[str] = ..., controller: _Optional[str] = ..., phase: _Optional[str] = ..., age_s: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., prefill_node: _Optional[str] = ..., decode_node: _Optional[str] = ..., retries: _Optional[int] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class AbortResponse(_message.Message):
    __slots__ = ("aborted",)
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    aborted: int
    def __init__(self, aborted: _Optional[int] = ...) -> None: ...

class NodeRequest(_message.Message):
    __slots__ = ("id", "move", "wait")
    ID_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    id: str
    move: bool
    wait: bool
    def __init__(self, id: _Optional[str] = ..., move: _Optional[bool] = ..., wait: _Optional[bool] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("prefill", "decode")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    prefill: int
    decode: int
    def __init__(self, prefill: _Optional[int] = ..., decode: _Optional[int] = ...) -> None: ...

class ScaleResponse(_message.Message):
    __slots__ = ("hosts", "held_s")
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    HELD_S_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[HostStatus]
    held_s: float
    def __init__(self, hosts: _Optional[_Iterable[_Union[HostStatus, _Mapping]]] = ..., held_s: _Optional[float] = ...) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheResponse(_message.Message):
    __slots__ = ("blocks", "unreachable")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[int] = ..., unreachable: _Optional[_Iterable[str]] = ...) -> None: ...

class LorasRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LorasResponse(_message.Message):
    __slots__ = ("loras",)
    LORAS_FIELD_NUMBER: _ClassVar[int]
    loras: _containers.RepeatedCompositeFieldContainer[Lora]
    def __init__(self, loras: _Optional[_Iterable[_Union[Lora, _Mapping]]] = ...) -> None: ...

class Lora(_message.Message):
    __slots__ = ("name", "path", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class LoadLoraRequest(_message.Message):
    __slots__ = ("name", "path", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., replace: _Optional[bool] = ...) -> None: ...

class UnloadLoraRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...
