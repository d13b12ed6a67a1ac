"""The state that a recurrent layer keeps for a sequence in place of KV. Its size does not grow with the sequence.

A state sums up exactly the tokens that have gone into it, and cannot be rewound. So a sequence can go on only from a
position at which its state was kept.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from baton.core._kv import KVBytes


@dataclass(frozen=True, slots=True)
class StateShape:
    """One sequence's state. Ranks divide its heads evenly, as `Shard.part` does, and no two hold the same one."""

    layers: int  # Only the recurrent ones, numbered from 0.
    heads: int
    head_bytes: int  # In one layer. A multiple of 8.

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.heads * self.head_bytes


class StateStore(Protocol):
    """A pool of numbered slots, each for one state. It may be used while a step runs, on slots that it does not write.

    Bytes are laid out as [layer, head, head_bytes], whatever the kernel, dtype or sharding. `heads` counts within this
    pool's own. A slot that a step writes is whole only once the step has ended: `OnLayer` says nothing of it.
    """

    @property
    def shape(self) -> StateShape: ...

    @property
    def slots(self) -> int: ...

    def read_into(self, out: "KVBytes", slot: int, layers: range, heads: range) -> None: ...

    def write(self, slot: int, layers: range, heads: range, data: "KVBytes") -> None: ...

    def copy(self, source: int, target: int) -> None: ...
