"""One forward pass as plain data: what a scheduler hands to an engine, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from baton.core._kv import KVStore

OnLayer = Callable[[int], None]  # Hears how many layers of a running step have their KV in the pool.


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw a token. A draw depends only on this, the logits, the choice index and the position."""

    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    seed: int = 0  # Unsigned, 64 bits.
    presence_penalty: float = 0.0  # Over the output so far.
    frequency_penalty: float = 0.0  # Over the output so far.
    repetition_penalty: float = 1.0  # Over the prompt and the output.
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # Each token at most once.
    min_tokens: int = 0
    barred_tokens: tuple[int, ...] = ()  # Not drawn until the output has `min_tokens`.
    wants_logprob: bool = False
    top_logprobs: int = 0
    allowed_bits: bytes = b""  # A little-endian bit for each token that may be drawn. Empty allows all.
    bad_sequences: tuple[tuple[int, ...], ...] = ()  # The output holds none of these.


class Grammar(NamedTuple):
    """What an output must match."""

    lark: str  # In llguidance's dialect, or its JSON list of such grammars.
    end_tokens: tuple[int, ...]  # Allowed exactly where the output so far is a whole match.
    param: str = ""  # The field that asked for it, for the controller's errors.


class Guide(Protocol):
    """Holds one attempt's choices to a grammar. Its state follows from their outputs, so any node can rebuild it."""

    @property
    def failure(self) -> str:
        """Empty, or why the grammar cannot be enforced. Then the tokens of the last step are void."""

    def allowed(self, choice: int, tokens: list[int], start: int) -> bytes:
        """A little-endian bit for each token that may follow the choice's output, which is `tokens[start:]`."""


class GuideMaker(Protocol):
    def make(self, grammar: Grammar, outputs: Mapping[int, list[int]]) -> Guide:
        """This can take seconds. It releases the GIL, and may run on any thread while steps do."""


@dataclass(slots=True)
class Slice:
    """One sequence's share of a step: compute `tokens[start:stop]` on top of the KV of `tokens[:start]`.

    The lists belong to the sequence. Nobody changes them until the step has ended. `tokens` only ever grows, so an
    engine that samples may keep what it has worked out from the same list in an earlier step.

    A `draft` goes on where `tokens` ends, and `stop` is then its end. A token is drawn after each of the last `draws`
    rows, for as long as the draws equal the draft.

    Recurrent layers read the state of exactly `tokens[:start]` from one slot, and write that of `tokens[:stop]` to
    the same or another. Several slices may read a slot, but no other may use one that a slice writes.
    """

    tokens: list[int]
    start: int
    stop: int
    blocks: list[int]
    prompt_len: int
    sampling: Sampling
    choices: Sequence[int]  # One token is drawn at position `stop` for each. Empty in the middle of a prompt.
    guide: Guide | None = None
    scored: range = range(0)  # The positions of the prompt tokens whose logprobs are wanted, within (start, stop].
    draft: tuple[int, ...] = ()  # Only with one choice.
    window_blocks: list[int] | None = None  # The table of the windowed layers, if they have a pool of their own.
    state_from: int | None = None  # A slot of the recurrent states. None exactly where `start` is 0.
    state_to: int | None = None
    adapter: str = ""  # The digest of its LoRA adapter, if it has one.

    @property
    def draws(self) -> int:
        """How many of its last rows need logits for a draw."""
        if not self.choices:
            return 0
        return min(len(self.draft) + 1, self.stop - self.start) if self.draft else 1

    def between(self, start: int, stop: int) -> list[int]:
        """Part of the tokens with the draft after them."""
        if not self.draft:
            return self.tokens[start:stop]
        known = len(self.tokens)
        return [*self.tokens[start:stop], *self.draft[max(0, start - known) : max(0, stop - known)]]

    def by_draw(self) -> list["Slice"]:
        """A slice for each row that draws, with as much of the draft as stands before its draw."""
        known, stops = len(self.tokens), range(self.stop + 1 - self.draws, self.stop + 1)
        return [replace(self, start=stop - 1, stop=stop, draft=self.draft[: stop - known]) for stop in stops]

    def confirms(self, samples: Sequence["Sample"]) -> bool:
        """Whether the last of its draws so far equals the draft, so that the next row counts."""
        return len(samples) < self.draws and samples[-1].token == self.draft[len(samples) - self.draws]


class Sample(NamedTuple):
    token: int
    logprob: float = 0.0  # Of the model's own distribution, and only with `Sampling.wants_logprob`.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest tokens and their logprobs, best first.


class StepRunner(Protocol):
    """An engine, seen from a node."""

    @property
    def kernel(self) -> str: ...

    @property
    def cache(self) -> KVStore: ...

    @property
    def guides(self) -> GuideMaker | None:
        """None without a tokenizer that grammars work with."""

    @property
    def graph_steps(self) -> int:
        """How many steps so far have replayed a captured graph."""

    def run(self, slices: Sequence[Slice], on_layer: OnLayer | None = None) -> list[list[Sample]]:
        """Return, for each slice, a sample for each position that it scores, and then one for each of its choices.

        A slice with a draft gets those of its draws that count.
        `on_layer` need not be called for every layer, nor at all.
        """
