"""One forward pass as plain data: what a scheduler hands to an engine, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

from baton.core._state import StateShape, StateStore
from baton.core._tensor_parallel import Shard

KVDtype = Literal["auto", "fp8", "int8"]  # auto is the dtype of the model.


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


class Window(NamedTuple):
    """The layers in which a query sees only the last `tokens` tokens, itself included."""

    tokens: int
    layers: frozenset[int]

    @property
    def most_kept(self) -> int:
        """The furthest that `start` lies behind a length."""
        return self.tokens + 2 * (self._step - 1)

    def start(self, length: int) -> int:
        """Where the KV starts that is kept, or handed off, of a sequence of this length.

        It is rounded down twice, so that the usual block sizes get whole blocks, and the whole window of a cache hit.
        """
        step = self._step
        return max(0, (length - 1) // step * step + 1 - self.tokens) // step * step

    @property
    def _step(self) -> int:
        return min(64, 1 << max(0, self.tokens.bit_length() - 3))


class OtherHeads(NamedTuple):
    """The layers whose KV heads are fewer than the rest's, in a number that divides theirs, or of another size."""

    layers: frozenset[int]
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class KVShape:
    """The KV of one token: a key and a value for each layer and KV head.

    Ranks and frames number the heads of every layer up to `heads`. In a layer with fewer, several numbers in a row
    stand for one head, and a range has each head that any of its numbers stands for.
    """

    layers: int
    heads: int
    head_dim: int
    item_bytes: int  # Of the model's dtype.
    window: Window | None = None  # If those layers have a pool of their own.
    kv_dtype: KVDtype = "auto"
    state: StateShape | None = None  # Of the recurrent layers, which are not among `layers`.
    other: OtherHeads | None = None

    def is_windowed(self, layer: int) -> bool:
        return self.window is not None and layer in self.window.layers

    def by_pool(self, layers: range) -> list[range]:
        """Cut a range wherever the next layer is in the other pool, or has other heads."""
        if self.window is None and self.other is None:
            return [layers]
        other = self.other.layers if self.other else ()
        runs = (list(run) for _, run in groupby(layers, lambda layer: (self.is_windowed(layer), layer in other)))
        return [range(run[0], run[-1] + 1) for run in runs]

    def pool_bytes(self, slots: int, window_slots: int) -> int:
        """The size of pools with room for so many tokens."""
        counts = (window_slots if self.is_windowed(layer) else slots for layer in range(self.layers))
        return sum(count * self.of_layer(layer).layer_bytes for layer, count in enumerate(counts))

    @property
    def state_tokens(self) -> int:
        """So many tokens have as much KV as a sequence has state."""
        return -(-self.state.slot_bytes // self.token_bytes) if self.state else 0

    def of_layer(self, layer: int) -> "KVShape":
        """A shape in which every layer has this one's heads."""
        if self.other is None or layer not in self.other.layers:
            return self
        return replace(self, heads=self.other.heads, head_dim=self.other.head_dim, other=None)

    def stored_heads(self, layer: int, heads: range) -> range:
        """The layer's own heads that these numbers stand for."""
        each = self.heads // self.of_layer(layer).heads
        return range(heads.start // each, -(-heads.stop // each))

    def part_bytes(self, layers: range, heads: range) -> int:
        """For one token, in layers that `by_pool` does not cut."""
        return 2 * len(layers) * len(self.stored_heads(layers.start, heads)) * self.of_layer(layers.start).row_bytes

    def sharded(self, shard: Shard) -> "KVShape":
        """What one rank holds."""
        other = self.other and self.other._replace(heads=len(shard.kv_heads(self.other.heads)))
        state = self.state and replace(self.state, heads=len(shard.part(self.state.heads)))
        return replace(self, heads=len(shard.kv_heads(self.heads)), other=other, state=state)

    @property
    def row_bytes(self) -> int:
        """One head's key or value. In 8 bits it ends with its own float32 scale, so it can be moved as mere bytes."""
        return self.head_dim * self.item_bytes if self.kv_dtype == "auto" else -(-self.head_dim // 4) * 4 + 4

    @property
    def layer_bytes(self) -> int:
        return 2 * self.heads * self.row_bytes

    @property
    def token_bytes(self) -> int:
        if not (self.other and (places := self.other.layers)):
            return self.layers * self.layer_bytes
        return (self.layers - len(places)) * self.layer_bytes + len(places) * self.of_layer(min(places)).layer_bytes


class DeviceBytes(Protocol):
    """Memory on the device of a pool."""

    @property
    def nbytes(self) -> int: ...

    @property
    def address(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """None where a CPU stands in for one."""

    def __getitem__(self, part: slice) -> "DeviceBytes": ...

    def sum_words(self) -> int:
        """Add up the signed 64-bit words, wrapping around."""


KVBytes = memoryview | DeviceBytes
OnLayer = Callable[[int], None]  # Hears how many layers of a running step have their KV in the pool.


class KVStore(Protocol):
    """A paged KV cache, seen from outside. It may be used while a step runs, on KV that the step does not write.

    Bytes are laid out as [layer, key or value, head, token, head_dim], whatever the block size or kernel.
    `tokens` counts from the start of the sequence whose block table is `blocks`. `heads` counts within this cache's
    own, and None is all of them. `layers` are all in one pool and have the same heads, and `blocks` are of that pool.
    """

    @property
    def shape(self) -> KVShape: ...

    @property
    def states(self) -> StateStore | None:
        """None unless the model has recurrent layers."""

    @property
    def allocate_on_device(self) -> Callable[[int], DeviceBytes] | None:
        """None for a pool in the host's memory, which takes only memoryviews."""

    def read_into(self, out: KVBytes, blocks: Sequence[int], tokens: range, layers: range, heads: range) -> None: ...

    def write(
        self, blocks: Sequence[int], tokens: range, layers: range, data: KVBytes, heads: range | None = None
    ) -> None: ...

    def copy_block(self, source: int, target: int, windowed: bool = False) -> None: ...

    def expect(self, blocks: Sequence[int], windowed: bool = False) -> None:
        """A hint that these blocks will soon be written. It returns at once."""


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
