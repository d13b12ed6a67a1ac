"""Workloads: what each request asks for, and when it is due."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

HASH_ID_TOKENS = 512  # What one of Mooncake's hash_ids stands for.
MAX_ROW_TOKENS = 1 << 22


class Row(NamedTuple):
    input_len: int
    output_len: int
    time_s: float | None = None
    hash_ids: tuple[int, ...] = ()  # Rows share a prefix as far as these agree. Any rest is the row's own.


def due_times(rows: Sequence[Row], rate: float | None, burstiness: float, time_scale: float, seed: int) -> list[float]:
    """Use a trace's own times unless a rate is given. With neither, everything is due at once."""
    if rate is None:
        first_s = min(row.time_s or 0 for row in rows)
        return [((row.time_s or 0) - first_s) / time_scale for row in rows]
    rng, times = random.Random(seed), [0.0]
    for _ in rows[1:]:
        # Gamma gaps: a shape of 1 is a Poisson process, and less is burstier.
        times.append(times[-1] + (0 if math.isinf(rate) else rng.gammavariate(burstiness, 1 / (rate * burstiness))))
    return times
