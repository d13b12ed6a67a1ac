"""Names a controller's figures for Prometheus: as vLLM does where it has a name, and otherwise with `baton_`."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from controller.admin import cluster_status
from controller.server import Controller
from controller.telemetry import Histogram, Metrics, Outcome

_Counter, _Gauge = CounterMetricFamily, GaugeMetricFamily
_Kind = type[CounterMetricFamily | GaugeMetricFamily]

_STATES = ("starting", "ready", "draining", "drained")
# A name, its kind, the field of NodeStatus that has its value, and its help.
_NODE_FIGURES: list[tuple[str, _Kind, str, str]] = [
    ("baton_node_running_sequences", _Gauge, "running", "Sequences that hold blocks on a node."),
    ("baton_node_waiting_sequences", _Gauge, "waiting", "Sequences that wait for blocks or for their KV."),
    ("baton_node_held_blocks", _Gauge, "blocks_held", "KV blocks in use, without evictable cache."),
    ("baton_node_pool_blocks", _Gauge, "blocks_total", "KV blocks in a node's pool."),
    ("baton_node_requests_total", _Counter, "requests_served", "Requests for which a node has made a token."),
    ("baton_node_preemptions_total", _Counter, "preemptions", "Sequences that a node has put back to be recomputed."),
    ("baton_node_moved_out_sequences_total", _Counter, "sequences_moved_out", "Sequences that have moved off a node."),
    ("baton_node_moved_in_sequences_total", _Counter, "sequences_moved_in", "Sequences that have moved to a node."),
    ("baton_node_graph_steps_total", _Counter, "graph_steps", "Model steps that replayed a CUDA graph."),
    ("baton_node_eager_steps_total", _Counter, "eager_steps", "Model steps that ran without a graph."),
    ("baton_node_kv_sent_bytes_total", _Counter, "kv_bytes_sent", "KV that a node has sent, in hand-offs and moves."),
    ("baton_node_kv_received_bytes_total", _Counter, "kv_bytes_received", "KV that a node has received."),
]
_DRAFT_COUNTERS = {
    "num_drafts": "Drafts that were verified.",
    "num_draft_tokens": "Draft tokens that were verified.",
    "num_accepted_tokens": "Draft tokens that were right.",
}


class Exporter(Collector):
    """Requests and tokens are this controller's own. Nodes are the cluster's, so every controller repeats them."""

    def __init__(self, controller: Controller, metrics: Metrics) -> None:
        self._controller = controller
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._histograms()
        yield from self._nodes()
        yield from self._drafts()
        if planned := self._controller.planned:
            cluster = self._controller.identity.settings.cluster_name
            wanted = {(cluster, "prefill"): planned.prefill, (cluster, "decode"): planned.decode}
            text = "The nodes of a role that the planner wants."
            yield self._many(_Gauge, "baton_wanted_nodes", text, ["cluster_name", "role"], wanted)
        problems = len(self._controller.etcd_problems())
        yield self._one(_Gauge, "baton_etcd_problems", "Problems with etcd that status lists.", problems)

    def _requests(self) -> Iterator[Metric]:
        metrics, timelines = self._metrics, self._controller.in_progress().values()
        waiting = sum(timeline.phase in ("queue", "grant") for timeline in timelines)
        yield self._one(_Gauge, "vllm:num_requests_waiting", "Requests whose prefill has not begun.", waiting)
        yield self._one(_Gauge, "vllm:num_requests_running", "Requests being computed.", len(timelines) - waiting)
        for name, text, value in (
            ("vllm:prompt_tokens_total", "Prompt tokens prefilled or found in a cache.", metrics.prompt_tokens),
            ("vllm:generation_tokens_total", "Tokens generated.", metrics.output_tokens),
            ("vllm:prefix_cache_queries_total", "Prompt tokens looked up in a cache.", metrics.prompt_tokens),
            ("vllm:prefix_cache_hits_total", "Prompt tokens found in a cache.", metrics.cached_tokens),
            ("baton_retries_total", "Attempts that failed and were started again.", metrics.retries),
        ):
            yield self._one(_Counter, name, text, value)
        ended = {(outcome,): metrics.outcomes[outcome] for outcome in get_args(Outcome)}
        yield self._many(_Counter, "vllm:request_success_total", "Requests that ended.", ["finished_reason"], ended)
        refused = {(str(status),): count for status, count in ({429: 0} | metrics.refusals).items()}
        yield self._many(_Counter, "baton_refused_requests_total", "POSTs that got a 4xx.", ["status"], refused)
        routes = {("handed_off",): metrics.handed_off, ("local",): metrics.prefilled_locally}
        yield self._many(_Counter, "baton_prefills_total", "Prefills that reached a decode node.", ["route"], routes)

    def _histograms(self) -> Iterator[Metric]:
        metrics = self._metrics
        for name, text, histogram in (
            ("vllm:request_queue_time_seconds", "From arrival to the start of the prefill.", metrics.queue),
            ("vllm:time_to_first_token_seconds", "From arrival to the first token.", metrics.first_token),
            ("vllm:inter_token_latency_seconds", "Between two tokens of a choice.", metrics.between_tokens),
            ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", metrics.whole),
            ("vllm:request_prefill_time_seconds", "From the prefill's start to the first token.", metrics.prefill),
            ("vllm:request_decode_time_seconds", "From the first token to the last.", metrics.decode),
            ("vllm:request_time_per_output_token_seconds", "A choice's mean gap.", metrics.per_output_token),
            ("vllm:request_prompt_tokens", "Tokens in a prompt.", metrics.prompt_length),
            ("vllm:request_generation_tokens", "Tokens in a choice.", metrics.output_length),
            ("vllm:request_max_num_generation_tokens", "Tokens in the longest choice.", metrics.longest_output),
            ("baton_time_to_second_token_seconds", "From the first token to the second.", metrics.second_token),
            ("baton_kv_transfer_seconds", "From a prefill's end until the decode node has its KV.", metrics.transfer),
        ):
            yield self._histogram(name, text, histogram)

    def _nodes(self) -> Iterator[Metric]:
        nodes = cluster_status(self._controller).nodes
        pools = [node for node in nodes if node.role == "decode" and node.state in ("ready", "draining")]
        usage = sum(node.blocks_held for node in pools) / max(1, sum(node.blocks_total for node in pools))
        yield self._one(_Gauge, "vllm:kv_cache_usage_perc", "The share of the decode pools in use, up to 1.", usage)
        states = {(node.id, node.role, state): node.state == state for node in nodes for state in _STATES}
        yield self._many(_Gauge, "baton_node_state", "1 for a node's state.", ["node", "role", "state"], states)
        # A node without a stream has no figures. Zeros would look like a counter's reset.
        heard = [node for node in nodes if node.state != "starting"]
        for name, kind, field, text in _NODE_FIGURES:
            values = {(node.id, node.role): getattr(node, field) for node in heard}
            yield self._many(kind, name, text, ["node", "role"], values)

    def _drafts(self) -> Iterator[Metric]:
        """Of each node that speculates, so that one's restart resets only its own counters."""
        nodes = self._controller.core.budget.nodes.values()
        reports = {node.id: node.report for node in nodes if node.report.accepted_by_position}
        if not reports:
            return
        counts = {node: (own.drafts, own.draft_tokens, sum(own.accepted_by_position)) for node, own in reports.items()}
        for index, (name, text) in enumerate(_DRAFT_COUNTERS.items()):
            values = {(node,): own[index] for node, own in counts.items()}
            yield self._many(_Counter, f"vllm:spec_decode_{name}_total", text, ["node"], values)
        by_position = {
            (node, str(position)): count
            for node, report in reports.items()
            for position, count in enumerate(report.accepted_by_position)
        }
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos_total", "Right draft tokens, by place in a draft."
        yield self._many(_Counter, name, text, ["node", "position"], by_position)

    def _one(self, kind: _Kind, name: str, text: str, value: float) -> Metric:
        return self._many(kind, name, text, [], {(): value})

    def _many(self, kind: _Kind, name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
        family = kind(name, text, labels=["model_name", *labels])
        for key, value in values.items():
            family.add_metric([self._controller.model_name, *key], value)
        return family

    def _histogram(self, name: str, text: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, text, labels=["model_name"])
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric([self._controller.model_name], buckets, histogram.sum)
        return family
