"""The words that every layer shares: errors, roles, requests and steps. It needs only the standard library."""

from baton.core._errors import BatonError, RequestError, RestartNeeded, StartupError, too_long
from baton.core._graph_rule import GraphRule, power_of_two
from baton.core._kv import DeviceBytes, KVBytes, KVDtype, KVShape, KVStore, OtherHeads, Window
from baton.core._request import AttemptId, FinishReason, Request, never_fits
from baton.core._roles import KINDS, ROLES, Kind, Role, member_id, other_role, why_sizes_bar_a_switch
from baton.core._state import StateShape, StateStore
from baton.core._step import Grammar, Guide, GuideMaker, OnLayer, Sample, Sampling, Slice, StepRunner
from baton.core._tensor_parallel import MOST_RANKS, Shard

__all__ = [
    "KINDS",
    "MOST_RANKS",
    "ROLES",
    "AttemptId",
    "BatonError",
    "DeviceBytes",
    "FinishReason",
    "Grammar",
    "GraphRule",
    "Guide",
    "GuideMaker",
    "KVBytes",
    "KVDtype",
    "KVShape",
    "KVStore",
    "Kind",
    "OnLayer",
    "OtherHeads",
    "Request",
    "RequestError",
    "RestartNeeded",
    "Role",
    "Sample",
    "Sampling",
    "Shard",
    "Slice",
    "StartupError",
    "StateShape",
    "StateStore",
    "StepRunner",
    "Window",
    "member_id",
    "never_fits",
    "other_role",
    "power_of_two",
    "too_long",
    "why_sizes_bar_a_switch",
]
