"""A request as the controller and the nodes know it: token ids in, token ids out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.core._errors import too_long
from baton.core._step import Grammar, Sampling

FinishReason = Literal["stop", "length"]


class AttemptId(NamedTuple):
    """One try at a request."""

    controller: str
    number: int


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    grammar: Grammar | None = None
    scores_prompt: bool = False  # The logprobs of the prompt's own tokens are wanted.
    is_open_ended: bool = False  # The client set no `max_tokens`, so the output may also end where a KV pool does.
    priority: int = 0  # Lower is more urgent.
    adapter: str = ""  # The digest of its LoRA adapter, or empty for the base model.

    @property
    def cache_key(self) -> str:
        """Requests share cached KV only if this is equal. A digest has no colon, so no salt can pose as one."""
        return f"{self.adapter}:{self.cache_salt}" if self.adapter or self.cache_salt else ""

    @property
    def kv_tokens(self) -> int:
        """The most KV that one choice holds. Its last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1

    def finish_reason(self, token: int, output_len: int) -> FinishReason | None:
        """Say whether `token` ends an output that, with it, is `output_len` long."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if output_len >= self.max_tokens else None


def never_fits(tokens: int, capacity: int, role: str) -> str:
    """Word the refusal of a request that is larger than a pool."""
    excess = f"the request needs {tokens} tokens of KV cache on a {role} node, and the pool holds {capacity}"
    return f"{too_long(capacity, excess)} Shorten the request, or raise --num-blocks."
