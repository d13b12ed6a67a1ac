"""The settings of each command that runs a host."""

from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    WrapValidator,
)

from baton.core import GraphRule, StartupError
from baton.settings._scheduling import SchedulingSettings
from baton.settings._speculation import Speculation, read_speculation
from baton.settings._values import (
    GRAPH_TOKENS,
    MOST_ADAPTERS,
    Address,
    Count,
    CountOrAuto,
    KvTransport,
    Origin,
    Port,
    Positive,
    Ranks,
    Secret,
    Several,
    Strict,
    lora_module,
)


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
        GRAPH_TOKENS, description="The largest step that replays a CUDA graph."
    )
    graph_count_context: bool = Field(False, description="Count a prefill's context toward that size.")
    enforce_eager: bool = Field(False, description="Capture no CUDA graphs.")
    skip_warmup: bool = Field(False, description="Capture each CUDA graph when it is first needed, not at the start.")
    speculative_config: Annotated[Speculation | None, WrapValidator(read_speculation)] = Field(
        None, description='Speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens": 4}.'
    )
    autoscaler: Literal["baton", "external"] = Field(
        "baton", description="external leaves it to another, such as KEDA, to meet the counts that --autoscale wants."
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the model.")
    lora_modules: Several[Annotated[str, AfterValidator(lora_module)]] = Field(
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
    def reads_weights(self) -> bool:
        return bool(self.prefill or self.decode) and self.load_format != "dummy"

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
    match get_args(annotation):
        case (optional, nothing) if nothing is type(None):
            annotation = optional
    return get_args(annotation) if get_origin(annotation) is Literal else ()
