"""The sending side of a hand-off: ask for blocks, stream the KV, commit. Pure code, which any node can run."""

from prefill_node._ask_window import AskWindows
from prefill_node._outgoing import (
    CloseTransfer,
    OpenLanes,
    OpenTransfer,
    Outgoing,
    SendCommit,
    SendingWork,
    SendKV,
    endpoints_of,
    refused,
)

__all__ = [
    "AskWindows",
    "CloseTransfer",
    "OpenLanes",
    "OpenTransfer",
    "Outgoing",
    "SendCommit",
    "SendKV",
    "SendingWork",
    "endpoints_of",
    "refused",
]
