"""`--profile-steps`: where a node's time goes, as a table in the log."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, cast

import torch
from torch import Tensor

from baton.core import Slice
from baton.engine._batch import Batch
from baton.engine.backends import (
    Angles,
    Attention,
    Backend,
    Experts,
    HeadNorms,
    Linear,
    LoraBank,
    Matrix,
    Recurrence,
    Stack,
    Table,
)
from baton.models import Activation, Routing

_PARTS = ("projections", "attention", "norms+swiglu", "logits")
_PERIOD_S = 10.0
_Operands = ParamSpec("_Operands")

_log = logging.getLogger(__name__)


class StepProfile:
    """A `Backend` that times another. On a GPU it waits for each operation, which slows the steps."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._step: Counter[str] = Counter()  # Nanoseconds, as are the totals but for "steps" and "tokens".
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)
        self._since_ns = 0

    def linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        return self._timed("projections", self._backend.linear(weight, bias))

    def table(self, weight: Matrix) -> Table:
        table = self._backend.table(weight)
        timed = self._timed("logits", table)
        vars(timed)["lookup"] = table.lookup
        return cast(Table, timed)

    def mixture(self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation) -> Experts:
        return self._timed("projections", self._backend.mixture(router, gate_up, down, routing, activation))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
        return self._timed("projections", self._backend.add_lora)(out, x, bank, slots)

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor | None, factor: float = 1.0) -> Tensor:
        return self._timed("norms+swiglu", self._backend.add_norm)(stream, delta, weight, factor)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return self._timed("norms+swiglu", self._backend.activate)(gate_up, activation)

    def mean_squares(self, qkv: Tensor) -> Tensor:
        return self._timed("norms+swiglu", self._backend.mean_squares)(qkv)

    def norm_across_heads(self, qkv: Tensor, squares: Tensor, ranks: int, norms: HeadNorms) -> Tensor:
        return self._timed("norms+swiglu", self._backend.norm_across_heads)(qkv, squares, ranks, norms)

    def attention(self, batch: Batch, angles: Angles) -> Attention:
        return self._timed("attention", self._backend.attention(batch, angles))

    def recurrence(self, batch: Batch) -> Recurrence:
        return self._timed("attention", self._backend.recurrence(batch))

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._timed("norms+swiglu", self._backend.gate)(x, gates)

    @contextmanager
    def step(self, slices: Sequence[Slice]) -> Iterator[None]:
        self._step.clear()
        started_ns = self._now_ns()
        self._since_ns = self._since_ns or started_ns
        yield
        ended_ns = self._now_ns()
        lengths = [piece.stop - piece.start for piece in slices]
        kind = "decode" if set(lengths) <= {1} else "mixed" if 1 in lengths else "prefill"
        self._totals[kind].update(self._step, steps=1, tokens=sum(lengths), whole=ended_ns - started_ns)
        if ended_ns - self._since_ns >= _PERIOD_S * 1e9:
            _log.warning(self._table(ended_ns - self._since_ns))
            self._totals.clear()
            self._since_ns = ended_ns

    def _table(self, period_ns: int) -> str:
        busy = sum(totals["whole"] for totals in self._totals.values()) / period_ns
        rows = [["kind", "steps", "tokens", "step", *_PARTS, "the rest"]]
        for kind, totals in sorted(self._totals.items()):
            steps, parts_ns = totals["steps"], [totals[part] for part in _PARTS]
            times = (f"{ns / steps / 1e6:.2f}" for ns in (totals["whole"], *parts_ns, totals["whole"] - sum(parts_ns)))
            rows.append([kind, str(steps), f"{totals['tokens'] / steps:.1f}", *times])
        title = f"Steps took {busy:.0%} of the last {period_ns / 1e9:.1f} s. The mean step, in tokens and milliseconds:"
        return "\n".join([title, *("".join(f"{cell:>13}" for cell in row) for row in rows)])

    def _timed(self, part: str, operation: Callable[_Operands, Tensor]) -> Callable[_Operands, Tensor]:
        def timed(*operands: _Operands.args, **named: _Operands.kwargs) -> Tensor:
            started_ns = self._now_ns()
            result = operation(*operands, **named)
            self._step[part] += self._now_ns() - started_ns
            return result

        return timed

    def _now_ns(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter_ns()
