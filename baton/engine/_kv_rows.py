"""How one head's key or value is stored. The C and Triton kernels follow this.

In 8 bits, a row has a byte for each item, padding to a multiple of 4, and a float32 scale that multiplies the items.
The scale depends on that row alone. So nothing is calibrated, and a token that is computed again gets the same bytes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from baton.core import KVShape

LARGEST = {"int8": 127.0, "fp8": 448.0}  # The level of a row's largest magnitude.
LEAST_PEAK = 1e-20  # Stands in for a smaller magnitude, so that no scale is 0.
# No FP8 item is subnormal or 0, so a shift widens it on any processor. That errs by 1/28,672 of the largest item.
LEAST_FP8 = 2.0**-6


def to_rows(heads: Tensor, shape: KVShape, dtype: torch.dtype) -> Tensor:
    """From [..., head_dim] to the rows of a pool whose `pages` have this dtype."""
    if shape.kv_dtype == "auto":
        return heads.to(dtype)
    peaks = heads.float().abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    largest = torch.full_like(peaks, LARGEST[shape.kv_dtype])
    levels = heads * (largest / peaks)
    if shape.kv_dtype == "int8":
        items = levels.round().to(torch.int8)
    else:
        items = levels.abs().clamp(min=LEAST_FP8).copysign(levels).to(torch.float8_e4m3fn).view(torch.int8)
    scales = (peaks / largest).contiguous().view(torch.int8)
    return torch.cat([functional.pad(items, (0, -shape.head_dim % 4)), scales], dim=-1).view(dtype)


def from_rows(rows: Tensor, shape: KVShape) -> Tensor:
    if shape.kv_dtype == "auto":
        return rows
    items = rows.view(torch.int8 if shape.kv_dtype == "int8" else torch.float8_e4m3fn)[..., : shape.head_dim]
    return items.float() * rows.view(torch.float32)[..., -1:]
