"""A request as the controller and the nodes know it: token ids in, token ids out."""

import struct
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple, Self

from baton.core._step import Sampling
from baton.v1 import _node_pb2 as pb

FinishReason = Literal["stop", "length"]

_SAMPLING_FIELDS = [entry.name for entry in fields(Sampling)]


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

    @property
    def kv_tokens(self) -> int:
        """The most KV that one choice holds. Its last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1

    def finish_reason(self, token: int, output_len: int) -> FinishReason | None:
        """Say whether `token` ends an output that, with it, is `output_len` long."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if output_len >= self.max_tokens else None

    def write(self, message: pb.Request) -> None:
        """Fill a message in place, which spares a copy of the prompt."""
        message.prompt = struct.pack(f"<{len(self.prompt)}I", *self.prompt)
        message.stop_token_ids.extend(self.stop_token_ids)
        message.max_tokens, message.cache_salt = self.max_tokens, self.cache_salt
        for name in _SAMPLING_FIELDS:
            setattr(message.sampling, name, getattr(self.sampling, name))

    @classmethod
    def read(cls, message: pb.Request) -> Self:
        sampling = Sampling(**{name: getattr(message.sampling, name) for name in _SAMPLING_FIELDS})
        stops = frozenset(message.stop_token_ids)
        packed = message.prompt
        prompt = list(struct.unpack(f"<{len(packed) // 4}I", packed))
        return cls(prompt, message.max_tokens, sampling, stops, message.cache_salt)


def never_fits(tokens: int, capacity: int, role: str) -> str:
    """Word the refusal of a request that is larger than a pool."""
    return (
        f"The request needs {tokens} tokens of KV cache on a {role} node, and the pool holds {capacity}. "
        "Shorten the request, or raise --num-blocks."
    )
