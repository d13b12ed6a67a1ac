"""What --enable-lora takes of a rank's memory."""

from baton.models import ModelSpec, adapter_values, padded_rank

LORA_SPLITS = 8  # A GPU sums a row's product with A in up to so many spans of its inputs.

_MOST_PARTS = 3  # Of a fused projection.


def lora_bytes(spec: ModelSpec, dtype: str, slots: int, max_rank: int, gpu_step_tokens: int = 0) -> int:
    """`spec` is the rank's share of the model."""
    if not slots:
        return 0
    sums = LORA_SPLITS * _MOST_PARTS * gpu_step_tokens * padded_rank(max_rank) * 4
    return slots * adapter_values(spec, max_rank) * (4 if dtype == "float32" else 2) + sums
