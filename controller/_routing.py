"""Which nodes serve an attempt, and which requests no node could ever hold. Pure code."""

from collections.abc import Container
from itertools import islice
from typing import NamedTuple

from baton.core import Request, RequestError, Role, member_id, never_fits
from baton.settings import LocalPrefill
from controller._backoff import PairBackoff
from controller._budget import DPBudget, Estimate
from controller._cache_index import Holders, cached_on
from controller._prediction import Candidate, prefers_local, recovery_s

_MOST_IMBALANCE = 2  # So that a prefix which many prompts share cannot draw them all to one decode node.
_RUNNERS_UP = 3  # A slow prefill node is given little, so it is always the least loaded. It must not hide the others.


class Route(NamedTuple):
    prefill: Estimate | None  # None where the decode node prefills.
    decode: Estimate | None  # None where the prefill node's token is the last.
    max_tokens: int  # The request's, or as many as the decode node's pool holds.


class Router:
    def __init__(self, budget: DPBudget, local_prefill: LocalPrefill, tpot_s: float | None = None) -> None:
        self.backoff = PairBackoff()
        self._budget = budget
        self._local_prefill = local_prefill
        self._tpot_s = tpot_s
        # A pool is remembered while its node is away, so that a restart does not turn requests into 400s.
        self._pools: dict[Role, dict[int, int]] = {"prefill": {}, "decode": {}}
        self._largest: dict[Role, int] = {}

    def learn(self, role: Role, index: int, capacity: int) -> None:
        """Note the pool of a node, ready or not."""
        self._pools[role][index] = capacity
        self._largest[role] = max(self._pools[role].values())

    def keep_only(self, node_ids: Container[str]) -> None:
        """Forget the pools of nodes that have been removed, or whose host has left."""
        for role, pools in self._pools.items():
            self._pools[role] = {index: tokens for index, tokens in pools.items() if member_id(role, index) in node_ids}
        self._largest = {role: max(pools.values()) for role, pools in self._pools.items() if pools}

    @property
    def reads_caches(self) -> bool:
        return self._local_prefill == "auto" or self._budget.method == "cache_aware"

    @property
    def decode_capacity(self) -> int | None:
        """The tokens in the largest decode pool."""
        return self._largest.get("decode")

    def longest_request(self, max_model_len: int) -> int:
        """Up to this many tokens, `check` passes any prompt and its output."""
        roles: list[Role] = ["decode", "prefill"] if self._local_prefill == "never" else ["decode"]
        return min(max_model_len, *(self._largest.get(role, max_model_len) for role in roles))

    def check(self, request: Request, prefill_index: int | None) -> None:
        """Refuse a new request that could never run."""
        if request.priority and not self._budget.has_priorities:
            message = (
                f"The request has the priority {request.priority}, and this server takes requests in their order of "
                "arrival. Leave priority out, or start Baton with --scheduling-policy priority."
            )
            raise RequestError(message, param="priority")
        if prefill_index is not None:
            pools = self._pools["prefill"]
            if prefill_index not in pools:
                known = ", ".join(map(str, sorted(pools))) or "none"
                message = f"data_parallel_rank {prefill_index} names no prefill node. The ranks are: {known}."
                raise RequestError(message, param="data_parallel_rank")
            _check_pool(len(request.prompt), pools[prefill_index], "prefill")
        _check_pool(least_pool(request, 1), self._largest.get("decode"), "decode")
        if self._local_prefill == "never":
            _check_pool(len(request.prompt), self._largest.get("prefill"), "prefill")

    def route(
        self,
        request: Request,
        outputs: list[list[int]],
        pool: int,
        prefill_index: int | None,
        now: float,
        *,
        may_hand_off: bool,
    ) -> Route | None:
        """Route the open choices, given what each has accepted. Return None if no ready decode node has that `pool`."""
        if not self._budget.has_ready("decode", pool):  # First, since a request that waits asks at every tick.
            return None
        tokens = request.prompt + outputs[0] if outputs[0] else request.prompt
        holders = self._budget.cache.holders(tokens, request.cache_key)
        priority = request.priority
        decode = self._budget.pick("decode", pool, holders, (), priority)
        assert decode, "a ready node was not picked"
        forked = len(outputs) > 1 and any(outputs)  # A transfer carries one sequence.
        may_hand_off, predicts = may_hand_off and not forked, self._local_prefill == "auto"
        if may_hand_off and predicts and holders and self._budget.ready("prefill"):
            decode = self._with_history(decode, pool, len(tokens), holders, priority)
        max_tokens = min(request.max_tokens, decode.capacity + 1 - len(request.prompt))
        if not may_hand_off:
            return Route(None, decode, max_tokens)
        resting, sends = self.backoff.resting(decode.id, now), max_tokens - len(outputs[0]) > 1
        prefill = None if prefill_index is None else self._budget.nodes.get(member_id("prefill", prefill_index))
        if prefill is None or not prefill.is_ready or prefill.capacity < len(tokens) or prefill.id in resting:
            prefill = self._budget.pick("prefill", len(tokens), holders, resting, priority)
            if prefill and predicts:
                prefill = self._worth_handing_to(
                    prefill, decode, len(tokens), holders, resting, priority, now, sends=sends
                )
        if prefill is None:
            decode.prefilled_s = now
            return Route(None, decode, max_tokens)
        if not sends:
            return Route(prefill, None, max_tokens)
        prefill.prefilled_s = now
        return Route(prefill, decode, max_tokens)

    def _with_history(self, picked: Estimate, pool: int, tokens: int, holders: Holders, priority: int) -> Estimate:
        """Prefer the decode node that holds at least half of what `picked` lacks, unless it is much busier."""
        enough = (tokens + cached_on(picked.id, holders)) / 2
        for length, ids in reversed(holders):
            if length >= enough and (node := self._budget.best_of(ids, "decode", pool)):
                load, least = self._budget.ahead(node, priority).tokens, self._budget.ahead(picked, priority).tokens
                return node if load + tokens <= node.capacity and load <= _MOST_IMBALANCE * (least + tokens) else picked
        return picked

    def _worth_handing_to(
        self,
        picked: Estimate,
        decode: Estimate,
        tokens: int,
        holders: Holders,
        resting: Container[str],
        priority: int,
        now: float,
        *,
        sends: bool,
    ) -> Estimate | None:
        """Return `picked` or a runner-up, or None if the decode node would serve the prompt better than those."""
        local = Candidate(decode, tokens - cached_on(decode.id, holders), self._budget.ahead(decode, priority))

        def is_worth(node: Estimate) -> bool:
            remote = Candidate(node, tokens - cached_on(node.id, holders), self._budget.ahead(node, priority))
            return not prefers_local(remote, local, tokens, now, sends=sends)

        if is_worth(picked):
            return picked
        others = (node for node in self._budget.ready("prefill") if node is not picked)
        able = (node for node in others if node.capacity >= tokens and node.id not in resting)
        other = next(filter(is_worth, islice(able, _RUNNERS_UP)), None)
        if other is None and self._tpot_s:
            remote = Candidate(picked, tokens - cached_on(picked.id, holders), picked)
            if (recovered_s := recovery_s(remote, local, self._tpot_s, now)) is None:
                return picked
            decode.recovered_s = recovered_s
        return other


def least_pool(request: Request, output_len: int) -> int:
    """The smallest decode pool that may serve a request. An open-ended one needs room only for `output_len` tokens."""
    if not request.is_open_ended:
        return request.kv_tokens
    return len(request.prompt) + max(output_len, request.sampling.min_tokens) - 1


def _check_pool(tokens: int, capacity: int | None, role: Role) -> None:
    if capacity is not None and tokens > capacity:
        raise RequestError(never_fits(tokens, capacity, role), code="context_length_exceeded")
