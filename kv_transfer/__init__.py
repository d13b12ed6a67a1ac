"""KV on its way between nodes: frames, and the lanes that they take between ranks. Pure code, which `link` runs."""

from kv_transfer._frames import Frame, Landing, Sent, Tail, TransferRefused, read_frames, write_frame
from kv_transfer._lanes import Endpoint, sent_heads
from kv_transfer._states import LandingWithState, StateSource

__all__ = [
    "Endpoint",
    "Frame",
    "Landing",
    "LandingWithState",
    "Sent",
    "StateSource",
    "Tail",
    "TransferRefused",
    "read_frames",
    "sent_heads",
    "write_frame",
]
