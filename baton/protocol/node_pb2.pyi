from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ControlRequest(_message.Message):
    __slots__ = ("kind",)
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DRAIN: _ClassVar[ControlRequest.Kind]
        RESUME: _ClassVar[ControlRequest.Kind]
        FLUSH_CACHE: _ClassVar[ControlRequest.Kind]
        DRAIN_AND_MOVE: _ClassVar[ControlRequest.Kind]
    DRAIN: ControlRequest.Kind
    RESUME: ControlRequest.Kind
    FLUSH_CACHE: ControlRequest.Kind
    DRAIN_AND_MOVE: ControlRequest.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    kind: ControlRequest.Kind
    def __init__(self, kind: _Optional[_Union[ControlRequest.Kind, str]] = ...) -> None: ...

class ControlReply(_message.Message):
    __slots__ = ("flushed_blocks",)
    FLUSHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    flushed_blocks: int
    def __init__(self, flushed_blocks: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("hello", "dispatch", "abort", "batch", "move")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DISPATCH_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    dispatch: Dispatch
    abort: Abort
    batch: Batch
    move: MoveOrder
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., dispatch: _Optional[_Union[Dispatch, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., move: _Optional[_Union[MoveOrder, _Mapping]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("controller", "incarnation", "wants_cache_changes")
    CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    WANTS_CACHE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    controller: str
    incarnation: str
    wants_cache_changes: bool
    def __init__(self, controller: _Optional[str] = ..., incarnation: _Optional[str] = ..., wants_cache_changes: _Optional[bool] = ...) -> None: ...

class Dispatch(_message.Message):
    __slots__ = ("number", "age_s", "request", "choices", "receiver", "scores_held", "is_move")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    SCORES_HELD_FIELD_NUMBER: _ClassVar[int]
    IS_MOVE_FIELD_NUMBER: _ClassVar[int]
    number: int
    age_s: float
    request: Request
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    receiver: Receiver
    scores_held: int
    is_move: bool
    def __init__(self, number: _Optional[int] = ..., age_s: _Optional[float] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ..., receiver: _Optional[_Union[Receiver, _Mapping]] = ..., scores_held: _Optional[int] = ..., is_move: _Optional[bool] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("prompt", "max_tokens", "sampling", "stop_token_ids", "cache_salt", "grammar", "end_tokens", "scores_prompt", "priority", "adapter")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORES_PROMPT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    prompt: bytes
    max_tokens: int
    sampling: Sampling
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    grammar: str
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    scores_prompt: bool
    priority: int
    adapter: str
    def __init__(self, prompt: _Optional[bytes] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., grammar: _Optional[str] = ..., end_tokens: _Optional[_Iterable[int]] = ..., scores_prompt: _Optional[bool] = ..., priority: _Optional[int] = ..., adapter: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "wants_logprob", "top_logprobs", "min_p", "logit_bias", "min_tokens", "barred_tokens", "allowed_bits", "bad_sequences")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    WANTS_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BARRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_BITS_FIELD_NUMBER: _ClassVar[int]
    BAD_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    wants_logprob: bool
    top_logprobs: int
    min_p: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    barred_tokens: _containers.RepeatedScalarFieldContainer[int]
    allowed_bits: bytes
    bad_sequences: _containers.RepeatedCompositeFieldContainer[TokenSequence]
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., wants_logprob: _Optional[bool] = ..., top_logprobs: _Optional[int] = ..., min_p: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., barred_tokens: _Optional[_Iterable[int]] = ..., allowed_bits: _Optional[bytes] = ..., bad_sequences: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ...) -> None: ...

class TokenSequence(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("index", "output")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    index: int
    output: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, index: _Optional[int] = ..., output: _Optional[_Iterable[int]] = ...) -> None: ...

class Receiver(_message.Message):
    __slots__ = ("address", "incarnation")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    address: str
    incarnation: str
    def __init__(self, address: _Optional[str] = ..., incarnation: _Optional[str] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("number", "choice")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    number: int
    choice: int
    def __init__(self, number: _Optional[int] = ..., choice: _Optional[int] = ...) -> None: ...

class MoveOrder(_message.Message):
    __slots__ = ("number", "kind", "move_number", "receiver", "choices")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STAY: _ClassVar[MoveOrder.Kind]
        SEND: _ClassVar[MoveOrder.Kind]
        LET_GO: _ClassVar[MoveOrder.Kind]
        RESUME: _ClassVar[MoveOrder.Kind]
    STAY: MoveOrder.Kind
    SEND: MoveOrder.Kind
    LET_GO: MoveOrder.Kind
    RESUME: MoveOrder.Kind
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MOVE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    number: int
    kind: MoveOrder.Kind
    move_number: int
    receiver: Receiver
    choices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., kind: _Optional[_Union[MoveOrder.Kind, str]] = ..., move_number: _Optional[int] = ..., receiver: _Optional[_Union[Receiver, _Mapping]] = ..., choices: _Optional[_Iterable[int]] = ...) -> None: ...

class MoveNews(_message.Message):
    __slots__ = ("number", "kind", "kv_tokens", "is_forced", "reason")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OFFER: _ClassVar[MoveNews.Kind]
        READY: _ClassVar[MoveNews.Kind]
        LANDED: _ClassVar[MoveNews.Kind]
        FAILED: _ClassVar[MoveNews.Kind]
    OFFER: MoveNews.Kind
    READY: MoveNews.Kind
    LANDED: MoveNews.Kind
    FAILED: MoveNews.Kind
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_FORCED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    number: int
    kind: MoveNews.Kind
    kv_tokens: int
    is_forced: bool
    reason: str
    def __init__(self, number: _Optional[int] = ..., kind: _Optional[_Union[MoveNews.Kind, str]] = ..., kv_tokens: _Optional[int] = ..., is_forced: _Optional[bool] = ..., reason: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("report", "tokens", "failures", "scores", "progress", "moves")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    report: LoadReport
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    scores: _containers.RepeatedCompositeFieldContainer[Token]
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    moves: _containers.RepeatedCompositeFieldContainer[MoveNews]
    def __init__(self, report: _Optional[_Union[LoadReport, _Mapping]] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., moves: _Optional[_Iterable[_Union[MoveNews, _Mapping]]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("number", "phase")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        QUEUE: _ClassVar[Progress.Phase]
        GRANT: _ClassVar[Progress.Phase]
        PREFILL: _ClassVar[Progress.Phase]
    QUEUE: Progress.Phase
    GRANT: Progress.Phase
    PREFILL: Progress.Phase
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    number: int
    phase: Progress.Phase
    def __init__(self, number: _Optional[int] = ..., phase: _Optional[_Union[Progress.Phase, str]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("number", "choice", "position", "token", "logprob", "cached_tokens", "top_tokens", "top_logprobs")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    number: int
    choice: int
    position: int
    token: int
    logprob: float
    cached_tokens: int
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, number: _Optional[int] = ..., choice: _Optional[int] = ..., position: _Optional[int] = ..., token: _Optional[int] = ..., logprob: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("number", "code", "reason")
    class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TRANSFER_FAILED: _ClassVar[Failure.Code]
        RESOURCE_EXHAUSTED: _ClassVar[Failure.Code]
        GRAMMAR_FAILED: _ClassVar[Failure.Code]
        ADAPTER_MISSING: _ClassVar[Failure.Code]
    TRANSFER_FAILED: Failure.Code
    RESOURCE_EXHAUSTED: Failure.Code
    GRAMMAR_FAILED: Failure.Code
    ADAPTER_MISSING: Failure.Code
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    number: int
    code: Failure.Code
    reason: str
    def __init__(self, number: _Optional[int] = ..., code: _Optional[_Union[Failure.Code, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class Level(_message.Message):
    __slots__ = ("priority", "requests", "kv_tokens", "prefill_tokens")
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    priority: int
    requests: int
    kv_tokens: int
    prefill_tokens: int
    def __init__(self, priority: _Optional[int] = ..., requests: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., prefill_tokens: _Optional[int] = ...) -> None: ...

class Effort(_message.Message):
    __slots__ = ("prompts", "prompt_s", "prompt_steps", "decode_steps", "decodes", "decode_s", "least_step_s", "max_num_seqs")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_S_FIELD_NUMBER: _ClassVar[int]
    PROMPT_STEPS_FIELD_NUMBER: _ClassVar[int]
    DECODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    DECODES_FIELD_NUMBER: _ClassVar[int]
    DECODE_S_FIELD_NUMBER: _ClassVar[int]
    LEAST_STEP_S_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    prompts: int
    prompt_s: float
    prompt_steps: int
    decode_steps: int
    decodes: int
    decode_s: float
    least_step_s: float
    max_num_seqs: int
    def __init__(self, prompts: _Optional[int] = ..., prompt_s: _Optional[float] = ..., prompt_steps: _Optional[int] = ..., decode_steps: _Optional[int] = ..., decodes: _Optional[int] = ..., decode_s: _Optional[float] = ..., least_step_s: _Optional[float] = ..., max_num_seqs: _Optional[int] = ...) -> None: ...

class LoadReport(_message.Message):
    __slots__ = ("incarnation", "serial", "last_dispatch", "running", "waiting", "kv_tokens", "prefill_tokens", "blocks_held", "requests_served", "kv_bytes_sent", "kv_bytes_received", "preemptions", "cache_added", "cache_evicted", "draining", "graph_steps", "eager_steps", "unsent_tokens", "prompt_tokens_computed", "chunk_tokens", "step_s", "prefill_token_s", "measured_step_tokens", "link_token_s", "link_bytes_per_s", "link_bound", "stalled", "levels", "drafts", "draft_tokens", "accepted_by_position", "state_tokens", "effort", "sequences_moved_out", "sequences_moved_in")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    LAST_DISPATCH_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_HELD_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_SERVED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    CACHE_ADDED_FIELD_NUMBER: _ClassVar[int]
    CACHE_EVICTED_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    GRAPH_STEPS_FIELD_NUMBER: _ClassVar[int]
    EAGER_STEPS_FIELD_NUMBER: _ClassVar[int]
    UNSENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    MEASURED_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LINK_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINK_BOUND_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_BY_POSITION_FIELD_NUMBER: _ClassVar[int]
    STATE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_MOVED_OUT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_MOVED_IN_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    serial: int
    last_dispatch: int
    running: int
    waiting: int
    kv_tokens: int
    prefill_tokens: int
    blocks_held: int
    requests_served: int
    kv_bytes_sent: int
    kv_bytes_received: int
    preemptions: int
    cache_added: _containers.RepeatedScalarFieldContainer[int]
    cache_evicted: _containers.RepeatedScalarFieldContainer[int]
    draining: bool
    graph_steps: int
    eager_steps: int
    unsent_tokens: int
    prompt_tokens_computed: int
    chunk_tokens: int
    step_s: float
    prefill_token_s: float
    measured_step_tokens: int
    link_token_s: float
    link_bytes_per_s: float
    link_bound: bool
    stalled: bool
    levels: _containers.RepeatedCompositeFieldContainer[Level]
    drafts: int
    draft_tokens: int
    accepted_by_position: _containers.RepeatedScalarFieldContainer[int]
    state_tokens: int
    effort: Effort
    sequences_moved_out: int
    sequences_moved_in: int
    def __init__(self, incarnation: _Optional[str] = ..., serial: _Optional[int] = ..., last_dispatch: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., blocks_held: _Optional[int] = ..., requests_served: _Optional[int] = ..., kv_bytes_sent: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., preemptions: _Optional[int] = ..., cache_added: _Optional[_Iterable[int]] = ..., cache_evicted: _Optional[_Iterable[int]] = ..., draining: _Optional[bool] = ..., graph_steps: _Optional[int] = ..., eager_steps: _Optional[int] = ..., unsent_tokens: _Optional[int] = ..., prompt_tokens_computed: _Optional[int] = ..., chunk_tokens: _Optional[int] = ..., step_s: _Optional[float] = ..., prefill_token_s: _Optional[float] = ..., measured_step_tokens: _Optional[int] = ..., link_token_s: _Optional[float] = ..., link_bytes_per_s: _Optional[float] = ..., link_bound: _Optional[bool] = ..., stalled: _Optional[bool] = ..., levels: _Optional[_Iterable[_Union[Level, _Mapping]]] = ..., drafts: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., accepted_by_position: _Optional[_Iterable[int]] = ..., state_tokens: _Optional[int] = ..., effort: _Optional[_Union[Effort, _Mapping]] = ..., sequences_moved_out: _Optional[int] = ..., sequences_moved_in: _Optional[int] = ...) -> None: ...
