"""The kinds of member that a cluster has, and their ids."""

from typing import Literal

Role = Literal["prefill", "decode"]
Kind = Literal["prefill", "decode", "controller"]
ROLES: tuple[Role, ...] = ("prefill", "decode")
KINDS: tuple[Kind, ...] = (*ROLES, "controller")


def member_id(kind: Kind, index: int) -> str:
    return f"{kind}-{index}"


def other_role(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def why_sizes_bar_a_switch(prefill_size: int, decode_size: int) -> str:
    """Empty if they do not."""
    if prefill_size == decode_size:
        return ""
    return (
        f"on its host, prefill nodes have a --tensor-parallel-size of {prefill_size}, and decode nodes of "
        f"{decode_size}. Use `baton admin scale`"
    )
