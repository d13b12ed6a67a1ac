"""Measures a real cluster through its HTTP API, and fits the simulator's costs to what it saw."""

import asyncio
import math
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np

from baton.core import BatonError, Slice
from baton.simulator._costs import Costs, bare_slice, prompt_steps
from baton.stress import Row, Timing
from baton.stress.client import Client, Prompts
from baton.v1.admin_pb2 import NodeStatus

_STEP_COSTS = "step_s", "token_s", "prefill_pair_s", "decode_context_s", "sample_s"
# At one size, all-reduces cannot be told from arithmetic, so the fit counts them as that.
_FREE = replace(Costs(all_reduce_s=0, all_reduce_token_s=0, kv_heads=0), **dict.fromkeys(_STEP_COSTS, 0))
_MESSAGES_TO_FIRST_TOKEN = 4  # The dispatch, the ask, the grant and the token.

_PROMPT_SHARES = 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1  # Of the longest prompt that one step holds.
_BATCHES = (1, 1 / 64), (2, 1 / 64), (4, 1 / 64), (8, 1 / 64), (16, 1 / 64), (32, 1 / 64), (4, 1 / 2), (10, 1 / 4)
_LONG_STEPS = 4  # The longest context takes this many steps to prefill, unless it is named.
_LONG_BATCHES = 1, 4
_CROWD_STREAMS, _CROWD_SHARE = 6, 1 / 64
_STEADY_STEPS = 24
_CROWDED_PROMPTS = 2
_POOR_FIT, _UNSTEADY = 0.2, 1.3
_ROUNDS = 5  # Each takes every measurement once, so that a slow spell of the machine spoils only one of each.


class Observation(NamedTuple):
    what: str
    steps: list[list[Slice]]
    messages: int
    seconds: float
    size: int = 1  # The ranks of the node that took the step.

    def predict_s(self, costs: Costs) -> float:
        return sum(map(costs.split(self.size).of_step, self.steps)) + self.messages * costs.latency_s


class Measured(NamedTuple):
    costs: Costs
    observations: list[Observation]
    kv_token_bytes: int  # 0 without a prefill node.
    warnings: list[str]


def fit(observations: Sequence[Observation]) -> Costs:
    """Least squares of the relative errors, with no cost below zero. Six unknowns allow trying every subset."""
    names = *_STEP_COSTS, "latency_s"
    free = replace(_FREE, latency_s=0.0)
    units = [_with(free, {name: 1.0}) for name in names]
    matrix = np.array([[each.predict_s(unit) / each.seconds for unit in units] for each in observations])
    scales = np.maximum(matrix.max(axis=0), 1e-12)
    candidates = []
    for size in range(1, len(names) + 1):
        for subset in map(list, combinations(range(len(names)), size)):
            values = np.linalg.lstsq(matrix[:, subset] / scales[subset], np.ones(len(matrix)))[0] / scales[subset]
            if (values >= 0).all():
                error = float(np.square(matrix[:, subset] @ values - 1).sum())
                candidates.append((error, {names[index]: float(at) for index, at in zip(subset, values, strict=True)}))
    return _with(free, min(candidates, key=lambda each: each[0])[1])


def typical(observations: Sequence[Observation]) -> list[Observation]:
    """Of each kind, the one with the median time."""
    return [own[len(own) // 2] for own in _by_kind(observations)]


def doubts(observations: Sequence[Observation], costs: Costs) -> list[str]:
    found = []
    if (error := max(abs(each.predict_s(costs) / each.seconds - 1) for each in typical(observations))) > _POOR_FIT:
        found.append(f"Its fit is off by up to {error:.0%}. Was the machine otherwise quiet?")
    # Leaving out the fastest and the slowest round, as the median does.
    spreads = [own[-2].seconds / own[1].seconds for own in _by_kind(observations) if len(own) > 3]
    if (spread := median(spreads or [1])) > _UNSTEADY:
        found.append(f"Its measurements varied by {spread - 1:.0%} between rounds. Calibrate on a quiet machine.")
    return found


def _by_kind(observations: Sequence[Observation]) -> list[list[Observation]]:
    """Each kind's, fastest first."""
    kinds = defaultdict(list)
    for each in observations:
        kinds[each.what].append(each)
    return [sorted(own, key=lambda each: each.seconds) for own in kinds.values()]


@dataclass
class Calibration:
    client: Client
    prefill_nodes: int
    decode_nodes: int
    budget: int  # A prompt up to this long takes one step.
    on_round: Callable[[int, int], None]
    prefill_size: int = 1  # Of whichever nodes take prompts.
    decode_size: int = 1
    sender: Callable[[], Awaitable[NodeStatus]] | None = None  # Fetches a prefill node's status, if there is one.
    context: int | None = None  # The longest to probe.
    pool_tokens: int = 2**31  # Of the smallest pool.

    async def run(self) -> Measured:
        if self.sender:
            # Every prompt goes to that node. Otherwise a slow link would leave them to the decode nodes.
            rank = int((await self.sender()).id.rpartition("-")[2])
            self.client = replace(self.client, extra_body={"data_parallel_rank": rank})
        await self._stream(self._tokens(1), 2)  # Whatever is lazy happens now.
        longest = self.context or min(
            _LONG_STEPS * self.budget, min(self.client.max_model_len or 2**31, self.pool_tokens) // 2
        )
        prompts = sorted({*map(self._tokens, _PROMPT_SHARES), longest // 2 or 1, longest})
        batches = [(streams, self._tokens(share)) for streams, share in _BATCHES]
        batches += [
            (streams, longest)
            for streams in _LONG_BATCHES
            if streams * (longest + 2 * _STEADY_STEPS) < self.pool_tokens
        ]
        observations, lone, crowding, links = [], [], [], []
        for number in range(_ROUNDS):
            self.on_round(number + 1, _ROUNDS)
            before = await self.sender() if self.sender else None
            for tokens in prompts:
                lone.append(timing := await self._stream(tokens, 3))
                what, steps = f"A prompt of {tokens} tokens", prompt_steps(0, tokens, self.budget)
                first_s = _first_token_s(timing)
                observations.append(Observation(what, steps, _MESSAGES_TO_FIRST_TOKEN, first_s, self.prefill_size))
            if self.sender and before:
                links.append((before, await self.sender()))
            decodes = [await self._decode_step(*batch) for batch in batches]
            if decodes.count(None) > len(batches) // 2:
                raise BatonError("Too few streams ran together to be timed. Raise --num-blocks or --max-model-len.")
            observations += filter(None, decodes)
            crowding.append(await self._crowding() if self.prefill_nodes else (0.0, 0.0))
        costs = replace(fit(typical(observations)), transfer_token_s=0.0)
        costs = self._crowded(costs, *map(median, zip(*crowding, strict=True)))
        warnings, observations = doubts(observations, costs), typical(observations)
        if not links:
            return Measured(costs, observations, 0, warnings)
        rate = median(after.link_tokens_per_s for _, after in links)
        token_s = min(self.prefill_size, self.decode_size) * (1 / rate if rate else _transfer_token_s(lone))
        sent_bytes = sum(after.kv_bytes_sent - before.kv_bytes_sent for before, after in links)
        token_bytes = round(sent_bytes / sum(timing.input_tokens for timing in lone))
        return Measured(replace(costs, transfer_token_s=token_s), observations, max(0, token_bytes), warnings)

    def _tokens(self, share: float) -> int:
        return max(1, int(share * min(self.budget, (self.client.max_model_len or 2 * self.budget) // 2)))

    async def _stream(self, prompt_len: int, tokens: int, on_text: Callable[[str], bool] | None = None) -> Timing:
        prompt = Prompts(0, secrets.token_hex(8), chat=False).tokens(Row(prompt_len, tokens), 0)
        timing = await self.client.stream(prompt, tokens, on_text)
        if timing.error:
            raise BatonError(f"A request failed during calibration: {timing.error} {timing.detail}")
        return timing

    async def _batch(self, streams: int, prompt_len: int, then: Sequence[int] = ()) -> list[Timing]:
        """Run that many streams on each decode node until all have run steadily together.

        Then send a prompt of each length in `then`, whose timings come last.
        """
        counts = [0] * (streams * self.decode_nodes)
        most_tokens = min(4096, min(self.client.max_model_len or 2**31, self.pool_tokens) - prompt_len)
        steady, done = asyncio.Event(), False

        async def stream(index: int) -> Timing:
            def on_text(_: str) -> bool:
                counts[index] += 1
                if min(counts) > _STEADY_STEPS:
                    steady.set()
                return done

            try:
                return await self._stream(prompt_len, most_tokens, on_text)
            finally:
                steady.set()

        running = asyncio.gather(*map(stream, range(len(counts))))
        try:
            await steady.wait()
            extras = [await self._stream(tokens, 1) for tokens in then]
        finally:
            done = True
            timings = await running
        return timings + extras

    async def _decode_step(self, streams: int, prompt_len: int) -> Observation | None:
        """Time the steps that held every stream. A stream's first gap is its transfer."""
        what = f"A decode step of {streams}, after prompts of {prompt_len} tokens"
        timings = await self._batch(streams, prompt_len)
        start_s = max(timing.token_times_s[:2][-1] for timing in timings)
        stop_s = min(timing.token_times_s[-1] for timing in timings)
        gaps_s = _gaps_s(timings, start_s, stop_s)
        if len(gaps_s) < len(timings) * _STEADY_STEPS // 4 or not any(gaps_s):
            return None
        middle_s = (start_s + stop_s) / 2
        context = round(mean(each.input_tokens + sum(t < middle_s for t in each.token_times_s) for each in timings))
        step = [bare_slice(context - 1, context)] * (len(timings) // self.decode_nodes)
        return Observation(what, [step], 0, mean(gaps_s), self.decode_size)

    async def _crowding(self) -> tuple[float, float]:
        """Nodes on one host share memory bandwidth and cores. Return the crowding of prefills, and of decodes."""
        lengths = [self._tokens(1)] * _CROWDED_PROMPTS
        alone = [await self._stream(tokens, 1) for tokens in lengths]
        timings = await self._batch(_CROWD_STREAMS, self._tokens(_CROWD_SHARE), then=lengths)
        streams, crowded = timings[: -len(lengths)], timings[-len(lengths) :]
        ratio = sum(map(_first_token_s, crowded)) / sum(map(_first_token_s, alone))
        start_s, stop_s = crowded[0].due_s, crowded[-1].token_times_s[0]
        before, during = _gaps_s(streams, -math.inf, start_s), _gaps_s(streams, start_s, stop_s)
        usual_s = median(before or [0])  # Tokens that were read together, after a stall, have no gaps.
        gap_ratio = mean(during) / usual_s if usual_s and during else ratio
        others = self.prefill_nodes + self.decode_nodes - 1
        return max(0.0, ratio - 1) * others / self.decode_nodes, max(0.0, gap_ratio - 1) * others

    def _crowded(self, costs: Costs, of_prefills: float, of_decodes: float) -> Costs:
        own = costs.split(self.decode_size)
        if of_decodes >= of_prefills or not own.step_s:
            return replace(costs, crowding=of_prefills)
        step_s = own.of_step([bare_slice(_STEADY_STEPS, _STEADY_STEPS + 1)] * _CROWD_STREAMS)
        spared_s = step_s * (1 - of_decodes / of_prefills)
        return replace(costs, crowding=of_prefills, uncrowded_share=min(1.0, spared_s / own.step_s))


def _with(costs: Costs, values: dict[str, Any]) -> Costs:
    return replace(costs, **values)


def _first_token_s(timing: Timing) -> float:
    return timing.token_times_s[0] - timing.due_s


def _gaps_s(timings: list[Timing], start_s: float, stop_s: float) -> list[float]:
    pairs = (pair for timing in timings for pair in pairwise(timing.token_times_s))
    return [later - earlier for earlier, later in pairs if start_s <= earlier and later <= stop_s]


def _transfer_token_s(timings: list[Timing]) -> float:
    """For older nodes, which measure no rate, and send a step's KV only after it.

    So the second token waits for the prompt's KV and a step, and the third only for a step.
    """
    longest = sorted(timings, key=lambda timing: timing.input_tokens)[len(timings) // 2 :]
    waits = [(t, t.latencies_ms()["itl"]) for t in longest]
    return max(0.0, median((gaps[0] - gaps[-1]) / 1000 / timing.input_tokens for timing, gaps in waits))
