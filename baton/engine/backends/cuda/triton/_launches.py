"""The grids of the kernels that treat each row alone. Their last arguments are the sides of a tile."""

from typing import Any

from torch import Tensor

from baton.core import power_of_two
from baton.engine.backends.cuda.triton import _pointwise
from baton.models import Activation


def by_rows(kernel: Any, count: int, width: int, *operands: object, **named: object) -> None:
    """A program takes whole rows."""
    pad = power_of_two(width)
    # A tile has an element for every thread. Threads that shared one could read what another had just stored.
    rows = max(1, 2048 // pad)
    if count:
        kernel[(-(-count // rows),)](*operands, rows, pad, num_warps=8, **named)


def by_tiles(kernel: Any, count: int, width: int, *operands: object) -> None:
    """A program takes some columns of some rows."""
    columns = min(1024, power_of_two(width))
    rows = 1024 // columns
    if count:
        kernel[-(-count // rows), -(-width // columns)](*operands, rows, columns)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    by_tiles(_pointwise.activate, count, width, out, gate_up, count, width, *activation)
    return out
