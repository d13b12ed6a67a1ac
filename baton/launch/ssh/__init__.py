"""What `baton launch` runs: a command on each host of a hosts file."""

from baton.launch.ssh._fleet import run_fleet
from baton.launch.ssh._heartbeat import CHANGING, READY, HostAssignment, read_assignment, watch_heartbeat
from baton.launch.ssh._host import HostPlan
from baton.launch.ssh._session import Remote, SshSettings

__all__ = [
    "CHANGING",
    "READY",
    "HostAssignment",
    "HostPlan",
    "Remote",
    "SshSettings",
    "read_assignment",
    "run_fleet",
    "watch_heartbeat",
]
