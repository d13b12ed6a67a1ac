"""How fast a node computes and sends, as it measures itself. The controller routes by this. Pure code."""

from dataclasses import dataclass

from baton.core import Slice
from baton.protocol import HEARTBEAT_S
from baton.protocol import node_pb2 as pb
from baton.settings import SchedulerConfig
from kv_transfer import Sent

_HALF_LIFE_S = 3.0  # By the clock, so that the first measurement after a pause replaces what came before it.
_STEP_WEIGHT = 1 / 8  # A decode step's time follows the batch, which changes within a few steps.
_FROZEN_S = 3 * HEARTBEAT_S  # A node that goes so long without a heartbeat of its own has not been running.
_CLEARLY = 1.25  # A link that only keeps pace with prefill is not worth a warning.
_LINK_EVIDENCE_S = 1.0  # A link that has carried less than this has shown mostly the cost of starting up.


@dataclass(slots=True)
class _Ratio:
    """A quotient of two sums, whose terms fade with age. It is 0 until there is a term."""

    value: float = 0.0
    _above: float = 0.0
    _below: float = 0.0
    _added_s: float = float("-inf")

    def add(self, above: float, below: float, now: float) -> None:
        kept = 0.5 ** (max(0.0, now - self._added_s) / _HALF_LIFE_S)
        self._above, self._below, self._added_s = kept * self._above + above, kept * self._below + below, now
        if self._below:
            self.value = self._above / self._below


class Rates:
    def __init__(self, config: SchedulerConfig) -> None:
        self.prompt_tokens_computed = 0
        self._effort = pb.Effort(max_num_seqs=config.max_num_seqs)
        self._last_step: tuple[float, int] | None = None  # Of those with decodes: its time and its prompt tokens.
        self._added_token_s = _Ratio()
        self._step_s = self._decodes_s = 0.0
        self._token_s, self._step_tokens = _Ratio(), _Ratio()
        self._link_token_s, self._link_bytes_per_s = _Ratio(), _Ratio()
        self._link_busy_s = 0.0
        self._started_s = self._beat_s = self._now = float("-inf")
        self._froze = False  # In the running step, whose time then says nothing of the next.
        self._chunk_tokens = min(config.chunk_size or config.budget, config.budget)
        if config.policy == "decode-first":
            self._chunk_tokens = min(self._chunk_tokens, config.decode_prefill_tokens)

    def step_started(self, now: float) -> None:
        self._started_s = self._beat_s = self._now = now
        self._froze = False

    def heartbeat(self, now: float, *, stalled: bool = False) -> None:
        self._froze |= stalled or now - self._beat_s > _FROZEN_S
        self._beat_s = now

    def step_finished(self, slices: list[Slice], decodes: int, now: float) -> None:
        """The first `decodes` of the slices are decodes, and the rest are prompts."""
        seconds, self._now = now - self._started_s, now
        prompt_tokens = sum([piece.stop - piece.start for piece in slices[decodes:]])
        self.prompt_tokens_computed += prompt_tokens
        self.heartbeat(now)
        if self._froze:
            return
        if prompt_tokens:
            self._token_s.add(max(0.0, seconds - self._step_s) if decodes else seconds, prompt_tokens, now)
            self._step_tokens.add(prompt_tokens**2, prompt_tokens, now)
        else:
            self._step_s += (seconds - self._step_s) * (_STEP_WEIGHT if self._step_s else 1)
        effort, prompt_s = self._effort, self._prompts_part_s(seconds, prompt_tokens, now) if decodes else seconds
        effort.prompts += sum([bool(piece.choices) for piece in slices[decodes:]])
        effort.prompt_s += prompt_s
        effort.prompt_steps += not decodes
        effort.decode_steps += bool(decodes)
        effort.decodes += decodes
        effort.decode_s += seconds - prompt_s
        if not prompt_tokens:
            effort.least_step_s = min(seconds, effort.least_step_s or seconds)

    def _prompts_part_s(self, seconds: float, tokens: int, now: float) -> float:
        """Of a step that also decodes.

        A busy node may never run a step without a prompt to compare with. But its decodes change slowly, so two steps
        in a row differ mostly by their prompt tokens. Only a long prompt's full chunks do not differ.
        """
        (last_s, last_tokens), self._last_step = self._last_step or (seconds, tokens), (seconds, tokens)
        if more := tokens - last_tokens:
            self._added_token_s.add((seconds - last_s) * more, more**2, now)
        if 2 * tokens < self._chunk_tokens or not self._decodes_s:
            self._decodes_s = seconds - min(seconds, max(0.0, self._added_token_s.value) * tokens)
        return max(0.0, seconds - self._decodes_s)

    def sent(self, sent: Sent) -> None:
        kv_bytes, tokens, busy_s = sent
        # A link that works on after the last step is the only clock that there is.
        self._now += busy_s
        self._link_busy_s += busy_s
        self._link_token_s.add(busy_s, tokens, self._now)
        self._link_bytes_per_s.add(kv_bytes, busy_s, self._now)

    def report(self) -> dict[str, float | pb.Effort]:
        """These are fields of a load report."""
        is_slower = self._link_token_s.value > _CLEARLY * self._token_s.value > 0
        return {
            "prompt_tokens_computed": self.prompt_tokens_computed,
            "effort": self._effort,
            "step_s": self._step_s,
            "prefill_token_s": self._token_s.value,
            "measured_step_tokens": round(self._step_tokens.value),
            "chunk_tokens": self._chunk_tokens,
            "link_token_s": self._link_token_s.value,
            "link_bytes_per_s": self._link_bytes_per_s.value,
            "link_bound": is_slower and self._link_busy_s >= _LINK_EVIDENCE_S,
        }
