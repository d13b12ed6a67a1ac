"""How much work the traffic brings, from the differences between load reports. Pure code.

Work is in rank-seconds, and leaves out the fixed cost of each step. A node with any stream at all is never idle, so how
busy it is says nothing. What its steps take beyond that cost grows with the traffic, whatever the cluster's shape.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Self

from baton.core import ROLES, Role
from baton.protocol import node_pb2 as pb
from controller._budget import Estimate

_COLD_S = 3.0  # A node's first seconds of steps compile, capture graphs and touch pages, and so show no usual cost.
_FULL = 0.9  # Above this share of its pool or its sequences, a decode node makes requests wait for room.
_CATCH_UP_S = 60.0  # A queue counts as the traffic that would bring it in this time.
_MOST_EXCESS = 3.0  # Of what comes over what is served. Beyond this, the few served say little about the rest.
_LEAST_PROMPTS = 30  # Fewer say more about chance than about the rate.
_LONGEST_S = 120.0  # The furthest that a measurement looks back for them.


@dataclass(frozen=True)
class Demand:
    prompt_work: float = 0.0  # In each second, as are the next two.
    decode_work: float = 0.0
    prompts: float = 0.0
    pools: float = 0.0  # The decode nodes that the streams would fill, if every step were as fast as `step_s`.
    prompt_tokens: float = 0.0  # Computed, of the mean prompt.
    prompt_s: float = 0.0  # The mean prompt's work.
    link_s: float = 0.0  # The time that its KV takes to send.
    answer_steps: float = 0.0
    step_s: float = 0.0  # A step's fixed cost, in rank-seconds.
    step_tokens: float = 1.0  # What a step gives a stream. Speculation raises it.
    chunk_tokens: int = 1  # The prompt tokens in a step that also decodes.
    queue_s: float = 0.0  # The work of the prompts that wait right now, unless it is for room on decode nodes.
    streams_s: float = 0.0  # What the streams that run right now add to one step of every node.
    pools_held: float = 0.0  # And the pools that they fill.
    prefill_ranks: float = 1.0  # Of the mean node.
    decode_ranks: float = 1.0

    def times(self, factor: float) -> Self:
        """The same requests, at another rate."""
        return replace(
            self,
            prompt_work=factor * self.prompt_work,
            decode_work=factor * self.decode_work,
            prompts=factor * self.prompts,
            pools=factor * self.pools,
        )


@dataclass(slots=True)
class _Totals:
    """Over all nodes, since the meter started. A span is the difference of two."""

    time_s: float
    prompts: float = 0
    prompt_tokens: float = 0
    queued_tokens: float = 0
    decodes: float = 0
    drafts_accepted: float = 0
    pool_s: float = 0
    full_s: float = 0  # While most decode nodes had no room.
    # Only of nodes that were warm.
    timed_tokens: float = 0
    prompt_work: float = 0
    timed_decodes: float = 0
    decode_work: float = 0

    def since(self, start: "_Totals") -> "_Totals":
        return _Totals(*(getattr(self, name) - getattr(start, name) for name in self.__slots__))


class Meter:
    def __init__(self) -> None:
        self._history: deque[_Totals] = deque()
        self._reports: dict[tuple[str, str], pb.LoadReport] = {}
        self._streams, self._pools_held = 0, 0.0
        # These outlast the nodes that showed them, since a shape may have no node of a role.
        self._step_s = self._link_token_s = 0.0
        self._chunk_tokens, self._state_tokens = 1, 0
        self._ranks: dict[Role, float] = {}

    @property
    def age_s(self) -> float:
        return self._history[-1].time_s - self._history[0].time_s

    def add(self, nodes: Collection[Estimate], now: float) -> None:
        self._learn(nodes)
        totals = replace(self._history[-1], time_s=now) if self._history else _Totals(now)
        reports = {(node.id, node.record.incarnation): node.report for node in nodes}
        for node in nodes:
            if (old := self._reports.get((node.id, node.record.incarnation))) is not None:
                self._count(totals, node, old, now - self._history[-1].time_s)
        decoders = [node for node in nodes if node.record.role == "decode"]
        self._streams, self._pools_held = sum(node.report.running for node in decoders), sum(map(_fullness, decoders))
        if self._history and 2 * sum(map(_is_full, decoders)) > len(decoders):
            totals.full_s += now - self._history[-1].time_s
        # A queue outlasts its node, since its requests go to another. So only the sum of all says what has come.
        totals.queued_tokens = sum(node.report.prefill_tokens + node.report.unsent_tokens for node in nodes)
        self._reports = reports
        self._history.append(totals)
        while now - self._history[0].time_s > 2 * _LONGEST_S:
            self._history.popleft()

    def demand(self, window_s: float, *, in_time: bool, least_prompts: int = _LEAST_PROMPTS) -> Demand:
        """Over the last `window_s`, or longer where that has too few prompts.

        Requests that queue for a prefill node bring decode nodes no work yet. With `in_time`, that work counts too.
        """
        span = self._history[-1].since(self._start(window_s, self._history[-1], least_prompts))
        if not span.time_s:
            return Demand()
        whole = self._history[-1].since(self._history[0])
        timed = span if span.timed_tokens else whole
        token_s = _ratio(max(0, timed.prompt_work), timed.timed_tokens)
        timed = span if span.timed_decodes else whole
        decode_s = _ratio(max(0, timed.decode_work), timed.timed_decodes)
        prompt_tokens = span.prompt_tokens / max(1, span.prompts)
        # Nodes that cannot keep up compute fewer tokens than come, and the rest lengthen their queues.
        computed = span.prompt_tokens / span.time_s
        arrived = computed + max(0, span.queued_tokens) / span.time_s + self._history[-1].queued_tokens / _CATCH_UP_S
        excess = min(_MOST_EXCESS, max(0, _ratio(arrived, computed) - 1))
        streams = (1 + excess * (1 if in_time else span.full_s / span.time_s)) / span.time_s
        return Demand(
            prompt_work=arrived * token_s,
            decode_work=streams * span.decodes * decode_s,
            prompts=_ratio(arrived, prompt_tokens),
            pools=streams * span.pool_s,
            prompt_tokens=prompt_tokens,
            prompt_s=prompt_tokens * token_s,
            link_s=(prompt_tokens + self._state_tokens) * self._link_token_s,
            answer_steps=span.decodes / max(1, span.prompts),
            step_s=self._step_s,
            step_tokens=1 + _ratio(span.drafts_accepted, span.decodes),
            chunk_tokens=self._chunk_tokens,
            queue_s=0 if span.full_s else self._history[-1].queued_tokens * token_s,
            streams_s=decode_s * self._streams,
            pools_held=self._pools_held,
            prefill_ranks=self._ranks.get("prefill") or self._ranks.get("decode", 1),
            decode_ranks=self._ranks.get("decode", 1),
        )

    def growth(self, window_s: float) -> float:
        """The share by which requests have lately risen or fallen in each second, or 0 if chance could explain it."""
        middle = self._start(window_s, self._history[-1])
        late, early = self._history[-1].since(middle), middle.since(self._start(window_s, middle))
        if min(late.prompts, early.prompts) < _LEAST_PROMPTS or early.time_s < window_s:
            return 0.0
        rise = 1 - (early.prompts / early.time_s) / (late.prompts / late.time_s)
        chance = (1 / late.prompts + 1 / early.prompts) ** 0.5
        return rise / ((late.time_s + early.time_s) / 2) if abs(rise) > 2 * chance else 0.0

    def _start(self, window_s: float, end: _Totals, least_prompts: int = _LEAST_PROMPTS) -> _Totals:
        for start in reversed(self._history):
            span_s = end.time_s - start.time_s
            if span_s >= _LONGEST_S or (span_s >= window_s and end.prompts - start.prompts >= least_prompts):
                return start
        return self._history[0]

    def _learn(self, nodes: Collection[Estimate]) -> None:
        if steps := [
            _least_step_s(node) for node in nodes if node.report.effort.least_step_s and _is_warm(node.report)
        ]:
            self._step_s = median(steps)
        senders = (node.report for node in nodes if node.record.role == "prefill" and _is_warm(node.report))
        if links := [report.link_token_s for report in senders if report.link_token_s]:
            self._link_token_s = median(links)
            self._state_tokens = max(node.report.state_tokens for node in nodes)
        if chunks := [node.report.chunk_tokens for node in nodes if node.record.role == "decode"]:
            self._chunk_tokens = max(1, *chunks)
        for role in ROLES:
            if sizes := [node.record.tensor_parallel_size for node in nodes if node.record.role == role]:
                self._ranks[role] = fmean(sizes)

    def _count(self, totals: _Totals, node: Estimate, old: pb.LoadReport, passed_s: float) -> None:
        new, ranks = node.report, node.record.tensor_parallel_size
        now, before = new.effort, old.effort
        step_s = _least_step_s(node) or self._step_s
        tokens, decodes = new.prompt_tokens_computed - old.prompt_tokens_computed, now.decodes - before.decodes
        totals.prompts += now.prompts - before.prompts
        totals.prompt_tokens += tokens
        totals.decodes += decodes
        totals.drafts_accepted += sum(new.accepted_by_position) - sum(old.accepted_by_position)
        if _is_warm(old):
            steps = now.prompt_steps - before.prompt_steps
            totals.timed_tokens += tokens
            totals.prompt_work += ranks * (now.prompt_s - before.prompt_s) - steps * step_s
            steps = now.decode_steps - before.decode_steps
            totals.timed_decodes += decodes
            totals.decode_work += ranks * (now.decode_s - before.decode_s) - steps * step_s
        if node.record.role == "decode":
            # A stream holds its blocks for a number of steps, so slower steps fill a pool in proportion.
            busy_s = ranks * (now.decode_s + now.prompt_s - before.decode_s - before.prompt_s)
            steps = now.decode_steps + now.prompt_steps - before.decode_steps - before.prompt_steps
            totals.pool_s += passed_s * _fullness(node) * min(1, _ratio(steps * step_s, busy_s))


def _is_full(node: Estimate) -> bool:
    """Whether it has no room for one more of its mean request. What else waits there waits only for its prompt."""
    report = node.report
    next_tokens = _ratio(report.kv_tokens, report.running + report.waiting)
    return report.waiting > 0 and _fullness(node) + next_tokens / node.capacity > _FULL


def _fullness(node: Estimate) -> float:
    report = node.report
    return max(report.blocks_held / node.record.num_blocks, _ratio(report.running, report.effort.max_num_seqs))


def _is_warm(report: pb.LoadReport) -> bool:
    return report.effort.prompt_s + report.effort.decode_s > _COLD_S


def _least_step_s(node: Estimate) -> float:
    return node.report.effort.least_step_s * node.record.tensor_parallel_size


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0
