"""The gRPC admin port, and the leader that scales as an operator would."""

from controller.admin._leader import Leader
from controller.admin._server import AdminServer
from controller.admin._status import cluster_status

__all__ = ["AdminServer", "Leader", "cluster_status"]
