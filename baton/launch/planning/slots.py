"""A host's plan: its slots, and those that one more node takes. Unlike the making of a plan, this needs no torch."""

from collections.abc import Collection
from dataclasses import dataclass

from baton.core import Role, other_role
from baton.settings import KvTransport, SchedulerConfig


@dataclass(frozen=True)
class RankPlace:
    device: str
    threads: int
    cores: list[int]  # Empty where the rank shares cores, and is not pinned.
    own: range = range(0)  # Its places in `Plan.processors`, unless there are too few cores for it to have any alone.


@dataclass(frozen=True)
class Slot:
    """Room for a whole node on a CPU, or for one rank on a GPU, of any role that the host can run."""

    configs: dict[Role, SchedulerConfig]
    ranks: dict[Role, list[RankPlace]]
    device: str


@dataclass(frozen=True)
class Placement:
    """Where one node runs."""

    slots: frozenset[int]
    config: SchedulerConfig  # Each rank has such a pool, of its own KV heads.
    ranks: list[RankPlace]


@dataclass(frozen=True)
class Plan:
    dtype: str
    kernel: str
    kv_transport: KvTransport
    max_model_len: int
    devices: int  # GPUs, or else cores.
    slots: list[Slot]  # First those of the nodes that the host starts with, and then those that scaling can fill.
    widths: dict[Role, int]  # The slots that a node takes. A role that this host cannot run is left out.
    roles: list[Role]  # Of each node that the host starts with.
    shares_weights: bool = False  # Whether nodes of the same size map one copy, which the host holds.
    processors: tuple[int, ...] = ()  # Of the cores that nodes lend each other, or -1 where a quota leaves it open.

    def place(self, role: Role, taken: Collection[int]) -> Placement | None:
        """Place one more node, or return None if there is no room. No two of its ranks share a GPU."""
        free: dict[str, list[int]] = {}
        for index, slot in enumerate(self.slots):
            if index not in taken:
                free.setdefault(slot.device, []).append(index)
        if role not in self.widths or len(free) < self.widths[role]:
            return None
        emptiest = sorted(free.values(), key=lambda indexes: (-len(indexes), indexes))
        chosen = sorted(indexes[0] for indexes in emptiest[: self.widths[role]])
        return self._on(role, chosen)

    def switched(self, role: Role, slots: Collection[int]) -> Placement | None:
        """The place of a node once it has left `role`, or None if a node of the other role needs other ranks."""
        if self.widths.get(other_role(role)) != self.widths[role]:
            return None
        now, then = (self._on(each, sorted(slots)) for each in (role, other_role(role)))
        return then if len(now.ranks) == len(then.ranks) else None

    def _on(self, role: Role, chosen: list[int]) -> Placement:
        ranks = [rank for index in chosen for rank in self.slots[index].ranks[role]]
        return Placement(frozenset(chosen), self.slots[chosen[0]].configs[role], ranks)

    @property
    def first(self) -> list[tuple[Role, Placement]]:
        nodes, taken = [], set[int]()
        for role in self.roles:
            placement = self.place(role, taken)
            assert placement, "the plan has slots for the nodes that it was made for"
            nodes.append((role, placement))
            taken |= placement.slots
        return nodes
