"""What this machine can run, and what a GPU's memory must hold. The planner asks too, so it imports no torch."""

from baton.hardware._devices import (
    INTEGER_KERNELS,
    cpu_flags,
    cpu_kernels,
    fastest_dtype,
    gpu_memory_bytes,
    kernels,
    shared_dtypes,
    weight_bytes,
    why_no_gpu,
)
from baton.hardware._gpu_memory import (
    STAGING_SLOT_MIB,
    STAGING_SLOTS,
    WIDENED_BYTES,
    SamplerRows,
    logit_rows,
    reserve_bytes,
    second_model_bytes,
)
from baton.hardware._lora_memory import LORA_SPLITS, lora_bytes

__all__ = [
    "INTEGER_KERNELS",
    "LORA_SPLITS",
    "STAGING_SLOTS",
    "STAGING_SLOT_MIB",
    "WIDENED_BYTES",
    "SamplerRows",
    "cpu_flags",
    "cpu_kernels",
    "fastest_dtype",
    "gpu_memory_bytes",
    "kernels",
    "logit_rows",
    "lora_bytes",
    "reserve_bytes",
    "second_model_bytes",
    "shared_dtypes",
    "weight_bytes",
    "why_no_gpu",
]
