"""A cluster whose work flows evenly, so that a test can run the planner through hours of random traffic."""

import itertools
import random
from dataclasses import dataclass

import numpy as np

from baton.protocol import node_pb2 as pb
from baton.settings import SchedulingSettings
from controller._budget import Estimate
from controller.elasticity import Planner, Shape, View
from tests.records import record

STEP_S, PROMPT_TOKEN_S, DECODE_S = 0.01, 5e-5, 1e-4
TARGETS = "ttft:1000,tpot:25"


@dataclass
class Traffic:
    rate: float = 0
    prompt: int = 1000
    answer: int = 200


LONG_PROMPTS, LONG_ANSWERS = Traffic(11, 4000, 100), Traffic(14, 100, 1000)


class Fluid:
    def __init__(self, seed, prefill, decode, *, startup_s=30, ranks=1, **settings):
        self.rng = random.Random(seed)
        self.planner = Planner(SchedulingSettings(**{"latency_targets": TARGETS} | settings))
        self.now = 0
        self.decisions = []
        self.notes = set()
        self.startup_s = startup_s
        self.has_room = lambda shape: True
        self.hold = ""
        self.coldness = 1  # How many times as long a node's first two seconds of steps take.
        self._arrivals = np.random.default_rng(seed)
        self._ranks = ranks
        self._serials = itertools.count()
        self._queued = 0
        self.nodes = []  # When each is ready, and its estimate.
        for role in ["prefill"] * prefill + ["decode"] * decode:
            self._add(role, 0)

    @property
    def shape(self):
        roles = [node.record.role for _, node in self.nodes]
        return Shape(roles.count("prefill"), roles.count("decode"))

    def running(self, role=None):
        return [node for ready_s, node in self.nodes if ready_s <= self.now and role in (None, node.record.role)]

    def run(self, seconds, traffic):
        """Return the shapes that were decided on meanwhile."""
        before = len(self.decisions)
        for _ in range(seconds):
            self.now += 1
            self._serve(traffic)
            if decision := self.planner.plan(View(self.shape, self.running(), self.has_room, self.hold), self.now):
                self.decisions.append(decision)
                self._meet(decision.shape)
            self.notes.update(self.planner.notes)
        return [decision.shape for decision in self.decisions[before:]]

    def _add(self, role, ready_s):
        own = record(role, next(self._serials), num_blocks=10**6, tensor_parallel_size=self._ranks)
        report = pb.LoadReport(chunk_tokens=512, effort=pb.Effort(max_num_seqs=10**4))
        self.nodes.append((ready_s, Estimate(own.id, own, own.capacity, report=report)))

    def _meet(self, wanted):
        """As a host does, give up first the nodes that serve no one."""
        freed = []
        for role in "prefill", "decode":
            own = [each for each in self.nodes if each[1].record.role == role]
            own.sort(key=lambda each: each[0] > self.now or each[1].report.draining)
            freed += own[wanted.of(role) :]
        self.nodes = [each for each in self.nodes if each not in freed]
        switching = [each for each in freed if each[0] <= self.now]
        for role in "prefill", "decode":
            for _ in range(wanted.of(role) - self.shape.of(role)):
                self._add(role, self.now + (1 if switching and switching.pop() else self.startup_s))

    def _serve(self, traffic):
        for node in self.running():
            node.report = pb.LoadReport.FromString(node.report.SerializeToString())
            node.report.prefill_tokens = 0
        self._queued += self._arrivals.poisson(traffic.rate)
        decoders = [node for node in self.running("decode") if node.is_ready]
        prefillers = [node for node in self.running("prefill") if node.is_ready] or decoders
        if not decoders:
            return
        prompt_s, answer_s = traffic.prompt * PROMPT_TOKEN_S, traffic.answer * DECODE_S
        shared_s = prompt_s * (prefillers is decoders)
        served = int(min(self._queued, len(prefillers) / prompt_s, 0.95 * len(decoders) / (answer_s + shared_s)))
        self._queued -= served
        prefillers[0].report.prefill_tokens = self._queued * traffic.prompt
        for index in range(served):
            report = prefillers[(self.now + index) % len(prefillers)].report
            report.prompt_tokens_computed += traffic.prompt
            report.effort.prompts += 1
            report.effort.prompt_s += prompt_s * self._slowness(report)
        for node in decoders if served else ():
            effort, share, slowness = node.report.effort, served / len(decoders), self._slowness(node.report)
            steps = round((1 - share * (answer_s + shared_s)) / STEP_S)
            effort.decodes += round(share * traffic.answer)
            effort.decode_steps += steps
            effort.decode_s += (steps * STEP_S + share * answer_s) * slowness
            effort.least_step_s = min(effort.least_step_s or 1, STEP_S * slowness)

    def _slowness(self, report):
        return self.coldness if report.effort.prompt_s + report.effort.decode_s < 2 else 1
