"""Runs the real dispatch, scheduler and hand-off code on a simulated clock and network."""

from baton.simulator._blank_engine import BlankEngine
from baton.simulator._cluster import AMPLE_BLOCKS, SimulatedCluster
from baton.simulator._costs import Costs, bare_slice, prompt_steps
from baton.simulator._leader import SimulatedLeader
from baton.simulator._profile import Profile, load_profile, save_profile
from baton.simulator._replay import Replay
from baton.simulator._usage import Usage, usage

__all__ = [
    "AMPLE_BLOCKS",
    "BlankEngine",
    "Costs",
    "Profile",
    "Replay",
    "SimulatedCluster",
    "SimulatedLeader",
    "Usage",
    "bare_slice",
    "load_profile",
    "prompt_steps",
    "save_profile",
    "usage",
]
