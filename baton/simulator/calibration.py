"""Measures a real cluster through its HTTP API, and fits the simulator's costs to what it saw."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from statistics import mean, median
from typing import NamedTuple

from baton.core import BatonError
from baton.simulator._costs import Costs, bare_slice, prompt_steps
from baton.simulator._fit import Observation, doubts, fit, typical
from baton.stress import Row, Timing
from baton.stress.client import Client, Prompts
from baton.v1.admin_pb2 import NodeStatus

_MESSAGES_TO_FIRST_TOKEN = 2  # The dispatch and the token. A request for one token is not handed off.

_PROMPT_SHARES = 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1  # Of the longest prompt that one step holds.
_BATCHES = (1, 1 / 64), (2, 1 / 64), (4, 1 / 64), (8, 1 / 64), (16, 1 / 64), (32, 1 / 64), (4, 1 / 2), (10, 1 / 4)
_LONG_STEPS = 4  # The longest context takes this many steps to prefill, unless it is named.
_LONG_BATCHES = 1, 4
_CROWD_STREAMS, _CROWD_SHARE = 6, 1 / 64
_STEADY_STEPS = 24
_LEAST_ANSWER = 2 * _STEADY_STEPS
_CROWDED_PROMPTS = 2
_BURST = 16  # Short prompts that are sent at once, to time their hand-offs.
_ROUNDS = 5  # Each takes every measurement once, so that a slow spell of the machine spoils only one of each.


class Measured(NamedTuple):
    costs: Costs
    observations: list[Observation]
    kv_token_bytes: int  # 0 without a prefill node.
    warnings: list[str]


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
        longest = self.context or min(_LONG_STEPS * self.budget, self._room // 2)
        prompts = sorted({*map(self._tokens, _PROMPT_SHARES), longest // 2 or 1, longest})
        batches = [(streams, self._tokens(share)) for streams, share in _BATCHES]
        batches += [(streams, longest) for streams in _LONG_BATCHES]
        batches = [(count, tokens) for count, tokens in batches if count * (tokens + _LEAST_ANSWER) < self.pool_tokens]
        observations, crowding, handoffs_s, links = [], [], [], []
        timed: set[tuple[int, int]] = set()
        for number in range(_ROUNDS):
            self.on_round(number + 1, _ROUNDS)
            await self._stream(self._tokens(1), 2)  # Whatever is lazy, or left from the last round, happens now.
            observations += [await self._prompt(tokens) for tokens in prompts]
            decodes = [await self._decode_step(*batch) for batch in batches]
            if 2 * decodes.count(None) > len(batches) or not batches:
                raise BatonError("Too few streams ran together to be timed. Raise --num-blocks or --max-model-len.")
            observations += filter(None, decodes)
            timed.update(compress(batches, decodes))
            if self.sender:
                links.append(await self._link(self.sender, longest))
                crowding.append(await self._crowding())
                handoffs_s.append(await self._handoff_s(most_streams=max(timed)[0]))
        costs = replace(fit(typical(observations)), transfer_token_s=0.0)
        warnings, observations = doubts(observations, costs), typical(observations)
        if (most := max(tokens for _, tokens in timed)) < longest:
            warnings.append(f"No decode step was timed after prompts of over {most} tokens. Use fewer decode nodes.")
        if not self.sender:
            return Measured(costs, observations, 0, warnings)
        token_s, token_bytes = map(median, zip(*links, strict=True))
        costs = self._crowded(costs, *map(median, zip(*crowding, strict=True)))
        # On a crowded host, a message's delay is work that the client and the controller do on the nodes' cores.
        dispatch_s = costs.latency_s * min(1.0, costs.crowding)
        costs = replace(costs, transfer_token_s=token_s, dispatch_s=dispatch_s, handoff_s=max(0.0, median(handoffs_s)))
        return Measured(costs, observations, round(token_bytes), warnings)

    @property
    def _room(self) -> int:
        """For one request's tokens."""
        return min(self.client.max_model_len or self.pool_tokens, self.pool_tokens)

    def _tokens(self, share: float) -> int:
        return max(1, int(share * min(self.budget, self._room // 2)))

    async def _stream(self, prompt_len: int, tokens: int, on_text: Callable[[str], bool] | None = None) -> Timing:
        prompt = Prompts(0, secrets.token_hex(8), chat=False).tokens(Row(prompt_len, tokens), 0)
        timing = await self.client.stream(prompt, tokens, on_text)
        if timing.error:
            raise BatonError(f"A request failed during calibration: {timing.error} {timing.detail}")
        return timing

    async def _prompt(self, tokens: int) -> Observation:
        first_s, steps = _first_token_s(await self._stream(tokens, 1)), prompt_steps(0, tokens, self.budget)
        return Observation(f"A prompt of {tokens} tokens", steps, _MESSAGES_TO_FIRST_TOKEN, first_s, self.prefill_size)

    async def _link(self, sender: Callable[[], Awaitable[NodeStatus]], tokens: int) -> tuple[float, float]:
        """Return the time and the bytes that one token's KV takes."""
        before, timing, after = await sender(), await self._stream(tokens, 3), await sender()
        if after.link_tokens_per_s:
            token_s = 1 / after.link_tokens_per_s
        else:  # An older node measures no rate. It sends a step's KV after the step, so the second token waits for it.
            gaps_ms = timing.latencies_ms()["itl"]
            token_s = max(0.0, gaps_ms[0] - gaps_ms[-1]) / 1000 / timing.input_tokens
        sent_bytes = max(0, after.kv_bytes_sent - before.kv_bytes_sent)
        return min(self.prefill_size, self.decode_size) * token_s, sent_bytes / timing.input_tokens

    @contextlib.asynccontextmanager
    async def _streaming(self, streams: int, prompt_len: int) -> AsyncIterator[list[Timing]]:
        """Run that many streams on each decode node. The block begins once all have run steadily together.

        When it ends, so do they, and the list has their timings.
        """
        counts = [0] * (streams * self.decode_nodes)
        most_tokens = min(4096, self._room - prompt_len)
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

        timings: list[Timing] = []
        running = asyncio.gather(*map(stream, range(len(counts))))
        try:
            await steady.wait()
            yield timings
        finally:
            done = True
            timings += await running

    async def _decode_step(self, streams: int, prompt_len: int) -> Observation | None:
        """Time the steps that held every stream. A stream's first gap is its transfer."""
        what = f"A decode step of {streams}, after prompts of {prompt_len} tokens"
        async with self._streaming(streams, prompt_len) as timings:
            pass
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
        async with self._streaming(_CROWD_STREAMS, self._tokens(_CROWD_SHARE)) as streams:
            crowded = [await self._stream(tokens, 1) for tokens in lengths]
        ratio = sum(map(_first_token_s, crowded)) / sum(map(_first_token_s, alone))
        start_s, stop_s = crowded[0].due_s, crowded[-1].token_times_s[0]
        before, during = _gaps_s(streams, -math.inf, start_s), _gaps_s(streams, start_s, stop_s)
        usual_s = median(before or [0])  # Tokens that were read together, after a stall, have no gaps.
        gap_ratio = mean(during) / usual_s if usual_s and during else ratio
        others = self.prefill_nodes + self.decode_nodes - 1
        return max(0.0, ratio - 1) * others / self.decode_nodes, max(0.0, gap_ratio - 1) * others

    async def _handoff_s(self, most_streams: int) -> float:
        """How much longer the prefill node takes for a prompt that it hands off, while the decode nodes are busy.

        A decode node has been seen to hold `most_streams`. More would wait for room, which is no cost of a hand-off.
        """
        prompt_len, burst = self._tokens(_CROWD_SHARE), min(_BURST, most_streams - _CROWD_STREAMS)
        if burst < 1:
            return 0.0

        async def burst_s(tokens: int) -> float:
            timings = await asyncio.gather(*(self._stream(prompt_len, tokens) for _ in range(burst)))
            return max(each.token_times_s[0] for each in timings) - min(each.due_s for each in timings)

        async with self._streaming(_CROWD_STREAMS, prompt_len):
            # In this order, a steady change in the machine's speed cancels out.
            kept_s, sent_s, sent_again_s, kept_again_s = [await burst_s(tokens) for tokens in (1, 2, 2, 1)]
        return (sent_s + sent_again_s - kept_s - kept_again_s) / (2 * burst)

    def _crowded(self, costs: Costs, of_prefills: float, of_decodes: float) -> Costs:
        own = costs.split(self.decode_size)
        if of_decodes >= of_prefills or not own.step_s:
            return replace(costs, crowding=of_prefills)
        step_s = own.of_step([bare_slice(_STEADY_STEPS, _STEADY_STEPS + 1)] * _CROWD_STREAMS)
        spared_s = step_s * (1 - of_decodes / of_prefills)
        return replace(costs, crowding=of_prefills, uncrowded_share=min(1.0, spared_s / own.step_s))


def _first_token_s(timing: Timing) -> float:
    return timing.token_times_s[0] - timing.due_s


def _gaps_s(timings: list[Timing], start_s: float, stop_s: float) -> list[float]:
    pairs = (pair for timing in timings for pair in pairwise(timing.token_times_s))
    return [later - earlier for earlier, later in pairs if start_s <= earlier and later <= stop_s]
