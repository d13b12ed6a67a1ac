"""A profile: the costs of one model on one kind of machine."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from baton.core import MOST_RANKS, Role, StartupError
from baton.simulator._costs import Costs
from baton.stress import load, save

PROFILE_VERSION = 1

_MOST_COST = 600
_MOST = {
    "window_tokens": 2**31,
    "state_tokens": 2**24,
    "window_share": 1,
    "window_pair_share": 1,
    "expert_share": 1,
    "uncrowded_share": 1,
}
_OF_RANKS = "all_reduce_s", "all_reduce_token_s", "kv_heads"
# A profile may lack these, and means 0 by that.
_OPTIONAL_COSTS = (*_MOST, *_OF_RANKS, "experts_s", "state_s", "dispatch_s", "handoff_s")
_REQUIRED_FIELDS = "model", "device", "costs"


class Profile(msgspec.Struct, frozen=True):
    model: str = "an assumed model of 8 billion parameters"
    device: Literal["cpu", "cuda"] = "cuda"  # Some scheduling defaults depend on it.
    costs: Costs = Costs()
    # The ranks of the nodes that were measured. A role that is left out had one, or was not measured.
    sizes: dict[Role, Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)]] = {}
    # A token's KV, which the costs of a link's rate follow from. A profile that does not know it has 0.
    kv_token_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**40)] = 128 * 1024
    pool_tokens: dict[Role, Annotated[int, msgspec.Meta(ge=1, le=2**30)]] = {}  # Of the measured nodes.
    warnings: list[str] = []  # Reasons to doubt it.

    @property
    def doubts(self) -> list[str]:
        free = "It gives context no cost, so long sequences look faster than they are. Calibrate again."
        return self.warnings + [free] * (not self.costs.decode_context_s)

    def with_link(self, gb_per_s: float) -> "Profile":
        """Give each rank a link of this rate."""
        costs = replace(self.costs, transfer_token_s=self.kv_token_bytes / (1e9 * gb_per_s))
        return msgspec.structs.replace(self, costs=costs)


def save_profile(path: Path, profile: Profile) -> None:
    save(path, {"version": PROFILE_VERSION} | msgspec.to_builtins(profile))


def load_profile(path: Path) -> Profile:
    profile, fields = load(path, Profile, "profile", PROFILE_VERSION)
    # A field that is misspelt would otherwise take the assumed GPU's value in silence.
    for known, given in (_REQUIRED_FIELDS, fields), (asdict(profile.costs), fields.get("costs", {})):
        if missing := [name for name in known if name not in (*given, *_OPTIONAL_COSTS)]:
            raise StartupError(f"{path} is not a profile that Baton saved: it has no {missing[0]}.")
    if unknown := [name for name in fields["costs"] if name not in asdict(profile.costs)]:
        raise StartupError(f"In {path}, {unknown[0]!r:.50} is not one of the costs.")
    absent = {name: 0 for name in _OPTIONAL_COSTS if name not in fields["costs"]}
    costs, kv_token_bytes = replace(profile.costs, **absent), fields.get("kv_token_bytes", 0)
    profile = msgspec.structs.replace(profile, costs=costs, kv_token_bytes=kv_token_bytes)
    for name, value in asdict(profile.costs).items():
        most = _MOST.get(name, _MOST_COST)
        if not 0 <= value <= most:
            raise StartupError(f"In {path}, {name} is {value}, and must be from 0 to {most}.")
    return profile
