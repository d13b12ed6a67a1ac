"""Every setting, with its default and its help. A field is a flag, a key in the config file and a variable."""

import contextlib
import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from baton.core import MOST_RANKS, ROLES, GraphRule, KVDtype, Role, StartupError, Window

DispatchMethod = Literal["total_tokens", "total_requests", "round_robin", "cache_aware"]
KvTransport = Literal["grpc", "nixl"]
LocalPrefill = Literal["auto", "never"]
PolicyName = Literal["decode-first", "prefill-first"]
# But for the first two, these are vLLM's names for what a checkpoint holds already.
Quantization = Literal[
    "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "fp8", "compressed-tensors", "mxfp4", "gguf"
]
SchedulingPolicy = Literal["fcfs", "priority"]

Positive = Annotated[int, Field(ge=1, lt=2**31)]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0, le=1024)]
Ranks = Annotated[int, Field(ge=1, le=MOST_RANKS)]
Secret = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=1024)]  # It must fit in a header.
# A name, an IPv4 address or an IPv6 address.
Address = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9][A-Za-z0-9_.-]*|([0-9A-Fa-f]*:){2}[0-9A-Fa-f:.]*)$", max_length=253)
]


def _count_or_auto(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One error, in place of one for each side of the union."""
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise PydanticCustomError("count", "Input should be a valid integer from 0 to 1024, or auto") from None


CountOrAuto = Annotated[Count | Literal["auto"], WrapValidator(_count_or_auto)]


def _without_suffix(value: object) -> object:
    """As in vLLM, 8k is 8,000 and 8K is 8,192, and only the first kind may have a fraction."""
    found = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,6}(?=[km]))?)([kmKM])", value) if isinstance(value, str) else None
    return int(Decimal(found[1]) * {"k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}[found[2]]) if found else value


Tokens = Annotated[Positive, BeforeValidator(_without_suffix)]


def _as_list(value: object) -> object:
    """Any text is one value, commas and all, unless it is a JSON list of strings."""
    if isinstance(value, list | tuple):
        return [each for item in value for each in _split(item)]
    return _split(value)


def _split(value: object) -> list[object]:
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(value) if isinstance(value, str) else None
        if isinstance(found, list) and all(isinstance(each, str) for each in found):
            return found
    return [value]


def _as_browsers_write_it(origin: str) -> str:
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))


_T = TypeVar("_T")
# One value is written out alone, as it was before these settings took several.
Several = Annotated[
    tuple[_T, ...], BeforeValidator(_as_list), PlainSerializer(lambda each: each[0] if len(each) == 1 else list(each))
]
Origin = Annotated[
    str,
    Field(pattern=r"^(\*|[A-Za-z][A-Za-z0-9+.-]*://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?)$"),
    AfterValidator(_as_browsers_write_it),
]

REPEATABLE = ("api_key", "served_model_name", "allowed_origins", "lora_modules")
MOST_ADAPTERS = 1024  # With the limits on a name and a path, etcd takes them in one record.
GPU_BUDGET = 8192
_GRAPH_TOKENS = 512
SECRETS = ("api_key", "cluster_token")


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


class Speculation(Strict):
    """The keys of --speculative-config, which are vLLM's."""

    method: Literal["ngram", "draft_model"] = "draft_model"
    num_speculative_tokens: int = Field(ge=1, le=32)
    model: str | None = Field(None, min_length=1)
    revision: str | None = None
    draft_tensor_parallel_size: int | None = Field(None, ge=1, le=1)
    max_model_len: Tokens | None = None
    prompt_lookup_min: int | None = Field(None, ge=1, le=64)
    prompt_lookup_max: int | None = Field(None, ge=1, le=64)

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest match that counts, and the longest that is told from a longer one."""
        least = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return least, self.prompt_lookup_max or max(least, 8)

    def contradiction(self) -> str:
        is_ngram = self.method == "ngram"
        for key in ("model", "revision") if is_ngram else ("prompt_lookup_min", "prompt_lookup_max"):
            if getattr(self, key):
                return f"The method {self.method} takes no {key}"
        if not (is_ngram or self.model):
            return "Give it a model, or the method ngram"
        least, most = self.lookup_range
        return f"Its prompt_lookup_min ({least}) exceeds its prompt_lookup_max ({most})" if least > most else ""


def _speculation(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Take a mapping or its JSON. An error is of the whole setting, and names the key."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        value = {str(key).replace("-", "_"): each for key, each in value.items()}
    try:
        speculation = validate(value)
        if not (problem := speculation and speculation.contradiction()):
            return speculation
    except ValidationError as error:
        # A method that Baton lacks explains the keys that it lacks, and a misspelt key explains a missing one.
        first = min(error.errors(), key=lambda each: (each["loc"] != ("method",), each["type"] == "missing"))
        if not first["loc"]:
            problem = 'Write a JSON object, such as {"method": "ngram", "num_speculative_tokens": 4}'
        elif first["type"] == "extra_forbidden":
            problem = f"Baton has no key {first['loc'][0]!r:.50}. It has: {', '.join(Speculation.model_fields)}"
        elif first["type"] == "missing":
            problem = f"Give it {first['loc'][0]}"
        else:
            problem = f"Its {first['loc'][0]} is {first['input']!r:.50}. {first['msg']}"
    raise PydanticCustomError("mapping", "{problem}", {"problem": problem})


def _read_bounds(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,4})", text)
    least, most = map(int, found.groups()) if found else (0, 0)
    if not (1 <= least <= 1024 and 1 <= most <= 1024):
        raise PydanticCustomError("bounds", "Write MIN:MAX, as in 2:8, with each from 1 to 1024 nodes")
    if least > most:
        raise PydanticCustomError("bounds", "Its MIN exceeds its MAX")
    return least, most


def _read_targets(text: str) -> dict[str, float]:
    """In seconds."""
    targets: dict[str, float] = {}
    for item in text.lower().split(",", 2):
        found = re.fullmatch(r" *(ttft|tpot): *([0-9]{1,8}(?:\.[0-9]{1,6})?) *", item)
        if not found or not float(found[2]):
            raise PydanticCustomError("targets", "Write ttft:MS,tpot:MS, or one of them, with milliseconds above 0")
        if found[1] in targets:
            raise PydanticCustomError("targets", "It gives {name} twice", {"name": found[1]})
        targets[found[1]] = float(found[2]) / 1000
    return targets


Bounds = Annotated[str, AfterValidator(lambda text: _read_bounds(text) and text)]
Targets = Annotated[str, AfterValidator(lambda text: _read_targets(text) and text)]


def lora_problem(name: str, path: str, taken: Container[str]) -> str:
    """Say why an adapter cannot have this name or path, if it cannot."""
    if not (name and name.isprintable() and len(name.encode()) <= 200):
        return "A name must be printable, and 1 to 200 bytes long"
    if not (path and path.isprintable() and len(path.encode()) <= 1000):
        return "A path must be printable, and 1 to 1,000 bytes long"
    return f"The name {name} is taken" if name in taken else ""


def _lora_module(text: str) -> str:
    """vLLM also takes {"name": ..., "path": ...}."""
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        found = json.loads(text)
        text = "=".join([found["name"], found["path"]]) if "=" not in found["name"] else ""
    name, _, path = text.partition("=")
    if problem := lora_problem(name, path, ()):
        raise PydanticCustomError("lora", "Write it as NAME=PATH. {problem}", {"problem": problem})
    return text


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """One node's scheduling settings, with every default worked out."""

    num_blocks: int
    block_size: int
    policy: PolicyName
    budget: int
    max_num_seqs: int
    chunk_size: int | None  # None turns chunked prefill off.
    decode_prefill_tokens: int
    delay_factor: float
    prefix_caching: bool
    graph_tokens: int = 0  # A step that decodes trims its prompt tokens to fit a graph of this size. 0 never does.
    has_priorities: bool = False  # Otherwise every priority is 0, and the work of comparing them is spared.
    speculation: Speculation | None = None
    window: Window | None = None  # Its layers have a pool of `window_blocks`, and `num_blocks` are for the others.
    window_blocks: int = 0
    max_loras: int = 0  # The adapters that the admitted sequences may have between them. 0 without LoRA.
    state_slots: int = 0  # If the model has recurrent layers: for the states of its sequences, and their snapshots.

    @property
    def capacity(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def blocks_behind(self) -> int:
        """The most window blocks that a sequence holds before the one that it is filling."""
        return -(-self.window.most_kept // self.block_size) if self.window else 0

    @property
    def window_peak(self) -> int:
        """The most window blocks that a sequence holds while it computes a chunk."""
        return self.blocks_behind + 1 - (-(self.chunk_size or self.capacity) // self.block_size)

    def with_window(self, window: Window, share: float) -> Self:
        """Give the windowed layers what one sequence needs, and beyond that a `share` of `num_blocks`."""
        config = replace(self, window=window)
        blocks = config.blocks_behind + config.window_peak + int(self.num_blocks * share)
        return replace(config, window_blocks=min(self.num_blocks, blocks))

    def draft_room(self, decodes: int) -> int:
        """The draft tokens that a step may hold. The other half of the budget is for prompts, so none starves."""
        return (self.budget - decodes) // 2


class NodeSettings(Strict):
    """The settings that may differ between the roles."""

    tensor_parallel_size: Ranks = Field(1, description="The GPUs, or processes on a CPU, that a node is split over.")
    block_size: Positive = Field(16, description="Tokens in a KV block.")
    num_blocks: Positive | None = Field(None, description="KV blocks on each node. Default: sized from memory.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of prompts that start alike.")
    decode_policy: PolicyName = Field("decode-first", description="What a decode node puts in a step first.")
    max_num_batched_tokens: Tokens | None = Field(
        None, description="A step's token budget. Default: 2048 to 8192 on a GPU, by its memory, else 512."
    )
    max_num_seqs: Positive | None = Field(
        None, description="Sequences that a node runs at once. Default: 256, or the budget if less."
    )
    enable_chunked_prefill: bool = Field(True, description="Let a prompt span several steps.")
    prefill_chunk_size: Tokens | None = Field(None, description="One prompt's tokens in a step. Default: the budget.")
    decode_prefill_tokens: Tokens | None = Field(
        None, description="Prompt tokens in a step that also decodes. Default: 512 less its decodes on a GPU, else 64."
    )
    scheduler_delay_factor: float = Field(
        0.0, ge=0, description="While decodes run, hold new prompts for this multiple of the last prefill's duration."
    )


class SchedulingSettings(NodeSettings):
    """The settings that a real cluster and a simulated one share."""

    prefill: CountOrAuto = Field(
        1, description="Prefill nodes. With 0, decode nodes do both phases. auto is the shape that suits a real host."
    )
    decode: int = Field(1, ge=1, le=1024, description="Decode nodes.")
    local_prefill: LocalPrefill = Field(
        "auto", description="Whether decode nodes prefill where that is predicted to be faster."
    )
    load_balance_method: DispatchMethod = Field("total_tokens", description="How the controller picks a node.")
    scheduling_policy: SchedulingPolicy = Field(
        "fcfs", description="priority serves first the requests whose `priority` field is lowest."
    )
    max_model_len: Tokens | None = Field(None, description="Most tokens in a prompt plus its output.")
    quantization: Quantization | None = Field(
        None, description="int8 or int4 quantises an ordinary checkpoint as it loads. Default: as the checkpoint is."
    )
    kv_cache_dtype: KVDtype = Field("auto", description="fp8 and int8 keep KV in 8 bits. auto is the model's dtype.")
    prefill_set: NodeSettings = Field(NodeSettings(), description="A setting for prefill nodes only. Repeatable.")
    decode_set: NodeSettings = Field(NodeSettings(), description="A setting for decode nodes only. Repeatable.")
    role_switching: bool = Field(False, description="Switch nodes between prefill and decode as the traffic changes.")
    autoscale: Bounds | None = Field(None, description="MIN:MAX nodes in all. Add and remove nodes with the load.")
    latency_targets: Targets | None = Field(
        None, description="What those two plan for, as ttft:MS,tpot:MS. Alone, it only reports the nodes wanted."
    )

    @property
    def is_planned(self) -> bool:
        return bool(self.role_switching or self.autoscale or self.latency_targets)

    @property
    def follows_plan(self) -> bool:
        """Whether Baton itself gives the hosts the counts that the planner wants."""
        return bool(self.role_switching or self.autoscale)

    @property
    def node_bounds(self) -> tuple[int, int] | None:
        return _read_bounds(self.autoscale) if self.autoscale else None

    @property
    def targets_s(self) -> dict[str, float]:
        return _read_targets(self.latency_targets) if self.latency_targets else {}

    def check_elasticity(self, nodes: int, *, may_grow: bool = False) -> None:
        """The cluster starts with `nodes`. It `may_grow` if more hosts can join. Default counts grow to any MIN."""
        least, most = self.node_bounds or (1, 1024 if may_grow else nodes)
        if self.autoscale and (nodes > most or (nodes < least and self.has_counts and not may_grow)):
            raise StartupError(
                f"--prefill and --decode come to {nodes} in all, which is outside --autoscale {self.autoscale}. "
                "Change the counts or the bounds."
            )
        if self.role_switching and most < 2:
            raise StartupError("--role-switching needs two nodes or more, since one must decode. Allow more nodes.")
        if self.role_switching and self.size("prefill") != self.size("decode"):
            raise StartupError(
                f"--role-switching needs nodes of one size, and prefill nodes have {self.size('prefill')} ranks, "
                f"decode nodes {self.size('decode')}. Give both the same tensor-parallel-size, or use only --autoscale."
            )

    @property
    def has_counts(self) -> bool:
        """Whether the user has chosen any."""
        return bool(self.model_fields_set & set(ROLES))

    def for_role(self, role: Role) -> NodeSettings:
        overrides = self.prefill_set if role == "prefill" else self.decode_set
        shared = self.model_dump(include=set(NodeSettings.model_fields))
        return NodeSettings(**shared | overrides.model_dump(exclude_unset=True))

    @property
    def graph_rule(self) -> GraphRule:
        return GraphRule(_GRAPH_TOKENS)

    @property
    def speculation(self) -> Speculation | None:
        return None

    @property
    def lora_slots(self) -> int:
        return 0

    def scheduler_config(
        self, role: Role, *, on_gpu: bool, default_blocks: int, gpu_budget: int = GPU_BUDGET
    ) -> SchedulerConfig:
        """Work out one role's defaults, and refuse settings that contradict each other."""
        own = self.for_role(role)
        # On a CPU, a larger step is no faster for each token. It only holds back first tokens, KV and load reports.
        usual = gpu_budget if on_gpu else 512
        budget = own.max_num_batched_tokens or max(usual, own.max_num_seqs or 0, own.prefill_chunk_size or 0)
        for flag, value in ("--max-num-seqs", own.max_num_seqs), ("--prefill-chunk-size", own.prefill_chunk_size):
            if value and value > budget:
                raise StartupError(
                    f"On {role} nodes, {flag} ({value}) exceeds --max-num-batched-tokens ({budget}). "
                    "Lower the first, or raise the second."
                )
        if own.prefill_chunk_size and not own.enable_chunked_prefill:
            raise StartupError(
                f"On {role} nodes, --prefill-chunk-size contradicts --no-enable-chunked-prefill. Drop one of them."
            )
        dispatches_by_cache = self.load_balance_method == "cache_aware" and (role == "prefill" or not self.prefill)
        if dispatches_by_cache and not own.enable_prefix_caching:
            raise StartupError(
                f"--load-balance-method cache_aware contradicts --no-enable-prefix-caching on {role} nodes. "
                "Drop one of them."
            )
        graphs = self.graph_rule.buckets(budget) if on_gpu and not own.decode_prefill_tokens else []
        return SchedulerConfig(
            num_blocks=own.num_blocks or default_blocks,
            block_size=own.block_size,
            policy="prefill-first" if role == "prefill" else own.decode_policy,
            budget=budget,
            max_num_seqs=own.max_num_seqs or min(256, budget),
            chunk_size=(own.prefill_chunk_size or budget) if own.enable_chunked_prefill else None,
            decode_prefill_tokens=own.decode_prefill_tokens or (_GRAPH_TOKENS if on_gpu else 64),
            delay_factor=own.scheduler_delay_factor,
            prefix_caching=own.enable_prefix_caching,
            graph_tokens=max(graphs, default=0),
            has_priorities=self.scheduling_policy == "priority",
            max_loras=self.lora_slots,
            speculation=self.speculation if role == "decode" else None,
        )

    def sized(self, tensor_parallel_size: int | None) -> Self:
        """With one host's own size, if it has one, for both roles."""
        if tensor_parallel_size is None:
            return self
        size = {"tensor_parallel_size": tensor_parallel_size}
        sets = {name: getattr(self, name).model_copy(update=size) for name in ("prefill_set", "decode_set")}
        return self.model_copy(update=size | sets)

    def count(self, role: Role) -> int:
        """Until `auto` has been worked out, this is the fewest that it may come to."""
        return self.decode if role == "decode" else 0 if self.prefill == "auto" else self.prefill

    def size(self, role: Role) -> int:
        return self.for_role(role).tensor_parallel_size

    @property
    def ranks(self) -> int:
        return sum(self.count(role) * self.size(role) for role in ROLES)


class CredentialSettings(Strict):
    """The settings of `baton admin`. They are each host's own, and never leave it."""

    cluster_token: Secret | None = Field(
        None, repr=False, description="The secret that members and admins show. Default: the one that `head` saved."
    )
    tls_cert: Path | None = Field(None, description="This host's certificate, for mutual TLS.")
    tls_key: Path | None = Field(None, description="The key of --tls-cert.")
    tls_ca: Path | None = Field(None, description="The authority that signs every host's certificate.")
    tls_server_name: Address | None = Field(
        None, description="A name that every host's certificate has. Default: each has its own address."
    )

    def tls_files(self) -> list[Path]:
        """The certificate, the key and the authority, or none."""
        paths = [path for path in (self.tls_cert, self.tls_key, self.tls_ca) if path]
        if len(paths) < 3 and (paths or self.tls_server_name):
            raise StartupError("TLS needs all three of --tls-cert, --tls-key and --tls-ca.")
        return paths


class HostSettings(CredentialSettings):
    """What every command that runs a host takes, and keeps to itself."""

    ready_file: Path | None = Field(None, description="A file that exists just while this host is ready, for probes.")


class JoinSettings(HostSettings):
    """The settings of `baton join`. The head supplies the rest."""

    prefill: CountOrAuto = Field(0, description="Prefill nodes on this host. auto is the shape that suits it.")
    decode: Count = Field(0, description="Decode nodes on this host.")
    tensor_parallel_size: Ranks | None = Field(
        None, description="The ranks of each node on this host. Default: what the head says for its role."
    )
    controllers: int = Field(0, ge=0, le=64, description="Controllers on this host.")
    node_address: Address | None = Field(
        None, description="What this host's members bind and advertise. Default: its address toward the head."
    )
    host: str | None = Field(None, min_length=1, description="The address that HTTP listens on. Default: as the head.")
    port: Port | None = Field(None, description="The first controller's HTTP port. Default: the head's.")
    admin_port: Port | None = Field(None, description="The first controller's admin port. Default: the head's.")
    api_key_file: Path | None = Field(None, description="This host's file of API keys. Default: the head's path.")
    log_format: Literal["text", "json"] | None = Field(None, description="text or json. Default: the head's.")
    ssl_certfile: Path | None = Field(None, description="This host's certificate for HTTPS. Default: the head's path.")
    ssl_keyfile: Path | None = Field(None, description="The key of --ssl-certfile. Default: the head's path.")

    @property
    def leaves_decode_open(self) -> bool:
        return self.prefill == "auto" and "decode" not in self.model_fields_set


class Settings(SchedulingSettings, HostSettings):
    """The settings of `baton up`."""

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A hub name, a folder, a GGUF file, or a hub name and a GGUF type, as in OWNER/MODEL:Q4_K_M.",
    )
    tokenizer: str | None = Field(
        None, min_length=1, description="A hub name or a folder, whose tokenizer and chat template replace the model's."
    )
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field("auto", description="auto is the faster on this machine.")
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy makes up random weights.")
    seed: int | None = Field(None, ge=0, lt=2**63, description="Seeds dummy weights, and requests that bring no seed.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto is cuda where torch sees a GPU.")
    kernel: Literal["auto", "avx512", "avx2", "portable", "triton", "torch"] = Field(
        "auto", description="auto is the fastest that this device runs. torch is the slow reference."
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of each GPU's memory to fill. Nodes that share a GPU split it."
    )
    kv_transport: Literal["auto", KvTransport] = Field(
        "auto", description="What carries KV. auto is nixl between one host's GPUs, if it is installed and TLS is off."
    )
    max_cudagraph_capture_size: Positive = Field(
        _GRAPH_TOKENS, description="The largest step that replays a CUDA graph."
    )
    graph_count_context: bool = Field(False, description="Count a prefill's context toward that size.")
    enforce_eager: bool = Field(False, description="Capture no CUDA graphs.")
    skip_warmup: bool = Field(False, description="Capture each CUDA graph when it is first needed, not at the start.")
    speculative_config: Annotated[Speculation | None, WrapValidator(_speculation)] = Field(
        None, description='Speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens": 4}.'
    )
    autoscaler: Literal["baton", "external"] = Field(
        "baton", description="external leaves it to another, such as KEDA, to meet the counts that --autoscale wants."
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the model.")
    lora_modules: Several[Annotated[str, AfterValidator(_lora_module)]] = Field(
        (), description="An adapter, as NAME=PATH, with a folder or a hub name. Repeatable. Default: none."
    )
    max_loras: int = Field(4, ge=1, le=256, description="The adapters that a node runs at once. Any others wait.")
    max_lora_rank: int = Field(16, ge=1, le=512, description="The highest rank that an adapter may have.")
    profile_steps: bool = Field(False, description="Have each busy node log where its time went, every 10 s.")
    host: str = Field("127.0.0.1", min_length=1, description="The address that HTTP listens on.")
    port: Port = Field(8000, description="The HTTP port.")
    admin_port: Port = Field(8001, description="The gRPC admin port, on --node-address.")
    controllers: int = Field(1, ge=1, le=64, description="Controllers. Each next one takes both ports + 2.")
    api_key: Annotated[Several[Secret], Field(min_length=1)] | None = Field(
        None, repr=False, description="A key that lets HTTP clients in. Repeatable."
    )
    api_key_file: Path | None = Field(None, description="A file of more keys, one a line. It is reread every second.")
    ssl_certfile: Path | None = Field(None, description="A certificate, with its chain, that turns HTTP into HTTPS.")
    ssl_keyfile: Path | None = Field(None, description="The key of --ssl-certfile, unless it is in that file.")
    allowed_origins: Several[Origin] = Field(
        (), description="An origin whose web pages may call the API, or a JSON list of them. Repeatable. Default: none."
    )
    chat_template: str | None = Field(None, description="A Jinja template or its file. Default: the model's.")
    served_model_name: Several[str] | None = Field(
        None, description="The model's name in the API. Repeatable, and replies have the first. Default: MODEL."
    )
    ignore_unknown_fields: bool = Field(False, description="Ignore a request's unsupported fields, and serve it.")
    max_num_queued_reqs: Positive = Field(4096, description="Requests in progress on a controller. More get 429.")
    request_timeout: float | None = Field(None, gt=0, description="Seconds in which a request must end. Default: none.")
    step_timeout: float = Field(300.0, gt=0, description="Seconds after which a model step counts as hung.")
    shutdown_timeout: float = Field(30.0, ge=0, description="Seconds that requests get to finish at shutdown.")
    enable_metrics: bool = Field(True, description="Count tokens and latencies, for /metrics and the status page.")
    enable_log_requests: bool = Field(True, description="Log a line for each request. No prompt is ever logged.")
    log_format: Literal["text", "json"] = Field("text", description="json makes each line of the log one object.")
    otlp_traces_endpoint: str | None = Field(
        None, pattern=r"^((https?|grpc)://)?[^\s/@]+/?$", description="An OTLP/gRPC collector to send spans to."
    )
    node_address: Address | None = Field(
        None, description="What all but HTTP binds and advertises. Default: 127.0.0.1 for `up`, else this host's."
    )
    etcd: str | None = Field(
        None, repr=False, description="An etcd to use: HOST:PORT, or several with commas. Default: a private one."
    )
    ray_address: str | None = Field(None, description="HOST:PORT of a Ray that this host is part of. Default: its own.")
    cluster_name: str = Field("baton", pattern=r"^[A-Za-z0-9_.-]+$", description="Prefixes etcd keys and actor names.")

    @property
    def given_model_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.served_model_name or ())))

    @property
    def speculation(self) -> Speculation | None:
        return self.speculative_config

    @property
    def lora_slots(self) -> int:
        return self.max_loras if self.enable_lora else 0

    def lora_sources(self) -> dict[str, str]:
        """The path of each name in --lora-modules."""
        if self.lora_modules and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        if len(self.lora_modules) > MOST_ADAPTERS:
            raise StartupError(f"--lora-modules names more than the limit of {MOST_ADAPTERS} adapters.")
        sources: dict[str, str] = {}
        for name, _, path in (each.partition("=") for each in self.lora_modules):
            if name in sources or name in (self.given_model_names or (self.model,)):
                raise StartupError(f"The name {name} in --lora-modules is taken. Give each adapter its own.")
            sources[name] = path
        return sources

    @property
    def dummy_seed(self) -> int | None:
        return (self.seed or 0) if self.load_format == "dummy" else None

    @property
    def graph_rule(self) -> GraphRule:
        size = 0 if self.enforce_eager else self.max_cudagraph_capture_size
        return GraphRule(size, self.graph_count_context, warms_up=not self.skip_warmup)

    @property
    def follows_plan(self) -> bool:
        return super().follows_plan and self.autoscaler == "baton"

    def check_elasticity(self, nodes: int, *, may_grow: bool = False) -> None:
        super().check_elasticity(nodes, may_grow=may_grow)
        if self.autoscaler == "external" and (self.role_switching or not self.autoscale):
            raise StartupError(
                "--autoscaler external needs --autoscale, and contradicts --role-switching, since the other "
                "autoscaler counts each role's nodes itself."
            )
        if self.request_timeout and self.targets_s.get("ttft", 0) >= self.request_timeout:
            raise StartupError(
                f"--latency-targets allows a first token more than --request-timeout ({self.request_timeout:g} s) "
                "allows a whole request. The targets are in milliseconds."
            )

    def check_transport_honours_tls(self) -> None:
        if self.kv_transport == "nixl" and (self.tls_cert or self.tls_key or self.tls_ca):
            raise StartupError(
                "--kv-transport nixl contradicts the TLS flags, since NIXL cannot encrypt. "
                "Use --kv-transport grpc, or drop --tls-cert, --tls-key and --tls-ca."
            )

    def ports(self, controller: int) -> tuple[int, int]:
        """A controller's HTTP port and admin port."""
        return self.port + 2 * controller, self.admin_port + 2 * controller


class HeadSettings(Settings):
    """The settings of one host of several, which may leave decoding to the others."""

    decode: Count = Field(1, description="Decode nodes.")


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def choices_of(kind: type[BaseModel], field_name: str) -> tuple[str, ...]:
    """The words that a setting may be, or none if it is free."""
    annotation = kind.model_fields[field_name].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()
