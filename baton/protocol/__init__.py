"""What members tell each other: their records in etcd, and the private protos that `make protos` compiles."""

from baton.protocol._messages import read_request, read_sample, write_request, write_top
from baton.protocol._records import (
    HEARTBEAT_S,
    SILENT_BEATS,
    Adapter,
    Catalogue,
    Claim,
    ControllerRecord,
    Fingerprint,
    HostRecord,
    NodeRecord,
    PlannerDecision,
    PlannerRecord,
    Record,
    Restart,
    RolloutRecord,
    Turn,
)

__all__ = [
    "HEARTBEAT_S",
    "SILENT_BEATS",
    "Adapter",
    "Catalogue",
    "Claim",
    "ControllerRecord",
    "Fingerprint",
    "HostRecord",
    "NodeRecord",
    "PlannerDecision",
    "PlannerRecord",
    "Record",
    "Restart",
    "RolloutRecord",
    "Turn",
    "read_request",
    "read_sample",
    "write_request",
    "write_top",
]
