"""Divides a machine among the nodes. Pure code."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from baton.core import ROLES, Role, StartupError
from baton.hardware import (
    STAGING_SLOT_MIB,
    STAGING_SLOTS,
    fastest_dtype,
    lora_bytes,
    reserve_bytes,
    second_model_bytes,
    weight_bytes,
)
from baton.launch.planning._machine import Machine
from baton.launch.planning._pools import (
    GIB,
    RANK_OVERHEAD_BYTES,
    Demand,
    TooLittleMemory,
    cpu_pools,
    gpu_pools,
    trim_budgets,
)
from baton.launch.planning._transport import check_transport, choose_transport
from baton.launch.planning.slots import Plan, RankPlace, Slot
from baton.models import ModelSpec
from baton.settings import KvTransport, SchedulerConfig, Settings


def check_devices(settings: Settings, machine: Machine) -> tuple[bool, str]:
    """Do the checks that need no model. Return whether the nodes run on GPUs, and on which kernel."""
    check_transport(settings, machine)
    count, ranks = sum(map(settings.count, ROLES)), settings.ranks
    if settings.device == "cuda" and count and not machine.gpu_bytes:
        cause = machine.gpu_problem or "Check the NVIDIA driver and CUDA_VISIBLE_DEVICES, and that torch has CUDA."
        raise StartupError(f"--device is cuda, but torch sees no GPU. {cause} Or use --device cpu.")
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and bool(machine.gpu_bytes))
    kernels = machine.kernels["cuda" if on_gpu else "cpu"]
    if count and settings.kernel not in ("auto", *kernels):
        raise StartupError(f"--kernel {settings.kernel} cannot run here. Use one of: {', '.join(kernels)}.")
    for role in ROLES:
        if on_gpu and settings.count(role) and settings.size(role) > len(machine.gpu_bytes):
            raise StartupError(
                f"A {role} node of --tensor-parallel-size {settings.size(role)} needs {settings.size(role)} GPUs on "
                f"one host, and torch sees {len(machine.gpu_bytes)} here. Lower the size, or use a larger host."
            )
    if (least := ranks * RANK_OVERHEAD_BYTES) > machine.memory_bytes:
        nodes, flags = f"{count} nodes", "--prefill or --decode"
        if ranks > count:
            nodes, flags = f"{nodes} of {ranks} ranks in all", "--prefill, --decode or --tensor-parallel-size"
        raise TooLittleMemory(
            f"There is too little memory: {nodes} need {least / GIB:.1f} GiB before their weights and KV, and "
            f"{machine.memory_bytes / GIB:.1f} GiB is available. Lower {flags}."
        )
    return on_gpu, kernels[0] if settings.kernel == "auto" else settings.kernel


def make_plan(
    settings: Settings,
    spec: ModelSpec,
    machine: Machine,
    *,
    on_loopback: bool = False,
    trims_budget: bool = True,
    draft: ModelSpec | None = None,
) -> Plan:
    """For the counts as they stand. `on_loopback` says that the nodes listen where no other host can reach them."""
    # Its keys are reported to have biases in the hundreds, beside which a row's other items round to nothing.
    if settings.kv_cache_dtype != "auto" and spec.family == "qwen2":
        raise StartupError("Qwen2 and Qwen2.5 have keys too uneven for 8 bits. Drop --kv-cache-dtype.")
    sizes, spec = {role: settings.size(role) for role in ROLES}, spec.quantised_as(settings.quantization)
    for role in ROLES:
        if settings.count(role) and sizes[role] not in spec.tensor_parallel_sizes:
            raise StartupError(f"On {role} nodes, {spec.why_not_split(sizes[role])}")
    on_gpu, kernel = check_devices(settings, machine)
    max_model_len = settings.max_model_len or spec.max_model_len
    if max_model_len > spec.max_model_len:
        raise StartupError(f"--max-model-len ({max_model_len}) exceeds the model's ({spec.max_model_len}). Lower it.")
    if recurrent := next((each for each in (spec, draft) if each and each.recurrence and settings.speculation), None):
        raise StartupError(
            f"--speculative-config is not supported with {recurrent.family}, whose recurrent layers cannot go back to "
            f"before a rejected draft. {'Leave it out' if recurrent is spec else 'Use another draft model'}."
        )
    settings = _within_draft(settings, spec, draft)
    dtype = fastest_dtype("cuda" if on_gpu else "cpu", kernel) if settings.dtype == "auto" else settings.dtype
    for role in ROLES:  # A host without nodes still refuses settings that contradict each other.
        settings.scheduler_config(role, on_gpu=on_gpu, default_blocks=1)
    transport = choose_transport(settings, machine, on_gpu=on_gpu, on_loopback=on_loopback)
    demands = {
        role: _demand(
            settings, role, replace(spec, max_model_len=max_model_len), draft, dtype, kernel, on_gpu, transport
        )
        for role, size in sizes.items()
        if size in spec.tensor_parallel_sizes and not (on_gpu and size > len(machine.gpu_bytes))
    }
    roles = [role for role in ROLES for _ in range(settings.count(role))]
    shares_weights = not on_gpu and kernel != "torch" and dtype in machine.shared_dtypes
    if not roles:
        pools = []
    elif on_gpu:
        if trims_budget:
            demands = trim_budgets(demands, machine.gpu_bytes, settings.gpu_memory_utilization)
        pools = gpu_pools(demands, machine.gpu_bytes, settings.gpu_memory_utilization)
    else:
        pools = cpu_pools(demands, machine.memory_bytes, shares_weights=shares_weights)
    widths = {role: sizes[role] if on_gpu else 1 for role in (pools[0] if pools else ())}
    devices = max(1, len(machine.gpu_bytes)) if on_gpu else machine.core_quota
    first_ranks = [1] * settings.ranks if on_gpu else [sizes[role] for role in roles]
    slots = []
    for index, pool in enumerate(pools):
        configs = {role: demands[role].config(blocks) for role, blocks in pool.items()}
        slots.append(_slot(settings, machine, on_gpu, first_ranks, index, configs))
    processors = machine.cores if machine.core_quota == len(machine.cores) else [-1] * machine.core_quota
    lent = tuple(processors) if machine.shared_dtypes and not on_gpu and kernel != "torch" else ()
    return Plan(dtype, kernel, transport, max_model_len, devices, slots, widths, roles, shares_weights, lent)


def _within_draft(settings: Settings, spec: ModelSpec, draft: ModelSpec | None) -> Settings:
    """Refuse a draft model that does not suit, and end drafting where its context ends."""
    if not (draft and (speculation := settings.speculation)):
        return settings
    named = f"The draft model {speculation.model} of --speculative-config"
    if draft.vocab_size != spec.vocab_size:
        raise StartupError(
            f"{named} has another vocabulary: {draft.vocab_size:,} tokens, where the model has {spec.vocab_size:,}. "
            "Use a draft model with the model's tokenizer and vocab_size, or the method ngram."
        )
    if (length := speculation.max_model_len or draft.max_model_len) > draft.max_model_len:
        raise StartupError(f"{named} has a length of {draft.max_model_len}, so lower its max_model_len ({length}).")
    return settings.model_copy(update={"speculative_config": speculation.model_copy(update={"max_model_len": length})})


def _demand(
    settings: Settings,
    role: Role,
    spec: ModelSpec,
    draft: ModelSpec | None,
    dtype: str,
    kernel: str,
    on_gpu: bool,
    transport: KvTransport,
) -> Demand:
    draft = draft if role == "decode" else None

    def weights(part: ModelSpec) -> int:
        plain = weight_bytes("cuda" if on_gpu else "cpu", kernel, dtype, part.checkpoint_dtype)
        return part.parameter_count * plain if kernel == "torch" else sum(part.weight_bytes(plain))

    def config_of(blocks: int, gpu_budget: int) -> SchedulerConfig:
        return settings.scheduler_config(role, on_gpu=on_gpu, default_blocks=blocks, gpu_budget=gpu_budget)

    def reserve(part: ModelSpec, size: int, gpu_budget: int) -> int:
        adapters = partial(lora_bytes, part, dtype, settings.lora_slots, settings.max_lora_rank)
        if not on_gpu:
            return RANK_OVERHEAD_BYTES + adapters()
        config = config_of(1, gpu_budget)
        step_tokens = config.budget if config.chunk_size else config.budget + spec.max_model_len
        sampling = replace(part, vocab_size=spec.vocab_size)  # Rank 0 draws from the whole vocabulary.
        staging = (STAGING_SLOTS * STAGING_SLOT_MIB << 20) * (transport == "nixl")
        graphs, sequences = settings.graph_rule, config.max_num_seqs
        drafting = second_model_bytes(draft, dtype, config.budget, graphs, sequences) if draft else 0
        return (
            staging
            + drafting
            + adapters(step_tokens + graphs.max_size)
            + reserve_bytes(sampling, dtype, step_tokens, graphs, size, sequences)
        )

    own = settings.for_role(role)
    count, size, kv_dtype = settings.count(role), settings.size(role), settings.kv_cache_dtype
    return Demand(count, size, own, spec, dtype, weights, reserve, config_of, draft, kv_dtype=kv_dtype)


def _slot(
    settings: Settings,
    machine: Machine,
    on_gpu: bool,
    first_ranks: list[int],
    index: int,
    configs: dict[Role, SchedulerConfig],
) -> Slot:
    """`first_ranks` has the number of ranks in each slot that is taken from the start."""
    device = f"cuda:{index % len(machine.gpu_bytes)}" if on_gpu else "cpu"
    ranks = {
        role: _ranks(machine, device, first_ranks, index, 1 if on_gpu else settings.size(role)) for role in configs
    }
    return Slot(configs, ranks, device)


def _ranks(machine: Machine, device: str, first_ranks: list[int], index: int, size: int) -> list[RankPlace]:
    """The first ranks divide all the cores, so those that are added later share them."""
    total, quota = sum(first_ranks), machine.core_quota
    if index >= len(first_ranks):
        return [RankPlace(device, max(1, quota // (total + (index + 1 - len(first_ranks)) * size)), [])] * size
    start, stop = (-(-quota * sum(first_ranks[:each]) // total) for each in (index, index + 1))
    cuts = pairwise(start - (-(stop - start) * rank // size) for rank in range(size + 1))
    if total > quota or size > stop - start:
        return [RankPlace(device, max(1, last - first), []) for first, last in cuts]
    pinned = machine.cores if quota == len(machine.cores) else []
    return [RankPlace(device, last - first, pinned[first:last], range(first, last)) for first, last in cuts]
