"""A node, in either role. This is the pure core, which `server` runs on rank 0. `ranks` has the other ranks."""

from baton.node._attempt import MakeGuide
from baton.node._core import NodeCore
from baton.node._reports import SendReply
from baton.node._roles import switched_config

__all__ = ["MakeGuide", "NodeCore", "SendReply", "switched_config"]
