"""What a member of the cluster says about itself."""

from typing import ClassVar, Literal

import msgspec

from baton.core import ROLES, Role, member_id, other_role, why_sizes_bar_a_switch

# Raise this when a private proto or the frame layout changes in a way that an older member would misread.
PROTOCOL_VERSION = 6
HEARTBEAT_S = 0.5  # The longest that a node, or a rank, goes without a word, however long its step takes.
SILENT_BEATS = 5  # After so many are missed, requests move elsewhere. The node is given up only much later.


class Fingerprint(msgspec.Struct, frozen=True):
    """Members work together only when these agree."""

    weights: str  # Empty on a head with no nodes, which reads none.
    tokenizer: str
    dtype: str
    protocol: int = PROTOCOL_VERSION
    chat_template: str = ""  # Older records lack these.
    generation_config: str = ""
    config: str = ""
    commit: str = ""  # Of a model from the hub, where the head has read no weights.
    generation: str = ""  # Names the head's version and settings, so that two sets of them can serve side by side.
    adapters: str = ""  # Under --enable-lora, the id of the `Catalogue`.

    def differences(self, other: "Fingerprint") -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name) != getattr(other, name)]

    def without_weights(self) -> "Fingerprint":
        return msgspec.structs.replace(self, weights="")


class Restart(msgspec.Struct, frozen=True):
    """Why a member is starting again, and how long its host waits first."""

    failures: int
    reason: str
    delay_s: float

    @property
    def cause(self) -> str:
        wait = f". After {self.failures} failures in a row, it waits {self.delay_s:g} s first"
        return self.reason + wait * bool(self.delay_s)

    @property
    def problem(self) -> str:
        return f"it is restarting, because {self.cause}"


class NodeRecord(msgspec.Struct, frozen=True, kw_only=True):
    role: Role
    index: int = msgspec.field(name="rank")  # Among the nodes of its role. Version 1 stores it as `rank`.
    incarnation: str  # New each time the node's process starts.
    state: Literal["starting", "ready"]
    address: str
    pid: int
    kernel: str
    block_size: int
    num_blocks: int
    fingerprint: Fingerprint
    failures: int = 0  # Of its predecessors, in a row.
    problem: str = ""  # While it starts: what ended the last one.
    tensor_parallel_size: int = 1
    follower_pids: tuple[int, ...] = ()  # Of its ranks from 1 up. `pid` is rank 0's.
    kv_transport: str = "grpc"

    @property
    def id(self) -> str:
        return member_id(self.role, self.index)

    @property
    def capacity(self) -> int:
        """The tokens that its pool holds."""
        return self.block_size * self.num_blocks


class ControllerRecord(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    incarnation: str
    url: str
    admin_address: str
    pid: int


class HostRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A host that runs members. It writes this when there is none, and the admin API changes the counts."""

    id: str  # New each time its command starts.
    address: str
    prefill: int
    decode: int
    devices: int  # GPUs, or else cores.
    max_nodes: int  # Its slots: the nodes that its memory holds, or on GPUs the ranks.
    widths: tuple[int, ...] = (1, 1)  # The slots that a node of each role takes, or 0 where the host can run none.
    fingerprint: Fingerprint | None = None  # Its nodes', where the head has read no weights.
    scaled_at_s: float = 0.0  # When an operator last set the counts, in seconds since 1970.
    sizes: tuple[int, ...] = (1, 1)  # The ranks of a node of each role.
    switching: tuple[str, ...] = ()  # Incarnations of nodes that an operator has switched. The counts allow for them.

    def count(self, role: Role) -> int:
        return self.prefill if role == "prefill" else self.decode

    def width(self, role: Role) -> int:
        return self.widths[ROLES.index(role)]

    def why_none_switches(self, role: Role) -> str:
        """Empty if its nodes of that role can take the other in place."""
        other = other_role(role)
        no_room = "" if self.width(other) else f"its host has too little memory for a {other} node"
        return why_sizes_bar_a_switch(*self.sizes) or no_room


class Adapter(msgspec.Struct, frozen=True):
    name: str
    digest: str  # Of its files. Below the API, this alone identifies it.
    source: str  # Where it was loaded from.


class Catalogue(msgspec.Struct, frozen=True, kw_only=True):
    """The LoRA adapters that a cluster serves now."""

    id: str  # A hash of the model, --lora-modules and --max-lora-rank.
    version: int = 0  # The head starts at 1, and each change counts up.
    adapters: tuple[Adapter, ...] = ()


class Claim(msgspec.Struct, frozen=True, kw_only=True):
    """Reserves a member's id for one host, over the member's restarts."""

    id: str
    host: str


class PlannerDecision(msgspec.Struct, frozen=True):
    time_s: float  # Since 1970.
    prefill: int
    decode: int
    reason: str


class PlannerRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Whichever controller has written this leads, for as long as its lease lasts."""

    id: str = "leader"
    leader: str
    prefill: int  # The nodes that are wanted.
    decode: int
    notes: tuple[str, ...] = ()
    decisions: tuple[PlannerDecision, ...] = ()


class RolloutRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Where a host stands in a rolling change. Hosts of different versions read each other's."""

    id: str  # That of its HostRecord.
    address: str
    generation: str
    is_head: bool = False
    has_controllers: bool = False
    state: Literal["starting", "serving", "leaving"] = "starting"
    wants: str = ""  # The generation that it has prepared for, or only the version that starts that name.
    problem: str = ""  # Why it cannot prepare.
    source: str = ""  # Its model and revision, as they were asked for.
    commit: str | None = None  # What that meant on the hub.


class Turn(msgspec.Struct, frozen=True, kw_only=True):
    """The lock of a rolling change. It outlasts its host's command, which ends to start again."""

    ID: ClassVar[str] = "last"

    id: str = ID
    host: str
    address: str
    decodes: bool
    others: tuple[str, ...]  # The ids that the other hosts had.


Record = Catalogue | NodeRecord | ControllerRecord | HostRecord | Claim | PlannerRecord | RolloutRecord | Turn
