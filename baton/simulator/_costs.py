"""What steps and transfers cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from baton.core import Sampling, Slice

_SAMPLING = Sampling()


@dataclass(frozen=True)
class Costs:
    """Of a node with one rank. The defaults are worked out, not measured. docs/simulator.md has the arithmetic."""

    step_s: float = 7e-3
    token_s: float = 30e-6
    prefill_pair_s: float = 1.3e-9  # For each pair of a new token and one that it attends to.
    decode_context_s: float = 50e-9  # For each token that a decode attends to.
    sample_s: float = 0.0  # For each sequence that gets a token: the output layer, the draw and the report.
    crowding: float = 0.0  # The share by which a step is longer while every other node is busy, as on one host.
    transfer_token_s: float = 10e-6
    latency_s: float = 100e-6
    jitter_s: float = 0.0
    restart_s: float = 5.0
    all_reduce_s: float = 200e-6  # What a step's all-reduces wait for each rank after the first.
    all_reduce_token_s: float = 1.75e-6  # Sending once what a token adds to them.
    kv_heads: int = 8  # More ranks than this each read and send a whole head. 0 is for any number.
    experts_s: float = 0.0  # Reading every expert of a mixture, which `step_s` leaves out.
    expert_share: float = 0.0  # The share of them that one token uses.
    window_tokens: int = 0
    window_share: float = 0.0  # The share of the layers that attend to no more than `window_tokens`.
    window_pair_share: float = 0.0  # Their share of `prefill_pair_s`, if their heads make that another. 0 is the same.
    state_s: float = 0.0  # For each sequence of a step: reading and writing its recurrent state.
    state_tokens: int = 0  # On the link, that state is as large as the KV of so many tokens.
    # The share of `step_s` that crowding leaves alone. Losing a borrowed core slows arithmetic more than reading.
    uncrowded_share: float = 0.0
    dispatch_s: float = 0.0  # What a request takes from the steps of each node that it goes to, as on one host.
    handoff_s: float = 0.0  # What sending a step's KV for one prompt takes from the steps of each of the two nodes.

    def split(self, size: int, peer_size: int = 1) -> "Costs":
        """The costs of a node of `size` ranks, which hands off to nodes of `peer_size`. Each rank has its own link."""
        kv_parts = min(size, self.kv_heads or size)
        return replace(
            self,
            step_s=self.step_s / size + self.all_reduce_s * (size - 1),
            token_s=self.token_s / size + self.all_reduce_token_s * 2 * (size - 1) / size,  # Around a ring.
            experts_s=self.experts_s / size,
            state_s=self.state_s / size,
            prefill_pair_s=self.prefill_pair_s / size,
            decode_context_s=self.decode_context_s / kv_parts,
            transfer_token_s=self.transfer_token_s / min(kv_parts, peer_size),
        )

    def of_step(self, slices: Sequence[Slice]) -> float:
        tokens = draws = 0
        context = pairs = 0.0
        share, pair_share = self.window_share, self.window_pair_share or self.window_share
        for piece in slices:
            tokens += (new := piece.stop - piece.start)
            draws += piece.draws if self.sample_s else 0
            # A chunk reads its context once, like a decode, and then has arithmetic of its own.
            context += self._seen(piece.stop, share) if share else piece.stop
            if new > 1:
                pairs += (new - 1) * self._seen((piece.start + piece.stop) / 2, pair_share)
        weights_s = self.step_s + self.experts_s * (1 - (1 - self.expert_share) ** tokens)  # If routing is even.
        attention_s = context * self.decode_context_s + pairs * self.prefill_pair_s
        return weights_s + tokens * self.token_s + attention_s + draws * self.sample_s + len(slices) * self.state_s

    def _seen(self, context: float, share: float) -> float:
        """By the average layer."""
        return context - share * max(0, context - self.window_tokens)


def bare_slice(start: int, stop: int, *, draws: bool = True) -> Slice:
    """With only what its cost depends on."""
    return Slice([], start, stop, [], stop, _SAMPLING, (0,) * draws)


def prompt_steps(start: int, stop: int, budget: int) -> list[list[Slice]]:
    """Of a prompt that runs alone."""
    cuts = pairwise([*range(start, stop, budget), stop])
    return [[bare_slice(first, last, draws=last == stop)] for first, last in cuts]
