"""How a member is faring, which rank is to blame when it fails, and how long it then waits. Pure code."""

from typing import Literal, NamedTuple

from baton.protocol import Restart

DIED = "its process died"
FROZE = "its process stopped answering"

_STABLE_AFTER_S = 60  # A member that has run this long has its failures forgiven.
_LONGEST_DELAY_S = 60


class Liveness(NamedTuple):
    phase: Literal["starting", "running", "drained", "failed"]
    pid: int
    reason: str = ""
    is_draining: bool = False
    is_leaving: bool = False  # It has been told to stop, by its host or by a signal.
    incarnation: str = ""  # Of a node that runs. It changes when the node switches roles.

    @property
    def has_ended(self) -> bool:
        return self.phase in ("failed", "drained")


def next_restart(last: Restart | None, ended: Liveness, ran_s: float) -> Restart:
    """The first failure restarts at once. Each further one in a row doubles the wait."""
    failures = last.failures if last and ran_s < _STABLE_AFTER_S else 0
    failures += ended.phase == "failed"
    waits = ended.phase == "failed" and failures > 1
    return Restart(failures, ended.reason.rstrip("."), min(2 ** (failures - 2), _LONGEST_DELAY_S) if waits else 0)


def blame(ranks: list[Liveness]) -> str:
    """Say why a node of several ranks failed. A lost process fails the others too, and any rank's fault rank 0."""
    failed = [(rank, each.reason) for rank, each in enumerate(ranks) if each.phase == "failed"]
    rank, reason = min(failed, key=lambda each: (each[1] not in (DIED, FROZE), each[0] == 0))
    if reason in (DIED, FROZE):
        return reason.replace("its process", f"its rank {rank}")
    return f"its rank {rank} failed: {reason}" if rank else reason
