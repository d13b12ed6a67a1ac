"""Which sequences run in a step, and which blocks they hold. Pure code."""

from baton.scheduling._block_hash import prompt_hashes
from baton.scheduling._levels import Level
from baton.scheduling._moving import adopt, make_room, steps_left, steps_until_full
from baton.scheduling._queue import ArrivalQueue
from baton.scheduling._scheduler import CopyBlock, Scheduler
from baton.scheduling._sequence import Sequence, State
from baton.scheduling._state_pool import CopyState

__all__ = [
    "ArrivalQueue",
    "CopyBlock",
    "CopyState",
    "Level",
    "Scheduler",
    "Sequence",
    "State",
    "adopt",
    "make_room",
    "prompt_hashes",
    "steps_left",
    "steps_until_full",
]
