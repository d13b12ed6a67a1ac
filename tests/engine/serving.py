"""Serves a request from real engines in a simulated cluster."""

import pytest

from baton.core import Request, Sampling
from baton.simulator._controller import Call
from tests.checkpoints import reference_logits


def serve_forks(cluster, folder, tokens):
    """Assert that two choices have transformers' logprobs. Return the cached tokens, and the second's output."""
    outputs = []
    cluster.submit(Call(Request(tokens, 30, Sampling(wants_logprob=True)), 2, on_output=outputs.append))
    cluster.clock.run()
    for choice in range(2):
        made, actual = zip(*((each.token, each.logprob) for each in outputs if each.choice == choice), strict=True)
        expected = reference_logits(folder, [*tokens, *made]).log_softmax(1)[len(tokens) - 1 : -1]
        assert actual == pytest.approx(expected[range(30), made].tolist(), abs=1e-4)
    return outputs[0].cached_tokens, list(made)
