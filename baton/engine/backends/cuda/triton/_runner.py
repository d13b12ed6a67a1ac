"""A step with the Triton kernels. The host starts the forward pass, queues the rest while that runs, and then waits."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.core import GraphRule, OnLayer, Sample, Sampling, Slice
from baton.engine._batch import Limits, StateSpan
from baton.engine._model import Model
from baton.engine.backends.cuda._device import Device
from baton.engine.backends.cuda._layout import Layout, Tiling
from baton.engine.backends.cuda._rows import RowPacker
from baton.engine.backends.cuda.triton._backend import TaskBatch
from baton.engine.backends.cuda.triton._graphs import Graphs
from baton.engine.backends.cuda.triton._sampler import PendingSamples, Sampler
from baton.hardware import SamplerRows

_COSTLIEST = Sampling(top_p=0.9, repetition_penalty=1.1, min_tokens=1, wants_logprob=True, top_logprobs=1)


class GpuRunner:
    """A graph ends with the hidden states. The head and the sampler differ by step, and are queued while it runs."""

    def __init__(
        self, model: Model, device: Device, rule: GraphRule, tiling: Tiling, limits: Limits, budget: int, samples: bool
    ) -> None:
        """`budget` is the most tokens that a step will hold. Only rank 0 `samples`."""
        self.graph_steps = 0
        self._model = model
        self._device = device
        self._tiling = tiling
        self._packer = RowPacker(limits, tiling.max_sequences)
        rows = SamplerRows.of(budget, tiling.max_sequences)
        self._head_rows = rows.logits
        self._sampler = Sampler(device, limits.vocab_size, rows) if samples else None
        self._graphs = Graphs(model, device, rule, tiling, limits, budget)
        with device.step():
            self._rehearse(budget)
            if rule.warms_up:
                self._graphs.warm_up()

    def run(self, slices: Sequence[Slice], on_queued: OnLayer | None = None) -> list[list[Sample]]:
        hidden = self.hidden_states(slices, on_queued)
        if self._sampler and any(piece.draft for piece in slices):
            return self._sampler.verify(slices, self._logits(hidden))
        pending = self._sample(slices, hidden)
        self._device.catch_up()
        return pending.wait() if pending else [[] for _ in slices]

    def hidden_states(self, slices: Sequence[Slice], on_queued: OnLayer | None = None) -> Tensor:
        """Queue the forward pass, and return [wanted rows, hidden]. A graph is one piece, and tells of no layer."""
        bucket = self._graphs.bucket(slices)
        if bucket and not self._graphs.has(bucket):
            bucket = None
        rows = self._packer.pack(slices)
        layout, wanted = self._tiling.lay_out(rows, bucket), rows.wanted
        if not bucket:
            return self._eagerly(layout, wanted, on_queued, rows.states)
        self.graph_steps += 1
        hidden = self._graphs.replay(layout)
        in_order = wanted.tobytes() == np.arange(len(wanted)).tobytes()  # As in a step of decodes.
        return hidden[: len(wanted)] if in_order else hidden[self._device.upload(wanted)]

    def _eagerly(
        self,
        layout: Layout,
        wanted: NDArray[np.int64],
        on_queued: OnLayer | None = None,
        states: Sequence[StateSpan] = (),
    ) -> Tensor:
        words, wanted_rows = self._device.upload(layout.words), self._device.upload(wanted)
        window_blocks = None if layout.window_blocks is None else self._device.upload(layout.window_blocks)
        batch = TaskBatch.over(words, layout.sizes, wanted_rows, window_blocks)
        return self._model.hidden_states(batch.knowing(states), on_queued)

    def _logits(self, hidden: Tensor) -> Iterator[Tensor]:
        size = self._head_rows
        return (self._model.head(hidden[first : first + size]) for first in range(0, hidden.shape[0], size))

    def _sample(self, slices: Sequence[Slice], hidden: Tensor) -> PendingSamples | None:
        logits = self._logits(hidden)
        if self._sampler:
            return self._sampler.queue(slices, logits)
        for _ in logits:  # Rank 0 needs this rank's part of them.
            pass
        return None

    def _rehearse(self, budget: int) -> None:
        """The largest step, all padding. It compiles the kernels, and leaves torch holding the memory that steps need.

        So too little memory shows at start-up, and graphs can take only what eager steps do not need.
        """
        hidden = self._eagerly(Layout.padding(self._tiling.sizes(budget)), np.arange(budget))
        hidden = hidden[: self._head_rows]
        if pending := self._sample([Slice([0], 0, 1, [], 1, _COSTLIEST, (0,))] * len(hidden), hidden):
            pending.wait()
