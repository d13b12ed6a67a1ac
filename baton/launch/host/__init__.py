"""What `baton up`, `baton head` and `baton join` run."""

from baton.launch.host._head import check_host, prepare_host, run_head
from baton.launch.host._join import run_joined

__all__ = ["check_host", "prepare_host", "run_head", "run_joined"]
