"""Whether a decode node should prefill a prompt itself, by the times that the nodes' rates predict. Pure code."""

import math
from typing import NamedTuple

from controller._budget import Ahead, Estimate

_CLEAR_GAIN = 1.25  # A smaller difference is within a prediction's error.
_STALL_WEIGHT = 2  # A wait after the first token is a stream that stops dead, which is worse than a later start.
_USABLE_SPARE, _LEAST_SPARE = 0.7, 0.05  # Of the time that a decode node's steps leave under the tpot target.
_RECOVERY_TOKENS = 30  # A stream may be behind that target for about so many tokens.
_STALE_S = 60.0  # An idle node's rates are believed for this long after its last prompt, so a slow one is tried again.


class Candidate(NamedTuple):
    node: Estimate
    uncached: int  # The prompt's tokens that it lacks.
    ahead: Ahead | Estimate  # Its load, less what the request would overtake.


def prefers_local(prefill: Candidate, decode: Candidate, tokens: int, now: float, *, sends: bool) -> bool:
    """Without `sends`, the first token is the last, and a hand-off would move no KV."""
    prefill_token_s, decode_token_s = _token_costs_s(prefill, decode, now)
    if not prefill_token_s:
        return False
    link_token_s = prefill.node.report.link_token_s if sends and not _is_stale(prefill.node, now) else 0.0
    handed_off_s = _handed_off_s(prefill, decode, prefill_token_s, link_token_s)
    local_s = _local_s(decode, decode_token_s)
    if decode.uncached <= min(tokens / 2, prefill.uncached):  # A follow-up turn, with its history on the decode node.
        return local_s <= _CLEAR_GAIN * handed_off_s
    return _CLEAR_GAIN * local_s < handed_off_s


def recovery_s(prefill: Candidate, decode: Candidate, tpot_s: float, now: float) -> float | None:
    """When the decode node's streams would be back on their target after this prompt, or None if that is too late.

    Without this, prompts that overflow the prefill nodes would make every running stream miss it.
    """
    report = decode.node.report
    if not report.running:
        return now
    spare = max(_LEAST_SPARE, _USABLE_SPARE * (1 - report.step_s / tpot_s))
    until_s = max(now, decode.node.recovered_s) + decode.uncached * _token_costs_s(prefill, decode, now)[1] / spare
    return until_s if until_s - now <= _RECOVERY_TOKENS * tpot_s else None


def _handed_off_s(prefill: Candidate, decode: Candidate, token_s: float, link_token_s: float) -> float:
    """The time to the second token. KV leaves while it is computed, so the slower of the two sets the pace."""
    ahead = prefill.ahead
    own_link_s = decode.uncached * link_token_s
    after_compute_queue_s = ahead.prefill_tokens * token_s + max(prefill.uncached * token_s, own_link_s)
    after_link_queue_s = ahead.tokens * link_token_s + own_link_s
    first_token_s = (ahead.prefill_tokens + prefill.uncached) * token_s
    state_s = prefill.node.report.state_tokens * link_token_s  # A recurrent state leaves only after the last step.
    stall_s = max(after_compute_queue_s, after_link_queue_s) + state_s - first_token_s
    return first_token_s + _STALL_WEIGHT * stall_s + decode.node.report.step_s


def _local_s(decode: Candidate, token_s: float) -> float:
    """The time to the second token, combined with the time that each running stream loses to the prompt.

    Delays add as squares. A plain sum would rather have one request wait a second than ten streams a tenth each,
    though only the first would miss a latency target.
    """
    report, queue = decode.node.report, decode.ahead.prefill_tokens + decode.uncached
    steps = 1 + (math.ceil(queue / report.chunk_tokens) if report.running and report.chunk_tokens else 0)
    own_s = queue * token_s + steps * report.step_s
    return math.hypot(own_s, math.sqrt(report.running) * decode.uncached * token_s)


def _token_costs_s(prefill: Candidate, decode: Candidate, now: float) -> tuple[float, float]:
    """What a prompt token takes on each node, or 0 if neither knows. Unless both do, all ranks count as equal."""
    prefill_knows, decode_knows = _knows_its_rate(prefill, now), _knows_its_rate(decode, now)
    if prefill_knows and decode_knows:
        return prefill.node.report.prefill_token_s, decode.node.report.prefill_token_s
    source = decode.node if decode_knows or not prefill.node.report.prefill_token_s else prefill.node
    rank_s = source.report.prefill_token_s * source.record.tensor_parallel_size
    return rank_s / prefill.node.record.tensor_parallel_size, rank_s / decode.node.record.tensor_parallel_size


def _knows_its_rate(candidate: Candidate, now: float) -> bool:
    """Small steps show mostly a step's fixed cost, so they say little about a long prompt."""
    report = candidate.node.report
    is_alike = 2 * report.measured_step_tokens >= min(candidate.uncached, report.chunk_tokens)
    return is_alike and report.prefill_token_s > 0 and not _is_stale(candidate.node, now)


def _is_stale(node: Estimate, now: float) -> bool:
    return now - node.prefilled_s > _STALE_S and not (node.prefill_tokens or node.report.unsent_tokens)
