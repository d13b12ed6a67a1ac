"""Divides a machine among the nodes. Pure code."""

import math
from dataclasses import dataclass

from baton.core._errors import StartupError
from baton.core._member import ROLES, Role
from baton.core._model_spec import ModelSpec
from baton.core._settings import SchedulerConfig, Settings
from baton.core._step import KVShape
from baton.engine._hardware import fastest_dtype
from baton.launch._machine import Machine

_GIB = 1 << 30
_HOST_OVERHEAD_BYTES = _GIB  # Ray, etcd and the controller.
_NODE_OVERHEAD_BYTES = _GIB // 2  # Python, torch and a step's activations.
_GPU_SHARE = 0.9
# On a CPU, a default pool takes at most this share of its node's spare memory, and at most this much unless one
# sequence of full length needs more. The prefix cache fills a pool in time, and the machine has other uses.
_CPU_POOL_SHARE = 0.5
_CPU_POOL_BYTES = 4 * _GIB
_LEAST_POOL_TOKENS = 512


@dataclass(frozen=True)
class NodePlan:
    role: Role
    rank: int
    config: SchedulerConfig
    device: str
    threads: int
    cores: list[int]  # Empty where the node shares cores, and is not pinned.

    @property
    def id(self) -> str:
        return f"{self.role}-{self.rank}"


@dataclass(frozen=True)
class Plan:
    dtype: str
    kernel: str
    max_model_len: int
    nodes: list[NodePlan]


def make_plan(settings: Settings, spec: ModelSpec, machine: Machine) -> Plan:
    if settings.device == "cuda" and not machine.gpu_bytes:
        raise StartupError(
            "--device is cuda, but torch sees no GPU. Install a CUDA build of torch, or use --device cpu."
        )
    on_gpu = settings.device != "cpu" and bool(machine.gpu_bytes)
    kernels = [*([] if on_gpu else machine.kernels), "torch"]
    if settings.kernel not in ("auto", *kernels):
        raise StartupError(f"--kernel {settings.kernel} cannot run here. Use one of: {', '.join(kernels)}.")
    max_model_len = settings.max_model_len or spec.max_model_len
    if max_model_len > spec.max_model_len:
        raise StartupError(f"--max-model-len ({max_model_len}) exceeds the model's ({spec.max_model_len}). Lower it.")
    dtype = fastest_dtype("cuda" if on_gpu else "cpu") if settings.dtype == "auto" else settings.dtype
    kernel = kernels[0] if settings.kernel == "auto" else settings.kernel
    # The compiled kernels keep bfloat16 weights so. torch widens them where it has to compute in float32.
    if kernel == "torch":
        narrow = dtype == fastest_dtype("cuda" if on_gpu else "cpu") == "bfloat16"
    else:
        narrow = "bfloat16" in (dtype, spec.checkpoint_dtype)
    weights = spec.parameter_count * (2 if narrow else 4)
    blocks = _size_pools(settings, spec.kv_shape(dtype), weights, max_model_len, machine, on_gpu)
    configs = {role: settings.scheduler_config(role, on_gpu=on_gpu, default_blocks=blocks[role]) for role in ROLES}
    members = [(role, rank) for role in ROLES for rank in range(settings.count(role))]
    nodes = []
    for index, (role, rank) in enumerate(members):
        start, stop = (-(-machine.core_quota * each // len(members)) for each in (index, index + 1))
        pinned = len(members) <= machine.core_quota == len(machine.cores)
        device = f"cuda:{index % len(machine.gpu_bytes)}" if on_gpu else "cpu"
        cores = machine.cores[start:stop] if pinned else []
        nodes.append(NodePlan(role, rank, configs[role], device, max(1, stop - start), cores))
    return Plan(dtype, kernel, max_model_len, nodes)


def _size_pools(
    settings: Settings, shape: KVShape, weights: int, max_model_len: int, machine: Machine, on_gpu: bool
) -> dict[Role, int]:
    """Return each role's blocks a node, or refuse a cluster that the memory cannot hold."""
    count = settings.prefill + settings.decode
    if on_gpu:
        memory = int(min(machine.gpu_bytes) * _GPU_SHARE) // math.ceil(count / len(machine.gpu_bytes)) * count
    else:
        memory = machine.memory_bytes
    fixed = count * (weights + _NODE_OVERHEAD_BYTES) + (0 if on_gpu else _HOST_OVERHEAD_BYTES)
    own = {role: settings.for_role(role) for role in ROLES}
    block_bytes = {role: own[role].block_size * shape.token_bytes for role in ROLES}
    blocks = {role: own[role].num_blocks or math.ceil(_LEAST_POOL_TOKENS / own[role].block_size) for role in ROLES}
    pools = sum(settings.count(role) * blocks[role] * block_bytes[role] for role in ROLES)
    if fixed + pools > memory:
        raise StartupError(
            f"There is too little memory: {count} nodes need {(fixed + pools) / _GIB:.1f} GiB "
            f"({count * weights / _GIB:.1f} for weights and {pools / _GIB:.1f} for KV), and {memory / _GIB:.1f} GiB is "
            "available. Lower --prefill, --decode or --num-blocks, or use a smaller model."
        )
    spare = (memory - fixed - pools) // count
    full_length = max_model_len * shape.token_bytes
    pool = spare if on_gpu else min(int(spare * _CPU_POOL_SHARE), max(full_length, _CPU_POOL_BYTES))
    return {role: own[role].num_blocks or max(blocks[role], -(-pool // block_bytes[role])) for role in ROLES}
