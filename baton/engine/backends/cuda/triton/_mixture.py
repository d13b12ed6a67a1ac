"""A mixture of experts: its weights on the device, and the launches of the kernels in `_experts.py`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.core import power_of_two
from baton.engine.backends._operations import Stack
from baton.engine.backends.cuda.triton import _experts
from baton.engine.backends.cuda.triton._launches import activate, by_tiles
from baton.engine.backends.cuda.triton._quantised import PackedWeights
from baton.models import Activation, Routing

# One tile serves every step. With 64 pairs, a decode still waits for the weights, and not for the arithmetic.
_PAIRS, _WEIGHT_ROWS, _DEPTH_BYTES = 64, 128, 128
_TILES_TOGETHER = 8


class _Projections(NamedTuple):
    weights: Tensor | PackedWeights  # The first is [projections, outputs, inputs].
    biases: Tensor | None
    outputs: int

    @classmethod
    def load(cls, stack: Stack, like: Tensor) -> "_Projections":
        weights = PackedWeights.of(stack.weights, like) or _plain(stack, like)
        return cls(weights, stack.biases, stack.weights[0].shape[0])

    @property
    def operands(self) -> tuple[object, ...]:
        """As `project` takes them."""
        if isinstance(self.weights, Tensor):
            return self.weights, self.biases, None, None
        return self.weights.planes, self.biases, self.weights.orders, self.weights.form


def _plain(stack: Stack, like: Tensor) -> Tensor:
    weights = like.new_empty(len(stack.weights), *stack.weights[0].shape)
    for own, matrix in zip(weights, stack.weights, strict=True):
        own.copy_(matrix.read())
    return weights


class Mixture:
    """A large eager step goes through torch's grouped matmul where that serves, and any other through `project`."""

    def __init__(
        self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation, like: Tensor
    ) -> None:
        """The weights take the dtype and the device of `like`."""
        weights, biases = _plain(router, like), router.biases
        self._router = weights[0].float(), None if biases is None else biases[0]
        self._gate_up, self._down = _Projections.load(gate_up, like), _Projections.load(down, like)
        self._routing = routing
        self._activation = activation
        self._can_group = all(
            isinstance(each, Tensor) and _torch_groups(each) for each, _, _ in (self._gate_up, self._down)
        )
        if self._can_group:
            # A node rehearses only its largest step, which would leave `project` for a request to compile.
            self(like.new_zeros(1, weights.shape[2]), like.new_empty(0, dtype=torch.int32))

    def __call__(self, x: Tensor, tables: Tensor, scored: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
        """A row is padding if it has an entry in `tables`, and that is negative."""
        (count, width), (experts, active, _), out = x.shape, self._routing, torch.empty_like(x)
        if not count:
            return out
        scored = x if scored is None else scored
        # Its extra passes over the activations repay only full tiles. In graphs it is reported to fault (torch 169970).
        if self._can_group and count * active >= experts * _PAIRS and not _is_captured(x):
            shares, members, counts = self._route(scored, gains, tables[:0])  # Only rehearsals are eager and padded.
            results = self._by_torch(x, members, counts)
        else:
            shares, members, counts = self._route(scored, gains, tables)
            inner = self._project(x, self._gate_up, members, counts, self._activation)
            results = self._project(inner, self._down, members, counts)
        by_tiles(_experts.combine, count, width, out, results, shares, count, active, width)
        return out

    def _route(self, x: Tensor, gains: Tensor | None, tables: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, (experts, active, _) = len(x), self._routing
        scores = functional.linear(x.float(), *self._router)
        shares, members = scores.new_empty(count, active), tables.new_empty(experts, count)
        counts, pad = tables.new_zeros(experts), power_of_two(experts)
        rows = max(1, 512 // pad)  # A tile has an element for every thread, so no two threads make one pair's entry.
        _experts.route[(-(-count // rows),)](
            shares, members, counts, scores, gains, tables, count, len(tables), *self._routing, rows, pad
        )
        return shares, members, counts

    def _project(
        self, x: Tensor, stack: _Projections, members: Tensor, counts: Tensor, activation: Activation | None = None
    ) -> Tensor:
        """With an activation, `x` has the step's rows, and otherwise a row for each pair."""
        (experts, count), active = members.shape, self._routing.active
        sharing, parts = (active, 2) if activation else (1, 1)
        pairs, outputs, columns = count * active, stack.outputs // parts, _WEIGHT_ROWS // parts
        used = min(experts, pairs)
        tiles = used + (pairs - used) // _PAIRS  # At most. An expert's first pair opens a tile.
        together, out = min(tiles, _TILES_TOGETHER), x.new_empty(pairs, outputs)
        shape = (experts, power_of_two(experts), outputs, x.shape[1], sharing, _PAIRS, columns)
        _experts.project[together, -(-outputs // columns), -(-tiles // together)](
            out, x, *stack.operands, members, counts, count, *shape, _DEPTH_BYTES // x.itemsize, *(activation or ())
        )
        return out

    def _by_torch(self, x: Tensor, members: Tensor, counts: Tensor) -> Tensor:
        """Lay the experts' lists end to end, and return a row for each pair."""
        active, ends = self._routing.active, counts.cumsum(0, dtype=torch.int32)
        places = torch.arange(len(x) * active, dtype=torch.int32, device=x.device)
        owners = torch.searchsorted(ends, places, right=True)
        pairs = members[owners, places - (ends - counts)[owners]].long()

        def project(rows: Tensor, stack: _Projections) -> Tensor:
            assert isinstance(stack.weights, Tensor)
            out = functional.grouped_mm(rows, stack.weights.mT, offs=ends)
            return out if stack.biases is None else out.add_(stack.biases.to(out.dtype)[owners])

        results = project(activate(project(x[pairs // active], self._gate_up), self._activation), self._down)
        return torch.empty_like(results).index_copy_(0, pairs, results)


def _torch_groups(weights: Tensor) -> bool:
    """Whether torch has one kernel for all the experts. Otherwise it refuses, or waits for the device and loops."""
    experts, outputs, inputs = weights.shape
    fits = weights.dtype == torch.bfloat16 and experts < 1024 and outputs % 8 == inputs % 8 == 0
    return fits and weights.is_cuda and torch.cuda.get_device_capability(weights.device) in ((9, 0), (10, 0))


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
