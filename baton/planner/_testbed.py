"""What a simulated cluster stands for: a model on some hardware, with its costs and its KV pools."""

from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Self

from baton.core import ROLES, KVDtype, Role, StartupError
from baton.launch.planning import Machine, make_plan
from baton.models import ModelSpec
from baton.planner._gpus import DTYPE, Gpu, calculate_costs
from baton.settings import SchedulerConfig, SchedulingSettings, Settings
from baton.simulator import AMPLE_BLOCKS, Profile, SimulatedCluster

GRPC_GB_PER_S = 0.93  # Typical of `make bench ARGS=link`.
HOST_GPUS = 8

_LINK_GB_PER_S = 12.5
_MOST_SIMULATED_LAYERS = 6


@dataclass(frozen=True)
class Testbed:
    profile: Profile
    is_measured: bool = False
    spec: ModelSpec | None = None  # With `gpu`, where the costs were calculated from the two.
    gpu: Gpu | None = None

    @classmethod
    def calculate(
        cls,
        gpu: Gpu,
        name: str | None = None,
        spec: ModelSpec | None = None,
        kv_dtype: KVDtype = "auto",
        quantization: str | None = None,
    ) -> Self:
        spec = spec or ModelSpec.read_config(Path(__file__).with_name("assumed_model.json"))
        spec = spec.quantised_as(quantization)
        kv_bytes = replace(spec.kv_shape(DTYPE), kv_dtype=kv_dtype).token_bytes
        costs = calculate_costs(spec, gpu, _LINK_GB_PER_S, kv_bytes)
        return cls(Profile(name or Profile().model, "cuda", costs, kv_token_bytes=kv_bytes), False, spec, gpu)

    @property
    def origin(self) -> str:
        return "measured" if self.is_measured else "calculated"

    def __str__(self) -> str:
        if self.is_measured:
            return f"The costs were measured, on a cluster of {self.profile.model}."
        gpu = f"the {self.gpu.name}" if self.gpu else "an assumed GPU"
        return f"The costs are calculated, not measured, for {self.profile.model} on {gpu}."

    @property
    def link_gb_per_s(self) -> float | None:
        kv_bytes, token_s = self.profile.kv_token_bytes, self.profile.costs.transfer_token_s
        return kv_bytes / token_s / 1e9 if kv_bytes and token_s else None

    @property
    def sizes(self) -> list[int]:
        """Of the nodes whose costs are known."""
        if self.spec:
            return [size for size in self.spec.tensor_parallel_sizes if size <= HOST_GPUS]
        return sorted(set(self.profile.sizes.values()) or {1})

    def max_model_len(self, settings: SchedulingSettings) -> int | None:
        return settings.max_model_len or (self.spec.max_model_len if self.spec else None)

    def cluster(self, settings: SchedulingSettings, seed: int) -> SimulatedCluster:
        configs = {role: self.config(settings, role) for role in ROLES if settings.count(role) or settings.follows_plan}
        on_gpu = self.profile.device == "cuda"
        return SimulatedCluster(settings, self.profile.costs, seed, on_gpu=on_gpu, configs=configs)

    def config(self, settings: SchedulingSettings, role: Role) -> SchedulerConfig:
        """Raise StartupError if a real host would refuse such a node."""
        if self.spec and self.gpu:
            return _with_few_layers(_launched_config(settings, role, self.spec, self.gpu), len(self.spec.layers))
        # A node of the other role would have had the same memory.
        measured = (each for each in (role, *ROLES) if self.profile.sizes.get(each, 1) == settings.size(role))
        tokens = next(filter(None, map(self.profile.pool_tokens.get, measured)), None)
        blocks = max(1, tokens // settings.for_role(role).block_size) if tokens else AMPLE_BLOCKS
        return settings.scheduler_config(role, on_gpu=self.profile.device == "cuda", default_blocks=blocks)

    def warnings(self, settings: SchedulingSettings) -> list[str]:
        profile, roles = self.profile, [role for role in ROLES if settings.count(role)]
        found = [f"The profile is doubtful. {doubt}" for doubt in profile.doubts]
        for role in roles:
            measured = profile.sizes.get(role, profile.sizes.get("decode", 1))
            if settings.size(role) != measured and not profile.costs.all_reduce_s:
                found.append(
                    f"The profile is of {role} nodes with --tensor-parallel-size {measured}, and has no cost for "
                    f"all-reduces. So for a size of {settings.size(role)}, its times are only scaled in proportion."
                )
        if self.is_measured and settings.count("prefill") and not profile.costs.transfer_token_s:
            found.append("The profile gives the KV link no cost. Calibrate a cluster that has a prefill node.")
        if any(self.config(settings, role).num_blocks == AMPLE_BLOCKS for role in roles):
            fix = "a profile of such nodes" if self.is_measured else "--gpu, --model"
            found.append(f"KV pools are unlimited, so a real cluster may do far worse. Give {fix} or --num-blocks.")
        return found


def _launched_config(settings: SchedulingSettings, role: Role, spec: ModelSpec, gpu: Gpu) -> SchedulerConfig:
    """Ask the launcher, for a host that has just this node."""
    size = settings.size(role)
    if size > HOST_GPUS:
        raise StartupError(f"A node of {size} ranks does not fit a host of {HOST_GPUS} GPUs. Lower the size.")
    host = Settings(**settings.model_dump(exclude_unset=True), kv_transport="nixl")
    host = host.model_copy(update={each: int(each == role) for each in ROLES})
    gpus = [int(gpu.memory_gib * 2**30)] * size
    machine = Machine(list(range(size)), size, 2**50, gpus, {"cuda": ["triton"]}, has_nixl=True)
    return make_plan(host, spec, machine).slots[0].configs[role]


def _with_few_layers(config: SchedulerConfig, layers: int) -> SchedulerConfig:
    """Only the share of windowed layers matters to a hand-off, and each layer takes time to simulate."""
    if not config.window:
        return config
    windowed, total = (
        Fraction(len(config.window.layers), layers).limit_denominator(_MOST_SIMULATED_LAYERS).as_integer_ratio()
    )
    few = frozenset(range(total - windowed, total) or [_MOST_SIMULATED_LAYERS - 1])
    return replace(config, window=config.window._replace(layers=few))
