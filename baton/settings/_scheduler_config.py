"""What a node's scheduler is given."""

from dataclasses import dataclass, replace
from typing import Self

from baton.core import Window
from baton.settings._speculation import Speculation
from baton.settings._values import PolicyName


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """One node's scheduling settings, with every default worked out."""

    num_blocks: int
    block_size: int
    policy: PolicyName
    budget: int
    max_num_seqs: int
    chunk_size: int | None  # None turns chunked prefill off.
    decode_prefill_tokens: int
    delay_factor: float
    prefix_caching: bool
    graph_tokens: int = 0  # A step that decodes trims its prompt tokens to fit a graph of this size. 0 never does.
    has_priorities: bool = False  # Otherwise every priority is 0, and the work of comparing them is spared.
    speculation: Speculation | None = None
    window: Window | None = None  # Its layers have a pool of `window_blocks`, and `num_blocks` are for the others.
    window_blocks: int = 0
    max_loras: int = 0  # The adapters that the admitted sequences may have between them. 0 without LoRA.
    state_slots: int = 0  # If the model has recurrent layers: for the states of its sequences, and their snapshots.

    @property
    def capacity(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def blocks_behind(self) -> int:
        """The most window blocks that a sequence holds before the one that it is filling."""
        return -(-self.window.most_kept // self.block_size) if self.window else 0

    @property
    def window_peak(self) -> int:
        """The most window blocks that a sequence holds while it computes a chunk."""
        return self.blocks_behind + 1 - (-(self.chunk_size or self.capacity) // self.block_size)

    def with_window(self, window: Window, share: float) -> Self:
        """Give the windowed layers what one sequence needs, and beyond that a `share` of `num_blocks`."""
        config = replace(self, window=window)
        blocks = config.blocks_behind + config.window_peak + int(self.num_blocks * share)
        return replace(config, window_blocks=min(self.num_blocks, blocks))

    def draft_room(self, decodes: int) -> int:
        """The draft tokens that a step may hold. The other half of the budget is for prompts, so none starves."""
        return (self.budget - decodes) // 2
